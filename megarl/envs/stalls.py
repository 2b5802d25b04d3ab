"""Ends the process when an environment inside it holds the GIL or blocks the event loop.

No Python code can time such a call out, so the deadline is faulthandler's, which needs no GIL. A thread
moves it ahead for as long as all is well. When it passes, a shell prints our message above the tracebacks.
"""

import asyncio
import faulthandler
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from megarl.concurrency import event_loop
from megarl.processes.exit_with_parent import dismiss, shell_reading_from_us

_GRACE_SECONDS, _TICK_SECONDS = 5.0, 0.5
_MAY_BLOCK = ("megarl.engines.", "megarl.rollout.")  # decoding and tokenising


class StallGuard:
    def __init__(self, timeout: float) -> None:
        message = (
            f"error: an environment has blocked the whole process for over {timeout:g} s (env.timeout). "
            "With env.processes=4, such a call is killed and costs only its episode. The threads were here:"
        )
        self._shell = shell_reading_from_us('read _ && { echo "$1"; cat; } >&2', message)
        self._seconds, self._calls = timeout + _GRACE_SECONDS, 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around each call to an environment."""
        with self._lock:
            self._calls += 1
            if self._calls == 1:
                self._postpone()
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    faulthandler.cancel_dump_traceback_later()

    def close(self) -> None:
        self._closed.set()
        dismiss(self._shell)

    def _postpone(self) -> None:
        assert self._shell.stdin
        faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._shell.stdin.fileno())

    def _watch(self) -> None:
        loop, has_turned = event_loop(), threading.Event()
        has_turned.set()
        while not self._closed.wait(_TICK_SECONDS):
            with self._lock:
                if not self._calls:
                    continue
                if has_turned.is_set() or not loop.is_running() or _may_block(asyncio.current_task(loop)):
                    self._postpone()
            if has_turned.is_set():
                has_turned.clear()
                loop.call_soon_threadsafe(has_turned.set)


def _may_block(task: asyncio.Task[object] | None) -> bool:
    frame = getattr(task.get_coro(), "cr_frame", None) if task else None
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_MAY_BLOCK)
