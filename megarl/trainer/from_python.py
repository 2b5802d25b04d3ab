"""Configures and starts a run from Python, with dicts, the plug-ins themselves, and rows in memory."""

import atexit
import base64
import importlib
import io
import json
import os
import pkgutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from megarl.config import Config, loading
from megarl.errors import UserError
from megarl.plugins import name_object
from megarl.processes.claimed_folder import claimed_folder
from megarl.trainer.launch import order_collectives

Settings = str | os.PathLike[str] | Mapping[str, Any]
"""A YAML file, a `key=value` argument, or a dict with sections or dotted keys."""

_RECIPES = "megarl.recipes"


def load_config(arguments: Settings | Sequence[Settings]) -> Config:
    """Merges YAML files, `key=value` arguments and dicts over the defaults; a later one wins.

    In a dict, a plug-in may be the function or class itself. `data.train`, `data.eval` and a suite's `data`
    may be a list of rows or a `datasets.Dataset`.
    """
    listed = [arguments] if isinstance(arguments, str | os.PathLike | Mapping) else arguments
    return loading.load_config([_plain(each, "") for each in listed])


def train(recipe: str, *settings: Settings) -> Path:
    """Runs a built-in recipe in this process, with settings as for `load_config`. Returns the run's folder.

    After Ctrl-C or a notebook's interrupt, it saves and returns. The same call then resumes.
    """
    known = [
        each.name for each in pkgutil.iter_modules(importlib.import_module(_RECIPES).__path__) if each.ispkg
    ]
    if recipe not in known:
        raise UserError(f"there is no recipe {recipe!r}; there are {', '.join(known)}")
    module = importlib.import_module(f"{_RECIPES}.{recipe}.__main__")
    config = load_config([*getattr(module, "DEFAULTS", ()), *settings])
    order_collectives(config)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        config.run.started = time.time()
    module.train(config)
    return Path(config.run.dir).expanduser().absolute()


def _plain(value: Any, key: str) -> Any:
    """The value as YAML could hold it. Objects and rows are written to files, which it then names."""
    holds_data = key in ("data.train", "data.eval") or (
        key.startswith("eval.suites.") and key.endswith(".data")
    )
    if holds_data and _is_rows(value):
        return _write_rows(value, key, "rows")
    if holds_data and isinstance(value, list | tuple):
        return [
            _write_rows(each, key, f"rows{n}") if _is_rows(each) else _plain(each, key)
            for n, each in enumerate(value, 1)
        ]
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if callable(value) and ("args." not in key or key.endswith("env.args.tools")):
        return name_object(value, _new_folder())
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise UserError(f"{key} takes text, numbers, lists and dicts, not a {type(value).__name__}")


def _is_rows(value: Any) -> bool:
    is_dataset = hasattr(value, "features") and hasattr(value, "with_format")
    return is_dataset or (isinstance(value, list | tuple) and any(isinstance(row, Mapping) for row in value))


def _write_rows(rows: Any, key: str, source: str) -> str:
    if not hasattr(rows, "__len__"):
        raise UserError(f"{key} is a stream, which has no end; take a list of its rows")
    path = _new_folder() / f"{source}.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            try:
                print(json.dumps(dict(row), default=_as_json), file=file)
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"{key}: row {number} must be a dict of JSON values and images: {error}"
                ) from error
    return str(path)


def _as_json(value: Any) -> Any:
    if hasattr(value, "getbands"):  # a PIL image
        (value.convert("RGB") if value.mode == "CMYK" else value).save(encoded := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat") or isinstance(value, os.PathLike):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_scratch()))


@cache
def _scratch() -> Path:
    """A private folder that lasts as long as this process."""
    stack, owner = ExitStack(), os.getpid()
    atexit.register(lambda: stack.close() if os.getpid() == owner else None)
    return stack.enter_context(claimed_folder(Path(tempfile.gettempdir()), "megarl-objects-"))
