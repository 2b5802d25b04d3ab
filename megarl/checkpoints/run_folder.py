"""The owner of `run.dir`. Each output gets its path here, and only rank 0 changes what the folder records.

A checkpoint is the exception: it has a manifest of its own.
"""

import contextlib
import importlib.metadata
import json
import logging
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from megarl.checkpoints.lock import locked
from megarl.checkpoints.ownership import OwnedFolder, OwnFile, replace_text
from megarl.config import Config, dump_config
from megarl.errors import UserError

logger = logging.getLogger(__name__)

MODEL_FILES = (
    "*.safetensors",
    "*.index.json",
    "*config.json",
    "tokenizer.*",
    "chat_template.*",
    "additional_chat_templates",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "best.json",
)
"""What a loader would read in a model's folder."""

MODELS = {"hf": "adapter", "best": "best-adapter"}
"""Each model's folder, and that of its adapter."""

_AT_EACH_START = ("config.yaml", "versions.json", "status", "metrics.jsonl")
# Releases up to 0.2.0 kept no record. These are the names that they wrote.
_UNRECORDED = (
    *_AT_EACH_START,
    *("changes.jsonl", "stop_reason", ".wandb-id", "logs/sglang-*.log", "tensorboard/events.out.tfevents.*"),
    *("trajectories/train_[0-9]*", "trajectories/eval_[0-9]*", "rollouts/step_[0-9]*", "profile/step_[0-9]*"),
    *(f"{folder}/{name}" for pair in MODELS.items() for folder in pair for name in MODEL_FILES),
)
_OF_A_STEP = re.compile(r"(?:trajectories|rollouts)/[a-z]+_(\d+)\.\w+")
_PACKAGES = (
    "megarl",
    "torch",
    "megatron-core",
    "transformers",
    "triton",
    "transformer-engine",
    "apex",
    "sglang",
)


class RunFolder(OwnedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.earlier_config: dict[str, Any] = {}  # of the start before, if this one resumes

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.path):
            if not self.open():
                self._adopt_unrecorded_run()
            if in_the_way := [
                name for name in _AT_EACH_START if name not in self.files and self.is_foreign(name)
            ]:
                raise UserError(
                    f"run.dir: {self.path / in_the_way[0]} is in the way and is not from a run; choose "
                    "another folder"
                )
            yield

    def begin(self, config: Config, steps_done: int, revisions: Mapping[str, str]) -> None:
        """Makes room for the steps to come, and records what runs. `revisions` are the commits on the hub."""
        self._check_inputs(config, starts_over=not steps_done)
        if steps_done:
            if self._read("status") == "finished\n":  # so its best model is a result, not a step towards one
                self.keep_for_good(self._files_of("best"))
            with contextlib.suppress(yaml.YAMLError):
                self.earlier_config = yaml.safe_load(self._read("config.yaml")) or {}
            self._rewind(steps_done)
        elif earlier := [name for name in self._current() if not self.files[name].is_lasting]:
            logger.info(f"The earlier run in {self.path} was moved to {self.set_aside(earlier)}.")
        self.claim("status")
        self.set_status("running")
        self.write_text("config.yaml", dump_config(config))
        versions: dict[str, object] = {"python": platform.python_version()}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        versions |= {"hub": dict(revisions)} if revisions else {}
        self.write_text("versions.json", json.dumps(versions, indent=2) + "\n")

    def set_status(self, status: str) -> None:
        """Any rank may call this, once the run has begun."""
        replace_text(self.path / "status", status + "\n")

    def record_change(self, first_step: int, key: str, before: Any, after: Any) -> None:
        with self.claim("changes.jsonl").open("a") as file:
            file.write(json.dumps({"step": first_step, "key": key, "from": before, "to": after}) + "\n")

    def has_evaluation_of(self, step: int) -> bool:
        rows = (
            line for line in self._read("metrics.jsonl").splitlines() if line.startswith(f'{{"step": {step},')
        )
        return any('"time/eval"' in row for row in rows)

    def forget_metrics_of(self, step: int) -> None:
        _cut_after(self.path / "metrics.jsonl", step - 1)

    def step_of(self, model: str) -> int | None:
        """The step at which the model in that folder was written, if that is known."""
        own = self.files.get(f"{model}/config.json")
        return own.step if own else None

    def retire(self, model: str) -> Path:
        """Moves a model and its adapter to `previous/`."""
        return self.set_aside(self._files_of(model))

    def revisions_to_resume(self) -> dict[str, str]:
        """The hub's commits from which a run that has a checkpoint began. It needs no lock."""
        with contextlib.suppress(ValueError, AttributeError):
            if any(self.path.glob("checkpoints/step_*[0-9]")):
                return dict(json.loads(self._read("versions.json")).get("hub", {}))
        return {}

    def _read(self, name: str) -> str:
        return (self.path / name).read_text(encoding="utf-8") if (self.path / name).is_file() else ""

    def _files_of(self, model: str) -> list[str]:
        return [name for name in self._current() if Path(name).parts[0] in (model, MODELS[model])]

    def _current(self) -> list[str]:
        return [name for name in self.files if os.path.lexists(self.path / name)]

    def _adopt_unrecorded_run(self) -> None:
        has_status = self._read("status") in ("running\n", "stopped\n", "finished\n")
        if not (has_status or any(self.path.glob("checkpoints/step_*/manifest.json"))):
            return
        paths = (path for pattern in _UNRECORDED for path in self.path.glob(pattern))
        names = [str(path.relative_to(self.path)) for path in paths]
        self.adopt(
            OwnFile(name, int(found[1]) if (found := _OF_A_STEP.fullmatch(name)) else None) for name in names
        )
        caches = (*self.path.glob(".data/*/*"), *self.path.glob("token_budget.json"))
        self.adopt(OwnFile(str(path.relative_to(self.path)), is_lasting=True) for path in caches)

    def _check_inputs(self, config: Config, starts_over: bool) -> None:
        """A run must not move or replace what it, or its own resume, reads."""
        models = [name for name, is_written in (("hf", True), ("best", config.checkpoint.best)) if is_written]
        models += [MODELS[name] for name in models if config.lora.is_on]
        replaced = [(self.path / name).resolve() for name in models if config.train.steps]
        moved = [(self.path / name).resolve() for name in self._current()] if starts_over else []
        inputs: dict[str, Sequence[str | None]] = {
            "model.path": [config.model.path],
            "lora.path": [config.lora.path],
            "teacher.path": [config.teacher.path],
            "rollout.replay": [config.rollout.replay],
            "data.train": config.data.train,
            "data.eval": config.data.eval,
        }
        for key, path in (
            (key, Path(each).resolve()) for key, paths in inputs.items() for each in paths if each
        ):
            is_moved = any(
                path in (file, file.parent) for file in moved if file.parent != self.path.resolve()
            )
            if is_moved or path in replaced:
                raise UserError(
                    f"{key} is an output of the earlier run in {self.path}, or stands where this one writes; "
                    "choose another run.dir"
                )

    def _rewind(self, step: int) -> None:
        """Removes what was logged after `step`, which is about to be run again."""
        self.remove(
            [
                name
                for name, own in self.files.items()
                if _OF_A_STEP.fullmatch(name) and (own.step or 0) > step
            ]
        )
        for name in self.files.keys() & {"metrics.jsonl", "changes.jsonl"}:
            _cut_after(self.path / name, step)


def _cut_after(path: Path, step: int) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = 0
        for line in file:
            logged = re.match(rb'{"step": (\d+)', line)
            if not line.endswith(b"\n") or (logged and int(logged[1]) > step):
                break
            end += len(line)
        file.truncate(end)
