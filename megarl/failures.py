"""Failures that a run outlives: of users' code, which cost an episode, and of self-checks."""

import logging
import threading
from collections.abc import Callable

from megarl.errors import UserError

logger = logging.getLogger(__name__)

_HOPELESS_AFTER = 8  # prompts on which it has failed, without ever having worked
_SHOWN = 5  # distinct failures


class FailureLog:
    def __init__(self, key: str) -> None:
        self._key = key
        self._lock = threading.Lock()
        self._failed_prompts: set[object] | None = set()  # None once it has worked
        self._shown: set[str] = set()

    def worked(self) -> None:
        self._failed_prompts = None

    def failed(self, prompt: object, detail: str) -> None:
        with self._lock:
            if (failed := self._failed_prompts) is not None:
                failed.add(prompt)
                if len(failed) >= _HOPELESS_AFTER:
                    raise UserError(
                        f"{self._key} has failed on {len(failed)} prompts and never worked: {detail}"
                    )
            place = detail.rpartition("\n")[0] or detail  # whatever the values in the message
            if place not in self._shown and len(self._shown) < _SHOWN:
                self._shown.add(place)
                logger.warning(f"{self._key} failed, and such episodes are dropped: {detail}")


def failure_of(check: Callable[[], object]) -> str | None:
    """The first line of what `check` raises, if it does. Compilers' errors share no base class."""
    try:
        check()
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    return None
