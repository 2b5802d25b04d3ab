"""The `math` reward. SymPy evaluates the model's expression, so the comparison runs in the sandbox."""

import os
import threading
from typing import Any

from megarl.chat.reasoning import after_thinking
from megarl.outcomes import REPEATS, Failure, Owner
from megarl.processes.confinement import ResourceLimits
from megarl.processes.sandbox import ConfinedObject, retry_if_killed
from megarl.rewards.builtin import references
from megarl.rewards.maths_comparison import Comparison

_SECONDS = 15  # to grade one answer. `9^{9^{9^9}}` would never finish, and scores 0.


class _Comparisons(threading.local):
    """Keeps one sandboxed process a thread, since Math-Verify's parser is slow until it has warmed up."""

    confined: ConfinedObject | None = None

    def grade(self, spoken: str, accepted: list[str]) -> dict[str, Any]:
        if self.confined is None:
            self.confined = ConfinedObject(
                (Comparison.__module__, "math_verify"), ResourceLimits(), Comparison
            )
        try:
            return dict(self.confined.call("grade", spoken, accepted, seconds=_SECONDS))
        except Failure:
            self.confined.close()
            self.confined = None
            raise


_comparisons = _Comparisons()
os.register_at_fork(after_in_child=lambda: setattr(_comparisons, "confined", None))


def math_answer(response: str, row: dict[str, Any]) -> float | None:
    """1 if the final answer equals the row's `answer`, else 0. None if the row has none.

    The final answer is the last box or statement such as `The answer is ...` or `#### ...`, else the
    last expression. A response that hedges between several candidates matches none of them.
    """
    return grade_answer(after_thinking(response), row)["score"]


def grade_answer(spoken: str, row: dict[str, Any]) -> dict[str, Any]:
    """Returns the score and the extracted answer. `spoken` is the reply without its reasoning."""
    if not (accepted := [str(answer).strip() for answer in references(row)]):
        return {"score": None}
    try:
        return retry_if_killed(_comparisons.grade, spoken, accepted)
    except Failure as failure:
        if failure.owner(acts_for_policy=True, repeats=REPEATS) is not Owner.POLICY:
            raise
        return {"score": 0.0, "failure": failure.detail.rpartition("\n")[2]}
