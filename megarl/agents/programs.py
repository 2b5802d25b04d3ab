"""An agent's process: the variables that it inherits, and how it calls the function or runs the command."""

import asyncio
import inspect
import json
import os
import pickle
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NoReturn

from megarl.agents.endpoint import Endpoint
from megarl.config.agent import AgentConfig
from megarl.errors import UserError
from megarl.outcomes import Cause, Failure
from megarl.plugins import check_signature, load_plugin
from megarl.processes.serving import as_failure
from megarl.rollout.attempt import Verdict

Result = Verdict | str | None  # a score, the text to grade, or None to grade the last reply
_MAX_RESULT_BYTES = 1 << 20
_CLIENT_HINT = "\nEach episode has its own key, so make the client inside the function, or use agent.command"

_BUILT_IN = {
    "verifiers": "megarl.agents.verifiers:Verifiers",
    "claude_code": "megarl.agents.coding:ClaudeCode",
    "codex": "megarl.agents.coding:Codex",
}
# The variables that an agent inherits. They are few, since it may run the model's commands.
_ALLOWED = """
    PATH HOME PWD TMPDIR LD_LIBRARY_PATH XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME HF_HOME
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS
    USER LOGNAME SHELL TERM TZ LANG LANGUAGE LC_ALL LC_CTYPE LC_COLLATE LC_MESSAGES LC_NUMERIC LC_TIME
    PYTHONPATH PYTHONHOME PYTHONHASHSEED PYTHONUNBUFFERED PYTHONUTF8 PYTHONIOENCODING PYTHONNOUSERSITE
    PYTHONDONTWRITEBYTECODE VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION
    OMP_NUM_THREADS CUDA_VISIBLE_DEVICES OPENAI_AGENTS_DISABLE_TRACING
"""


def agent_environment(inherited: Mapping[str, str], passed: Collection[str], host: str) -> dict[str, str]:
    """`passed` holds names and globs. `host` is the endpoint's host, which is added to `no_proxy`."""
    for name in passed:
        if name not in inherited and set(name).isdisjoint("*?["):
            raise UserError(f"agent.pass_env names {name}, which is not set")
    patterns, per_episode = [*_ALLOWED.split(), *passed], Endpoint("", "", 0).variables()
    environment = {
        name: value
        for name, value in inherited.items()
        if name not in per_episode and any(fnmatchcase(name, pattern) for pattern in patterns)
    }
    environment.setdefault("PYTHONUNBUFFERED", "1")  # or a killed agent's output would be lost
    environment.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # tracing would send episodes to OpenAI
    no_proxy = ",".join(filter(None, [inherited.get("no_proxy") or inherited.get("NO_PROXY"), host]))
    return environment | {"no_proxy": no_proxy, "NO_PROXY": no_proxy}


@dataclass(frozen=True)
class AgentInput:
    """What the agent gets for one episode."""

    row: dict[str, Any]
    endpoint: Endpoint
    stdin: str  # only for a command


Program = Callable[[AgentInput], bytes]
"""Returns a pickled `Result` or `Failure`, or replaces the process by the agent's command."""


def play(agent_input: AgentInput, program: Program) -> bytes:
    """The entry point of an episode's process."""
    os.environ.update(agent_input.endpoint.variables())
    return program(agent_input)


def load_program(config: AgentConfig) -> Program:
    """Loads the agent once, in the process from which all episodes are forked."""
    if not config.fn:
        if not shutil.which(config.words[0]):
            raise UserError(f"agent.command: there is no program {config.words[0]!r}, or it may not be run")
        return partial(_exec_command, config.words)
    try:
        function, args = load_plugin(_BUILT_IN.get(config.fn, config.fn), "agent.fn", {}), config.args
        if inspect.isclass(function):
            check_signature(function, f"agent.args do not fit {config.fn}", **args)
            function, args = function(**args), {}
    except UserError as error:
        hint = _CLIENT_HINT if "api_key" in str(error).lower() else ""
        raise UserError(f"{error}{hint}") from error
    problem = f"{config.fn} must take (row, endpoint) and agent.args"
    check_signature(function, problem, "row", "endpoint", **args)
    return partial(_call, partial(function, **args))


def read_last_line(line: str) -> Result:
    """The score in the last line of a command's output, if that line is JSON with a `score`."""
    try:
        printed = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return Verdict.of(printed, "the last line") if isinstance(printed, dict) and "score" in printed else None


def _call(function: Callable[..., Any], agent_input: AgentInput) -> bytes:
    """Calls the function. SIGTERM lets it clean up, and then kills the process, whatever it returns."""
    signals = []

    def on_sigterm(number: int, frame: object) -> NoReturn:
        signals.append(number)
        sys.exit("it was asked to end")

    _reseed()
    signal.signal(signal.SIGTERM, on_sigterm)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        returned = pickle.dumps(_outcome(function, agent_input))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if signals:
            sys.stdout.flush()
            signal.raise_signal(signal.SIGTERM)
    if len(returned) > _MAX_RESULT_BYTES:
        problem = f"it returned {len(returned):,} bytes, and the limit is {_MAX_RESULT_BYTES >> 20} MiB"
        return pickle.dumps(Failure(Cause.RAISED, problem))
    return returned


def _outcome(function: Callable[..., Any], agent_input: AgentInput) -> Result | Failure:
    try:
        result = function(agent_input.row, agent_input.endpoint)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and not error.code:
            return None
        traceback.print_exception(error)
        failure = as_failure(error)
        cause = failure.cause if isinstance(failure, Failure) else Cause.MISUSED
        return Failure(cause, f"it raised {type(error).__name__}")
    try:
        return result if isinstance(result, str | None) else Verdict.of(result, "agent.fn")
    except TypeError as error:
        return Failure(Cause.MISUSED, str(error)[:1000])


def _reseed() -> None:
    """After a fork, Python reseeds its own global generator, and no library's."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _exec_command(words: list[str], agent_input: AgentInput) -> NoReturn:
    with open(os.memfd_create("row"), "w+b") as row:
        row.write(agent_input.stdin.encode() + b"\n")
        row.seek(0)
        os.dup2(row.fileno(), 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(words[0], words)
