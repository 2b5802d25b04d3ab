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
    """A device ran out of memory at a point where the work cannot be retried."""

    def __init__(self, message: str, smaller: int | None = None) -> None:
        super().__init__(message)
        self.smaller = smaller  # a smaller micro-batch token budget that may fit, if that can help


class StepAbandoned(Exception):
    """An error that all ranks raise at the same point of a step, so the run can still save a checkpoint."""

    reason = ""  # written to the `stop_reason` file


class Outage(StepAbandoned, RunError):
    """A reward, a teacher, an environment or an agent that has stopped working."""

    reason = "a failing reward"


class NeverWorked(StepAbandoned, UserError):
    """A reward, a teacher, an environment or an agent that has only ever failed."""

    reason = "a failing reward"


class EngineDown(StepAbandoned, RunError):
    """An engine replica kept failing, and `rollout.max_restarts` is used up."""

    reason = "a failing engine"


class NotFinite(StepAbandoned, RunError):
    """Too many gradients in a row were not finite."""

    reason = "gradients that are not finite"


class GapTooLarge(StepAbandoned, RunError):
    """The engine and the trainer do not compute the same model."""

    reason = "the logprob gap"


class Interrupted(StepAbandoned):
    """A stop signal has invalidated the step's episodes. The step is repeated when the run resumes."""


class TooFewGroups(StepAbandoned, UserError):
    """Nearly all prompts were dropped."""

    reason = "too few usable groups"


def is_full_disk(error: BaseException | None) -> bool:
    """Matches by text and follows causes, because safetensors, Arrow and torch each wrap the `OSError`."""
    if error is None or isinstance(error, UserError):  # the latter may quote any text of the user's
        return False
    reasons = map(os.strerror, (errno.ENOSPC, errno.EDQUOT))
    return any(reason in str(error) for reason in reasons) or is_full_disk(error.__cause__)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also matches by text: only torch's GPU allocator has its own type, and others raise `RuntimeError`."""
    if not isinstance(error, RuntimeError):
        return False
    return type(error).__name__ == "OutOfMemoryError" or bool(_NO_MEMORY.search(str(error)))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def failure_of(check: Callable[[], object]) -> str | None:
    """Runs `check`, and describes any exception in one line. Compilers' errors share no base class."""
    try:
        check()
    except Exception as error:
        return f"{type(error).__name__}: {first_line(error)}"
    return None


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would otherwise interpret in a model's or user's text."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_unencodable_output() -> None:
    """Makes stdout escape what it cannot encode, as stderr does, so printing works in any locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
