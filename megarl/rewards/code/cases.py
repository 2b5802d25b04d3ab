"""Reads a row's tests (Python, or inputs and outputs) in the formats of HumanEval, MBPP and LiveCodeBench."""

import ast
import base64
import io
import json
import pickle
import re
import textwrap
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

_COLUMNS = ("tests", "test", "test_list")
_LIVE_CODE_BENCH = ("public_test_cases", "private_test_cases")
_MBPP_SETUP = ("test_imports", "test_setup_code")
_JSON = re.compile(r"""\s*(\[\s*["{\]]|\{\s*")""")
_CHECKING_CALL = re.compile(r"assert|raises|fail|exit|testmod", re.IGNORECASE)
# LeetCode's starter code uses these without importing them.
_LEETCODE_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from operator import add, and_, itemgetter, mul, or_, sub, xor
from typing import *
from collections import ChainMap, Counter, OrderedDict
from builtins import pow
sys.setrecursionlimit(50_000)
"""


class BadTests(ValueError):
    """The row's tests could not tell a right program from a wrong one."""


@dataclass(frozen=True)
class PythonTests:
    """Tests that are written in Python."""

    source: str
    entry_point: str | None = None
    prelude: str = ""  # HumanEval's prompt, whose imports and helpers both the program and the tests use
    records: str = ""  # the source of the tests' data classes, such as `ListNode`, which the program may use


@dataclass(frozen=True)
class FunctionCall:
    """A test that calls one function and compares its result."""

    name: str  # of a function, or of a method of `Solution`
    arguments: list[Any]
    expected: Any
    prelude: str = _LEETCODE_IMPORTS


@dataclass(frozen=True)
class Streams:
    """A test that runs the program as a script and compares what it prints."""

    stdin: str
    stdout: str


Case = PythonTests | FunctionCall | Streams


def read_cases(row: dict[str, Any], column: str | None) -> Iterator[Case]:
    """Yields at least one case, or raises `BadTests`. Each column is parsed only when it is reached."""
    names = [name for name in ([column] if column else _COLUMNS) if name in row]
    if not (names or column):
        names = [name for name in _LIVE_CODE_BENCH if name in row]
    if not names or (len(names) > 1 and names[0] in _COLUMNS):
        raise BadTests(f"name the tests' column, one of {list(row)}, in reward.args.tests_column")
    has_cases = False
    for name in names:
        try:
            cases = _cases_in(row[name], name, row)
        except BadTests:
            raise
        except (ValueError, LookupError, TypeError, zlib.error, pickle.UnpicklingError) as error:
            raise BadTests(f"{name!r} cannot be read as tests: {type(error).__name__}: {error}") from error
        has_cases |= bool(cases)
        yield from cases
    if not has_cases:
        raise BadTests(f"{names[0]!r} holds no tests, so they check nothing")


def _cases_in(cell: Any, name: str, row: dict[str, Any]) -> list[Case]:
    if name in _LIVE_CODE_BENCH and isinstance(cell, str) and cell.strip() and not _JSON.match(cell):
        cell = _TextUnpickler(io.BytesIO(zlib.decompress(base64.b64decode(cell)))).load()
    tests = _parse_if_json(cell)
    if isinstance(tests, dict):
        pairs = zip(tests["inputs"], tests["outputs"], strict=True)
        shared = {"metadata": {"func_name": tests.get("fn_name")}}
        tests = [{"input": given, "output": wanted, **shared} for given, wanted in pairs]
    tests = [tests] if isinstance(tests, str) else tests or []
    if not all(isinstance(test, str) for test in tests):
        return [_io_case(test, row) for test in tests]
    if not (source := textwrap.dedent("\n".join(tests))).strip():
        return []
    setup = [_parse_if_json(row.get(part)) or "" for part in _MBPP_SETUP]
    source = "\n".join([*(part if isinstance(part, str) else "\n".join(part) for part in setup), source])
    entry_point = row.get("entry_point") or None
    prelude = _code_prompt(row, entry_point)
    return [PythonTests(source, entry_point, prelude, _read_python(source, entry_point))]


def _parse_if_json(cell: Any) -> Any:
    return json.loads(cell) if isinstance(cell, str) and _JSON.match(cell) else cell


def _io_case(test: dict[str, Any], row: dict[str, Any]) -> Case:
    if not all(isinstance(test[part], str) for part in ("input", "output")):
        raise BadTests("a test's input and output must be text")
    holders = (_parse_if_json(holder.get("metadata")) for holder in (test, row))
    names = (holder.get("func_name") for holder in holders if isinstance(holder, dict))
    name = next(filter(None, names), None)
    if test.get("testtype", "functional" if name else "stdin") != "functional":
        return Streams(test["input"], test["output"])
    if not name:
        raise BadTests("its tests call a function, so 'metadata' must have its func_name")
    arguments = [json.loads(line) for line in test["input"].split("\n") if line.strip()]
    return FunctionCall(name, arguments, json.loads(test["output"]))


def _code_prompt(row: dict[str, Any], entry_point: str | None) -> str:
    """The row's prompt, if that is Python which ends in the function that is to be written."""
    with suppress(SyntaxError, ValueError, IndexError):
        if entry_point and isinstance(prompt := row.get("prompt"), str):
            last = ast.parse(prompt).body[-1]
            return prompt if isinstance(last, ast.FunctionDef) and last.name == entry_point else ""
    return ""


@lru_cache(maxsize=64)  # a group's episodes share their row
def _read_python(source: str, entry_point: str | None) -> str:
    """Validates the tests, and returns the source of their record classes."""
    try:
        tree = ast.parse(source, "the tests")
    except SyntaxError as error:
        raise BadTests(f"its tests are not Python: {error}") from error
    _require_a_check(tree, entry_point)
    return "\n".join(map(ast.unparse, filter(_is_record, tree.body)))


def _is_record(node: ast.AST) -> bool:
    """Whether this is a class that only stores its constructor's arguments, and so reveals no test."""
    match node:
        case ast.ClassDef(bases=[], decorator_list=[], body=[ast.FunctionDef(name="__init__") as init]):
            parts = list(ast.walk(init))
            has_values = any(isinstance(part, ast.Constant) and part.value for part in parts)
            return not (has_values or any(isinstance(part, ast.Call) for part in parts))
    return False


def _require_a_check(tree: ast.Module, entry_point: str | None) -> None:
    """Raises `BadTests` unless a check is reachable. Tests that nothing calls would pass every program."""
    definitions: dict[str, ast.AST] = {}
    running: list[ast.AST] = []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            definitions[node.name] = node
        else:
            running.append(node)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if "check" in definitions.keys() - used and not entry_point:
        raise BadTests("its tests define check(), so the row needs an entry_point column")
    for name in [name for name, node in definitions.items() if name == "check" or _is_collected(node, used)]:
        running.append(definitions.pop(name))
    for statement in running:  # the list grows by the definitions that it uses
        for part in ast.walk(statement):
            if _is_check(part):
                return
            if isinstance(part, ast.Name) and part.id in definitions:
                running.append(definitions.pop(part.id))
    uncalled = f", as nothing calls {next(iter(definitions))}" if definitions else ""
    raise BadTests(f"its tests check nothing{uncalled}")


def _is_collected(node: ast.AST, used: set[str], bound_args: int = 0) -> bool:
    """Whether pytest or unittest would collect this test. `bound_args` is 1 for a method's `self`."""
    if isinstance(node, ast.ClassDef):
        has_tests = [_is_collected(member, used, bound_args=1) for member in node.body]
        return any(has_tests) and (node.name.startswith("Test") or bool(node.bases))
    if not (isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")):
        return False
    if len(node.args.args) - len(node.args.defaults) > bound_args and node.name not in used:
        raise BadTests(f"{node.name} takes arguments, but pytest's fixtures and marks do not run here")
    return True


def _is_check(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        is_assert_false = isinstance(node.test, ast.Constant) and not node.test.value  # must not be reached
        return is_assert_false or any(isinstance(part, ast.Name) for part in ast.walk(node.test))
    is_checking_call = isinstance(node, ast.Call) and _CHECKING_CALL.search(ast.unparse(node.func))
    return isinstance(node, ast.Raise) or bool(is_checking_call)


class _TextUnpickler(pickle.Unpickler):
    """Unpickles LiveCodeBench's private tests, a JSON string. Rejects any class, which could run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")
