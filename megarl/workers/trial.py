"""Runs the worst-case micro-batch before the first rollout, so that a run that cannot fit fails early."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from megarl.batching.batch import Batch
from megarl.samples import Rollout, Sample, SampleIndex, SampleInfo
from megarl.workers.learner import Learner
from megarl.workers.trainee import Trainee


def try_worst_micro_batch(actor: Trainee, learners: Sequence[Learner], longest: int, most: int | None) -> int:
    """Runs each learner forward and backward on the fullest micro-batch that `actor` could pack.

    `longest` is the length of the longest sample, and `most` is any upper bound on the tokens of an update.
    No weight, optimizer state or random state changes, but this may lower the actor's budget or raise
    `OutOfMemory`, as an update would. Returns the tokens that fitted. All ranks call this together.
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
            # If the budget was lowered, try again: the split pieces may have been smaller than it allows.
            if actor.budget.tokens == budget:
                return max(micro.trees.size for micro in batch.updates[0].micro_batches)


def _worst_batch(actor: Trainee, longest: int, tokens: int) -> Batch:
    """A batch that fills the pipeline, in which every position is trained and no prefix is shared."""
    layout, vocab = actor.mesh.layout, actor.source.architecture.vocab
    per_micro_batch = math.ceil(tokens / longest)
    length = longest if per_micro_batch == 1 else tokens // per_micro_batch
    in_flight = layout.pp * min(layout.vpp, 2)
    infos = [
        SampleInfo(number, number, length, shared=0, trained=length, reward=0.0, file="", row=number)
        for number in range(layout.dp * in_flight * per_micro_batch)
    ]
    rollout = Rollout(SampleIndex(infos), (), _RandomSamples(vocab), temperature=1.0)
    return actor.packer.pack(rollout, skipped=None, prompts_per_update=None)


@dataclass(frozen=True)
class _RandomSamples:
    """A stand-in for the sample store, which generates random tokens for each sample that is read."""

    vocab: int

    def read(self, infos: Sequence[SampleInfo]) -> list[Sample]:
        samples = []
        for info in infos:
            ids = np.random.default_rng(info.row).integers(self.vocab, size=info.length + 1)
            samples.append(Sample(info.group_id, info.episode_id, 0, ids[:-1], ids[1:]))
        return samples
