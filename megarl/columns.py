"""Per-token data beside the ids and labels.

A column is declared once, by its producer. The episode record, the store, the batch, the forest and
saved rollouts carry whatever columns they are given, and name none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarl.errors import RunError


class Alignment(StrEnum):
    INPUT = auto()  # a value for each input token, which the model finds in `Forest.columns`
    TRAINED = auto()  # a value for each trained position, which a loss finds in `Tokens.columns`


@dataclass(frozen=True)
class Column:
    """For example, `Column("routes", "int16", (layers, top_k), Alignment.INPUT)`."""

    name: str
    dtype: str = "float32"  # NumPy's name for it
    shape: tuple[int, ...] = ()  # of one token's value
    on: Alignment = Alignment.TRAINED

    def zeros(self, tokens: int) -> NDArray[Any]:
        return np.zeros((tokens, *self.shape), self.dtype)


Columns = Mapping[Column, NDArray[Any]]

ROLLOUT_LOGPROBS = Column("rollout_logprobs")  # the engine's logprob of the label
REWARDS = Column("rewards")  # a turn's reward stands on its last trained position


def aligned(columns: Columns, on: Alignment) -> Columns:
    return {column: values for column, values in columns.items() if column.on is on}


def check_columns(columns: Columns, inputs: int, trained: int) -> None:
    for column, values in columns.items():
        expected = (inputs if column.on is Alignment.INPUT else trained, *column.shape)
        if values.shape != expected:
            raise RunError(f"the column {column.name} has the shape {values.shape}, not {expected}")


def common_columns(parts: Sequence[Columns]) -> list[Column]:
    """The columns of samples or turns that are to be joined, which must all have the same."""
    for part in parts:
        if differing := part.keys() ^ parts[0].keys():
            raise RunError(f"only some tokens have the column {min(column.name for column in differing)}")
    return list(parts[0]) if parts else []


def join_requests(parts: Sequence[Columns]) -> Columns:
    """The columns of several requests, where each one's prompt extends the tokens of the one before.

    An input token keeps its value from the request that first computed it.
    """
    joined = {}
    for column in common_columns(parts):
        pieces, length = [], 0
        for part in parts:
            pieces.append(part[column][length:] if column.on is Alignment.INPUT else part[column])
            length += len(pieces[-1])
        joined[column] = np.concatenate(pieces)
    return joined
