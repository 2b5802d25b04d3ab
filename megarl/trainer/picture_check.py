"""Checks at start-up that the engine sees a picture as the trainer does.

In bf16, an engine that ignores the pixels or an image's rows and columns may stay within the usual limit of
the logprob gap. So the trainer also scores the engine's tokens with each of those faults. If a fault explains
the engine's logprobs clearly better than the true model does, the engine has it.
"""

import logging
from dataclasses import replace

from megarl.batching.prefix_trees import PrefixTrees
from megarl.errors import RunError, UserError
from megarl.generation.remote import GenerationClient
from megarl.generation.service import Generation
from megarl.trainer.startup import RankContext
from megarl.workers.actor import Actor

logger = logging.getLogger(__name__)

_NEGLIGIBLE_GAP = 1e-4
_ADVICE = "docs/images.md has the causes"


def _blind(trees: PrefixTrees) -> PrefixTrees:
    return replace(trees, images=trees.images and replace(trees.images, spans=()))


def _flattened(trees: PrefixTrees) -> PrefixTrees:
    return replace(trees, images=trees.images and replace(trees.images, positions=None))


PICTURE_FAULTS = {
    "ignores the pixels": _blind,
    "numbers an image's tokens like text, without rows and columns": _flattened,
    "takes an image's placeholders for text": lambda trees: replace(trees, images=None),
}


def check_picture(context: RankContext, generation: Generation | GenerationClient, actor: Actor) -> None:
    """All training ranks call this together, before the first step."""
    rollout = context.config.rollout
    assert rollout.max_context and rollout.max_logprob_gap
    try:
        prompt = context.inputs.picture_prompt()
    except UserError:  # the chat template shows no images, so an episode with one will be refused
        return
    if len(prompt.ids) + prompt.new_tokens > rollout.max_context:
        logger.info("The start-up check on a picture is left out, as it does not fit rollout.max_context.")
        return
    with context.store.files("picture") as files:
        sampled = generation.sample_on(None, actor.revision, files)
        actor.mesh.claim_device()
        batch = actor.prepare(files.rollout(sampled.gap_sample, rollout.temperature))
    gap = actor.gap_with(batch, lambda trees: trees)
    logger.info(f"On a test picture, the engine's logprobs differ from the trainer's by {gap:.2g}.")
    disagree = f"the engine and the trainer disagree on a test picture, by {gap:.3g}"
    if gap > _NEGLIGIBLE_GAP:
        closest, fault = min(
            (actor.gap_with(batch, change), fault) for fault, change in PICTURE_FAULTS.items()
        )
        if closest < gap / 2:  # `rollout.stop_on_gap=false` accepts rounding, and this is another model
            raise RunError(f"{disagree}: the engine behaves like a model that {fault}. {_ADVICE}")
    if gap > rollout.max_logprob_gap:
        problem = f"{disagree}, which is over rollout.max_logprob_gap={rollout.max_logprob_gap:g}"
        if rollout.stop_on_gap:
            raise RunError(f"{problem}. {_ADVICE}")
        if actor.mesh.rank == 0:
            logger.warning(problem)
