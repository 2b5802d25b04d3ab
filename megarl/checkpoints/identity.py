"""What a run must keep from its start to be the same run."""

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

_OF_THE_MODEL = "the model's "
# Files count by their contents, so that a project can move. These keys name them.
_CONTENTS = {
    "the weights in model.path": "model.path",
    "the contents of data.train": "data.train",
    "the chat template": "data.chat_template",
    "the adapter in lora.path": "lora.path",
    "the teacher": "teacher.path",
}
# A change of these is recorded, and needs no permission.
_CODE, _MASKED = "the code of ", "the masked values in "
_WITH_CODE = (
    *("reward.fn", "reward.group_fn", "eval.reward_fn", "eval.pass_fn", "env.cls", "env.args", "agent.fn"),
    *("agent.command", "algorithm.estimator", "algorithm.loss", "data.sampler"),
)
# The defaults of releases up to 0.2.0, whose checkpoints lack the first of these keys.
_EARLIER_DEFAULTS = {
    "env.on_error": "drop",
    "env.on_limit": "keep",
    "rollout.stop_on_gap": False,
    "reward.retries": 0,
}
_SCORING = ("reward.", "env.", "agent.", "data.", "the chat template")
_ONLY_TRAINING = ("data.weights", "data.shuffle", "data.sampler", "data.sampler_args")


@dataclass(frozen=True)
class Change:
    key: str
    before: Any  # for a file, a digest
    after: Any


def identify(config: Config, source: Pretrained, data_digest: str | None) -> dict[str, Any]:
    """As JSON, for the checkpoint."""
    identity = _fixed_keys(config) | _code_digests(config)
    for name, value in source.raw_config.items():
        if name not in ("_name_or_path", "transformers_version"):
            identity[_OF_THE_MODEL + name] = value
    template = repr((source.tokenizer.chat_template, config.data.chat_template == "none"))
    identity["the weights in model.path"] = source.fine_digest if source.adapter else source.digest
    identity["the adapter in lora.path"] = source.adapter.digest if source.adapter else None
    identity["the teacher"] = (
        source.teacher.digest if source.teacher else "remote" if config.teacher.url else None
    )
    identity["the contents of data.train"] = data_digest
    identity["the chat template"] = _digest(template.encode())
    return json.loads(json.dumps(identity))


def measurement(config: Config, identity: Mapping[str, Any], eval_digest: str | None) -> str:
    """A digest of what the metric of `checkpoint.best` depends on, beside the model."""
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
            scoring = {
                name: each
                for name, each in scoring.items()
                if not name.endswith(("reward.fn", "reward.weights"))
            }
        settings = {
            name: _portable(value) for name, _, value in walk(config.eval) if name not in ("every", "pass_at")
        }
        measured = [
            scoring,
            limits,
            config.eval.max_new_tokens or config.rollout.max_new_tokens,
            settings,
            eval_digest,
        ]
    return _digest(json.dumps(measured, sort_keys=True).encode())


def allowed_changes(
    saved: Mapping[str, Any], now: Mapping[str, Any], config: Config, checkpoint: Path
) -> list[Change]:
    """Any other change is refused. A key that the checkpoint predates had its default."""
    is_earlier = "env.on_error" not in saved
    before = _fixed_keys(Config()) | (_EARLIER_DEFAULTS if is_earlier else {}) | dict(saved)
    after, free = dict(now), set(config.run.allow_changes)
    if is_earlier:
        values = {name: value for name, _, value in walk(config)}
        for name in _EARLIER_DEFAULTS:
            if name not in config.given and before[name] == _EARLIER_DEFAULTS[name]:
                after[name], free = values[name], free | {name}
            elif name not in now:  # the run is free to change it
                del before[name]
        free.add("env.on_error")  # which could not be set then
    if config.written("algorithm.importance") in (None, "auto") and before["algorithm.importance"] != "mask":
        free.add("algorithm.importance")  # it follows the precision, and the engine
    changes, public = [], {name: _public(name, value) for name, _, value in walk(config)}
    for name in before | after:
        stored = _public(name, before.get(name))  # an earlier release may have stored a secret
        if is_earlier and name in now.keys() & public.keys() and _is_same(stored, public[name], True):
            continue  # it stored a variable's value, where this release stores a fingerprint
        old, new = _comparable(stored, after.get(name))
        is_noted_only = name.startswith((_CODE, _MASKED))
        if not (_is_same(old, new, is_earlier) or (is_noted_only and None in (old, new))):
            changes.append(Change(name, old, new))
            free |= {name} if is_noted_only else set()
    if refused := [change for change in changes if _CONTENTS.get(change.key, change.key) not in free]:
        raise UserError(_refusal(refused, config.run.allow_changes, checkpoint))
    return [Change(_CONTENTS.get(each.key, each.key), each.before, each.after) for each in changes]


def _refusal(refused: list[Change], allowed: list[str], checkpoint: Path) -> str:
    lines = [f"cannot resume from {checkpoint}, as this has changed:"]
    lines += [f"  {each.key}: {each.before!r} -> {each.after!r}" for each in refused]
    lines.append("Undo that, or choose another run.dir; `megarl export` gives the model to start from.")
    if not any(each.key.startswith(_OF_THE_MODEL) for each in refused):
        keys = [*allowed, *(_CONTENTS.get(each.key, each.key) for each in refused)]
        lines.append(f"If the change is meant, add run.allow_changes=[{','.join(keys)}]")
    return "\n".join(lines)


def _comparable(old: Any, new: Any) -> tuple[Any, Any]:
    """A value from a variable is stored as its fingerprint."""
    if is_fingerprint(old) == is_fingerprint(new):
        return old, new
    return (old, fingerprint(new)) if is_fingerprint(old) else (fingerprint(old), new)


def _is_same(old: Any, new: Any, is_earlier: bool) -> bool:
    """Earlier releases masked a whole text for a secret in it, and left out names such as `sep_token`."""
    if is_earlier and isinstance(old, dict) and isinstance(new, dict):
        left_out = {
            name for name in new.keys() - old.keys() if str(name).lower().endswith(("key", "token", "tokens"))
        }
        names = (old.keys() | new.keys()) - left_out
        return all(name in old and name in new and _is_same(old[name], new[name], True) for name in names)
    if is_earlier and isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(_is_same(*pair, True) for pair in zip(old, new, strict=True))
    return bool(old == new or (is_earlier and old == MASK))


def _fixed_keys(config: Config) -> dict[str, Any]:
    identity = {}
    for name, spec, value in walk(config):
        if spec.metadata["fixed"]:
            public = _public(name, value)
            has_variable = config.has_variables and "${" in str(without_secrets(config.written(name)))
            identity[name] = fingerprint(public) if has_variable else public
            if doubtful := _doubtful(value):
                identity[_MASKED + name] = fingerprint(doubtful)
    return identity


def _public(name: str, value: Any) -> Any:
    return _portable(value if is_prose(name, value) else without_secrets(value))


def _doubtful(value: Any) -> list[Any]:
    """The values that are masked although their names may mean something else, as `secret_word` may."""
    found: list[Any] = []
    for name, item in sorted(value.items(), key=str) if isinstance(value, dict) else ():
        found += [[name, item]] if secrecy(name, item) is Secrecy.PERHAPS else _doubtful(item)
    return found


def _code_digests(config: Config) -> dict[str, str]:
    """Of the files that plug-ins are named by. What those import is not followed."""
    values: dict[str, Any] = {name: value for name, _, value in walk(config)}
    values["env.args"] = config.env.args.get("tools")
    digests = {}
    for name in _WITH_CODE:
        specs = [
            each for each in (values[name] if isinstance(values[name], list) else [values[name]]) if each
        ]
        files = [source_file(str(spec)) for spec in specs]
        if name == "agent.command":
            files = [
                Path(word)
                for word in config.agent.words
                if word.endswith((".py", ".sh")) and os.path.isfile(word)
            ]
        if contents := [file.read_bytes() for file in files if file]:
            digests[_CODE + name] = _digest(b"\0".join(contents))
    return digests


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def _portable(value: Any) -> Any:
    """A plug-in counts by its name, without its folder."""
    if isinstance(value, list):
        return list(map(_portable, value))
    if isinstance(value, dict):
        return {name: _portable(each) for name, each in value.items()}
    return Path(value).name if isinstance(value, str) and value.startswith("/") and ".py:" in value else value
