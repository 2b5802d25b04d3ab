"""Failures that a run outlives: of users' code, which cost an episode, and of self-checks."""

import logging
from collections.abc import Callable

from megarl.errors import UserError

logger = logging.getLogger(__name__)

HOPELESS_AFTER = 8  # prompts on which it has failed, without working in between
_HOPELESS_AFTER_TIMEOUTS = 32  # more, as some prompts are simply slow
_SHOWN = 5  # distinct failures


class FailureLog:
    """Shows the first failures of a plug-in, and gives up on one that never works."""

    def __init__(self, key: str, consequence: str = "such episodes are dropped") -> None:
        self._key, self._consequence = key, consequence
        self._has_worked = False
        self._timed_out: dict[object, bool] = {}  # by prompt, until it has worked
        self._shown: set[str] = set()

    def worked(self) -> None:
        self._has_worked = True

    def failed(self, prompt: object, detail: str, timed_out: bool = False) -> None:
        if not self._has_worked:
            self._timed_out[prompt] = timed_out
            failed, timeouts = len(self._timed_out), sum(self._timed_out.values())
            if failed - timeouts >= HOPELESS_AFTER or failed >= _HOPELESS_AFTER_TIMEOUTS:
                raise UserError(f"{self._key} has failed on {failed} prompts and never worked: {detail}")
        self.show(detail)

    def show(self, detail: str) -> None:
        place = detail.rpartition("\n")[0] or detail  # whatever the values in the message
        if place not in self._shown and len(self._shown) < _SHOWN:
            self._shown.add(place)
            logger.warning(f"{self._key} failed, and {self._consequence}: {detail}")


def failure_of(check: Callable[[], object]) -> str | None:
    """The first line of what `check` raises, if it does. Compilers' errors share no base class."""
    try:
        check()
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    return None
