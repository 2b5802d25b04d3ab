"""The `math` reward. SymPy evaluates the model's expression, so it does that in a confined process."""

import os
import threading
from functools import partial
from typing import Any

from megarl.chat.reasoning import after_thinking
from megarl.outcomes import REPLAYS, Failure, Owner
from megarl.processes.confinement import ResourceLimits
from megarl.processes.sandbox import ConfinedObject, despite_stops, shared_sandbox
from megarl.rewards.builtin import references
from megarl.rewards.maths_comparison import Comparison

_SECONDS = 15  # for an answer. One such as `9^{9^{9^9}}` would take for ever, and is wrong.


class _Comparisons(threading.local):
    """Each thread keeps one process, since Math-Verify's parser is slow until it has seen some answers."""

    confined: ConfinedObject | None = None

    def grade(self, spoken: str, written: list[str]) -> dict[str, Any]:
        if self.confined is None:
            sandbox = shared_sandbox(Comparison.__module__, "math_verify")
            self.confined = ConfinedObject(sandbox, ResourceLimits(), Comparison)
        try:
            return dict(self.confined.call("grade", spoken, written, seconds=_SECONDS))
        except Failure:
            self.confined.close()
            self.confined = None
            raise


_comparisons = _Comparisons()
os.register_at_fork(after_in_child=lambda: setattr(_comparisons, "confined", None))


def math_answer(response: str, row: dict[str, Any]) -> float | None:
    """1 if the final answer equals the row's `answer`, else 0. None if the row has none.

    The final answer is the last box or statement such as `The answer is ...` or `#### ...`, else the
    last expression. Candidates offered side by side are one answer, which equals none of them.
    """
    score: float | None = grade_answer(after_thinking(response), row)["score"]
    return score


def grade_answer(spoken: str, row: dict[str, Any]) -> dict[str, Any]:
    """The score, and the answer that was extracted from a reply without its reasoning."""
    if not (written := [str(answer).strip() for answer in references(row)]):
        return {"score": None}
    try:
        return despite_stops(partial(_comparisons.grade, spoken, written))
    except Failure as failure:
        if failure.owner(acts_for_policy=True, replays=REPLAYS) is not Owner.POLICY:
            raise
        return {"score": 0.0, "failure": failure.detail.rpartition("\n")[2]}
