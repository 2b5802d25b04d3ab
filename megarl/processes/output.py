"""What the fork server keeps of a process: its status, its output, and the bytes that its task returns."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass

from megarl.outcomes import Cause, Failure
from megarl.processes.stop_signals import STOP_SIGNALS

_TAIL_BYTES = 1 << 16
_MAX_LINE_BYTES = 1 << 20


@dataclass(frozen=True)
class Ended:
    """How a forked process ended, and what is kept of its output."""

    status: int | None  # negative for a signal; None if the fork server has ended first
    tail: str = ""  # the end of standard output and standard error together
    last_line: str = ""  # the last non-blank line of standard output
    returned: bytes = b""

    def as_failure(self) -> Failure:
        if self.status is None:
            return Failure(Cause.LOST, "the process that started it has ended")
        if self.status >= 0:
            return Failure(Cause.CRASHED, f"it ended with status {self.status}")
        cause = Cause.KILLED if -self.status in STOP_SIGNALS else Cause.CRASHED
        return Failure(cause, f"it was killed ({signal.strsignal(-self.status)})")


class Capture:
    """Pipes for stdout and stderr, and an in-memory file. After the fork, each side closes unused ends."""

    def __init__(self) -> None:
        (self._stdout, stdout), (self._stderr, stderr) = os.pipe(), os.pipe()
        self._writing = {1: stdout, 2: stderr}
        self.returned = os.memfd_create("returned")
        self.pipes = (self._stdout, self._stderr)
        self._tail = self._last_line = b""

    def begin_writing(self) -> None:
        for stream, descriptor in self._writing.items():
            os.dup2(descriptor, stream)
        for descriptor in (*self._writing.values(), *self.pipes):
            os.close(descriptor)

    def begin_reading(self) -> None:
        for descriptor in self._writing.values():
            os.close(descriptor)
        for pipe in self.pipes:
            os.set_blocking(pipe, False)

    def read(self, pipe: int) -> bool:
        """Returns whether the pipe is still open."""
        with suppress(BlockingIOError):
            text = os.read(pipe, 1 << 20)  # more than a pipe holds
            self._tail = (self._tail + text)[-_TAIL_BYTES:]
            if pipe == self._stdout:
                printed = self._last_line + text
                self._last_line = printed[printed.rstrip().rfind(b"\n") + 1 :][-_MAX_LINE_BYTES:]
            return bool(text)
        return True

    def finish(self, status: int) -> Ended:
        for pipe in self.pipes:
            self.read(pipe)
        returned = os.pread(self.returned, os.fstat(self.returned).st_size, 0)
        self.close()
        tail, last_line = (text.decode(errors="replace") for text in (self._tail, self._last_line))
        return Ended(status, tail, last_line.strip(), returned)

    def close(self) -> None:
        for descriptor in (*self.pipes, self.returned):
            os.close(descriptor)
