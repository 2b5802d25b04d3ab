"""The tests' process. A name is the tests' own, else one of Python's, and only then the program's."""

import ast
import asyncio
import builtins
import collections
import importlib
import inspect
import math
import os
import sys
import traceback
import types
import unittest
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.processes.sandbox import Channel
from megarl.rewards.code.calls import Peer, PeerEnded, Remote
from megarl.rewards.code.cases import FunctionCall, PythonTests

_ALIASES = {"np": "numpy"}
# Tests compare with these, and often leave the import to the program.
_COMPARISONS = {"Counter": collections.Counter, "isclose": math.isclose}
_TOLERANCE = 1e-5  # for floats, as LeetCode's outputs have five decimal places
EXITED = "it exited before the tests had ended"


@dataclass(frozen=True)
class _Program:
    names: Collection[str]
    look_up: Callable[[str], Any]


def run_tests(channel: Channel, connection: int, printed: int) -> None:
    """It answers with the `failure`, which is None for a pass, and whether the tests are `broken`."""
    case, peer = channel.receive(), Peer(connection, guards_objects=True)
    try:
        module, names = peer.receive_value()
        peer.namespaces.add(id(module))
        peer.after_call = _Relay(printed).pass_on

        def look_up(name: str) -> Any:
            value = getattr(module, name)
            if name[0].isupper():
                peer.namespaces.add(id(value))
            return value

        program = _Program(set(map(str, names)), look_up)
        _run_call(case, program) if isinstance(case, FunctionCall) else _run_python(case, program)
    except BaseException as error:
        if not peer.has_ended:
            channel.answer({"failure": _describe(error), "broken": _lacks_module(error)})
            return
    channel.answer({"failure": EXITED if peer.has_ended else None, "broken": False})


def pass_without_a_program(channel: Channel) -> None:
    """It answers whether the tests pass both when all functions return None, and when they return junk."""
    tests: PythonTests = channel.receive()
    names = _free_names(ast.walk(ast.parse(tests.source))) - vars(builtins).keys()
    try:
        for stub in (_returning(None), lambda *arguments, **keywords: object()):
            _run_python(tests, _Program({*names, *filter(None, [tests.entry_point])}, _returning(stub)))
    except BaseException:
        channel.answer(False)
    else:
        channel.answer(True)


def _returning(result: Any) -> Callable[..., Any]:
    return lambda *arguments, **keywords: result


class _Relay:
    """Tests that replace `sys.stdout` expect to get what the program prints."""

    def __init__(self, printed: int) -> None:
        self._printed, self._read = printed, os.fstat(printed).st_size

    def pass_on(self) -> None:
        size = os.fstat(self._printed).st_size
        if size > self._read and sys.stdout is not sys.__stdout__:
            sys.stdout.write(os.pread(self._printed, size - self._read, self._read).decode())
        self._read = size


class _Names(dict[str, Any]):
    """The tests' built-in names. A program cannot replace one, nor a module such as `math`."""

    def __init__(self, nodes: Sequence[ast.AST], entry_point: str | None, program: _Program) -> None:
        super().__init__(vars(builtins) | _COMPARISONS)
        self._program = program
        holders = (node.value for node in nodes if isinstance(node, ast.Attribute))
        used_as_modules = {holder.id for holder in holders if isinstance(holder, ast.Name)}
        self._modules = used_as_modules & (sys.stdlib_module_names | _ALIASES.keys())
        free = _free_names(nodes) - self._modules
        # Some of MBPP's functions have names such as `sum`. Their tests use no other name of the program's.
        subjects = {entry_point} if entry_point else free if free <= self.keys() else set()
        for name in subjects & self.keys() & set(program.names):
            del self[name]

    def __missing__(self, name: str) -> Any:
        if name in self._modules:
            return importlib.import_module(_ALIASES.get(name, name))
        if name not in self._program.names:
            raise KeyError(name)
        value = self._program.look_up(name)
        if isinstance(value, Remote):  # a plain value is a copy, and may change
            self[name] = value
        return value

    def as_module(self) -> types.ModuleType:
        """For `from solution import ...`"""

        def look_up(name: str) -> Any:
            if name.startswith("__") or name not in self._program.names:
                raise AttributeError(f"the program has no {name}")
            return self._program.look_up(name)

        module = types.ModuleType("solution")
        vars(module).update(__getattr__=look_up, __all__=[])  # a star finds its names by `__missing__`
        return module


def _free_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Those that the tests use, and bind nowhere."""
    used, bound = set[str](), {"__name__"}
    for node in nodes:
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
            bound.add(str(node.name))
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.Import | ast.ImportFrom) and getattr(node, "module", "") != "solution":
            bound.update((alias.asname or alias.name).partition(".")[0] for alias in node.names)
    return used - bound


def _run_python(tests: PythonTests, program: _Program) -> None:
    """Its statements, then HumanEval's `check`, and the functions and classes that pytest would collect."""
    tree = ast.parse(tests.source)
    outer = _Names(list(ast.walk(tree)), tests.entry_point, program)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.modules["solution"], names = outer.as_module(), vars(module)
    names["__builtins__"] = outer
    vars(unittest)["main"] = _returning(None)  # it would exit
    exec(compile(tests.prelude, "prompt", "exec"), names)
    names.pop(str(tests.entry_point), None)
    exec(compile(tree, "tests", "exec"), names)
    if tests.entry_point and "check" in names:
        names["check"](eval(tests.entry_point, names))  # which may be `Solution().method`
    for name, value in list(names.items()):
        if not (inspect.isclass(value) or inspect.isfunction(value)) or value.__module__ != "__main__":
            continue
        if inspect.isclass(value) and issubclass(value, unittest.TestCase):
            _run_unittest(value)
        elif inspect.isclass(value) and name.startswith("Test"):
            for method in filter(lambda each: each.startswith("test"), dir(value)):
                _call(getattr(value(), method))
        elif inspect.isfunction(value) and name.startswith("test"):
            _call(value)


def _run_unittest(case: type[unittest.TestCase]) -> None:
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result)
    for _, trace in (*result.errors, *result.failures):
        raise AssertionError(trace.strip().rpartition("\n")[2])


def _call(test: Any) -> None:
    """One that needs arguments is a helper, which the tests' own statements have called."""
    if all(each.default is not each.empty for each in inspect.signature(test).parameters.values()):
        result = test()
        if inspect.iscoroutine(result):
            asyncio.run(result)


def _run_call(call: FunctionCall, program: _Program) -> None:
    is_method = "Solution" in program.names
    function = getattr(program.look_up("Solution")(), call.name) if is_method else program.look_up(call.name)
    if not _matches(result := function(*call.arguments), call.expected):
        raise AssertionError(f"it returned {result!r:.200}")


def _matches(result: Any, expected: Any) -> bool:
    """`expected` is from JSON, which has no tuples."""
    if isinstance(expected, list) and isinstance(result, list | tuple):
        return len(result) == len(expected) and all(map(_matches, result, expected))
    if isinstance(expected, float) and isinstance(result, int | float):
        return math.isclose(result, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(result == expected)


def _describe(error: BaseException) -> str:
    return EXITED if isinstance(error, PeerEnded) else traceback.format_exception_only(error)[0].strip()[:300]


def _lacks_module(error: BaseException) -> bool:
    """Only the import system gives such an error its `name`, so the program cannot fake one."""
    return isinstance(error, ModuleNotFoundError) and error.name is not None
