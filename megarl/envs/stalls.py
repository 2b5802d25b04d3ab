"""Ends the process when an environment inside it holds the GIL or blocks the event loop.

Python code cannot time out such a call, so faulthandler, which needs no GIL, keeps the deadline. A thread
extends it while the event loop responds. When it expires, a shell prints our message above the tracebacks.
"""

import asyncio
import faulthandler
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from megarl.concurrency import event_loop
from megarl.processes.exit_with_parent import kill_shell, start_watcher_shell

_GRACE_SECONDS, _TICK_SECONDS = 5.0, 0.5
_MAY_BLOCK = ("megarl.engines.", "megarl.rollout.")  # decoding and tokenising


class StallGuard:
    """A watchdog for calls of environments that run in the trainer's process."""

    def __init__(self, timeout: float) -> None:
        message = (
            f"error: an environment has blocked the whole process for over {timeout:g} s (env.timeout). "
            "With env.processes=4, such a call is killed and costs only its episode. The threads were here:"
        )
        self._shell = start_watcher_shell('read _ && { echo "$1"; cat; } >&2', message)
        self._seconds, self._calls = timeout + _GRACE_SECONDS, 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Arms the watchdog for the length of one call of an environment."""
        with self._lock:
            self._calls += 1
            if self._calls == 1:
                self._reset_deadline()
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    faulthandler.cancel_dump_traceback_later()

    def close(self) -> None:
        self._closed.set()
        kill_shell(self._shell)

    def _reset_deadline(self) -> None:
        assert self._shell.stdin
        faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._shell.stdin.fileno())

    def _watch(self) -> None:
        loop, loop_responded = event_loop(), threading.Event()
        loop_responded.set()
        while not self._closed.wait(_TICK_SECONDS):
            with self._lock:
                if not self._calls:
                    continue
                if loop_responded.is_set() or not loop.is_running() or _may_block(asyncio.current_task(loop)):
                    self._reset_deadline()
            if loop_responded.is_set():
                loop_responded.clear()
                loop.call_soon_threadsafe(loop_responded.set)


def _may_block(task: asyncio.Task[object] | None) -> bool:
    frame = getattr(task.get_coro(), "cr_frame", None) if task else None
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_MAY_BLOCK)
