"""Keeps a second job out of a run's folder."""

import fcntl
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megarl.errors import UserError

_BEAT_SECONDS, _BEATS_MISSED = 5.0, 3


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    taken = UserError(f"run.dir: another job is writing to {folder}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise UserError(f"run.dir: cannot write to {folder}: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_locks = True
        except BlockingIOError:
            raise taken from None
        except OSError:  # such as on Lustre that is mounted without `flock`
            has_locks = False
        if has_locks:
            yield
            return
    with _heartbeat(folder / ".lock", taken):
        yield


@contextmanager
def _heartbeat(path: Path, taken: UserError) -> Iterator[None]:
    """A live job keeps rewriting the file.

    One that has ended leaves it empty, or else no longer changes it.
    """
    if before := path.read_text():
        time.sleep(_BEATS_MISSED * _BEAT_SECONDS)
        if path.read_text() != before:
            raise taken
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(_BEAT_SECONDS):
            with suppress(OSError):
                path.write_text(secrets.token_hex(8))

    path.write_text(secrets.token_hex(8))
    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        path.write_text("")
