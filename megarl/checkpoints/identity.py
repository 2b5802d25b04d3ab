"""A run's identity: the settings and inputs that must not change when it resumes."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.config.keys import walk
from megarl.errors import UserError
from megarl.masking import MASK, Secrecy, fingerprint, is_fingerprint, is_prose, secrecy, without_secrets
from megarl.models.pretrained import Pretrained
from megarl.plugins import source_file

_MODEL_PREFIX = "the model's "
# Files are identified by their contents, so that a project can move. These are their labels and keys.
_KEY_OF_LABEL = {
    "the weights in model.path": "model.path",
    "the contents of data.train": "data.train",
    "the chat template": "data.chat_template",
    "the adapter in lora.path": "lora.path",
    "the teacher": "teacher.path",
    "reward.model's weights": "reward.model",
}
# A change under these label prefixes is recorded, but needs no `run.allow_changes`.
_CODE, _MASKED = "the code of ", "the masked values in "
_PLUGIN_KEYS = (
    *("reward.fn", "reward.group_fn", "eval.reward_fn", "eval.pass_fn", "env.cls", "env.args", "agent.fn"),
    *("agent.command", "algorithm.estimator", "algorithm.loss", "data.sampler"),
)
# The defaults of releases up to 0.2.0, whose checkpoints lack the first of these keys.
_LEGACY_DEFAULTS = {
    "env.on_error": "drop",
    "env.on_limit": "keep",
    "rollout.stop_on_gap": False,
    "reward.retries": 0,
}
_SCORING = ("reward.", "env.", "agent.", "data.", "the chat template")
_ONLY_TRAINING = ("data.weights", "data.shuffle", "data.sampler", "data.sampler_args")


@dataclass(frozen=True)
class Change:
    """One difference between the checkpoint's identity and this job's."""

    key: str
    before: Any  # for a file, a digest
    after: Any


def identify(config: Config, source: Pretrained, data_digest: str | None) -> dict[str, Any]:
    """Returns the run's identity as JSON, to store in checkpoints."""
    identity = _fixed_keys(config) | _code_digests(config)
    for name, value in source.raw_config.items():
        if name not in ("_name_or_path", "transformers_version"):
            identity[_MODEL_PREFIX + name] = value
    if source.architecture.tower:  # the checkpoint holds other tensors, so no setting can allow a change
        identity[_MODEL_PREFIX + "vision tower"] = "trained"
    template = repr((source.tokenizer.chat_template, config.data.chat_template == "none"))
    identity["the weights in model.path"] = source.fine_digest if source.adapter else source.digest
    identity["the adapter in lora.path"] = source.adapter.digest if source.adapter else None
    remote_teacher = "remote" if config.teacher.url else None
    identity["the teacher"] = source.teacher.digest if source.teacher else remote_teacher
    if source.reward_model:
        identity["reward.model's weights"] = source.reward_model.digest
    identity["the contents of data.train"] = data_digest
    identity["the chat template"] = _digest(template.encode())
    return json.loads(json.dumps(identity))


def suite_identity(suite: Config, of_run: Mapping[str, Any]) -> dict[str, Any]:
    """The run's identity, with the settings and the code by which a suite plays and scores."""
    return {**of_run, **json.loads(json.dumps(_fixed_keys(suite) | _code_digests(suite)))}


def measurement(config: Config, identity: Mapping[str, Any], eval_digest: str | None) -> str:
    """A digest of everything but the model that affects the metric of `checkpoint.best`."""
    scoring = {
        name: value
        for name, value in identity.items()
        if name.removeprefix(_CODE).startswith((*_SCORING, "eval."))
        and name.removeprefix(_CODE) not in _ONLY_TRAINING
    }
    limits = [config.env.max_turns, config.agent.max_calls, config.rollout.stop]
    if not str(config.checkpoint.best).startswith("eval/"):
        measured = [scoring, limits, config.rollout.max_new_tokens, identity["the contents of data.train"]]
    else:
        if config.eval.reward_fn:
            replaced = ("reward.fn", "reward.weights")
            scoring = {name: value for name, value in scoring.items() if not name.endswith(replaced)}
        ignored = ("every", "pass_at", "suites")
        settings = {name: _portable(value) for name, _, value in walk(config.eval) if name not in ignored}
        max_new_tokens = config.eval.max_new_tokens or config.rollout.max_new_tokens
        measured = [scoring, limits, max_new_tokens, settings, eval_digest]
    return _digest(json.dumps(measured, sort_keys=True).encode())


def allowed_changes(
    saved: Mapping[str, Any],
    now: Mapping[str, Any],
    config: Config,
    checkpoint: Path,
    is_branch: bool = False,
) -> list[Change]:
    """Returns the allowed changes, and raises on others. A key newer than the checkpoint had its default.

    A branch may change any setting but those that give its tensors their meaning.
    """
    is_legacy = "env.on_error" not in saved
    before = _fixed_keys(Config()) | (_LEGACY_DEFAULTS if is_legacy else {}) | dict(saved)
    after, allowed_keys = dict(now), set(config.run.allow_changes)
    if is_legacy:
        values = {name: value for name, _, value in walk(config)}
        for name in _LEGACY_DEFAULTS:
            if name not in config.given and before[name] == _LEGACY_DEFAULTS[name]:
                after[name], allowed_keys = values[name], allowed_keys | {name}
            elif name not in now:  # the run is free to change it
                del before[name]
        allowed_keys.add("env.on_error")  # those releases could not set it
    if config.written("algorithm.importance") in (None, "auto") and before["algorithm.importance"] != "mask":
        allowed_keys.add("algorithm.importance")  # `auto` depends on the precision and the engine
    changes, public = [], {name: _public(name, value) for name, _, value in walk(config)}
    for name in before | after:
        stored = _public(name, before.get(name))  # an earlier release may have stored a secret
        if is_legacy and name in now.keys() & public.keys() and _is_same(stored, public[name], True):
            continue  # that release stored a variable's value, where this release stores a fingerprint
        old, new = _comparable(stored, after.get(name))
        is_noted_only = name.startswith((_CODE, _MASKED))
        if not (_is_same(old, new, is_legacy) or (is_noted_only and None in (old, new))):
            changes.append(Change(name, old, new))
            allowed_keys |= {name} if is_noted_only else set()
    if is_branch:
        protected = (_MODEL_PREFIX, "model.path", "lora.", "preference.trains", "sft.enabled")
        allowed_keys |= {key for key in map(_config_key, changes) if not key.startswith(protected)}
    elif any(change.key == "run.init_from" for change in changes):
        began = f"from {before['run.init_from']}" if before["run.init_from"] else "without run.init_from"
        raise UserError(
            f"{checkpoint} is of a run that began {began}; keep to that, or choose another run.dir"
        )
    if refused := [change for change in changes if _config_key(change) not in allowed_keys]:
        raise UserError(_refusal_message(refused, config.run.allow_changes, checkpoint))
    return [Change(_config_key(change), change.before, change.after) for change in changes]


def _config_key(change: Change) -> str:
    return _KEY_OF_LABEL.get(change.key, change.key)


def _refusal_message(refused: list[Change], allowed: list[str], checkpoint: Path) -> str:
    lines = [f"cannot resume from {checkpoint}, as this has changed:"]
    lines += [f"  {change.key}: {change.before!r} -> {change.after!r}" for change in refused]
    lines.append("Undo that, or choose another run.dir; `megarl export` gives the model to start from.")
    if not any(change.key.startswith(_MODEL_PREFIX) for change in refused):
        keys = [*allowed, *map(_config_key, refused)]
        lines.append(f"If the change is meant, add run.allow_changes=[{','.join(keys)}]")
    return "\n".join(lines)


def _comparable(old: Any, new: Any) -> tuple[Any, Any]:
    """Fingerprints one value if the other is a fingerprint, as a value from an environment variable is."""
    if is_fingerprint(old) == is_fingerprint(new):
        return old, new
    return (old, fingerprint(new)) if is_fingerprint(old) else (fingerprint(old), new)


def _is_same(old: Any, new: Any, is_legacy: bool) -> bool:
    """Allows for old releases, which masked a whole text for one secret and omitted keys like `sep_token`."""
    if is_legacy and isinstance(old, dict) and isinstance(new, dict):
        secret_like = ("key", "token", "tokens")
        left_out = {name for name in new.keys() - old.keys() if str(name).lower().endswith(secret_like)}
        names = (old.keys() | new.keys()) - left_out
        return all(name in old and name in new and _is_same(old[name], new[name], True) for name in names)
    if is_legacy and isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(_is_same(*pair, True) for pair in zip(old, new, strict=True))
    return bool(old == new or (is_legacy and old == MASK))


def _fixed_keys(config: Config) -> dict[str, Any]:
    identity = {}
    for name, spec, value in walk(config):
        if spec.metadata["fixed"]:
            public = _public(name, value)
            has_variable = config.has_variables and "${" in str(without_secrets(config.written(name)))
            identity[name] = fingerprint(public) if has_variable else public
            if masked := _possible_secrets(value):
                identity[_MASKED + name] = fingerprint(masked)
    return identity


def _public(name: str, value: Any) -> Any:
    if name == "run.init_from" and value:
        return Path(value).name  # so that the parent may move
    return _portable(value if is_prose(name, value) else without_secrets(value))


def _possible_secrets(value: Any) -> list[Any]:
    """The values that are masked although their names may mean something else, as `secret_word` may."""
    values: list[Any] = []
    for name, item in sorted(value.items(), key=str) if isinstance(value, dict) else ():
        values += [[name, item]] if secrecy(name, item) is Secrecy.PERHAPS else _possible_secrets(item)
    return values


def _code_digests(config: Config) -> dict[str, str]:
    """Digests of the source files that define plug-ins. Their imports are not followed."""
    values: dict[str, Any] = {name: value for name, _, value in walk(config)}
    values["env.args"] = config.env.args.get("tools")
    digests = {}
    for name in _PLUGIN_KEYS:
        specs = values[name] if isinstance(values[name], list) else [values[name]]
        files = [source_file(str(spec)) for spec in specs if spec]
        if name == "agent.command":
            scripts = [word for word in config.agent.words if word.endswith((".py", ".sh"))]
            files = [Path(script) for script in scripts if os.path.isfile(script)]
        if contents := [file.read_bytes() for file in files if file]:
            digests[_CODE + name] = _digest(b"\0".join(contents))
    return digests


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def _portable(value: Any) -> Any:
    """Strips the folder from plug-in paths, so that a project can move."""
    if isinstance(value, list):
        return list(map(_portable, value))
    if isinstance(value, dict):
        return {name: _portable(item) for name, item in value.items()}
    is_plugin = isinstance(value, str) and value.startswith("/") and (".py:" in value or ".pickle:" in value)
    return Path(value).name if is_plugin else value
