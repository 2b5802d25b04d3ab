"""A frozen model of any family that scores the student's tokens."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch
from megarl.columns import SAMPLING_SUPPORT
from megarl.config.model import ModelConfig
from megarl.distributed.ranks import Mesh
from megarl.kernels.head import OutputHead
from megarl.models.pretrained import Pretrained
from megarl.teachers.stopping import all_stops
from megarl.workers.model import OutputLoss
from megarl.workers.policy import Policy


class Teacher(Policy):
    """The student's embedding may have more padding than its own. It reads such an id as its last."""

    _role = "teacher"

    def __init__(
        self, source: Pretrained, config: ModelConfig, mesh: Mesh, student_stops: Collection[int]
    ) -> None:
        super().__init__(source, config, mesh)
        stops = [
            each for each in all_stops(student_stops, source.stop_ids) if each < source.architecture.vocab
        ]
        self._stops = torch.tensor(stops, dtype=torch.long, device=mesh.device)
        self._student_stops = self._stops[[each in student_stops for each in stops]]

    def _label_logprobs(self, batch: Batch, micro: MicroBatch, hidden: Tensor) -> Tensor:
        """Where the student has stopped, the logprob of stopping on any token. See `all_stops`."""
        logprobs = super()._label_logprobs(batch, micro, hidden)
        if not len(self._stops):
            return logprobs
        has_stopped = torch.isin(micro.labels, self._student_stops).nonzero()[:, 0]
        logits = _logits_of(self._head(batch), hidden[has_stopped], self._stops)  # [stopped, stops]
        label_logits = (logits * (micro.labels[has_stopped, None] == self._stops)).sum(1)
        normaliser = label_logits - logprobs[has_stopped]
        if kept := micro.kept:  # the other stop tokens join the sampling support
            ids, is_own = replace(
                kept, starts=kept.starts[has_stopped], stops=kept.stops[has_stopped]
            ).padded()
            is_kept = ((ids[:, :, None] == self._stops) & is_own[:, :, None]).any(1)
            normaliser = torch.logaddexp(normaliser, logits.masked_fill(is_kept, -torch.inf).logsumexp(1))
        return logprobs.index_put((has_stopped,), logits.logsumexp(1) - normaliser)

    def _run(self, micro_batches: Sequence[MicroBatch], finish: OutputLoss, backward: bool) -> None:
        last = self.source.architecture.vocab - 1
        super()._run([_within(micro, last) for micro in micro_batches], finish, backward)


def _logits_of(head: OutputHead, hidden: Tensor, ids: Tensor) -> Tensor:
    """[tokens, ids] after the temperature. Each id's row of the head is on one TP rank."""
    width = len(head.weight)
    own = ids - width * (head.group.rank() if head.group else 0)
    rows = head.weight[own.clamp(0, width - 1)].float() * ((own >= 0) & (own < width))[:, None]
    if head.group:
        dist.all_reduce(rows, group=head.group)
    return hidden.float() @ rows.T / head.temperature


def _within(micro: MicroBatch, last: int) -> MicroBatch:
    ragged = dict(micro.ragged)
    if kept := micro.kept:
        ragged[SAMPLING_SUPPORT.name] = replace(kept, items=kept.items.clamp(max=last))
    trees = replace(micro.trees, input_ids=micro.trees.input_ids.clamp(max=last))
    return replace(micro, trees=trees, labels=micro.labels.clamp(max=last), ragged=ragged)
