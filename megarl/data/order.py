"""The seeded order of the prompts, and the seeds of what is done with them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.data.dataset import Dataset
from megarl.data.rows import Example


def derive_seed(*parts: int | str) -> int:
    """63 bits, which is what SGLang accepts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Prompt:
    position: int  # in the endless stream of epochs; it is also the group's id
    example: Example
    seed: int  # from the run's seed, the epoch and the row


@dataclass(frozen=True)
class PromptOrder:
    """Maps a position to its prompt, the same on every rank and with no table to hold."""

    dataset: Dataset | Sequence[Example]
    seed: int
    shuffle: bool

    def __getitem__(self, position: int) -> Prompt:
        epoch, row = divmod(position, len(self.dataset))
        if self.shuffle:
            row = permute(row, len(self.dataset), derive_seed(self.seed, epoch))
        return Prompt(position, self.dataset[row], derive_seed(self.seed, epoch, row))


def permute(number: int, size: int, seed: int) -> int:
    """Where a seeded shuffle of `range(size)` puts `number`.

    A Feistel network permutes the next power of four, and is reapplied until it lands in range.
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
