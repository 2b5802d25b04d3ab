"""The sandboxed process that runs the tests. Names resolve in the tests, then Python, then the program."""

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
    """Answers with the `failure`, which is None for a pass, and whether the tests themselves are `broken`."""
    case, peer = channel.receive(), Peer(connection, guards_objects=True)
    try:
        module, names = peer.receive_value()
        peer.namespaces.add(id(module))
        peer.after_call = _OutputRelay(printed).forward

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
    """Answers whether the tests pass both with stubs that return None and with stubs that return junk."""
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


class _OutputRelay:
    """Forwards the program's output to tests that capture it by replacing `sys.stdout`."""

    def __init__(self, printed: int) -> None:
        self._printed, self._offset = printed, os.fstat(printed).st_size

    def forward(self) -> None:
        size = os.fstat(self._printed).st_size
        if size > self._offset and sys.stdout is not sys.__stdout__:
            sys.stdout.write(os.pread(self._printed, size - self._offset, self._offset).decode())
        self._offset = size


class _Builtins(dict[str, Any]):
    """The tests' `__builtins__`, which falls back to the program. That cannot shadow a built-in or `math`."""

    def __init__(self, nodes: Sequence[ast.AST], entry_point: str | None, program: _Program) -> None:
        super().__init__(vars(builtins) | _COMPARISONS)
        self._program = program
        holders = (node.value for node in nodes if isinstance(node, ast.Attribute))
        used_as_modules = {holder.id for holder in holders if isinstance(holder, ast.Name)}
        self._modules = used_as_modules & (sys.stdlib_module_names | _ALIASES.keys())
        free = _free_names(nodes) - self._modules
        # Some of MBPP's functions have names such as `sum`. Their tests use no other name of the program's.
        under_test = free if free <= self.keys() else set()
        under_test = {entry_point} if entry_point else under_test
        for name in under_test & self.keys() & set(program.names):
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
        """The program as a module, for `from solution import ...`."""

        def look_up(name: str) -> Any:
            if name.startswith("__") or name not in self._program.names:
                raise AttributeError(f"the program has no {name}")
            return self._program.look_up(name)

        module = types.ModuleType("solution")
        vars(module).update(__getattr__=look_up, __all__=[])  # `import *` relies on `__missing__`
        return module


def _free_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that the tests use but never bind."""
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
    """Runs the top-level statements, HumanEval's `check`, and then the tests that pytest would collect."""
    tree = ast.parse(tests.source)
    outer = _Builtins(list(ast.walk(tree)), tests.entry_point, program)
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
            for method in [member for member in dir(value) if member.startswith("test")]:
                _run_test_function(getattr(value(), method))
        elif inspect.isfunction(value) and name.startswith("test"):
            _run_test_function(value)


def _run_unittest(case: type[unittest.TestCase]) -> None:
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result)
    for _, trace in (*result.errors, *result.failures):
        raise AssertionError(trace.strip().rpartition("\n")[2])


def _run_test_function(test: Any) -> None:
    """Runs a test function. One that needs arguments is a helper, which the tests call themselves."""
    if all(param.default is not param.empty for param in inspect.signature(test).parameters.values()):
        result = test()
        if inspect.iscoroutine(result):
            asyncio.run(result)


def _run_call(call: FunctionCall, program: _Program) -> None:
    is_method = "Solution" in program.names
    function = getattr(program.look_up("Solution")(), call.name) if is_method else program.look_up(call.name)
    if not _matches(result := function(*call.arguments), call.expected):
        raise AssertionError(f"it returned {result!r:.200}")


def _matches(result: Any, expected: Any) -> bool:
    """Compares a result with `expected`, which came from JSON and so has lists for tuples."""
    if isinstance(expected, list) and isinstance(result, list | tuple):
        return len(result) == len(expected) and all(map(_matches, result, expected))
    if isinstance(expected, float) and isinstance(result, int | float):
        return math.isclose(result, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(result == expected)


def _describe(error: BaseException) -> str:
    return EXITED if isinstance(error, PeerEnded) else traceback.format_exception_only(error)[0].strip()[:300]


def _lacks_module(error: BaseException) -> bool:
    """Whether the tests import a missing module. Only a real import sets `name`, so it cannot be faked."""
    return isinstance(error, ModuleNotFoundError) and error.name is not None
