"""This rank's share of a rollout, packed and on the device, ready for any number of passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from megarl.batching.forest import Forest, Partition, build_forest, to_device
from megarl.batching.plan import Limits, Work, plan_updates
from megarl.distributed import Mesh
from megarl.samples import IGNORED, Sample, SampleIndex, SampleInfo

T = TypeVar("T")

# A pack that is faster flat may pass the token budget by this share.
_LEEWAY = 0.05


@dataclass(frozen=True)
class MicroBatch:
    forest: Forest
    rows: Tensor  # [trained here] the forest's tokens whose next token is trained
    labels: Tensor  # [trained here]
    slots: Tensor  # [trained here] their places in the batch's per-token tensors
    span: slice  # the slots of all CP ranks together


@dataclass(frozen=True)
class Update:
    """One optimizer step."""

    micro_batches: tuple[MicroBatch, ...]
    samples: range  # in the index, on all ranks


@dataclass(frozen=True)
class Batch:
    """Per-token tensors here and in the workers are [trained]: this DP rank's trained tokens, in order."""

    index: SampleIndex  # all ranks' samples
    skipped: np.ndarray  # [episodes] true for those that no rank computes
    updates: tuple[Update, ...]
    episode: Tensor  # [trained] numbered as in the index
    episode_offsets: Tensor  # [episodes here + 1] where each begins
    turn: Tensor  # [trained] counts up through this rank's turns
    rewards: Tensor  # [trained]
    rollout_logprobs: Tensor  # [trained]
    temperature: float  # at which the tokens were sampled
    mesh: Mesh

    @property
    def trained(self) -> int:
        """Trained tokens on all ranks."""
        return int(self.index.trained[~self.skipped[self.index.episode]].sum())

    def gather(self, value: T) -> list[T]:
        """One value for each DP rank, from its last pipeline stage. All ranks call this together."""
        at, last = self.mesh.at, self.mesh.layout.pp - 1
        return [
            each
            for part in self.mesh.gather([value] * (at.tp == at.cp == 0 and at.pp == last))
            for each in part
        ]


def build_batch(
    index: SampleIndex,
    read: Callable[[Sequence[SampleInfo]], list[Sample]],
    temperature: float,
    limits: Limits,
    mesh: Mesh,
    skipped: np.ndarray | None = None,
) -> Batch:
    """Reads only the samples that the plan gives this DP rank."""
    layout, device = mesh.layout, mesh.device
    partition = Partition(layout.cp, mesh.at.cp, layout.tp if layout.sequence else 1)
    limits = limits.suited_to(index)
    own: list[int] = []
    updates, filled, columns = [], 0, [np.empty((3, 0), np.float32)]
    for planned in plan_updates(index, limits, mesh.at.dp, skipped):
        micro_batches = []
        for numbers in planned.micro_batches:
            samples = read([index.infos[number] for number in numbers])
            micro_batches.append(_pack(samples, filled, limits, partition, device))
            columns += map(_trained_columns, samples)
            filled = micro_batches[-1].span.stop
            own += numbers
        updates.append(Update(tuple(micro_batches), planned.samples))
    rewards, logprobs, opens_turn = torch.tensor(np.concatenate(columns, 1), device=device)
    episode = np.repeat(index.episode[own], index.trained[own])
    return Batch(
        index=index,
        skipped=np.zeros(len(index.returns), bool) if skipped is None else skipped,
        updates=tuple(updates),
        episode=to_device(episode, device),
        episode_offsets=to_device(np.append(np.flatnonzero(np.diff(episode, prepend=-1)), filled), device),
        turn=opens_turn.long().cumsum(0),
        rewards=rewards,
        rollout_logprobs=logprobs,
        temperature=temperature,
        mesh=mesh,
    )


def _trained_columns(sample: Sample) -> np.ndarray:
    """[3, trained] A turn is a run of trained positions: samples merge turns only across an observation."""
    trained = sample.labels != IGNORED
    opens_turn = np.diff(trained.astype(np.float32), prepend=np.float32(0))
    return np.stack([sample.rewards, sample.rollout_logprobs, opens_turn]).compress(trained, 1)


def _pack(
    samples: list[Sample], first_slot: int, limits: Limits, partition: Partition, device: torch.device
) -> MicroBatch:
    sequences = [sample.input_ids for sample in samples]
    forest, places = build_forest(sequences, limits.share_prefixes, partition, device)
    flat = Work.of(np.array(list(map(len, sequences))))
    fits_flat = flat.tokens <= (1 + _LEEWAY) * limits.micro_batch_tokens
    if forest.branched and fits_flat and not limits.sharing_pays(Work(forest.size, forest.pairs), flat):
        forest, places = build_forest(sequences, False, partition, device)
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
        span=slice(first_slot, first_slot + len(rows)),
    )
