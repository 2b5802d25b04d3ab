"""A few fresh tokens for the logprob gap, in a step that trains on none."""

from contextlib import suppress

import numpy as np

from megarl.columns import ROLLOUT_LOGPROBS
from megarl.engines.protocol import EngineLost, Generator, Request
from megarl.rollout.runner import EpisodeSettings
from megarl.samples import IGNORED, Integers, Sample

_PROMPT_TOKENS, _SAMPLED_TOKENS = 16, 4
_EPISODE = -1  # which no prompt's episode has


async def sample_probe(
    engine: Generator, settings: EpisodeSettings, tokens: Integers, seed: int, number: int
) -> list[Sample]:
    """One sample that continues the start of `tokens`, or none from an engine that is lost."""
    prompt = np.array(tokens[:_PROMPT_TOKENS], np.int32)
    length = min(_SAMPLED_TOKENS, settings.max_context - len(prompt))
    with suppress(EngineLost), engine.episode(_EPISODE):
        completion = await engine.generate(Request((_EPISODE, 0), prompt, length, settings.sampling, seed))
        whole = np.append(prompt, completion.token_ids).astype(np.int32)
        labels = np.where(np.arange(1, len(whole)) < len(prompt), IGNORED, whole[1:])
        columns = {
            ROLLOUT_LOGPROBS: np.array(completion.logprobs, ROLLOUT_LOGPROBS.dtype),
            **completion.columns,
        }
        return [Sample(0, number, 0, whole[:-1], labels, columns)]
    return []
