"""Columns: per-token data that travels with the token ids and labels.

A column is declared once, by its producer. The episode record, the store, the batch, the prefix trees and
saved rollouts carry any column according to that declaration.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarl.errors import RunError


class Alignment(StrEnum):
    """The token positions for which a column has values."""

    INPUT = auto()  # a value for each input token, which the model finds in `PrefixTrees.columns`
    TRAINED = auto()  # a value for each trained position, which a loss finds in `Tokens.columns`


@dataclass(frozen=True)
class Column:
    """Declares a kind of per-token data, as in `Column("routes", "int16", (layers, k), Alignment.INPUT)`."""

    name: str
    dtype: str = "float32"  # NumPy's name for it
    shape: tuple[int, ...] = ()  # of one token's value
    on: Alignment = Alignment.TRAINED
    # Each token has a list of any length. The values are a `ragged_array`, read from `MicroBatch.ragged`.
    ragged: bool = False

    def __post_init__(self) -> None:
        if self.ragged and (self.shape or self.on is Alignment.INPUT):
            raise ValueError(f"the ragged column {self.name} must hold plain numbers on trained positions")

    def zeros(self, tokens: int) -> NDArray[Any]:
        """Zeros for `tokens` tokens, or empty lists if the column is ragged."""
        if self.ragged:
            lists = np.empty(tokens, object)
            lists.fill(np.empty(0, self.dtype))
            return lists
        return np.zeros((tokens, *self.shape), self.dtype)


Columns = Mapping[Column, NDArray[Any]]

ROLLOUT_LOGPROBS = Column("rollout_logprobs")  # the engine's logprob of the label
REWARDS = Column("rewards")  # a turn's reward is on its last trained position
WEIGHT_VERSIONS = Column("weight_versions", "int32")  # the version that sampled the label, with staleness
TEACHER_LOGPROBS = Column("teacher_logprobs")  # a remote teacher's logprob of the label
# The ids that a grammar, top-p and top-k left to sample the label from. Logprobs and entropy are normalised
# over them. An empty list stands for the whole vocabulary.
SAMPLING_SUPPORT = Column("kept_tokens", "int32", ragged=True)
SUPPORT_LOGPROBS = Column("kept_logprobs", ragged=True)  # the engine's logprobs of those ids
# The names of the engine's and of a teacher's likeliest ids, and of their logprobs. See `likeliest_columns`.
SAMPLER_TOP, TEACHER_TOP = ("top_tokens", "top_logprobs"), ("teacher_tokens", "teacher_top_logprobs")
# A loss can use these names for the sampling support if there is one, and else for the likeliest ids.
SAMPLER_TOKENS, SAMPLER_LOGPROBS = "sampler_tokens", "sampler_logprobs"


def likeliest_columns(names: tuple[str, str], ids: NDArray[Any], logprobs: NDArray[Any]) -> Columns:
    """The columns for `ids` and `logprobs`, each [tokens, k]."""
    shape = ids.shape[1:]
    return {
        Column(names[0], "int32", shape): ids.astype("int32"),
        Column(names[1], "float32", shape): logprobs.astype("float32"),
    }


def ragged_array(items: NDArray[Any], sizes: NDArray[Any]) -> NDArray[np.object_]:
    """[tokens] Splits `items` into one view per token. It is sliced, masked and joined like any column."""
    bounds = pairwise([0, *np.cumsum(sizes).tolist()])
    return np.fromiter((items[start:stop] for start, stop in bounds), object, len(sizes))


def flatten_ragged(lists: NDArray[np.object_], dtype: str) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Returns all items in one array, and the offsets [tokens + 1] of each token's items in it."""
    return np.concatenate([np.empty(0, dtype), *lists], dtype=dtype), np.cumsum([0, *map(len, lists)])


def aligned(columns: Columns, on: Alignment) -> Columns:
    return {column: values for column, values in columns.items() if column.on is on}


def check_columns(columns: Columns, inputs: int, trained: int) -> None:
    for column, values in columns.items():
        expected = (inputs if column.on is Alignment.INPUT else trained, *column.shape)
        if values.shape != expected:
            raise RunError(f"the column {column.name} has the shape {values.shape}, not {expected}")


def common_columns(parts: Sequence[Columns]) -> list[Column]:
    """The columns of samples or turns about to be concatenated. Raises unless all have the same columns."""
    for part in parts:
        if differing := part.keys() ^ parts[0].keys():
            raise RunError(f"only some tokens have the column {min(column.name for column in differing)}")
    return list(parts[0]) if parts else []


def join_requests(parts: Sequence[Columns]) -> Columns:
    """Concatenates the columns of several requests, each of whose prompts extends the previous request.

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
