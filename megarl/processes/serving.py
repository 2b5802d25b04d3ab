"""The worker process's side: builds one object, and answers calls to its methods.

It serves either plain methods, one at a time and with no event loop running, or async methods concurrently.
"""

import asyncio
import inspect
import os
import pickle
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from megarl.concurrency import run_to_end
from megarl.errors import UserError
from megarl.outcomes import Cause, Failure, Unscorable
from megarl.processes.stop_signals import STOP_SIGNALS


@dataclass(frozen=True)
class Call:
    """A request to the worker."""

    number: int
    method: str | None = None  # None cancels the call of this number
    arguments: tuple[Any, ...] = ()


def serve(cls: type, arguments: tuple[Any, ...], prepared: None, descriptor: int) -> None:
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        try:
            instance = cls(*arguments)
        except BaseException as error:
            _answer(connection, 0, as_failure(error))
            connection.recv()  # an exit could overtake the answer
            return
        _answer(connection, 0, None)
        while True:
            call = connection.recv()
            if call.method is None:
                continue
            method = getattr(instance, call.method)
            if inspect.iscoroutinefunction(method):
                run_to_end(_serve_concurrently(connection, instance, call))
            try:
                result = method(*call.arguments)
            except BaseException as error:  # `sys.exit` is a failure like any other
                result = as_failure(error)
            _answer(connection, call.number, result)


async def _serve_concurrently(connection: Connection, instance: Any, first: Call) -> None:
    loop = asyncio.get_running_loop()
    running: dict[int, asyncio.Task[Any]] = {}

    async def run(call: Call) -> Any:
        try:
            return await getattr(instance, str(call.method))(*call.arguments)
        except BaseException as error:
            return as_failure(error)

    def finish(number: int) -> None:
        task = running.pop(number)
        cancelled = Failure(Cause.RAISED, "it was cancelled")
        _answer(connection, number, cancelled if task.cancelled() else task.result())

    def begin(call: Call) -> None:
        if call.method:
            running[call.number] = loop.create_task(run(call))
            running[call.number].add_done_callback(lambda _: finish(call.number))
        elif call.number in running:
            running[call.number].cancel()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                loop.call_soon_threadsafe(begin, connection.recv())
        os._exit(0)

    begin(first)
    threading.Thread(target=listen, daemon=True).start()
    await loop.create_future()  # for ever


def as_failure(error: BaseException) -> Failure | UserError:
    """Converts an exception from a user's code to one that can be sent to another process."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, UserError):
        return UserError(str(error))
    if isinstance(error, Unscorable):
        return Failure(Cause.UNSCORABLE, str(error) or "it raised megarl.Unscorable")
    is_killed = isinstance(error, subprocess.CalledProcessError) and -error.returncode in STOP_SIGNALS
    detail = "".join(traceback.format_exception(error)).rstrip()
    return Failure(Cause.KILLED if is_killed else Cause.RAISED, detail)


def _answer(connection: Connection, number: int, result: Any) -> None:
    sys.stdout.flush()
    try:
        message = pickle.dumps((number, result))
    except Exception as error:  # whatever the user's object raises
        message = pickle.dumps((number, as_failure(error)))
    connection.send_bytes(message)
