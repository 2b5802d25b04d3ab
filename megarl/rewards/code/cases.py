"""Reads a row's tests: Python, or inputs and outputs, as in HumanEval, MBPP and LiveCodeBench."""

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
    source: str
    entry_point: str | None = None
    prelude: str = ""  # HumanEval's prompt, whose imports and helpers both the program and the tests use
    records: str = ""  # the tests' classes, such as `ListNode`, of which the program may make instances too


@dataclass(frozen=True)
class FunctionCall:
    name: str  # of a function, or of a method of `Solution`
    arguments: list[Any]
    expected: Any
    prelude: str = _LEETCODE_IMPORTS


@dataclass(frozen=True)
class Streams:
    stdin: str
    stdout: str


Case = PythonTests | FunctionCall | Streams


def read_cases(row: dict[str, Any], column: str | None) -> Iterator[Case]:
    """At least one, or it raises `BadTests`. Later columns are read only when their cases are asked for."""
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
        cell = _TextOnly(io.BytesIO(zlib.decompress(base64.b64decode(cell)))).load()
    tests = _parsed(cell)
    if isinstance(tests, dict):
        pairs = zip(tests["inputs"], tests["outputs"], strict=True)
        shared = {"metadata": {"func_name": tests.get("fn_name")}}
        tests = [{"input": given, "output": wanted, **shared} for given, wanted in pairs]
    tests = [tests] if isinstance(tests, str) else tests or []
    if not all(isinstance(test, str) for test in tests):
        return [_input_and_output(test, row) for test in tests]
    if not (source := textwrap.dedent("\n".join(tests))).strip():
        return []
    setup = [_parsed(row.get(each)) or "" for each in _MBPP_SETUP]
    source = "\n".join([*(each if isinstance(each, str) else "\n".join(each) for each in setup), source])
    entry_point = row.get("entry_point") or None
    return [
        PythonTests(source, entry_point, _code_prompt(row, entry_point), _read_python(source, entry_point))
    ]


def _parsed(cell: Any) -> Any:
    return json.loads(cell) if isinstance(cell, str) and _JSON.match(cell) else cell


def _input_and_output(test: dict[str, Any], row: dict[str, Any]) -> Case:
    if not all(isinstance(test[part], str) for part in ("input", "output")):
        raise BadTests("a test's input and output must be text")
    holders = (_parsed(each.get("metadata")) for each in (test, row))
    names = (each.get("func_name") for each in holders if isinstance(each, dict))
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
    """Returns the tests' record classes. Tests that do not parse would fail every program."""
    try:
        tree = ast.parse(source, "the tests")
    except SyntaxError as error:
        raise BadTests(f"its tests are not Python: {error}") from error
    _require_a_check(tree, entry_point)
    return "\n".join(map(ast.unparse, filter(_is_record, tree.body)))


def _is_record(node: ast.AST) -> bool:
    """A class that only keeps its constructor's arguments, and so gives nothing of the tests away."""
    match node:
        case ast.ClassDef(
            bases=[], decorator_list=[], body=[ast.FunctionDef(name="__init__") as constructor]
        ):
            parts = list(ast.walk(constructor))
            has_values = any(isinstance(part, ast.Constant) and part.value for part in parts)
            return not (has_values or any(isinstance(part, ast.Call) for part in parts))
    return False


def _require_a_check(tree: ast.Module, entry_point: str | None) -> None:
    """Tests that nothing calls would pass every program."""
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
    for statement in running:  # which grows by what it calls
        for part in ast.walk(statement):
            if _is_check(part):
                return
            if isinstance(part, ast.Name) and part.id in definitions:
                running.append(definitions.pop(part.id))
    uncalled = f", as nothing calls {next(iter(definitions))}" if definitions else ""
    raise BadTests(f"its tests check nothing{uncalled}")


def _is_collected(node: ast.AST, used: set[str], given: int = 0) -> bool:
    """By pytest or unittest. A method is `given` one argument."""
    if isinstance(node, ast.ClassDef):
        has_tests = [_is_collected(each, used, given=1) for each in node.body]
        return any(has_tests) and (node.name.startswith("Test") or bool(node.bases))
    if not (isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")):
        return False
    if len(node.args.args) - len(node.args.defaults) > given and node.name not in used:
        raise BadTests(f"{node.name} takes arguments, but pytest's fixtures and marks do not run here")
    return True


def _is_check(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        return any(isinstance(each, ast.Name) for each in ast.walk(node.test)) or not _is_true(node.test)
    is_checking_call = isinstance(node, ast.Call) and _CHECKING_CALL.search(ast.unparse(node.func))
    return isinstance(node, ast.Raise) or bool(is_checking_call)


def _is_true(constant: ast.expr) -> bool:
    """`assert False` marks a line that must not be reached."""
    return not isinstance(constant, ast.Constant) or bool(constant.value)


class _TextOnly(pickle.Unpickler):
    """LiveCodeBench pickles the JSON of its private tests. A pickle that names any class could run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")
