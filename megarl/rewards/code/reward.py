"""The `code` reward: runs the reply's Python against the row's tests. docs/graders.md has its limits."""

import os
import re
import socket
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from megarl.errors import UserError
from megarl.outcomes import Cause, Failure, Owner, Unscorable
from megarl.processes.confinement import ResourceLimits, has_landlock
from megarl.processes.sandbox import Confined, Deadline, retry_if_killed
from megarl.rewards.code import program, testing
from megarl.rewards.code.cases import BadTests, Case, FunctionCall, PythonTests, Streams, read_cases
from megarl.rollout.attempt import Attempt

_FENCED = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n]*\n(.*?)```[ \t\r]*$", re.DOTALL | re.MULTILINE)


class CodeReward:
    """Grades the program in a reply by running the row's tests in the sandbox."""

    def __init__(
        self,
        tests_column: str | None = None,
        seconds: float = 5,
        memory_mb: float = 1024,
        output_kb: float = 1024,
        confine_files: bool = True,
    ) -> None:
        for name, value in (("seconds", seconds), ("memory_mb", memory_mb), ("output_kb", output_kb)):
            if not (isinstance(value, int | float) and value > 0):
                raise UserError(f"reward.args.{name} must be a number above 0, not {value!r}")
        if confine_files and not has_landlock():
            raise UserError(
                "the code reward needs Landlock (Linux 5.13), or a program could read its tests from "
                "your data files. reward.args.confine_files=false accepts that"
            )
        self._column, self._seconds = tests_column, seconds
        memory_bytes, file_bytes = int(memory_mb * 2**20), int(output_kb * 1024)
        self._limits = ResourceLimits(memory_bytes, file_bytes, uses_landlock=confine_files)
        if problem := self._run_case("pass", Streams("", "")):
            raise UserError(f"the code reward cannot run an empty program here: {problem}")

    def __call__(self, attempt: Attempt) -> dict[str, Any]:
        """Scores 1 if all tests pass. Stops at the first failure."""
        block = _last_block(attempt.spoken)
        extracted = textwrap.dedent(block)
        try:
            for case in read_cases(attempt.row, self._column):
                if isinstance(case, PythonTests) and _is_vacuous(case, self._limits, self._seconds):
                    raise BadTests("its tests check nothing, as they pass without a program")
                if problem := self._run_case(_prepend_prompt(block, case) or extracted, case):
                    return {"score": 0.0, "extracted": extracted, "failure": problem}
        except BadTests as error:
            raise Unscorable(f"the row cannot be graded: {error}") from error
        return {"score": 1.0, "extracted": extracted}

    def output_of(self, source: str) -> tuple[str, str | None]:
        """Runs a script for a tool. Returns what it printed, and why it failed or None."""
        return retry_if_killed(self._run_script, source, "", self._limits)

    def _run_case(self, source: str, case: Case) -> str | None:
        """Runs one case. Returns why it failed, or None. A fault of the sandbox itself is raised."""
        if not isinstance(case, Streams):
            return retry_if_killed(self._run_tests, source, case)
        limits = replace(self._limits, file_bytes=max(self._limits.file_bytes, 2 * len(case.stdout.encode())))
        printed, problem = retry_if_killed(self._run_script, source, case.stdin, limits)
        if problem or _lines(printed) == _lines(case.stdout):
            return problem
        return f"it printed {printed[:200]!r}"

    def _run_script(self, source: str, stdin: str, limits: ResourceLimits) -> tuple[str, str | None]:
        with _streams(stdin) as streams, _start(program.run_as_script, limits, streams=streams) as script:
            script.send(source)
            try:
                ended = script.wait(Deadline(self._seconds, script))
                script.check_folder()
                failure = None if ended.status == 0 else ended.as_failure()
            except Failure as over_a_limit:
                failure = over_a_limit
            return _read(streams[1]), _explain(failure, streams, limits)

    def _run_tests(self, source: str, case: PythonTests | FunctionCall) -> str | None:
        with _streams("") as streams, ExitStack() as processes:
            one_end, other_end = socket.socketpair()
            with one_end, other_end:
                start = partial(_start, limits=self._limits)
                serving = start(program.serve_as_module, streams=streams, descriptors=[one_end.fileno()])
                module = processes.enter_context(serving)
                running = start(testing.run_tests, descriptors=[other_end.fileno(), streams[1]])
                tests = processes.enter_context(running)
            tests.send(case)
            module.send([case.records if isinstance(case, PythonTests) else "", case.prelude, source])
            deadline = Deadline(self._seconds, module, tests)
            try:
                verdict = tests.receive(deadline)
                module.check_folder()
                if verdict["failure"] == testing.EXITED:
                    raise module.wait(deadline).as_failure()
            except Failure as failure:
                return _explain(failure, streams, self._limits, unexplained=testing.EXITED)
            if verdict["broken"]:
                raise Failure(Cause.MISUSED, f"the row's tests cannot run: {verdict['failure']}")
            return _explain(None, streams, self._limits) or verdict["failure"]


def _explain(
    failure: Failure | None, streams: dict[int, int], limits: ResourceLimits, unexplained: str = ""
) -> str | None:
    """Describes a failure, using stderr if the program exited. Raises one that is not the program's fault."""
    if failure and failure.owner(acts_for_policy=True, repeats=0) is not Owner.POLICY:
        raise failure
    if max(os.fstat(streams[stream]).st_size for stream in (1, 2)) >= limits.file_bytes:
        return f"it wrote more than {limits.file_bytes:,} bytes"
    if failure is None or not failure.detail.startswith("it ended"):
        return failure.detail if failure else None
    last_line = _read(streams[2]).strip().rpartition("\n")[2][:300]
    if unexplained and last_line.startswith("SystemExit"):
        return unexplained
    return last_line or unexplained or failure.detail


def _start(function: Callable[..., None], limits: ResourceLimits, **files: Any) -> closing[Confined]:
    return closing(Confined((program.__name__, testing.__name__), function, limits, **files))


@lru_cache(maxsize=1024)
def _is_vacuous(tests: PythonTests, limits: ResourceLimits, seconds: float) -> bool:
    with _start(testing.pass_without_a_program, limits) as process, suppress(Failure):
        process.send(tests)
        return bool(process.receive(Deadline(seconds, process)))
    return False


@contextmanager
def _streams(stdin: str) -> Iterator[dict[int, int]]:
    """Standard input, output and error, as in-memory files."""
    with ExitStack() as stack:
        files = [stack.enter_context(open(os.memfd_create("stream"), "w+b")) for _ in range(3)]
        files[0].write(stdin.encode())
        files[0].seek(0)
        yield {stream: file.fileno() for stream, file in enumerate(files)}


def _read(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def _last_block(reply: str) -> str:
    """The last fenced Python block, preferring a program to a usage example. Without one, the whole reply."""
    blocks = [(language.lower(), text) for language, text in _FENCED.findall(reply)]
    python = [text for language, text in blocks if language in ("python", "python3", "py")]
    python = python or [text for language, text in blocks if not language] or [reply]
    programs = [text for text in python if re.search(r"\b(def|class|input|stdin)\b", text)]
    return str((programs or python)[-1])


def _prepend_prompt(block: str, case: Case) -> str | None:
    """Prepends HumanEval's prompt if the block is only the body of its last function. Otherwise None."""
    if not (isinstance(case, PythonTests) and case.prelude and re.match(r"\n*[ \t]", block)):
        return None
    return None if f"def {case.entry_point}(" in block else f"{case.prelude.rstrip()}\n{block}"


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
