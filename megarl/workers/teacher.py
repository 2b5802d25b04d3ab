"""A frozen model of any family that scores the student's tokens."""

from collections.abc import Sequence
from dataclasses import replace

from megarl.batching.batch import MicroBatch
from megarl.columns import KEPT_TOKENS
from megarl.workers.model import Finish
from megarl.workers.policy import Policy


class Teacher(Policy):
    """The student's embedding may have more padding than its own. It reads such an id as its last."""

    _role = "teacher"

    def _run(self, micro_batches: Sequence[MicroBatch], finish: Finish, backward: bool) -> None:
        last = self.source.architecture.vocab - 1
        super()._run([_within(micro, last) for micro in micro_batches], finish, backward)


def _within(micro: MicroBatch, last: int) -> MicroBatch:
    ragged = dict(micro.ragged)
    if kept := micro.kept:
        ragged[KEPT_TOKENS.name] = replace(kept, items=kept.items.clamp(max=last))
    forest = replace(micro.forest, input_ids=micro.forest.input_ids.clamp(max=last))
    return replace(micro, forest=forest, labels=micro.labels.clamp(max=last), ragged=ragged)
