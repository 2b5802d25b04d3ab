"""Evaluates an objective on a model's outputs, however the layout has divided the tokens.

- A loss of single tokens is evaluated on each chunk, while the chunk's logits exist.
- A loss of turns, episodes or groups is evaluated on the outputs of a whole micro-batch, from all CP ranks.
  The backward pass then uses a linear loss with the same gradient.
- If a micro-batch holds only part of an episode or group, a forward pass first gives the update's outputs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch
from megarl.columns import SAMPLER_LOGPROBS, SAMPLER_TOKENS, SAMPLER_TOP, SAMPLING_SUPPORT, SUPPORT_LOGPROBS
from megarl.errors import UserError
from megarl.kernels.head import ChunkLoss
from megarl.objective import (
    Maximum,
    Metric,
    Minimum,
    Objective,
    Tokens,
    Unit,
    Values,
    WholeEpisodes,
    merged_metrics,
)

Slots = Tensor | slice
"""Indices into a batch's per-token tensors."""

_WIDER_UNITS = {
    Unit.TOKEN: "whole_turns, whole_episodes or whole_groups",
    Unit.TURN: "whole_episodes or whole_groups",
    Unit.EPISODE: "whole_groups",
}


@dataclass
class LossSums:
    """Accumulates the loss and its metrics, on the device."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    extremes: dict[tuple[str, int], Tensor] = field(default_factory=dict)  # the largest of `sign * values`

    def add(self, metrics: Mapping[str, Metric], share: float) -> None:
        for name, metric in metrics.items():
            if not isinstance(metric, Maximum | Minimum):
                # Not in place, because a retry goes back to the earlier sums.
                self.sums[name] = self.sums.get(name, 0) + metric.detach().sum() * share
            elif metric.values.numel():
                sign = 1 if isinstance(metric, Maximum) else -1
                largest = (sign * metric.values.detach().float()).max()
                self.extremes[name, sign] = largest.maximum(self.extremes.get((name, sign), largest))


class _Columns(Mapping[str, Tensor]):
    """The columns of some tokens, each read when a term first asks for it."""

    def __init__(self, names: Mapping[str, str], read: Callable[[str], Tensor]) -> None:
        self._names, self._read, self._values = names, read, dict[str, Tensor]()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._values:
            self._values[name] = self._read(self._names[name])
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class BatchLoss:
    """An objective on a batch. A token's *outputs* are its value, or its logprobs and entropy."""

    def __init__(
        self,
        batch: Batch,
        objective: Objective,
        sum_over_cp: Callable[[Tensor], Tensor],
        more_columns: Mapping[str, Tensor] = {},
    ) -> None:
        objective.check(batch)
        self.batch, self._objective, self._sum_over_cp = batch, objective, sum_over_cp
        self._columns = {**batch.columns, **more_columns, **objective.columns}
        self._names = {name: name for name in (*self._columns, *batch.ragged_widths)}
        for stored in (SAMPLER_TOP, (SAMPLING_SUPPORT.name, SUPPORT_LOGPROBS.name)):
            if stored[1] in self._names:
                self._names |= dict(zip((SAMPLER_TOKENS, SAMPLER_LOGPROBS), stored, strict=True))
        self._id_widths = {name: self._width_of_ids(name) for name in objective.logprobs_at}
        self._weights, offsets = objective.weights(batch), batch.index.group_offsets
        self._group_of_episode = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        self.sums = LossSums()
        self.on_logprobs: Callable[[Slots, Tensor], None] | None = None  # sees them before the terms do
        self._groups_in_update = 0
        self._slopes: dict[int, Tensor] = {}  # by `id` of the micro-batch, if a forward pass has given them
        self._looks_too_far: Tensor | None = None

    @property
    def unit(self) -> Unit:
        return self._objective.unit

    def begin_update(self, samples: range, checks_unit: bool) -> None:
        """With `checks_unit`, it also finds out whether a term looks beyond its unit."""
        groups = self.batch.index.group[samples]
        self._groups_in_update = int(groups[-1] - groups[0]) + 1
        self._looks_too_far = (
            torch.zeros((), dtype=torch.bool, device=self._weights.device) if checks_unit else None
        )

    def problem(self) -> str | None:
        """After a checked update, why its gradient depends on the layout, if it does."""
        if not self._looks_too_far:
            return None
        remedy = (
            f"Set {_WIDER_UNITS[self.unit]} on the objective or the loss"
            if self.unit in _WIDER_UNITS
            else "Compute such a statistic in the estimator"
        )
        unit = self.unit.name.lower()
        return (
            f"the loss of one {unit} depends on other {unit}s, so it would change with the layout "
            f"and the micro-batches. {remedy}"
        )

    def cuts_a_unit(self, micro_batches: Sequence[MicroBatch]) -> bool:
        if self.unit < Unit.EPISODE:
            return False
        episodes = self.batch.episode_on_host
        units = self._group_of_episode[episodes] if self.unit is Unit.GROUP else episodes
        return any(
            0 < m.span.start < m.span.stop and units[m.span.start - 1] == units[m.span.start]
            for m in micro_batches
        )

    def ids(self, micro: MicroBatch) -> Tensor | None:
        """[trained here, n] The ids of all columns in `logprobs_at`."""
        columns = self._local_columns(micro, slice(None))
        return (
            torch.column_stack([columns[name].long() for name in self._id_widths])
            if self._id_widths
            else None
        )

    def settle(self, micro_batches: Sequence[MicroBatch], outputs: Sequence[Tensor]) -> None:
        """Evaluates the loss on the `outputs` [trained here, width] of consecutive micro-batches, if any."""
        self._slopes = {}
        if not micro_batches or micro_batches[0].span.start == micro_batches[-1].span.stop:
            return
        span = slice(micro_batches[0].span.start, micro_batches[-1].span.stop)
        places = torch.cat([micro.slots for micro in micro_batches]) - span.start

        def from_all_cp_ranks(parts: Sequence[Tensor]) -> Tensor:
            local = torch.cat(list(parts))
            return self._sum_over_cp(
                local.new_zeros(span.stop - span.start, local.shape[1]).index_copy_(0, places, local)
            )

        def read(name: str) -> Tensor:
            if name in self._columns:
                return self._columns[name][span]
            return from_all_cp_ranks(
                [micro.ragged[name].filled(self.batch.ragged_widths[name]) for micro in micro_batches]
            )

        with torch.enable_grad():
            table = from_all_cp_ranks([each.detach() for each in outputs]).requires_grad_()
            total = self._evaluate(
                span, _Columns(self._names, read), _split(table), self.batch.mesh.layout.cp
            )
            slopes = torch.autograd.grad(total, table)[0][places].split(list(map(len, outputs)))
        self._slopes = dict(zip(map(id, micro_batches), slopes, strict=True))

    def of_chunks(self, micro: MicroBatch, outputs: Callable[[], Tensor]) -> ChunkLoss:
        """The loss to differentiate. `outputs` is called if all of the micro-batch's are needed first."""

        def direct(chunk: slice, *of_chunk: Tensor) -> Tensor:
            return self._evaluate(micro.slots[chunk], self._local_columns(micro, chunk), of_chunk, copies=1)

        def linear(chunk: slice, *of_chunk: Tensor) -> Tensor:
            return (slopes[chunk] * torch.column_stack(of_chunk)).sum()

        if self.unit is Unit.TOKEN:
            return direct
        if micro.span.start == micro.span.stop:
            return lambda chunk, *of_chunk: of_chunk[0].sum()
        if id(micro) not in self._slopes:
            self.settle([micro], [outputs()])
        slopes = self._slopes.pop(id(micro))
        return linear

    def _local_columns(self, micro: MicroBatch, chunk: slice) -> _Columns:
        def read(name: str) -> Tensor:
            if name in self._columns:
                return self._columns[name][micro.slots[chunk]]
            return micro.ragged[name][chunk].filled(self.batch.ragged_widths[name])

        return _Columns(self._names, read)

    def _evaluate(self, slots: Slots, columns: _Columns, outputs: Sequence[Tensor], copies: int) -> Tensor:
        """The tokens' share of the update's loss. `copies` CP ranks evaluate these same tokens."""
        objective, tokens = self._objective, self._term_input(slots, columns, outputs)
        of_tokens, of_groups = objective.losses(tokens), None
        total = (of_tokens.loss * self._weights[slots]).sum()
        if objective.group_terms:
            of_groups = objective.group_losses(tokens)
            merged_metrics([of_tokens, of_groups])
            total = total + of_groups.loss.sum() / self._groups_in_update
            # Sums are later divided by the number of tokens.
            self.sums.add(
                of_groups.metrics, self.batch.trained / (len(self.batch.index.group_offsets) - 1) / copies
            )
        entropy = {"entropy": tokens.entropy} if isinstance(tokens, Tokens) else {}
        self.sums.add({**of_tokens.metrics, **entropy, "loss": total}, 1 / copies)
        if self._looks_too_far is not None and total.requires_grad:
            self._looks_too_far |= self._reaches_other_units(tokens, outputs)
        return total

    def _term_input(self, slots: Slots, columns: _Columns, outputs: Sequence[Tensor]) -> Tokens | Values:
        whole = None
        if isinstance(slots, slice) and self.unit >= Unit.EPISODE:
            episodes, numbers = np.unique(self.batch.episode_on_host[slots], return_inverse=True)
            sizes = np.unique(self._group_of_episode[episodes], return_counts=True)[1].tolist()
            numbered = torch.tensor(numbers).to(self._weights.device, non_blocking=True)
            whole = WholeEpisodes(numbered, len(episodes), sizes if self.unit is Unit.GROUP else None)
        if self.on_logprobs and len(outputs) > 1:
            self.on_logprobs(slots, outputs[0].detach())
        return self._as_input(
            outputs, columns, self.batch.turn[slots] if self.unit >= Unit.TURN else None, whole
        )

    def _as_input(
        self, outputs: Sequence[Tensor], columns: _Columns, turn: Tensor | None, whole: WholeEpisodes | None
    ) -> Tokens | Values:
        if len(outputs) == 1:
            return Values(outputs[0], columns, whole=whole)
        logprobs, entropy, *listed = outputs
        parts = listed[0].split(list(self._id_widths.values()), 1) if listed else ()
        return Tokens(
            logprobs,
            entropy,
            columns,
            turn,
            logprobs_at=dict(zip(self._id_widths, parts, strict=True)),
            whole=whole,
        )

    def _reaches_other_units(self, tokens: Tokens | Values, outputs: Sequence[Tensor]) -> Tensor:
        """Whether the losses of every second unit have a gradient in the units between them.

        The terms get the tokens twice over, since a micro-batch may hold only one unit.
        """
        outputs = [torch.cat([each, each]).detach().requires_grad_() for each in outputs]
        tokens, objective = self._twice(tokens, outputs), self._objective
        of_tokens, of_groups = (
            objective.losses(tokens),
            objective.group_terms and objective.group_losses(tokens),
        )
        units = torch.arange(len(outputs[0]), device=outputs[0].device)
        if tokens.whole:
            units = tokens.episode // (tokens.whole.group_sizes or [1])[0]
        elif isinstance(tokens, Tokens) and tokens.turn is not None:
            units = tokens.turn
        is_between = units % 2 == 1
        probe = of_tokens.loss.where(~is_between, 0).sum() + (of_groups.loss[::2].sum() if of_groups else 0)
        gradients = torch.autograd.grad(probe, outputs, allow_unused=True)
        reached = torch.column_stack([units * 0, *(each for each in gradients if each is not None)])
        return ((reached.abs() > 0).any(1) & is_between).any()

    def _twice(self, tokens: Tokens | Values, outputs: Sequence[Tensor]) -> Tokens | Values:
        """`tokens` and a copy of them as further units, with these doubled `outputs`."""

        def numbered_on(numbers: Tensor) -> Tensor:
            return torch.cat([numbers, numbers - numbers[:1] + numbers[-1:] + 1])

        names = {name: name for name in tokens.columns}
        columns, whole = _Columns(names, lambda name: torch.cat([tokens.columns[name]] * 2)), tokens.whole
        if whole:
            whole = WholeEpisodes(
                numbered_on(whole.numbers), 2 * whole.count, whole.group_sizes and [*whole.group_sizes] * 2
            )
        turn = numbered_on(tokens.turn) if isinstance(tokens, Tokens) and tokens.turn is not None else None
        return self._as_input(outputs, columns, turn, whole)

    def _width_of_ids(self, name: str) -> int:
        if name not in self._names:
            remedy = "; set rollout.top_logprobs" if name in (SAMPLER_TOKENS, SAMPLER_TOP[0]) else ""
            raise UserError(f"logprobs_at names {name}, but the columns are {', '.join(self._names)}{remedy}")
        if (column := self._columns.get(self._names[name])) is None:
            return self.batch.ragged_widths[self._names[name]]
        if column.is_floating_point() or column.dim() != 2:
            raise UserError(f"logprobs_at names {name}, which must hold ids in the shape [tokens, n]")
        return column.shape[1]


def _split(table: Tensor) -> list[Tensor]:
    """The outputs, from their columns side by side."""
    return [*table[:, :2].unbind(1), *([table[:, 2:]] if table.shape[1] > 2 else [])]
