"""Runs the worst micro-batch before the first rollout, so that a run that cannot fit learns so at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from megarl.batching.batch import Batch
from megarl.samples import Rollout, Sample, SampleIndex, SampleInfo
from megarl.workers.actor import Actor
from megarl.workers.learner import Learner


def try_worst_micro_batch(actor: Actor, learners: Sequence[Learner], longest: int, most: int | None) -> int:
    """Each learner runs forward and backward on the fullest micro-batch that `actor` could pack.

    `longest` is the length of the longest sample, and `most` bounds the tokens of an update, if anything
    does. It changes no weight, optimizer state or random state, but may lower the actor's budget or raise
    `OutOfMemory` as an update would. Returns the tokens that did fit. All ranks call this together.
    """
    device = actor.mesh.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for learner in learners:
            learner.mesh.claim_device()
            learner.optimizer.allocate_state()
        while True:
            budget = actor.budget.tokens
            batch = _worst_batch(actor, longest, min(budget, most or budget))
            for learner in learners:
                learner.try_update(batch)
            # Else the pieces that did fit may have been smaller than the new budget allows.
            if actor.budget.tokens == budget:
                return max(micro.trees.size for micro in batch.updates[0].micro_batches)


def _worst_batch(actor: Actor, longest: int, tokens: int) -> Batch:
    """Every position is trained and no prefix is shared. Its micro-batches fill the pipeline."""
    layout, vocab = actor.mesh.layout, actor.source.architecture.vocab
    together = math.ceil(tokens / longest)
    length = longest if together == 1 else tokens // together
    in_flight = layout.pp * min(layout.vpp, 2)
    infos = [
        SampleInfo(number, number, length, shared=0, trained=length, reward=0.0, file="", row=number)
        for number in range(layout.dp * in_flight * together)
    ]
    return actor.pack_as_one_update(Rollout(SampleIndex(infos), (), _RandomSamples(vocab), temperature=1.0))


@dataclass(frozen=True)
class _RandomSamples:
    """Makes up each sample when it is read."""

    vocab: int

    def read(self, infos: Sequence[SampleInfo]) -> list[Sample]:
        samples = []
        for info in infos:
            ids = np.random.default_rng(info.row).integers(self.vocab, size=info.length + 1)
            samples.append(Sample(info.group_id, info.episode_id, 0, ids[:-1], ids[1:]))
        return samples
