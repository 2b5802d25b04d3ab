"""Remote calls between a program and its tests. Plain values are copied; other objects stay in their process.

The other side gets a `Remote` proxy for such an object, and can call it, use its attributes and iterate over
it. A `Remote` is never asked to compare itself with one of the tests' values, since it could lie.
"""

import builtins
import io
import json
import operator
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from megarl.rewards.code import values

_OBJECT_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtins, name) for name in ("next", "len", "bool", "str", "repr", "reversed", "hash")},
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, *error: manager.__exit__(*error),
    **{name: getattr(operator, name) for name in ("call", "getitem", "setitem", "delitem", "neg")},
    "instancecheck": lambda cls, instance: isinstance(instance, cls),
}
_BINARY_OPERATORS = {
    name: getattr(operator, name)
    for name in ["eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "matmul"]
}
_OPERATIONS = {**_OBJECT_OPERATIONS, **_BINARY_OPERATORS, "getattr": getattr, "setattr": setattr}
_OPERATIONS |= {"contains": operator.contains, "iter": iter}
_SCALING = {"mul", "truediv"}  # these accept a plain operand, if the result is a `Remote` too
# Through these methods, a test would give its expected value to the program and trust the answer.
_COMPARISON_METHODS = {"startswith", "endswith", "count", "index", "find", "equals"}
_COMPARISON_METHODS |= {"issubset", "issuperset", "isdisjoint"}


class PeerEnded(BaseException):
    """The other side has exited, or has broken the protocol. `except Exception` must not swallow this."""


class Remote:
    """A proxy for an object in the other process."""

    __slots__ = ("_remote_number", "_remote_peer")

    def __init__(self, peer: "Peer", number: int) -> None:
        object.__setattr__(self, "_remote_peer", peer)
        object.__setattr__(self, "_remote_number", number)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # libraries look for such hooks, as NumPy does for `__array_ufunc__`
            raise AttributeError(name)
        return self._remote_peer.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._remote_peer.request("setattr", self, name, value)

    def __contains__(self, item: Any) -> bool:
        """Trusts the object's own answer only if the tests have constructed it. Otherwise iterates."""
        if id(self) in self._remote_peer.namespaces:
            return bool(self._remote_peer.request("contains", self, item))
        return any(element == item for element in self.__iter__())

    def __iter__(self) -> Any:
        return self._remote_peer.request("iter", self)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Remote, /, *arguments: Any, **keywords: Any) -> Any:
        has_plain_operand = name in _BINARY_OPERATORS and not isinstance(arguments[0], Remote)
        if has_plain_operand and name not in _SCALING:
            return NotImplemented
        result = self._remote_peer.request(name, self, *arguments, **keywords)
        if name == "eq" and result and _equals_everything(self):
            return False
        return NotImplemented if has_plain_operand and not isinstance(result, Remote) else result

    return method


def _equals_everything(remote: Remote) -> bool:
    with suppress(Exception):  # a careless `__eq__` reads the other's attributes
        return bool(remote._remote_peer.request("eq", remote, "no object equals this text"))
    return False


for _name in (*_OBJECT_OPERATIONS, *_BINARY_OPERATORS):
    setattr(Remote, f"__{_name}__", _forwarded(_name))


class Peer:
    """One end of the connection. While it waits for an answer, it serves the other side's calls."""

    def __init__(self, descriptor: int, guards_objects: bool) -> None:
        """The tests' side sets `guards_objects`, as a function's attributes would expose the tests."""
        self._reading, self._writing = open(descriptor, "rb"), open(os.dup(descriptor), "w")  # noqa: SIM115
        self._guards_objects = guards_objects
        self._exported: dict[int, Any] = {}  # our objects that the other side refers to, by id
        self._proxies: dict[int, Any] = {}  # proxies, by the other side's number
        self._numbers: dict[int, int] = {}  # the other side's numbers, by the id of each proxy
        # Ids of trusted proxies: the program's module, its capitalized names (classes), and their results.
        self.namespaces: set[int] = set()
        self.after_call: Callable[[], None] = lambda: None
        self.has_ended = False
        self._lock = threading.RLock()
        self._encode = partial(values.encode, refer=self._refer)
        self._decode = partial(values.decode, resolve=self._resolve)

    def send_value(self, value: Any) -> None:
        self._send(["returned", self._encode(value), []])

    def receive_value(self) -> Any:
        """Serves calls until the other side sends a value. Raises `PeerEnded` if it exits first."""
        return self._await_answer(())

    def request(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            encoded = self._encode(list(arguments))
            self._send([operation, encoded, self._encode(keywords) if keywords else None])
            result = self._await_answer((*arguments, *keywords.values()), may_stop=operation == "next")
        if operation == "call" and id(arguments[0]) in self.namespaces and isinstance(result, Remote):
            self.namespaces.add(id(result))
        return result

    def attribute(self, holder: Remote, name: str) -> Any:
        value = self.request("getattr", holder, name)
        is_comparison = self._guards_objects and name in _COMPARISON_METHODS and isinstance(value, Remote)
        if is_comparison and id(holder) not in self.namespaces:
            problem = f"the program gave an object of its own where the tests use a plain value's {name}"
            raise TypeError(problem)
        return value

    def _await_answer(self, arguments: tuple[Any, ...], may_stop: bool = False) -> Any:
        try:
            while (message := json.loads(self._reading.readline()))[0] in _OPERATIONS:
                self._send(self._execute(*message))
            kind, content, changes = message
            for index, changed in changes:
                _update_in_place(arguments[index], self._decode(changed))
            result = arguments[content] if kind == "argument" else self._decode(content)
            if kind == "raised":
                result = _as_exception(result[0], result[1], result[2], may_stop)
        except Exception as error:
            self.has_ended = True
            raise PeerEnded from error
        self.after_call()
        if kind == "raised":
            raise result
        return result

    def _execute(self, operation: str, encoded: list[Any], encoded_keywords: list[Any] | None) -> list[Any]:
        arguments, keywords = self._decode(encoded), self._decode(encoded_keywords) or {}
        inputs = [*arguments, *keywords.values()]
        mutable = {index: self._encode(value) for index, value in enumerate(inputs) if _is_mutable(value)}
        try:
            if self._guards_objects:
                self._check_allowed(operation, arguments)
            result = _OPERATIONS[operation](*arguments, **keywords)
            if hasattr(result, "cr_code") and not self._guards_objects:
                result = _DeferredCoroutine(result)
            same = [index for index in mutable if inputs[index] is result]
            answer = ["argument", same[0]] if same else ["returned", self._encode(result)]
        except Exception as error:
            public = {name: value for name, value in vars(error).items() if not name.startswith("_")}
            answer = ["raised", self._encode([type(error), str(error), public])]
        after = {index: self._encode(inputs[index]) for index in mutable}
        sys.stdout.flush()
        return [*answer, [[index, after[index]] for index in mutable if after[index] != mutable[index]]]

    def _check_allowed(self, operation: str, arguments: list[Any]) -> None:
        """The program may use only what the tests passed it, and their instances' public attributes."""
        target = arguments[0]
        is_allowed = id(target) in self._exported
        if operation in ("getattr", "setattr"):
            is_open = type(target).__module__ == "__main__" or type(target) in (io.StringIO, io.BytesIO)
            is_allowed &= is_open and not arguments[1].startswith("_")
        if not is_allowed:
            raise AttributeError("a program cannot look into the tests' objects")

    def _send(self, message: list[Any]) -> None:
        try:
            self._writing.write(json.dumps(message) + "\n")
            self._writing.flush()
        except OSError as error:
            self.has_ended = True
            raise PeerEnded from error

    def _refer(self, value: Any) -> list[Any]:
        if id(value) in self._numbers:
            return ["yours", self._numbers[id(value)]]
        self._exported[id(value)] = value
        if not (isinstance(value, type) and issubclass(value, Exception)):
            return ["awaitable" if isinstance(value, _DeferredCoroutine) else "mine", id(value)]
        if value.__module__ == "builtins" and hasattr(builtins, value.__name__):
            return ["built-in exception", value.__name__]
        base = next(cls for cls in value.__bases__ if issubclass(cls, Exception))
        return ["exception", id(value), value.__name__, self._refer(base)]

    def _resolve(self, reference: list[Any]) -> Any:
        tag, number, *details = reference
        if tag == "yours":
            return self._exported[number]
        if tag == "built-in exception":
            if not issubclass(cls := getattr(builtins, number), Exception):
                raise TypeError(f"{number} is no exception")
            return cls
        if tag == "awaitable":
            return _await_remote(Remote(self, number))
        if number not in self._proxies:
            proxy = type(details[0], (self._resolve(details[1]),), {}) if details else Remote(self, number)
            self._proxies[number], self._numbers[id(proxy)] = proxy, number
        return self._proxies[number]


class _DeferredCoroutine:
    """Wraps a coroutine of the program's, to run it when the tests await it."""

    def __init__(self, coroutine: Any) -> None:
        self._coroutine = coroutine

    def __call__(self) -> Any:
        import asyncio

        return asyncio.run(self._coroutine)


async def _await_remote(remote: Remote) -> Any:
    remote._remote_peer._numbers[id(remote)] = remote._remote_number
    return remote._remote_peer.request("call", remote)


def _as_exception(kind: Any, message: str, attributes: dict[str, Any], may_stop: bool) -> Exception:
    """Rebuilds an exception. A stray `StopIteration` is replaced, or it would silently end a test's loop."""
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise TypeError("what was raised is no exception")
    if issubclass(kind, StopIteration | StopAsyncIteration) and not may_stop:
        kind = RuntimeError
    error: Exception = kind.__new__(kind)  # some have constructors with other arguments
    error.args = (str(message),)
    vars(error).update({name: value for name, value in attributes.items() if not hasattr(kind, name)})
    error.__notes__ = ["raised by the other side"]
    return error


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | set | bytearray) or hasattr(type(value), "__array_interface__")


def _update_in_place(target: Any, changed: Any) -> None:
    """Applies the change that the other side made, in place, to its copy of an argument."""
    if isinstance(target, dict | set):
        target.clear()
        target.update(changed)
    elif _is_mutable(target):
        target[:] = changed
