"""What runs in an episode's process: the agent's function, or its command."""

import asyncio
import inspect
import json
import os
import pickle
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from megarl.agents.config import AgentConfig
from megarl.agents.endpoint import Endpoint
from megarl.errors import UserError
from megarl.plugins import load_plugin
from megarl.rewards.attempt import Verdict

Result = Verdict | str | None  # a score, or the text to grade; with None, that is the last reply

_BUILT_IN = {"verifiers": "megarl.agents.verifiers:Verifiers"}


@dataclass(frozen=True)
class Assignment:
    row: dict[str, Any]
    endpoint: Endpoint


Program = Callable[[Assignment], bytes]
"""Returns a pickled `Result`, or becomes another program."""


def load_program(config: AgentConfig) -> Program:
    """Once, in the process from which all episodes are forked."""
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
    _reseed()
    try:
        result = function(assignment.row, assignment.endpoint)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except SystemExit as exiting:
        if exiting.code:
            raise
        result = None
    if isinstance(result, str):
        return pickle.dumps(result.encode(errors="replace").decode())
    return pickle.dumps(None if result is None else Verdict.of(result, "agent.fn"))


def _reseed() -> None:
    """After a fork, Python reseeds its own global generator, and no library's."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _become(words: list[str], assignment: Assignment) -> NoReturn:
    with open(os.memfd_create("row"), "w+b") as row:
        row.write(json.dumps(assignment.row, default=str).encode() + b"\n")
        row.seek(0)
        os.dup2(row.fileno(), 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(words[0], words)
