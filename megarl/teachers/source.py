"""Opens a teacher's checkpoint, and reconciles a teacher with its student's vocabulary, layout and stops."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import Tensor

from megarl.distributed.layout import Layout
from megarl.errors import UserError
from megarl.models.layouts import training_problem
from megarl.models.pretrained import Pretrained


@dataclass(frozen=True)
class TeacherScores:
    """What a teacher says about a batch's trained positions."""

    logprobs: Tensor  # [trained] of the sampled tokens
    # With `teacher.top_k`, [trained, k]. Stop tokens that `all_stops` sums over are replaced by padding.
    top_tokens: Tensor | None = None
    top_logprobs: Tensor | None = None


def open_teacher(path: str, student: Pretrained) -> Pretrained:
    """Checks the vocabulary, and loads no weights. The teacher may have tokens that the student lacks."""
    try:
        teacher = Pretrained(path)
        theirs, ours = teacher.tokenizer.get_vocab(), student.tokenizer.get_vocab()
    except UserError as error:
        raise UserError(str(error).replace("model.path", "teacher.path")) from error
    if differing := sorted(ours.items() - theirs.items(), key=lambda item: item[1]):
        token = differing[0][0]
        raise UserError(
            f"teacher.path has another vocabulary than model.path: "
            f"{token!r} is id {theirs.get(token)} there, and {ours.get(token)} here"
        )
    return teacher


def check_teacher(teacher: Pretrained, layout: Layout, max_context: int | None) -> None:
    model = teacher.architecture
    if problem := training_problem(model, layout if model.experts else replace(layout, ep=1, etp=layout.tp)):
        raise UserError(f"the teacher runs at the student's layout, and for it {problem}")
    if max_context and model.context < max_context:
        raise UserError(f"the teacher has {model.context} positions; set rollout.max_context={model.context}")


def all_stops(student: Collection[int], teacher: Collection[int]) -> list[int]:
    """The tokens over which the teacher's probability is summed where the student has stopped.

    The teacher gives the student's stop token almost no probability, which would teach the student never to
    stop. If both have the same stop tokens, the list is empty, and they are scored like any other token.
    """
    return [] if set(student) == set(teacher) or not teacher else sorted({*student, *teacher})
