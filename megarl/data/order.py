"""The seeded order of the prompts, and each prompt's seed."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from megarl.data.dataset import Dataset
from megarl.data.rows import Example


def derive_seed(*parts: int | str) -> int:
    """Hashes `parts` to a seed of 63 bits, the most that SGLang accepts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Prompt:
    """One draw of a dataset row, for which one group is sampled."""

    position: int  # in the endless stream of prompts; also the group's id
    example: Example
    seed: int  # from the run's seed, the epoch and the row


@dataclass(frozen=True)
class RowPool:
    """Rows that are shuffled and repeated together: one entry of `data.train`, or the whole dataset."""

    rows: range  # row numbers in the dataset
    seed: int


class PromptOrder:
    """Maps a stream position to its prompt. It is computed, not stored, and the same on every rank."""

    def __init__(
        self, dataset: Dataset | Sequence[Example], seed: int, shuffle: bool, weights: Sequence[float] = ()
    ) -> None:
        """`weights` mixes the dataset's entries in that ratio. Without them, all rows form one pool."""
        self.dataset, self._shuffle = dataset, shuffle
        self.entries = [RowPool(range(len(dataset)), seed)]
        self._weights = [Fraction(str(weight)) for weight in weights] or [Fraction(1)]
        if weights:
            assert isinstance(dataset, Dataset)
            numbered = enumerate(dataset.entries)
            self.entries = [RowPool(rows, derive_seed(seed, "entry", n)) for n, rows in numbered]

    def reserve(self, positions: Sequence[int]) -> None:
        """Lets a sampler pick these positions' rows. All ranks call it together before they index them."""

    def __getitem__(self, position: int) -> Prompt:
        number, draws = locate_in_mix(position, self._weights)
        entry = self.entries[number]
        epoch, row = divmod(draws, len(entry.rows))
        if self._shuffle:
            row = permute(row, len(entry.rows), derive_seed(entry.seed, epoch))
        return Prompt(position, self.dataset[entry.rows[row]], derive_seed(entry.seed, epoch, row))


class BalancedSubset(PromptOrder):
    """A seeded subset with an equal share of each data source. A smaller source gives all its rows."""

    def __init__(self, dataset: Dataset, seed: int, size: int) -> None:
        super().__init__(dataset, seed, shuffle=True)
        self._positions: Sequence[int] = range(len(dataset))
        if len(dataset.sources) > 1:
            drawn: Counter[str] = Counter()
            ranked = []
            for position in self._positions:
                drawn[source := super().__getitem__(position).example.source] += 1
                ranked.append((drawn[source], position))
            self._positions = sorted(position for _, position in sorted(ranked)[:size])

    def __getitem__(self, position: int) -> Prompt:
        return replace(super().__getitem__(self._positions[position]), position=position)


def locate_in_mix(position: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """Returns the entry that a position draws from, and how many earlier positions drew from it.

    An entry's draw `n` is due at time `(n + 1/2) / weight`, and draws are taken in order of time.
    """
    if len(weights) == 1:
        return 0, position
    half = Fraction(1, 2)
    early = max(0, position - len(weights)) / sum(weights)  # by then, no more than `position` draws are due
    draws = [math.floor(early * weight + half) for weight in weights]
    while True:
        _, entry = min(((draws[n] + half) / weight, n) for n, weight in enumerate(weights) if weight)
        if sum(draws) == position:
            return entry, draws[entry]
        draws[entry] += 1


def permute(number: int, size: int, seed: int) -> int:
    """Returns where a seeded shuffle of `range(size)` puts `number`.

    A Feistel network permutes the next power of four, and is reapplied until the result is in range.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = number >> bits, number & mask
        for stage in range(6):
            left, right = right, left ^ derive_seed(seed, stage, right) & mask
        number = left << bits | right
        if number < size:
            return number
