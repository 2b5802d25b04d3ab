"""This rank's share of a rollout, packed into micro-batches on the device for any number of passes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from megarl.batching.plan import PackSize, PlanLimits, plan_updates
from megarl.batching.prefix_trees import ColumnEntries, Partition, PrefixTrees, build_prefix_trees, to_device
from megarl.columns import REWARDS, ROLLOUT_LOGPROBS, SAMPLING_SUPPORT, Alignment, Column, flatten_ragged
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.images import Image, ImageLayout, PromptImages
from megarl.kernels.types import RaggedTensor
from megarl.samples import IGNORED, Integers, Rollout, Sample, SampleIndex

T = TypeVar("T")

# A micro-batch that is faster without prefix sharing may exceed the token budget by this fraction.
_BUDGET_SLACK = 0.05


@dataclass
class TokenBudget:
    """The token limit of a micro-batch. Running out of memory lowers it, for all batches that share it."""

    tokens: int
    has_fallen: bool = False

    def lower(self, tokens: int) -> None:
        if tokens < self.tokens:
            self.tokens, self.has_fallen = tokens, True


@dataclass(frozen=True)
class PackedSample:
    """The location of one sample in its micro-batch's prefix trees. It stays on the host."""

    places: Integers  # [tokens] indices into this rank's packed tokens; -1 for another CP rank's token
    trained: np.ndarray  # [tokens] true where the next token is trained


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass on this rank. [trained here] counts this CP rank's trained tokens."""

    trees: PrefixTrees
    rows: Tensor  # [trained here] indices of the tokens in `trees` whose next token is trained
    labels: Tensor  # [trained here]
    slots: Tensor  # [trained here] their indices in the batch's per-token tensors
    span: slice  # the slots of all CP ranks together
    ragged: Mapping[str, RaggedTensor]  # [trained here] the samples' ragged columns, by name
    samples: tuple[PackedSample, ...]

    @property
    def support(self) -> RaggedTensor | None:
        """Each label's sampling support, or None if all were sampled from the whole vocabulary."""
        support = self.ragged.get(SAMPLING_SUPPORT.name)
        return support if support and support.longest else None


@dataclass(frozen=True)
class Update:
    """The micro-batches of one optimizer step."""

    micro_batches: tuple[MicroBatch, ...]
    samples: range  # the step's samples on all ranks, as positions in the `SampleIndex`


@dataclass(frozen=True)
class Batch:
    """This DP rank's share of a rollout, planned into optimizer steps and packed on the device.

    Per-token tensors here and in the workers are [trained]: this DP rank's trained tokens, in order.
    """

    rollout: Rollout
    skipped: np.ndarray  # [episodes] true for the episodes that no rank computes
    updates: tuple[Update, ...]
    episode: Tensor  # [trained] each token's episode, numbered as in `index`
    episode_offsets: Tensor  # [episodes here + 1] each episode's first token
    turn: Tensor  # [trained] each token's turn, numbered consecutively on this rank
    columns: Mapping[str, Tensor]  # [trained, ...] the samples' fixed-shape columns on trained positions
    labels: Tensor  # [trained]
    episode_on_host: Integers  # as `episode`
    whole_groups: bool  # no group is divided among DP ranks
    mesh: Mesh
    packed_for: int  # the token budget under which `updates` were packed
    budget: TokenBudget  # the current budget, which may have been lowered since

    @property
    def index(self) -> SampleIndex:
        """The metadata of all ranks' samples."""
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
        """The number of trained tokens on all ranks."""
        return int(self.index.trained[~self.skipped[self.index.episode]].sum())

    @cached_property
    def ragged_widths(self) -> dict[str, int]:
        """The longest list of each ragged column."""
        micro_batches = [micro for update in self.updates for micro in update.micro_batches]
        return {
            name: max(micro.ragged[name].longest for micro in micro_batches)
            for name in micro_batches[0].ragged
        }

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Combines one value for each DP rank, from its last pipeline stage. All ranks call this together."""
        at = self.mesh.at
        contributes = at.tp == at.cp == 0 and at.pp == self.mesh.layout.pp - 1
        result = self.mesh.reduce(value if contributes else None, combine)
        assert result is not None
        return result


def build_batch(
    rollout: Rollout,
    limits: PlanLimits,
    mesh: Mesh,
    skipped: np.ndarray | None = None,
    entries: ColumnEntries | None = None,
    budget: TokenBudget | None = None,
    image_layout: ImageLayout | None = None,
) -> Batch:
    """Plans the rollout's optimizer steps, then reads and packs only this DP rank's samples."""
    index, layout, device = rollout.index, mesh.layout, mesh.device
    partition = Partition(layout.cp, mesh.at.cp, layout.tp if layout.sequence else 1)
    limits = limits.suited_to(index)
    sample_numbers: list[int] = []
    samples: list[Sample] = []
    updates, filled = [], 0
    in_memory: dict[int, Image] = {}  # because the batch may outlive the step's files
    images = PromptImages(image_layout, in_memory) if image_layout and index.image_tokens.any() else None
    if index.image_tokens.any() and not images:
        raise UserError("the samples have images, which this model does not take")
    for planned in plan_updates(index, limits, mesh.at.dp, skipped):
        micro_batches = []
        for members in planned.micro_batches:
            packed = rollout.samples.read([index.infos[number] for number in members])
            for image in (placed.image for sample in packed for placed in sample.images):
                if image.id not in in_memory:
                    in_memory[image.id] = image.in_memory()
            micro = _pack(packed, rollout.columns, filled, limits, partition, device, entries, images)
            micro_batches.append(micro)
            filled = micro.span.stop
            sample_numbers += members
            samples += packed
        updates.append(Update(tuple(micro_batches), planned.samples))
    episode = np.repeat(index.episode[sample_numbers], index.trained[sample_numbers])
    episode_starts = np.flatnonzero(np.diff(episode, prepend=-1))
    return Batch(
        rollout=rollout,
        skipped=np.zeros(len(index.returns), bool) if skipped is None else skipped,
        updates=tuple(updates),
        episode=to_device(episode, device),
        episode_offsets=to_device(np.append(episode_starts, filled), device),
        turn=to_device(_number_turns(samples), device),
        columns={
            column.name: torch.tensor(_concatenate(column, samples), device=device)
            for column in rollout.columns
            if column.on is Alignment.TRAINED and not column.ragged
        },
        labels=to_device(
            np.concatenate([np.empty(0, np.int64), *(s.labels[s.trained] for s in samples)]), device
        ),
        episode_on_host=episode,
        whole_groups=limits.whole_groups,
        mesh=mesh,
        packed_for=limits.micro_batch_tokens,
        budget=budget or TokenBudget(limits.micro_batch_tokens),
    )


def _concatenate(column: Column, samples: Sequence[Sample]) -> np.ndarray:
    return np.concatenate([column.zeros(0), *(sample.columns[column] for sample in samples)])


def _select_ragged(
    column: Column, samples: Sequence[Sample], chosen: Integers, device: torch.device
) -> RaggedTensor:
    """The column's lists at `chosen`, which indexes the samples' concatenated trained positions."""
    lists = _concatenate(column, samples)
    items, offsets = flatten_ragged(lists[chosen], column.dtype)
    items = items if len(items) else np.zeros(1, column.dtype)  # padding repeats the last item
    bounds, sizes = to_device(offsets, device), set(map(len, lists))  # the sizes are equal on all CP ranks
    items_here, longest = torch.tensor(items, device=device), max(sizes, default=0)
    return RaggedTensor(items_here, bounds[:-1], bounds[1:], longest, has_empty=0 in sizes)


def _number_turns(samples: Sequence[Sample]) -> Integers:
    """[trained] Turn numbers. Each run of trained positions is one turn, as observations lie between."""
    opens_turn = [np.diff(sample.trained, prepend=False)[sample.trained] for sample in samples]
    return np.concatenate([np.empty(0, bool), *opens_turn]).cumsum()


def _pack(
    samples: Sequence[Sample],
    columns: Sequence[Column],
    first_slot: int,
    limits: PlanLimits,
    partition: Partition,
    device: torch.device,
    entries: ColumnEntries | None,
    images: PromptImages | None,
) -> MicroBatch:
    sequences = [sample.ids_with_images for sample in samples]
    inputs = [column for column in columns if column.on is Alignment.INPUT]
    values = {column: [sample.columns[column] for sample in samples] for column in inputs}
    build = partial(build_prefix_trees, inputs=values, entries=entries, images=images)
    trees, places = build(sequences, limits.share_prefixes, partition, device)
    flat = PackSize.of(np.array(list(map(len, sequences))))
    fits_flat = flat.tokens <= (1 + _BUDGET_SLACK) * limits.micro_batch_tokens
    if trees.branched and fits_flat and not limits.sharing_pays(PackSize(trees.size, trees.pairs), flat):
        trees, places = build(sequences, False, partition, device)
    empty = np.empty(0, np.int64)
    labels = np.concatenate([empty, *(sample.labels for sample in samples)])
    trained = labels != IGNORED
    rows = np.concatenate([empty, *places])[trained]
    local = np.flatnonzero(rows >= 0)
    return MicroBatch(
        trees,
        rows=to_device(rows[local], device),
        labels=to_device(labels[trained][local], device),
        slots=to_device(first_slot + local, device),
        span=slice(first_slot, first_slot + len(rows)),
        ragged={
            column.name: _select_ragged(column, samples, local, device) for column in columns if column.ragged
        },
        samples=tuple(PackedSample(at, sample.trained) for at, sample in zip(places, samples, strict=True)),
    )
