"""The failures that end a run with one message and no traceback."""

import errno
import io
import os
import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class UserError(Exception):
    """A mistake in the configuration, data or plug-ins. The process exits with status 2."""


class RunError(Exception):
    """A fault whose cause is known, such as a dead engine. The process exits with status 1."""


class StepAbandoned(Exception):
    """All ranks raise it together, before the step has changed anything. So the run can still save."""


class Outage(StepAbandoned, RunError):
    """A reward function that has stopped answering."""


class NeverWorked(StepAbandoned, UserError):
    """A reward function that has only ever failed."""


class TooFewGroups(StepAbandoned, UserError):
    """Nearly all prompts were dropped."""


def is_full_disk(error: BaseException | None) -> bool:
    """safetensors, Arrow and torch's checkpoints each wrap the system's error in one of their own."""
    if error is None:
        return False
    if isinstance(error, UserError):  # it may quote anything
        return False
    reasons = map(os.strerror, (errno.ENOSPC, errno.EDQUOT))
    return any(reason in str(error) for reason in reasons) or is_full_disk(error.__cause__)


def printable(text: str) -> str:
    """For a terminal, which would obey the escape codes in a model's or a user's text."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def escape_unencodable_output() -> None:
    """Has stdout do as stderr does, so that printing a user's text cannot fail outside a UTF-8 locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
