"""This rank's share of a rollout, packed and on the device, ready for any number of passes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from megarl.batching.plan import PlanLimits, Work, plan_updates
from megarl.batching.prefix_trees import Entries, Partition, PrefixTrees, build_prefix_trees, to_device
from megarl.columns import REWARDS, ROLLOUT_LOGPROBS, SAMPLING_SUPPORT, Alignment, Column, flatten_ragged
from megarl.distributed.ranks import Mesh
from megarl.kernels.types import RaggedTensor
from megarl.samples import IGNORED, Integers, Rollout, Sample, SampleIndex

T = TypeVar("T")

# A pack that is faster flat may pass the token budget by this share.
_LEEWAY = 0.05


@dataclass
class TokenBudget:
    """The most tokens in a micro-batch. It falls when memory runs out, for all batches that share it."""

    tokens: int
    has_fallen: bool = False

    def lower(self, tokens: int) -> None:
        if tokens < self.tokens:
            self.tokens, self.has_fallen = tokens, True


@dataclass(frozen=True)
class PackedSample:
    """Where a sample lies in a forest. It stays on the host."""

    places: Integers  # [tokens] among this rank's tokens of the forest; -1 for another CP rank's
    trained: np.ndarray  # [tokens] true where the next token is trained


@dataclass(frozen=True)
class MicroBatch:
    trees: PrefixTrees
    rows: Tensor  # [trained here] the forest's tokens whose next token is trained
    labels: Tensor  # [trained here]
    slots: Tensor  # [trained here] their places in the batch's per-token tensors
    span: slice  # the slots of all CP ranks together
    ragged: Mapping[str, RaggedTensor]  # [trained here] the samples' ragged columns, by name
    samples: tuple[PackedSample, ...]

    @property
    def kept(self) -> RaggedTensor | None:
        """The ids that each label was drawn from, unless that was the whole vocabulary."""
        return self.ragged.get(SAMPLING_SUPPORT.name)


@dataclass(frozen=True)
class Update:
    """One optimizer step."""

    micro_batches: tuple[MicroBatch, ...]
    samples: range  # in the index, on all ranks


@dataclass(frozen=True)
class Batch:
    """Per-token tensors here and in the workers are [trained]: this DP rank's trained tokens, in order."""

    rollout: Rollout
    skipped: np.ndarray  # [episodes] true for those that no rank computes
    updates: tuple[Update, ...]
    episode: Tensor  # [trained] numbered as in the index
    episode_offsets: Tensor  # [episodes here + 1] where each begins
    turn: Tensor  # [trained] counts up through this rank's turns
    columns: Mapping[str, Tensor]  # [trained, ...] the samples' columns of fixed shape on trained positions
    mesh: Mesh
    packed_for: int  # the budget under which `updates` were packed
    budget: TokenBudget  # the one that a pass must keep now

    @property
    def index(self) -> SampleIndex:
        """All ranks' samples."""
        return self.rollout.index

    @property
    def temperature(self) -> float:
        return self.rollout.temperature

    @property
    def rewards(self) -> Tensor:
        return self.columns[REWARDS.name]

    @property
    def rollout_logprobs(self) -> Tensor:
        return self.columns[ROLLOUT_LOGPROBS.name]

    @property
    def trained(self) -> int:
        """Trained tokens on all ranks."""
        return int(self.index.trained[~self.skipped[self.index.episode]].sum())

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Combines one value for each DP rank, from its last pipeline stage. All ranks call this together."""
        at = self.mesh.at
        speaks_for_dp_rank = at.tp == at.cp == 0 and at.pp == self.mesh.layout.pp - 1
        result = self.mesh.reduce(value if speaks_for_dp_rank else None, combine)
        assert result is not None
        return result


def build_batch(
    rollout: Rollout,
    limits: PlanLimits,
    mesh: Mesh,
    skipped: np.ndarray | None = None,
    entries: Entries | None = None,
    budget: TokenBudget | None = None,
) -> Batch:
    """Reads only the samples that the plan gives this DP rank."""
    index, layout, device = rollout.index, mesh.layout, mesh.device
    partition = Partition(layout.cp, mesh.at.cp, layout.tp if layout.sequence else 1)
    limits = limits.suited_to(index)
    numbers: list[int] = []  # of this rank's samples
    samples: list[Sample] = []
    updates, filled = [], 0
    for planned in plan_updates(index, limits, mesh.at.dp, skipped):
        micro_batches = []
        for members in planned.micro_batches:
            packed = rollout.samples.read([index.infos[number] for number in members])
            micro_batches.append(_pack(packed, rollout.columns, filled, limits, partition, device, entries))
            filled = micro_batches[-1].span.stop
            numbers += members
            samples += packed
        updates.append(Update(tuple(micro_batches), planned.samples))
    episode = np.repeat(index.episode[numbers], index.trained[numbers])
    episode_starts = np.flatnonzero(np.diff(episode, prepend=-1))
    return Batch(
        rollout=rollout,
        skipped=np.zeros(len(index.returns), bool) if skipped is None else skipped,
        updates=tuple(updates),
        episode=to_device(episode, device),
        episode_offsets=to_device(np.append(episode_starts, filled), device),
        turn=to_device(_number_turns(samples), device),
        columns={
            column.name: _concatenate(column, samples, device)
            for column in rollout.columns
            if column.on is Alignment.TRAINED and not column.ragged
        },
        mesh=mesh,
        packed_for=limits.micro_batch_tokens,
        budget=budget or TokenBudget(limits.micro_batch_tokens),
    )


def _concatenate(column: Column, samples: Sequence[Sample], device: torch.device) -> Tensor:
    values = np.concatenate([column.zeros(0), *(sample.columns[column] for sample in samples)])
    return torch.tensor(values, device=device)


def _select_ragged(
    column: Column, samples: Sequence[Sample], chosen: Integers, device: torch.device
) -> RaggedTensor:
    """`chosen` counts through the samples' trained positions."""
    lists = np.concatenate([column.zeros(0), *(sample.columns[column] for sample in samples)])
    items, offsets = flatten_ragged(lists[chosen], column.dtype)
    bounds, longest = to_device(offsets, device), int(np.diff(offsets).max(initial=0))
    return RaggedTensor(torch.tensor(items, device=device), bounds[:-1], bounds[1:], longest)


def _number_turns(samples: Sequence[Sample]) -> Integers:
    """[trained] A turn is a run of trained positions: samples merge turns only across an observation."""
    opens_turn = [np.diff(sample.trained, prepend=False)[sample.trained] for sample in samples]
    return np.concatenate([np.empty(0, bool), *opens_turn]).cumsum()


def _pack(
    samples: Sequence[Sample],
    columns: Sequence[Column],
    first_slot: int,
    limits: PlanLimits,
    partition: Partition,
    device: torch.device,
    entries: Entries | None,
) -> MicroBatch:
    sequences = [sample.input_ids for sample in samples]
    inputs = [column for column in columns if column.on is Alignment.INPUT]
    values = {column: [sample.columns[column] for sample in samples] for column in inputs}
    trees, places = build_prefix_trees(sequences, limits.share_prefixes, partition, device, values, entries)
    flat = Work.of(np.array(list(map(len, sequences))))
    fits_flat = flat.tokens <= (1 + _LEEWAY) * limits.micro_batch_tokens
    if trees.branched and fits_flat and not limits.sharing_pays(Work(trees.size, trees.pairs), flat):
        trees, places = build_prefix_trees(sequences, False, partition, device, values, entries)
    none = np.empty(0, np.int64)
    labels = np.concatenate([none, *(sample.labels for sample in samples)])
    trained = labels != IGNORED
    rows = np.concatenate([none, *places])[trained]
    here = np.flatnonzero(rows >= 0)
    return MicroBatch(
        trees,
        rows=to_device(rows[here], device),
        labels=to_device(labels[trained][here], device),
        slots=to_device(first_slot + here, device),
        span=slice(first_slot, first_slot + len(rows)),
        ragged={
            column.name: _select_ragged(column, samples, here, device) for column in columns if column.ragged
        },
        samples=tuple(PackedSample(own, sample.trained) for own, sample in zip(places, samples, strict=True)),
    )
