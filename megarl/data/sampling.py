"""`data.sampler`: a plug-in that sees each group's scores and picks the next rows.

A sampler has the methods of `Unsolved`, and is constructed as `cls(rows, seed, **data.sampler_args)`.
Rank 0 holds the samplers, one for each entry of `data.train`. Ranks exchange only row numbers and scores.
"""

import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from megarl.config.data import DataConfig
from megarl.data.dataset import Dataset
from megarl.data.order import Prompt, PromptOrder, derive_seed, locate_in_mix, permute
from megarl.distributed.groups import HostGroup
from megarl.errors import UserError
from megarl.plugins import check_signature, load_plugin
from megarl.samples import Row

logger = logging.getLogger(__name__)

Scores = Sequence[float | None]


class Unsolved:
    """A sampler that skips solved rows: those whose whole group scored at least `score`, `times` running."""

    def __init__(self, rows: Sequence[Row], seed: int, score: float = 1.0, times: int = 1) -> None:
        if not (isinstance(score, int | float) and isinstance(times, int) and times > 0):
            raise UserError("data.sampler_args: score must be a number, and times a whole number above 0")
        self._size, self._seed, self._score, self._times = len(rows), seed, score, times
        self._position = 0
        self._solved: dict[int, int] = {}  # row -> consecutive times solved

    def pick(self) -> int:
        for _ in range(2 * self._size):  # enough to cover one whole epoch
            epoch, index = divmod(self._position, self._size)
            self._position += 1
            row = permute(index, self._size, derive_seed(self._seed, epoch))
            if self._solved.get(row, 0) < self._times:
                return row
        logger.warning(f"data.sampler=unsolved: all {self._size:,} rows are solved, so all are drawn again")
        self._solved.clear()
        return self.pick()

    def observe(self, row: int, scores: Scores) -> None:
        if scores and all(score is not None and score >= self._score for score in scores):
            self._solved[row] = self._solved.get(row, 0) + 1
        else:
            self._solved.pop(row, None)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "solved": list(map(list, self._solved.items()))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position, self._solved = state["position"], dict(state["solved"])


def find_sampler(config: DataConfig) -> Any:
    cls = load_plugin(str(config.sampler), "data.sampler", {"unsolved": Unsolved})
    methods = ("pick", "observe", "state_dict", "load_state_dict")
    if missing := [name for name in methods if not hasattr(cls, name)]:
        raise UserError(f"data.sampler: {config.sampler} lacks {', '.join(missing)}; see docs/data.md")
    problem = f"{config.sampler} must take (rows, seed) and data.sampler_args"
    check_signature(cls, problem, "rows", "seed", **config.sampler_args)
    return cls


class _Rows(Sequence[Row]):
    """A lazy view of one entry's rows."""

    def __init__(self, dataset: Dataset, numbers: range) -> None:
        self._dataset, self._numbers = dataset, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self._numbers[index]
        return _Rows(self._dataset, chosen) if isinstance(chosen, range) else self._dataset[chosen].row


class SampledOrder(PromptOrder):
    """A prompt order that asks `data.sampler` for each row.

    All ranks call `reserve` and `observe` together. A row that was picked but not yet used keeps its
    position.
    """

    # If one of these keys changes on resume, the saved row numbers are invalid and the state is dropped.
    restarts_with = ("data.train", "data.weights", "data.sampler")

    def __init__(self, dataset: Dataset, seed: int, config: DataConfig, ranks: HostGroup) -> None:
        super().__init__(dataset, seed, config.shuffle, config.weights)
        self._ranks, cls = ranks, find_sampler(config)
        self._picked: dict[int, int] = {}  # each position's row within its entry, until it is observed
        self._samplers = [
            cls(_Rows(dataset, entry.rows), entry.seed % 2**31, **config.sampler_args)
            for entry in (self.entries if ranks.rank == 0 else [])
        ]

    def reserve(self, positions: Sequence[int]) -> None:
        new = [position for position in positions if position not in self._picked]
        picked = {position: self._pick(position) for position in new} if self._samplers else None
        self._picked |= self._ranks.broadcast(picked)

    def __getitem__(self, position: int) -> Prompt:
        number, draws = locate_in_mix(position, self._weights)
        entry = self.entries[number]
        example = self.dataset[entry.rows[self._picked[position]]]
        return Prompt(position, example, derive_seed(entry.seed, "draw", draws))

    def observe(self, local_scores: Mapping[int, Scores]) -> None:
        """Passes scores to the samplers. Each rank gives those of the groups that it ran, by position."""
        for position, scores in self._ranks.merge(local_scores).items():
            row = self._picked.pop(position)
            if self._samplers:
                self._samplers[locate_in_mix(position, self._weights)[0]].observe(row, list(scores))

    def state_dict(self) -> dict[str, Any]:
        samplers = [sampler.state_dict() for sampler in self._samplers]
        return {"picked": list(map(list, self._picked.items())), "samplers": samplers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._picked = dict(state["picked"])
        for sampler, sampler_state in zip(self._samplers, state["samplers"], strict=False):
            sampler.load_state_dict(sampler_state)

    def _pick(self, position: int) -> int:
        number, _ = locate_in_mix(position, self._weights)
        row, size = self._samplers[number].pick(), len(self.entries[number].rows)
        if not (hasattr(row, "__index__") and 0 <= row < size):
            wanted = f"a row's number, from 0 to {size - 1}"
            raise UserError(f"data.sampler's pick must return {wanted}, not {row!r}")
        return operator.index(row)
