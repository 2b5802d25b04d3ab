"""What a run must keep from its start to be the same run."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.config.validation import walk
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained

_FIXED = (
    "algorithm.",
    "critic.clip",
    "data.answer_key",
    "data.chat_template_kwargs",
    "data.prompt_",
    "data.shuffle",
    "data.system_prompt",
    "env.args",
    "env.cls",
    "reward.fn",
    "reward.format_pattern",
    "reward.overlong_buffer",
    "reward.weights",
    "rollout.filter_groups",
    "rollout.group_size",
    "rollout.temperature",
    "run.seed",
)


def identify(config: Config, source: Pretrained, data_digest: str | None) -> dict[str, Any]:
    """Files count by their contents and plug-ins by their names, so that a project can move."""
    identity = {name: _portable(value) for name, _, value in walk(config) if name.startswith(_FIXED)}
    for name, value in source.raw_config.items():
        if name not in ("_name_or_path", "transformers_version"):
            identity[f"the model's {name}"] = value
    identity |= {"the weights in model.path": source.digest, "the contents of data.train": data_digest}
    template = repr((source.tokenizer.chat_template, config.data.chat_template == "none"))
    identity["the chat template"] = hashlib.sha256(template.encode()).hexdigest()[:16]
    return json.loads(json.dumps(identity))


def check_identity(saved: Mapping[str, Any], now: Mapping[str, Any], checkpoint: Path) -> None:
    # A setting that a later release adds is no change, but a field added to the model is.
    saved = {name: None for name in now if name.startswith("the model's")} | dict(saved)
    if changes := [
        f"  {name}: {was!r} -> {now.get(name)!r}" for name, was in saved.items() if now.get(name) != was
    ]:
        advice = "Undo that, or choose another run.dir; `megarl export` gives the model to start from."
        raise UserError(
            "\n".join([f"cannot resume from {checkpoint}, as this has changed:", *changes, advice])
        )


def _portable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_portable, value))
    if isinstance(value, dict):
        return {name: _portable(each) for name, each in value.items()}
    return Path(value).name if isinstance(value, str) and value.startswith("/") and ".py:" in value else value
