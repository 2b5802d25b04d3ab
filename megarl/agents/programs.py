"""What runs in an episode's process: the agent's function, or its command."""

import asyncio
import inspect
import json
import os
import pickle
import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from megarl.agents.endpoint import Endpoint
from megarl.config.agent import AgentConfig
from megarl.errors import UserError
from megarl.outcomes import Cause, Failure
from megarl.plugins import load_plugin
from megarl.processes.serving import as_failure
from megarl.rollout.attempt import Verdict

# A score, or the text to grade; with None, that is the last reply.
Result = Verdict | str | None
MOST_RETURNED_BYTES = 1 << 20
_CLIENT_HINT = "\nEach episode has its own key, so make the client inside the function, or use agent.command"

_BUILT_IN = {"verifiers": "megarl.agents.verifiers:Verifiers"}


@dataclass(frozen=True)
class Assignment:
    row: dict[str, Any]
    endpoint: Endpoint
    piped: str  # a command's standard input


Program = Callable[[Assignment], bytes]
"""Returns a pickled `Result` or `Failure`, or becomes another program."""


def load_program(config: AgentConfig) -> Program:
    """Once, in the process from which all episodes are forked."""
    try:
        return _load(config)
    except UserError as error:
        raise UserError(f"{error}{_CLIENT_HINT if 'api_key' in str(error).lower() else ''}") from error


def play(assignment: Assignment, program: Program) -> bytes:
    """An episode's process runs this."""
    os.environ.update(assignment.endpoint.variables())
    return program(assignment)


def _load(config: AgentConfig) -> Program:
    if not config.fn:
        if not shutil.which(config.words[0]):
            raise UserError(f"agent.command: there is no program {config.words[0]!r}, or it may not be run")
        return partial(_become, config.words)
    function, args = load_plugin(_BUILT_IN.get(config.fn, config.fn), "agent.fn", {}), config.args
    if inspect.isclass(function):
        _check_signature(function, f"agent.args do not fit {config.fn}", **args)
        function, args = function(**args), {}
    _check_signature(
        function, f"{config.fn} must take (row, endpoint) and agent.args", "row", "endpoint", **args
    )
    return partial(_call, partial(function, **args))


def read_last_line(line: str) -> Result:
    """Of a command's output."""
    try:
        printed = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return Verdict.of(printed, "the last line") if isinstance(printed, dict) and "score" in printed else None


def _check_signature(function: Any, problem: str, /, *arguments: Any, **keywords: Any) -> None:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise UserError(f"{problem}: {error}") from error


def _call(function: Callable[..., Any], assignment: Assignment) -> bytes:
    """On SIGTERM the function may clean up. The process then dies of it, whatever has been returned."""
    signals = []

    def wind_up(number: int, frame: object) -> NoReturn:
        signals.append(number)
        sys.exit("it was asked to end")

    _reseed()
    signal.signal(signal.SIGTERM, wind_up)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        returned = pickle.dumps(_outcome(function, assignment))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if signals:
            sys.stdout.flush()
            signal.raise_signal(signal.SIGTERM)
    if len(returned) > MOST_RETURNED_BYTES:
        too_much = f"it returned {len(returned):,} bytes, and the limit is {MOST_RETURNED_BYTES >> 20} MiB"
        return pickle.dumps(Failure(Cause.RAISED, too_much))
    return returned


def _outcome(function: Callable[..., Any], assignment: Assignment) -> Result | Failure:
    try:
        result = function(assignment.row, assignment.endpoint)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and not error.code:
            return None
        traceback.print_exception(error)
        failure = as_failure(error)
        cause = failure.cause if isinstance(failure, Failure) else Cause.MISUSED
        return Failure(cause, f"it raised {type(error).__name__}")
    if isinstance(result, str):
        return result
    try:
        return None if result is None else Verdict.of(result, "agent.fn")
    except TypeError as error:
        return Failure(Cause.MISUSED, str(error)[:1000])


def _reseed() -> None:
    """After a fork, Python reseeds its own global generator, and no library's."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _become(words: list[str], assignment: Assignment) -> NoReturn:
    with open(os.memfd_create("row"), "w+b") as row:
        row.write(assignment.piped.encode() + b"\n")
        row.seek(0)
        os.dup2(row.fileno(), 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(words[0], words)
