"""The local teacher for distillation: a frozen model of any family that scores the student's tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch
from megarl.columns import SAMPLING_SUPPORT
from megarl.config.model import ModelConfig
from megarl.distributed.ranks import Mesh
from megarl.kernels.head import OutputHead
from megarl.kernels.torch_ops import capped
from megarl.kernels.types import NO_ID
from megarl.models.pretrained import Pretrained
from megarl.teachers.source import TeacherScores, all_stops
from megarl.workers.model import OutputLoss
from megarl.workers.policy import Policy


@dataclass(frozen=True)
class _StopsMarked(MicroBatch):
    stopped: Tensor  # the indices of the labels that are the student's stop tokens


class Teacher(Policy):
    """A frozen model that gives its logprobs of the student's tokens.

    The student's embedding may have more padding rows. Ids beyond the teacher's are clamped to its last id.
    """

    _role = "teacher"

    def __init__(
        self, source: Pretrained, config: ModelConfig, mesh: Mesh, student_stops: Collection[int]
    ) -> None:
        super().__init__(source, config, mesh)
        vocab = source.architecture.vocab
        stops = [token for token in all_stops(student_stops, source.stop_ids) if token < vocab]
        self._stops = torch.tensor(stops, dtype=torch.long, device=mesh.device)
        self._student_stops = self._stops[[token in student_stops for token in stops]]

    def scores(self, batch: Batch, top_k: int) -> TeacherScores:
        """They are valid on the last pipeline stage."""
        if not top_k:
            return TeacherScores(self.logprobs(batch))

        def score(micro: MicroBatch, hidden: Tensor) -> Tensor:
            logprobs, ids, of_ids = self._head(batch).likeliest(hidden, micro.labels, micro.support, top_k)
            return torch.column_stack([self._with_stops_summed(batch, micro, hidden, logprobs), ids, of_ids])

        logprobs, ids, of_ids = self._score(batch, batch.updates, score, (1 + 2 * top_k,)).split(
            [1, top_k, top_k], 1
        )
        return TeacherScores(
            logprobs[:, 0], ids.long().masked_fill(torch.isin(ids.long(), self._stops), NO_ID), of_ids
        )

    def _label_logprobs(self, batch: Batch, micro: MicroBatch, hidden: Tensor) -> Tensor:
        return self._with_stops_summed(batch, micro, hidden, super()._label_logprobs(batch, micro, hidden))

    def _with_stops_summed(self, batch: Batch, micro: MicroBatch, hidden: Tensor, logprobs: Tensor) -> Tensor:
        """For a student's stop token, gives the logprob of stopping on any token. See `all_stops`."""
        if not isinstance(micro, _StopsMarked):
            return logprobs
        has_stopped = micro.stopped
        logits = _logits_of(self._head(batch), hidden[has_stopped], self._stops)  # [stopped, stops]
        label_logits = (logits * (micro.labels[has_stopped, None] == self._stops)).sum(1)
        normaliser = label_logits - logprobs[has_stopped]
        if support := micro.support:  # the other stop tokens join the sampling support
            stopped = replace(support, starts=support.starts[has_stopped], stops=support.stops[has_stopped])
            ids, is_real = stopped.padded()
            in_support = ((ids[:, :, None] == self._stops) & is_real[:, :, None]).any(1) | stopped.is_empty
            normaliser = torch.logaddexp(normaliser, logits.masked_fill(in_support, -torch.inf).logsumexp(1))
        return logprobs.index_put((has_stopped,), logits.logsumexp(1) - normaliser)

    def _run(self, micro_batches: Sequence[MicroBatch], finish: OutputLoss, backward: bool) -> None:
        last = self.source.architecture.vocab - 1
        micro_batches = [_clamp_ids(micro, last) for micro in micro_batches]
        if len(self._stops):  # `nonzero` waits for the device, so it runs before the micro-batch loop
            micro_batches = [
                _StopsMarked(**vars(m), stopped=torch.isin(m.labels, self._student_stops).nonzero()[:, 0])
                for m in micro_batches
            ]
        super()._run(micro_batches, finish, backward)


def _logits_of(head: OutputHead, hidden: Tensor, ids: Tensor) -> Tensor:
    """[tokens, ids] The logits of `ids`, divided by the temperature. Each id's row is on one TP rank."""
    width = len(head.weight)
    local = ids - width * (head.group.rank() if head.group else 0)
    rows = head.weight[local.clamp(0, width - 1)].float() * ((local >= 0) & (local < width))[:, None]
    if head.group:
        dist.all_reduce(rows, group=head.group)
    return capped(hidden.float() @ rows.T, head.cap) / head.temperature


def _clamp_ids(micro: MicroBatch, last: int) -> MicroBatch:
    ragged = dict(micro.ragged)
    if support := micro.support:
        ragged[SAMPLING_SUPPORT.name] = replace(support, items=support.items.clamp(max=last))
    trees = replace(micro.trees, input_ids=micro.trees.input_ids.clamp(max=last))
    return replace(micro, trees=trees, labels=micro.labels.clamp(max=last), ragged=ragged)
