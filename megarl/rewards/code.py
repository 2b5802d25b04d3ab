"""The `code` reward: runs the reply's Python against the row's tests. docs/graders.md has its limits."""

import ast
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.errors import UserError
from megarl.rewards.attempt import Attempt

_SANDBOX = Path(__file__).with_name("sandbox.py")
_FENCED = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n]*\n(.*?)```[ \t\r]*$", re.DOTALL | re.MULTILINE)
_COLUMNS = ("tests", "test", "test_list")


@dataclass(frozen=True)
class _Case:
    tests: str = ""  # Python that runs after the program
    stdin: str = ""
    stdout: str | None = None  # what the program must print


class CodeReward:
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
        self._column, self._seconds, self._output_bytes = tests_column, seconds, int(output_kb * 1024)
        self._limits = {
            "memory": int(memory_mb * 2**20),
            "output": self._output_bytes,
            "files": confine_files,
        }
        if problem := self._run("pass", _Case("pass"), None, seconds=60):
            raise UserError(f"the code reward cannot run an empty program here: {problem}")

    def __call__(self, attempt: Attempt) -> dict[str, Any]:
        """1 if all tests pass. It stops at the first that fails."""
        cases, program = self._cases(attempt.row), _program_in(attempt.spoken)
        if not cases:
            return {"score": None}
        for case in cases:
            if problem := self._run(program, case, attempt.row.get("entry_point"), self._seconds):
                return {"score": 0.0, "extracted": program, "failure": problem}
        return {"score": 1.0, "extracted": program}

    def _cases(self, row: dict[str, Any]) -> list[_Case]:
        names = [name for name in ([self._column] if self._column else _COLUMNS) if name in row]
        if len(names) != 1:
            raise KeyError(f"name the tests' column, one of {list(row)}, in reward.args.tests_column")
        tests = row[names[0]]
        if isinstance(tests, str) and re.match(r"""\s*(\[\s*["{\]]|\{\s*")""", tests):  # JSON in a cell
            tests = json.loads(tests)
        if isinstance(tests, dict):
            pairs = zip(tests["inputs"], tests["outputs"], strict=True)
            tests = [{"input": given, "output": wanted} for given, wanted in pairs]
        tests = [tests] if isinstance(tests, str) else tests or []
        if all(isinstance(test, str) for test in tests):
            source = textwrap.dedent("\n".join(tests))
            _check_runnable(source, row.get("entry_point"))
            return [_Case(source)] if source.strip() else []
        if not all(isinstance(test[part], str) for test in tests for part in ("input", "output")):
            raise TypeError("a test's input and output must be text")
        return [_Case(stdin=test["input"], stdout=test["output"]) for test in tests]

    def _run(self, program: str, case: _Case, entry_point: str | None, seconds: float) -> str | None:
        """Why the case fails, if it does. A fault of the sandbox itself is raised."""
        proof = secrets.token_hex(16)  # so that a program which exits early has not passed
        job = {"program": program, "tests": case.tests, "entry_point": entry_point, "proof": proof}
        with tempfile.TemporaryDirectory(prefix="megarl-code-", ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch, "work")
            folder.mkdir()
            stdin, stdout, stderr, result = (Path(scratch, name) for name in ("in", "out", "err", "result"))
            (folder / "job.json").write_text(json.dumps(job | self._limits))
            stdin.write_text(case.stdin, encoding="utf-8")
            try:
                with stdin.open() as given, stdout.open("w") as output, stderr.open("w") as errors:
                    status = subprocess.run(
                        [sys.executable, "-I", "-B", "-X", "utf8", _SANDBOX, result],
                        cwd=folder,
                        env=_environment(folder),
                        stdin=given,
                        stdout=output,
                        stderr=errors,
                        timeout=seconds,
                    ).returncode
            except subprocess.TimeoutExpired:
                return f"it ran for more than {seconds:g} s"
            printed, complaint = (path.read_text("utf-8", "replace") for path in (stdout, stderr))
            reached = result.read_text("utf-8", "replace") if result.exists() else ""
            overflowed = max(stdout.stat().st_size, stderr.stat().st_size) >= self._output_bytes
        last_line = complaint.strip().rpartition("\n")[2][:300]
        if not reached:
            raise UserError(f"the code reward's sandbox does not start: {last_line}")
        if overflowed:
            return f"it wrote more than {self._output_bytes:,} bytes"
        if status:
            return last_line or f"it ended with status {status}"
        if case.stdout is None:
            return None if reached.endswith(proof) else "it exited before the tests had ended"
        return None if _lines(printed) == _lines(case.stdout) else f"it printed {printed[:200]!r}"


def _check_runnable(source: str, entry_point: str | None) -> None:
    """Tests that do not parse would fail every program, and tests that nothing calls would pass every one."""
    tree = ast.parse(source, "the row's tests")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    scopes: list[tuple[list[ast.stmt], int]] = [(tree.body, 0), *((each.body, 1) for each in classes)]
    for statements, given in scopes:  # a method is given `self`
        for node in statements:
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.name in used:
                continue
            if node.name == "check" and not (entry_point or given):
                raise ValueError("the row's tests define check(), so the row needs an entry_point column")
            if node.name.startswith("test") and len(node.args.args) - len(node.args.defaults) > given:
                raise ValueError(
                    f"{node.name} takes arguments, but pytest's fixtures and marks do not run here"
                )


def _program_in(reply: str) -> str:
    """The last fenced block of Python that is more than an example of use, else the whole reply."""
    blocks = [(language.lower(), text) for language, text in _FENCED.findall(reply)]
    python = [text for language, text in blocks if language in ("python", "python3", "py")]
    python = python or [text for language, text in blocks if not language] or [reply]
    programs = [text for text in python if re.search(r"\b(def|class|input|stdin)\b", text)]
    return textwrap.dedent((programs or python)[-1])


def _environment(folder: Path) -> dict[str, str]:
    return {"PATH": os.defpath, "HOME": str(folder), "TMPDIR": str(folder), "OMP_NUM_THREADS": "1"}


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
