"""Runs a model's vision tower outside the pipeline, with its work spread over the training ranks.

- Before a pass, each distinct image is encoded by one rank, which sends the features to the ranks that use
  them. A frozen tower's features then serve all models and all passes over the rollout.
- A tower that learns is whole on every rank. A pass collects the gradients of the features. Afterwards one
  rank for each image sums them, encodes the image again and backpropagates, so that only one image's
  activations exist at a time.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch
from megarl.batching.images import ImageSpan, PackedImages
from megarl.distributed.ranks import Mesh
from megarl.images import Image
from megarl.models.features import PlacedFeatures
from megarl.models.gpt import Stage
from megarl.models.vision import Encoder, Tower, Vision


@dataclass(frozen=True)
class _Task:
    """The work on one image. Sets of ranks are bit masks, which keeps the exchanged metadata small."""

    name: str
    tokens: int
    readers: int  # the ranks that have the image's file
    users: int  # the ranks that need its features, or have a gradient for them
    owner: int = -1  # the rank that runs the tower


@dataclass(frozen=True)
class _Gradient:
    """The gradient of one level of a micro-batch's features, on the host."""

    spans: Sequence[ImageSpan]
    level: int
    values: Tensor  # [the spans' tokens, hidden]


class TowerWork:
    """One model's use of its vision tower. All ranks call `encode` and `backpropagate` together."""

    def __init__(
        self,
        vision: Vision,
        tower: Tower | None,
        stages: Sequence[Stage],
        dtype: torch.dtype,
        mesh: Mesh,
    ) -> None:
        """`tower` is among the model's parameters. Without one, the checkpoint's frozen tower is used."""
        self._vision, self._tower, self._dtype, self._mesh = vision, tower, dtype, mesh
        self.encoder = Encoder(lambda: tower, mesh.device) if tower else vision.frozen(dtype, mesh.device)
        self._hidden = stages[0].architecture.hidden
        self._applies_features = any(stage.feature_levels.start < vision.levels for stage in stages)
        self._revision = 0
        self._features: Mapping[str, Tensor] = {}  # for the running pass
        self._gradients: list[_Gradient] = []

    def encode(self, batch: Batch, micro_batches: Sequence[MicroBatch], revision: int) -> None:
        """Gets the features that this rank needs for a pass over `micro_batches`, unless it has them."""
        if self._tower and revision != self._revision:
            self.encoder.clear()
        self._revision, self._features = revision, {}
        if not batch.index.image_tokens.any():
            return
        self._features = held = self.encoder.by_rollout.setdefault(batch.index, {})
        packs = [micro.trees.images for micro in micro_batches if micro.trees.images]
        needed = {span.image.name for packed in packs for span in self._own_spans(packed)}
        images = _images_of(micro_batches)
        if not (tasks := self._gather_tasks(images, needed - held.keys())):
            return
        known = {task.name: held.get(task.name, self.encoder.cached(task.name)) for task in tasks}
        ready = {name: features for name, features in known.items() if features is not None}
        holders = self._mesh.reduce(dict.fromkeys(ready, self._mesh.rank), operator.or_) or {}
        with self.encoder.encoding() as features_of:
            for own, others in self._rounds(tasks, holders):
                sends = []
                if own:
                    features = ready[own.name] if own.name in ready else features_of(images[own.name])
                    if self._is_user(own):
                        held[own.name] = features
                    on_device = features.to(self._mesh.device)
                    sends = [(on_device, rank) for rank in _ranks(own.users) if rank != own.owner]
                receives = [(self._empty(task, self._dtype), task.owner) for task in others]
                self._exchange(sends, receives)
                held |= {task.name: tensor.cpu() for task, (tensor, _) in zip(others, receives, strict=True)}

    def place(self, packed: PackedImages, levels: range) -> PlacedFeatures:
        """The `StageImages` of a pass, after `encode`."""
        spans, mesh = self._own_spans(packed), self._mesh
        applied = [level for level in levels if level < self._vision.levels]
        placed = PlacedFeatures.of(self._vision, packed, spans, self._features, applied, mesh.device)
        # Without sequence parallelism, all TP ranks have the same tokens and get the same gradient.
        if self._tower and torch.is_grad_enabled() and (mesh.layout.sequence or mesh.at.tp == 0):
            for level, features in placed.by_level.items():
                features.requires_grad_().register_hook(partial(self._note_gradient, spans, level))
        return placed

    def forget_gradients(self) -> None:
        self._gradients = []

    def backpropagate(self, batch: Batch, micro_batches: Sequence[MicroBatch]) -> None:
        """After a backward pass, sets a learning tower's gradient to its sum over all ranks."""
        if not (self._tower and batch.index.image_tokens.any()):
            return
        images, gradients, device = _images_of(micro_batches), self._take_gradients(), self._mesh.device
        parameters: list[Any] = list(self._tower.parameters())
        for own, others in self._rounds(self._gather_tasks(images, gradients), {}):
            sends = [(gradients.pop(task.name).to(device), task.owner) for task in others]
            senders = [rank for rank in _ranks(own.users) if rank != own.owner] if own else []
            receives = [(self._empty(own, torch.float32), rank) for rank in senders if own]
            self._exchange(sends, receives)
            if own:
                parts = [tensor for tensor, _ in receives]
                parts += [gradients.pop(own.name).to(device)] if self._is_user(own) else []
                total = sum(parts[1:], parts[0]).to(self._dtype)
                # Not `backward`, whose hooks would tell Megatron's DDP of gradients that it has reduced.
                slopes = torch.autograd.grad(self._tower(images[own.name]), parameters, total)
                for parameter, slope in zip(parameters, slopes, strict=True):
                    parameter.main_grad += slope
        group = self._mesh.device_group
        for work in [dist.all_reduce(each.main_grad, group=group, async_op=True) for each in parameters]:
            work.wait()

    def _own_spans(self, packed: PackedImages) -> list[ImageSpan]:
        """The images' tokens in this rank's residual stream, which sequence parallelism divides."""
        mesh, spans = self._mesh, []
        size = packed.tokens // mesh.layout.tp if mesh.layout.sequence else packed.tokens
        first = size * mesh.at.tp if mesh.layout.sequence else 0
        for span in packed.spans if self._applies_features else ():
            if (is_own := (first <= span.tokens) & (span.tokens < first + size)).any():
                spans.append(ImageSpan(span.image, span.tokens[is_own] - first, span.rows[is_own]))
        return spans

    def _note_gradient(self, spans: Sequence[ImageSpan], level: int, gradient: Tensor) -> None:
        self._gradients.append(_Gradient(spans, level, gradient.to("cpu", non_blocking=True)))

    def _take_gradients(self) -> dict[str, Tensor]:
        """This rank's part of the gradient of each image's features, in fp32 on the host."""
        if self._mesh.device.type == "cuda":
            torch.cuda.synchronize()  # the copies to the host are asynchronous
        sums: dict[str, Tensor] = {}
        for gradient in self._gradients:
            parts = gradient.values.split([len(span.rows) for span in gradient.spans])
            for span, part in zip(gradient.spans, parts, strict=True):
                if (name := span.image.name) not in sums:
                    tokens = self._vision.tokens(span.image)
                    sums[name] = torch.zeros(tokens, self._vision.levels, self._hidden)
                sums[name][:, gradient.level].index_add_(0, torch.from_numpy(span.rows), part.float())
        self.forget_gradients()
        return sums

    def _gather_tasks(self, images: Mapping[str, Image], used: Collection[str]) -> list[_Task]:
        """A task for each image that any rank uses, the largest first. It is the same on all ranks."""
        bit, count = 1 << self._mesh.rank, self._vision.tokens
        own = {name: _Task(name, count(image), bit, bit * (name in used)) for name, image in images.items()}
        tasks = (self._mesh.reduce(own, _merged) or {}).values()
        return sorted((task for task in tasks if task.users), key=lambda task: (-task.tokens, task.name))

    def _rounds(
        self, tasks: Sequence[_Task], holders: Mapping[str, int]
    ) -> Iterator[tuple[_Task | None, list[_Task]]]:
        """Gives each task an owner. Yields this rank's task in each round, and the others that it uses.

        The owner is the rank that holds the features already, or else the reader with the least work so far.
        """
        work, counts, readers = defaultdict[int, float](float), Counter[int](), cache(_ranks)
        rounds = defaultdict(list)
        for task in tasks:
            if (owner := holders.get(task.name)) is None:
                owner = min(readers(task.readers), key=work.__getitem__)
                work[owner] += self._vision.products(task.tokens)
            if owner == self._mesh.rank or self._is_user(task):
                rounds[counts[owner]].append(replace(task, owner=owner))
            counts[owner] += 1
        for _, members in sorted(rounds.items()):
            own = next((task for task in members if task.owner == self._mesh.rank), None)
            yield own, [task for task in members if task is not own]

    def _is_user(self, task: _Task) -> bool:
        return bool(task.users >> self._mesh.rank & 1)

    def _empty(self, task: _Task, dtype: torch.dtype) -> Tensor:
        shape = task.tokens, self._vision.levels, self._hidden
        return torch.empty(shape, dtype=dtype, device=self._mesh.device)

    def _exchange(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> None:
        group = self._mesh.device_group
        operations = [dist.P2POp(dist.isend, tensor, rank, group) for tensor, rank in sends]
        operations += [dist.P2POp(dist.irecv, tensor, rank, group) for tensor, rank in receives]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()


def _images_of(micro_batches: Sequence[MicroBatch]) -> dict[str, Image]:
    packs = (micro.trees.images for micro in micro_batches if micro.trees.images)
    return {span.image.name: span.image for packed in packs for span in packed.spans}


def _merged(first: dict[str, _Task], second: dict[str, _Task]) -> dict[str, _Task]:
    for name, task in second.items():
        other = first.get(name, task)
        first[name] = replace(task, readers=task.readers | other.readers, users=task.users | other.users)
    return first


def _ranks(mask: int) -> list[int]:
    return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]
