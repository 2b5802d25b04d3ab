"""Loads YAML files and `key=value` arguments into a `Config`, and dumps one back to YAML."""

import copy
import dataclasses
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast, get_origin

import yaml
from omegaconf import BooleanNode, DictConfig, FloatNode, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megarl.config.keys import walk
from megarl.config.schema import Config
from megarl.config.validation import nearest_key, validate
from megarl.config.yaml_text import raw_scalars
from megarl.errors import UserError
from megarl.masking import Unresolved, masked

_UNSUPPORTED = {"rollout.min_p": "truncate sampling with rollout.top_p and rollout.top_k"}
_SUITES_DATA_KEYS = (
    "prompt_key",
    "answer_key",
    "image_key",
    "system_prompt",
    "prompt_template",
    "max_prompt_tokens",
    "allow",
)
_PLAYER_KEYS = {"env.cls", "agent.fn", "agent.command"}
_REWARD_KEYS = {"reward.fn", "reward.group_fn", "eval.reward_fn"}
_UNION_NODES: dict[Any, type[BooleanNode | FloatNode]] = {bool | str: BooleanNode, float | str: FloatNode}
_TYPE_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "text",
    bool | str: "true, false or the name of a mode",
    float | str: "a number or `auto`",
    list[str]: "a list",
    list[int]: "a list of integers",
    list[float]: "a list of numbers",
}


def load_config(arguments: Sequence[str | Mapping[str, Any]]) -> Config:
    """Merges YAML files, `key=value` arguments and dicts of plain values over the defaults, in order."""
    validate(config := merge_arguments(arguments))
    for name in config.eval.suites:
        with blaming_suite(name):
            validate(suite_config(config, name))
    return config


@contextmanager
def blaming_suite(name: str) -> Iterator[None]:
    """Puts the suite's name before the message of a `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"eval.suites.{name}: {error}") from error


def suites_of(config: Config) -> dict[str, Config]:
    return {name: suite_config(config, name) for name in config.eval.suites}


def suite_config(config: Config, name: str) -> Config:
    """The configuration of a run that would only evaluate that suite."""
    written = config.eval.suites[name]
    if not re.fullmatch(r"[A-Za-z][\w-]*", str(name), re.ASCII) or name in ("dropped", "env", "source"):
        raise UserError("a suite's name has letters, digits, _ and -, and is not dropped, env or source")
    if not (isinstance(written, dict) and written.get("data")):
        raise UserError("a suite needs `data`, and takes the keys of `eval`")
    own = merge_arguments([{_key_in_run(key): _escape(value) for key, value in written.items()}])
    if shared := [key for key in own.given if key in ("reward.model", "eval.suites")]:
        raise UserError(f"a suite cannot set {shared[0]}")
    suite = copy.deepcopy(config)
    suite.train.steps, suite.eval.suites, suite.run.init_from = 0, {}, None
    best = (config.checkpoint.best or "").removeprefix(f"eval/{name}/")
    suite.checkpoint.best = f"eval/{best}" if config.suite_of(config.checkpoint.best or "") == name else None
    if None in (written.get("env", ""), written.get("agent", "")) or own.given & _PLAYER_KEYS:
        suite.env, suite.agent = own.env, own.agent
    if own.given & _REWARD_KEYS:  # the run's settings would refer to other rewards
        suite.eval.reward_fn, suite.eval.pass_fn = [], None
        suite.reward.weights = [] if "reward.fn" in own.given else suite.reward.weights
    for section, _, key in (given.partition(".") for given in own.given):
        value, earlier = getattr(getattr(own, section), key), getattr(getattr(suite, section), key)
        setattr(getattr(suite, section), key, earlier | value if isinstance(value, dict) else value)
    return suite


def _key_in_run(key: str) -> str:
    """The key that a suite's key stands for."""
    if key in _SUITES_DATA_KEYS:
        return f"data.{key}"
    return {"data": "data.eval", "env": "env", "agent": "agent", "reward": "reward"}.get(key, f"eval.{key}")


def merge_arguments(arguments: Sequence[str | Mapping[str, Any]]) -> Config:
    """`load_config`, without the checks of the values."""
    types = {name: spec.type for name, spec, _ in walk(Config())}
    merged, given = OmegaConf.structured(Config), set()
    for argument in arguments:
        for name, value in (
            _read_argument(argument, types) if isinstance(argument, str) else _flatten(argument, "", types)
        ):
            _assign(merged, name, value, types[name])
            given.add(name)
    try:
        config = cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    for name, spec, value in walk(config):
        if spec.type in _UNION_NODES:  # an interpolation may have resolved to text, such as `true`
            section, _, field = name.partition(".")
            setattr(getattr(config, section), field, _coerce_union(value, spec.type))
    config.as_written, config.given = OmegaConf.to_container(merged), frozenset(given)
    return config


def dump_config(config: Config) -> str:
    """Returns YAML that `load_config` reads back as the same config, except that secrets are masked."""
    return OmegaConf.to_yaml(_escape(public_settings(config)))


def public_settings(config: Config) -> dict[str, Any]:
    """Returns the values by section and key, with secrets masked and environment variables unresolved."""
    return dict(masked(dataclasses.asdict(config), config.as_written if config.has_variables else None))


def _escape(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    if isinstance(value, Unresolved):
        return str(value)
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _read_argument(argument: str, types: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    name, equals, text = argument.partition("=")
    is_yaml = argument.lower().endswith((".yaml", ".yml"))
    if equals and not (is_yaml and Path(argument).is_file()):
        in_suite = re.fullmatch(r"eval\.suites\.[^.]+\.(\w+)(.*)", name)
        kind = types.get(_key_in_run(in_suite[1]) + in_suite[2] if in_suite else name)
        yield from _flatten({name: _parse_value(name, text, kind)}, "", types)
    elif is_yaml:
        tree, raw = _read_yaml(Path(argument))
        for name, value in _flatten(tree, "", types):
            yield name, _restore_text(value, raw.get(name, []), types[name])
    else:
        raise UserError(f"cannot read the argument {argument!r}: expected CONFIG.yaml or key=value")


def _parse_value(name: str, text: str, kind: Any) -> Any:
    # Text bypasses YAML, which would turn the folder 007 into 7 and fail on a template's braces.
    is_text = kind in (str, str | None) or (kind == list[str] and not text.startswith("["))
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if is_text and text != "null" and not is_quoted:
        return text
    try:
        value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore
        return _restore_text(value, raw_scalars(text, "the command line", name).get(name, []), kind)
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{name}: cannot read the value {text!r}") from error


def _restore_text(value: Any, raw: list[str], kind: Any) -> Any:
    """For a text key, restores the original spelling of values that YAML parsed as numbers or booleans."""
    if kind in (str, str | None, list[str]) and isinstance(value, int | float) and raw:
        return raw[-1]
    is_all_raw = kind == list[str] and isinstance(value, list) and len(value) == len(raw)
    return raw if is_all_raw and not any(isinstance(item, list | dict) for item in value) else value


def _coerce_union(value: Any, kind: Any) -> Any:
    """Parses the value of a `bool | str` or `float | str` key as a boolean or number, if it is one."""
    try:
        return _UNION_NODES[kind]().validate_and_convert(value)
    except OmegaConfBaseException:
        return value


def _read_yaml(path: Path) -> tuple[Mapping[Any, Any], dict[str, list[str]]]:
    """Returns the file's parsed contents, and each key's scalars as raw text."""
    if not path.is_file():
        raise UserError(f"no such configuration file: {path}")
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        content = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
        raw = raw_scalars(text, str(path))
    except (yaml.YAMLError, OmegaConfBaseException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold sections such as `model:` and `data:`")
    return content, raw


def _flatten(tree: Mapping[Any, Any], prefix: str, types: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for part, value in tree.items():
        name = f"{prefix}{part}"
        keys_below = [known for known in types if known.startswith(f"{name}.")]
        parent = next((known for known in types if name.startswith(f"{known}.")), None)
        if name in types:
            yield name, value
        elif parent and types[parent] == dict[str, Any]:
            for inner in reversed(name.removeprefix(f"{parent}.").split(".")):
                value = {inner: value}
            yield parent, value
        elif isinstance(value, dict) and (value or keys_below):
            yield from _flatten(value, f"{name}.", types)
        elif name in _UNSUPPORTED:
            raise UserError(f"{name} is not supported: {_UNSUPPORTED[name]}")
        elif not keys_below:
            raise UserError(f"unknown key {name}; did you mean {nearest_key(name, list(types))}?")
        elif value is not None:
            raise UserError(f"{name} is a section; set one of its keys, such as {keys_below[0]}")


def _assign(merged: DictConfig, name: str, value: Any, kind: Any) -> None:
    if get_origin(kind) is list and not isinstance(value, list | dict):
        value = [] if value in (None, "") else [value]
    if kind in _UNION_NODES:
        value = _coerce_union(value, kind)
    wanted = next((text for t, text in _TYPE_NAMES.items() if kind in (t, t | None)), "a mapping")
    mismatch = UserError(f"{name} must be {wanted}, not {value!r}")
    if get_origin(kind) is list and any(isinstance(item, list | dict) for item in value):
        raise mismatch
    try:
        OmegaConf.update(merged, name, value, merge=kind == dict[str, Any])
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        raise mismatch from error
