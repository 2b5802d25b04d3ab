"""Keeps a second job out of a run's folder."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor

from megarl.errors import UserError

_BEAT_SECONDS, _BEATS_MISSED = 5.0, 3


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    busy_error = UserError(f"run.dir: another job is writing to {folder}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise UserError(f"run.dir: cannot write to {folder}: {error.strerror}") from error
    with lock:
        try:
            if not lock_descriptor(lock.fileno(), blocking=False):
                raise busy_error
        except OSError:  # such as on Lustre that is mounted without `flock`
            pass
        else:
            yield
            return
    with _heartbeat(folder / ".lock", busy_error):
        yield


@contextmanager
def _heartbeat(path: Path, busy_error: UserError) -> Iterator[None]:
    """A lock without `flock`. A live job keeps rewriting the file; an empty or unchanging file is free."""
    if before := path.read_text():
        time.sleep(_BEATS_MISSED * _BEAT_SECONDS)
        if path.read_text() != before:
            raise busy_error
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
