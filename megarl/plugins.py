"""Loads plug-ins, each named by a built-in name, `file.py:name` or `package.module:name`.

An object from Python is named `folder/object.pickle:name`, so that other processes can load it.
"""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from megarl.errors import UserError

_IMPORTING = threading.RLock()  # or a thread could get a module that another is still initialising
_PICKLE, _SOURCE = "object.pickle", "source.txt"
_given: dict[str, Any] = {}  # the objects that this process has named


def name_object(plugin: Any, folder: Path) -> str:
    """Stores a function or class in `folder`, and returns its spec. An unpicklable one works only here."""
    inner = plugin.func if isinstance(plugin, partial) else plugin
    defined = inner if hasattr(inner, "__name__") else type(inner)
    spec = f"{folder / _PICKLE}:{defined.__name__.strip('<>')}"
    _given[spec] = plugin
    try:
        stored = cloudpickle.dumps(plugin)
    except Exception as error:  # an object's own `__reduce__` may raise anything
        stored = cloudpickle.dumps(
            UserError(f"it runs in a process of its own, and cannot be pickled: {error}")
        )
    (folder / _PICKLE).write_bytes(stored)
    with suppress(OSError, TypeError):
        bound = repr((plugin.args, plugin.keywords)) if isinstance(plugin, partial) else ""
        (folder / _SOURCE).write_text(inspect.getsource(defined) + bound, encoding="utf-8")
    return spec


def _load_object(spec: str, file: Path, key: str) -> Any:
    if spec in _given:
        return _given[spec]
    if not file.is_file():
        raise UserError(f"{key} was an object of a Python process that has ended; give it again from Python")
    if isinstance(plugin := cloudpickle.loads(file.read_bytes()), UserError):
        raise UserError(f"{key}: {plugin}")
    return plugin


def load_plugin(spec: str, key: str, built_ins: Mapping[str, Any]) -> Any:
    """The callable that `spec` names. `key` is the configuration key to blame in errors."""
    if spec in built_ins:
        return built_ins[spec]
    source, _, name = spec.rpartition(":")
    if not source or not name:
        known = f"one of {', '.join(built_ins)}, " if built_ins else ""
        raise UserError(f"{key}={spec}: expected {known}file.py:name or package.module:name")
    if source.endswith(_PICKLE):
        return _load_object(spec, Path(source), key)
    is_file = source.endswith(".py")
    if is_file and not Path(source).expanduser().is_file():
        raise UserError(f"{key}: no such file: {source}")
    try:
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: importing {source} failed: {_describe(error, source)}") from error
    plugin = getattr(module, name, None)
    if not callable(plugin):
        members = vars(module).items()
        defined = [label for label, value in members if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"{key}: {source} has no function or class {name!r}; it defines {defined}")
    return plugin


def source_file(spec: str) -> Path | None:
    """Finds the file that defines a plug-in, without importing anything."""
    source = spec.rpartition(":")[0]
    candidates = [Path(source).expanduser()]
    if source.endswith(_PICKLE):
        candidates = [Path(source).with_name(_SOURCE)]
    elif source and not source.endswith(".py"):
        stem = source.replace(".", "/")
        candidates = [Path(root, name) for root in sys.path for name in (f"{stem}.py", f"{stem}/__init__.py")]
    return next(filter(Path.is_file, candidates), None)


def import_extra(module: str, package: str) -> Any:
    """Imports an optional dependency of a built-in environment."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this environment needs `pip install {package}`: {error}") from error


def check_signature(function: Any, problem: str, /, *arguments: Any, **keywords: Any) -> None:
    """Raises `UserError`, which starts with `problem`, if `function` does not take these arguments."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise UserError(f"{problem}: {error}") from error


def accepted_keywords(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """The subset of the `offered` keyword arguments that `function` accepts."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _import_file(path: Path) -> ModuleType:
    """Imports a file only once, even if it is also imported by name or is the running script."""
    path = path.expanduser().resolve()
    with _IMPORTING:
        # The file may import its neighbours, as it could if it were run as a script.
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        importlib.invalidate_caches()
        if name := _importable_name(path):
            return importlib.import_module(name)
        return _import_under_private_name(path)


def _importable_name(path: Path) -> str | None:
    """The name under which the file is loaded already, or else the one by which `import` finds it."""

    def is_this_file(file: object) -> bool:
        return isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path

    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and is_this_file(vars(module).get("__file__")):
            return name
    if path.stem.isidentifier() and path.stem not in sys.modules:
        spec = importlib.util.find_spec(path.stem)
        if spec and is_this_file(spec.origin):
            return path.stem
    return None


def _import_under_private_name(path: Path) -> ModuleType:
    """Imports a file such as `my-reward.py` or `math.py`, which `import` cannot reach by its name."""
    name = f"megarl_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _describe(error: BaseException, source: str) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith(Path(source).name)]
    where = f" (line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
