"""The columns that describe the distribution from which an engine sampled each token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarl.columns import SAMPLER_TOP, SAMPLING_SUPPORT, SUPPORT_LOGPROBS, Column, Columns, likeliest_columns
from megarl.engines.protocol import Sampling
from megarl.kernels.types import NO_ID, NO_LOGPROB

Lists = Sequence[NDArray[Any]] | NDArray[Any]  # an array for each token


def distribution_columns(sampling: Sampling, ids: Lists, logprobs: Lists) -> Columns:
    """`ids` are each token's sampling support if `sampling` returns that, and else its likeliest ids."""
    columns: dict[Column, NDArray[Any]] = {}
    if sampling.returns_support:
        columns[SAMPLING_SUPPORT] = np.fromiter(ids, object, len(ids))
    if sampling.returns_support_logprobs:
        columns[SUPPORT_LOGPROBS] = np.fromiter(logprobs, object, len(ids))
    if count := sampling.top_logprobs:
        columns |= likeliest_columns(SAMPLER_TOP, *padded_likeliest(ids, logprobs, count))
    return columns


def padded_likeliest(ids: Lists, logprobs: Lists, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The `count` likeliest of each list, in descending order. Both results are [tokens, count]."""
    top_ids, top = np.full((len(ids), count), NO_ID), np.full((len(ids), count), NO_LOGPROB, np.float32)
    for token, (own_ids, own) in enumerate(zip(ids, logprobs, strict=True)):
        order = np.argsort(-own, kind="stable")[:count]
        top_ids[token, : len(order)], top[token, : len(order)] = own_ids[order], own[order]
    return top_ids, np.nan_to_num(top, nan=NO_LOGPROB, neginf=NO_LOGPROB)
