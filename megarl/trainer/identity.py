"""What a run must keep from its start to be the same run."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.errors import UserError
from megarl.keys import walk
from megarl.masking import without_secrets
from megarl.models.pretrained import Pretrained

_OF_THE_MODEL = "the model's "
# Files count by their contents, so that a project can move. These keys name them.
_CONTENTS = {
    "the weights in model.path": "model.path",
    "the contents of data.train": "data.train",
    "the chat template": "data.chat_template",
    "the adapter in lora.path": "lora.path",
    "the teacher": "teacher.path",
}


@dataclass(frozen=True)
class Change:
    key: str
    before: Any  # for a file, a digest
    after: Any


def identify(config: Config, source: Pretrained, data_digest: str | None) -> dict[str, Any]:
    """As JSON, for the checkpoint."""
    identity = _fixed_keys(config)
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
    identity["the chat template"] = hashlib.sha256(template.encode()).hexdigest()[:16]
    return json.loads(json.dumps(identity))


def allowed_changes(
    saved: Mapping[str, Any], now: Mapping[str, Any], allowed: Sequence[str], checkpoint: Path
) -> list[Change]:
    """Any other change is refused. A key that the checkpoint predates had its default."""
    before = _fixed_keys(Config()) | {name: without_secrets(value) for name, value in saved.items()}
    now = {name: without_secrets(value) for name, value in now.items()}
    differing = [name for name in before | dict(now) if before.get(name) != now.get(name)]
    refused = [name for name in differing if _CONTENTS.get(name, name) not in allowed]
    if not refused:
        return [Change(_CONTENTS.get(name, name), before.get(name), now.get(name)) for name in differing]
    lines = [f"cannot resume from {checkpoint}, as this has changed:"]
    lines += [f"  {name}: {before.get(name)!r} -> {now.get(name)!r}" for name in refused]
    lines.append("Undo that, or choose another run.dir; `megarl export` gives the model to start from.")
    if not any(name.startswith(_OF_THE_MODEL) for name in refused):
        keys = [*allowed, *(_CONTENTS.get(name, name) for name in refused)]
        lines.append(f"If the change is meant, add run.allow_changes=[{','.join(keys)}]")
    raise UserError("\n".join(lines))


def _fixed_keys(config: Config) -> dict[str, Any]:
    return {
        name: _portable(without_secrets(value))
        for name, spec, value in walk(config)
        if spec.metadata["fixed"]
    }


def _portable(value: Any) -> Any:
    """A plug-in counts by its name, without its folder."""
    if isinstance(value, list):
        return list(map(_portable, value))
    if isinstance(value, dict):
        return {name: _portable(each) for name, each in value.items()}
    return Path(value).name if isinstance(value, str) and value.startswith("/") and ".py:" in value else value
