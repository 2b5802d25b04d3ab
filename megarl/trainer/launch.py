"""A recipe's entry point: reads the arguments, and turns failures into one message and a status."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NoReturn

from megarl.compat.interpreter_exit import outlive_stuck_threads
from megarl.config import Config
from megarl.config.keys import walk
from megarl.config.loading import load_config
from megarl.errors import Outage, OutOfMemory, RunError, UserError, is_full_disk, printable
from megarl.trainer.script_config import only_reading_config

_failing = threading.Event()
_reported_elsewhere = threading.Event()  # another rank or thread prints the reason for the failure


def launch(train: Callable[[Config], None], defaults: Sequence[str] = ()) -> None:
    """A script's entry point. It reads `defaults` and then the command line, and passes them to `train`.

    A failure ends the process with one message, and with status 2 for a mistake or 1 for any other cause.
    """
    arguments = [*defaults, *sys.argv[1:]]
    if {"-h", "--help"} & set(arguments):
        print(usage())
        return
    if only_reading_config.get():
        train(load_config(arguments))
        return
    with reporting_failures(lambda: load_config(arguments)) as config:
        train(config)
    if config.env.cls:
        outlive_stuck_threads()


@contextmanager
def reporting_failures(read_config: Callable[[], Config]) -> Iterator[Config]:
    """Prepares this process for a run. A failure in the block ends the process, with one message."""
    if os.environ.get("LOCAL_RANK", "0") != "0" or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, _on_sigterm)
    where = f"on rank {os.environ['RANK']}: " if os.environ.get("WORLD_SIZE", "1") != "1" else ""
    folder = "run.dir"
    try:
        config = read_config()
        folder = os.path.abspath(config.run.dir)
        order_collectives(config)
        # On a full disk, TensorBoard's writer thread would print a traceback next to our message.
        original = threading.excepthook
        threading.excepthook = lambda failure: None if is_full_disk(failure.exc_value) else original(failure)
        yield config
        threading.excepthook = original
    except UserError as error:
        fail(f"error: {error}", 2)
    except KeyboardInterrupt:
        fail("interrupted", 130)
    except Exception as error:
        if is_full_disk(error) and not isinstance(error, Outage):
            path = getattr(error, "filename", None) or folder
            fail(f"error: the disk is full: cannot write {path}. Free some space, then rerun to resume", 1)
        if isinstance(error, OutOfMemory):  # its message already names the rank
            fail(f"error: {error}", 1)
        if isinstance(error, RunError):
            fail(f"error: {where}{error}", 1)
        fail(where + traceback.format_exc().rstrip(), 1)


def order_collectives(config: Config) -> None:
    """Megatron relies on a single queue to order its TP collectives. CUDA reads this at start-up."""
    if config.parallel.tp > 1:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def usage() -> str:
    lines = ["arguments: [CONFIG.yaml] [key=value ...]", ""]
    for name, spec, default in walk(Config()):
        lines.append(f"  {f'{name}={default}':<34} {spec.metadata['meaning']}")
    return "\n".join(lines)


def _on_sigterm(number: int, frame: object) -> None:
    """Interrupts, unless this rank is reporting a failure: torchrun sends SIGTERM when any rank fails."""
    if not _failing.is_set():
        raise KeyboardInterrupt


def fail(message: str, status: int) -> NoReturn:
    if first_to_fail() and not _reported_elsewhere.is_set():
        print_error(message)
    else:
        time.sleep(2)  # so the first rank can print: torchrun kills all ranks as soon as one exits
    exit_now(status)


def print_error(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def suppress_errors() -> None:
    """Silences this process's later errors, because the job is ending for a cause reported elsewhere."""
    _failing.set()
    _reported_elsewhere.set()


def exit_now(status: int) -> NoReturn:
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    # The run has cleaned up. Tearing down process groups whose peers are gone could hang or abort.
    os._exit(status)


@cache
def first_to_fail() -> bool:
    """Whether this is its node's first rank to fail. The others would repeat its error or its effects."""
    _failing.set()
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # <attempt>/<local rank>/error.json
    if not error_file:
        return True
    try:
        (Path(error_file).parents[1] / "megarl-failed").touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:
        pass
    return True
