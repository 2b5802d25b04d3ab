"""This rank's share of a rollout, packed and on the device, ready for any number of passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megarl.batching.forest import Forest, Partition, build_forest, to_device
from megarl.batching.plan import Limits, plan_updates
from megarl.samples import IGNORED, Sample, SampleIndex, SampleInfo


@dataclass(frozen=True)
class MicroBatch:
    forest: Forest
    rows: Tensor  # [trained here] the forest's tokens whose next token is trained
    labels: Tensor  # [trained here]
    slots: Tensor  # [trained here] their places in the batch's per-token tensors


@dataclass(frozen=True)
class Update:
    """One optimizer step."""

    micro_batches: tuple[MicroBatch, ...]
    trained: int  # tokens on all ranks: the denominator of the loss


@dataclass(frozen=True)
class Batch:
    """Per-token tensors here and in the workers are [trained]: this DP rank's trained tokens, in order."""

    index: SampleIndex  # all ranks' samples
    updates: tuple[Update, ...]
    episode: Tensor  # [trained] numbered as in the index
    rollout_logprobs: Tensor  # [trained]
    temperature: float  # at which the tokens were sampled

    @property
    def computed(self) -> int:
        """Tokens that one pass computes on this DP rank."""
        return sum(micro.forest.size for update in self.updates for micro in update.micro_batches)


def build_batch(
    index: SampleIndex,
    read: Callable[[Sequence[SampleInfo]], list[Sample]],
    temperature: float,
    limits: Limits,
    dp_rank: int,
    partition: Partition,
    device: torch.device,
) -> Batch:
    """Reads only the samples that the plan gives this DP rank."""
    own: list[int] = []
    updates, filled = [], 0
    logprobs = [np.empty(0, np.float32)]
    for planned in plan_updates(index, limits, dp_rank):
        micro_batches = []
        for numbers in planned.micro_batches:
            samples = read([index.infos[number] for number in numbers])
            micro_batches.append(_pack(samples, filled, limits.share_prefixes, partition, device))
            logprobs += [sample.rollout_logprobs[sample.labels != IGNORED] for sample in samples]
            filled += int(index.trained[numbers].sum())
            own += numbers
        updates.append(Update(tuple(micro_batches), int(index.trained[planned.samples].sum())))
    return Batch(
        index=index,
        updates=tuple(updates),
        episode=to_device(np.repeat(index.episode[own], index.trained[own]), device),
        rollout_logprobs=torch.tensor(np.concatenate(logprobs), device=device),
        temperature=temperature,
    )


def _pack(
    samples: list[Sample], first_slot: int, share: bool, partition: Partition, device: torch.device
) -> MicroBatch:
    forest, places = build_forest([sample.input_ids for sample in samples], share, partition, device)
    none = np.empty(0, np.int64)
    labels = np.concatenate([none, *(sample.labels for sample in samples)])
    trained = labels != IGNORED
    rows = np.concatenate([none, *places])[trained]
    here = np.flatnonzero(rows >= 0)
    return MicroBatch(
        forest,
        rows=to_device(rows[here], device),
        labels=to_device(labels[trained][here], device),
        slots=to_device(first_slot + here, device),
    )
