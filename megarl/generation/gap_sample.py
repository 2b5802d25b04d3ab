"""Measures the trainer-to-engine logprob gap on a short extra sample, if a step has few on-policy tokens."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from megarl.columns import ROLLOUT_LOGPROBS, WEIGHT_VERSIONS
from megarl.data.order import derive_seed
from megarl.engines.protocol import EngineLost, Generator, Request
from megarl.rollout.groups import Group
from megarl.rollout.runner import EpisodeSettings
from megarl.samples import IGNORED, Integers, Sample

_REQUESTS, _PROMPT_TOKENS, _SAMPLED_TOKENS = 4, 8, 4
ENOUGH_TOKENS = _REQUESTS * _SAMPLED_TOKENS  # in bf16, one token alone may be far off


def tokens_of_version(groups: Sequence[Group], version: int) -> int:
    """Counts the trained tokens that the weights of `version` sampled."""
    episodes = [episode for group in groups if not group.dropped for episode in group.episodes]
    turns = [turn for episode in episodes if not episode.dropped for turn in episode.turns]
    return sum(int((turn.completion.columns[WEIGHT_VERSIONS] == version).sum()) for turn in turns)


async def sample_for_gap(
    engine: Generator, settings: EpisodeSettings, tokens: Integers, seed: int, group_id: int
) -> list[Sample]:
    """Samples short continuations of the first few `tokens`. A lost engine gives none."""
    prompt = np.array(tokens[:_PROMPT_TOKENS], np.int32)
    length = min(_SAMPLED_TOKENS, settings.max_context - len(prompt))

    async def sample(number: int) -> Sample | None:
        order = (-1 - number, 0)  # no prompt's episode has such an id
        with suppress(EngineLost), engine.episode(order[0]):
            request = Request(order, prompt, length, settings.sampling, derive_seed(seed, number))
            completion = await engine.generate(request)
            sequence = np.append(prompt, completion.token_ids).astype(np.int32)
            labels = np.where(np.arange(1, len(sequence)) < len(prompt), IGNORED, sequence[1:])
            logprobs = np.array(completion.logprobs, ROLLOUT_LOGPROBS.dtype)
            columns = {ROLLOUT_LOGPROBS: logprobs, **completion.columns}
            return Sample(group_id, group_id * _REQUESTS + number, 0, sequence[:-1], labels, columns)
        return None

    return list(filter(None, await asyncio.gather(*map(sample, range(_REQUESTS)))))
