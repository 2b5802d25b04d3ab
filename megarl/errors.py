"""The failures that end a run with one message and no traceback."""

import errno
import io
import os
import re
import sys
from collections.abc import Callable

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# CUDA, Triton, NCCL and torch's compiler; cuBLAS and cuDNN; torch's allocator on the CPU.
_NO_MEMORY = re.compile("out of memory|_STATUS_ALLOC_FAILED|can't allocate memory")


class UserError(Exception):
    """A mistake in the configuration, data or plug-ins. The process exits with status 2."""


class RunError(Exception):
    """A fault whose cause is known, such as a dead engine. The process exits with status 1."""


class OutOfMemory(RunError):
    """A device has run out of memory where the work cannot be tried again."""

    def __init__(self, message: str, smaller: int | None = None) -> None:
        super().__init__(message)
        self.smaller = smaller  # a budget of tokens for a micro-batch that may fit, if a budget can help


class StepAbandoned(Exception):
    """All ranks raise it together, at the same point of a step. So the run can save in good order."""

    reason = ""  # for `stop_reason`


class Outage(StepAbandoned, RunError):
    """A reward, a teacher, an environment or an agent that has stopped working."""

    reason = "a failing reward"


class NeverWorked(StepAbandoned, UserError):
    """A reward, a teacher, an environment or an agent that has only ever failed."""

    reason = "a failing reward"


class EngineDown(StepAbandoned, RunError):
    """A replica is lost again after each restart."""

    reason = "a failing engine"


class NotFinite(StepAbandoned, RunError):
    """Too many gradients in a row were not finite."""

    reason = "gradients that are not finite"


class GapTooLarge(StepAbandoned, RunError):
    """The engine and the trainer do not compute the same model."""

    reason = "the logprob gap"


class Interrupted(StepAbandoned):
    """A signal that stops the job has spoilt episodes of the step, which is played again after the resume."""


class TooFewGroups(StepAbandoned, UserError):
    """Nearly all prompts were dropped."""

    reason = "too few usable groups"


def is_full_disk(error: BaseException | None) -> bool:
    """safetensors, Arrow and torch's checkpoints each wrap the system's error in one of their own."""
    if error is None:
        return False
    if isinstance(error, UserError):  # it may quote anything
        return False
    reasons = map(os.strerror, (errno.ENOSPC, errno.EDQUOT))
    return any(reason in str(error) for reason in reasons) or is_full_disk(error.__cause__)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only torch's allocator on a GPU has a type for it. Other libraries raise a plain `RuntimeError`."""
    if not isinstance(error, RuntimeError):
        return False
    return type(error).__name__ == "OutOfMemoryError" or bool(_NO_MEMORY.search(str(error)))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def failure_of(check: Callable[[], object]) -> str | None:
    """The first line of what `check` raises, if it does. Compilers' errors share no base class."""
    try:
        check()
    except Exception as error:
        return f"{type(error).__name__}: {first_line(error)}"
    return None


def printable(text: str) -> str:
    """For a terminal, which would obey the escape codes in a model's or a user's text."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def escape_unencodable_output() -> None:
    """Has stdout do as stderr does, so that printing a user's text cannot fail outside a UTF-8 locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
