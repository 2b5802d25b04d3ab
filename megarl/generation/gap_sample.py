"""Measures the trainer-to-engine logprob gap on a short extra sample.

That is needed if a step has few on-policy tokens, and at the start of a run with images.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from megarl.columns import ROLLOUT_LOGPROBS, WEIGHT_VERSIONS
from megarl.data.order import derive_seed
from megarl.engines.protocol import EngineLost, Generator, Request, Sampling
from megarl.images import PromptImages, token_array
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


@dataclass(frozen=True)
class GapPrompt:
    """The prompt of an extra sample, and the most tokens in each of its continuations."""

    ids: Integers
    new_tokens: int = _SAMPLED_TOKENS
    images: PromptImages | None = None
    sampling: Sampling | None = None  # in place of the run's

    @classmethod
    def opening_of(cls, sample: Sample) -> "GapPrompt":
        return cls(np.array(sample.input_ids[:_PROMPT_TOKENS], np.int32))


async def sample_for_gap(
    engine: Generator, settings: EpisodeSettings, given: GapPrompt, seed: int, group_id: int
) -> list[Sample]:
    """Samples a few short continuations of the prompt. A lost engine gives none."""
    prompt, images = given.ids, given.images
    length = min(given.new_tokens, settings.max_context - len(prompt))

    async def sample(number: int) -> Sample | None:
        order = (-1 - number, 0)  # no prompt's episode has such an id
        with suppress(EngineLost), engine.episode(order[0]):
            request = Request(
                order,
                prompt,
                length,
                given.sampling or settings.sampling,
                derive_seed(seed, number),
                images=images,
            )
            completion = await engine.generate(request)
            sequence = token_array(prompt, completion.token_ids)
            labels = np.where(np.arange(1, len(sequence)) < len(prompt), IGNORED, sequence[1:])
            ids, placed = images.placed(sequence[:-1]) if images else (sequence[:-1], ())
            logprobs = np.array(completion.logprobs, ROLLOUT_LOGPROBS.dtype)
            columns = {ROLLOUT_LOGPROBS: logprobs, **completion.columns}
            return Sample(group_id, group_id * _REQUESTS + number, 0, ids, labels, columns, images=placed)
        return None

    return list(filter(None, await asyncio.gather(*map(sample, range(_REQUESTS)))))
