"""The owner of `run.dir`. Every output but a checkpoint, which has its own manifest, gets its path here."""

import contextlib
import importlib.metadata
import json
import logging
import os
import platform
import re
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from megarl.checkpoints.lock import locked
from megarl.checkpoints.ownership import OwnedFile, OwnedFolder, replace_text
from megarl.config import Config
from megarl.config.loading import dump_config
from megarl.errors import UserError

logger = logging.getLogger(__name__)

MODEL_FILES = (
    *("*.safetensors", "*.index.json", "*config.json", "best.json"),
    *("tokenizer.*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.*", "additional_chat_templates"),
)
"""The files that a loader would read in a model's folder."""

MODELS = {"hf": "adapter", "best": "best-adapter"}
"""Each model's folder, and that of its adapter."""

_INPUT_KEYS = ("model.path", "lora.path", "teacher.path", "rollout.replay", "data.train", "data.eval")
_STARTUP_FILES = ("config.yaml", "versions.json", "status", "metrics.jsonl")
# Releases up to 0.2.0 kept no record. These are the names that they wrote.
_LEGACY_FILES = (
    *_STARTUP_FILES,
    *("changes.jsonl", "stop_reason", ".wandb-id", "logs/sglang-*.log", "tensorboard/events.out.tfevents.*"),
    *("trajectories/train_[0-9]*", "trajectories/eval_[0-9]*", "rollouts/step_[0-9]*", "profile/step_[0-9]*"),
    *(f"{folder}/{name}" for pair in MODELS.items() for folder in pair for name in MODEL_FILES),
)
_STEP_FILE = re.compile(r"(?:trajectories|rollouts)/[\w-]+_(\d+)\.\w+")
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
    """`run.dir`, with the record of the run's outputs. Only rank 0 changes the record."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.earlier_config: dict[str, Any] = {}  # the previous job's, if this job resumes

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.path):
            if not self.open():
                self._adopt_legacy_run()
            for name in _STARTUP_FILES:
                if name not in self.files and self.is_foreign(name):
                    problem = f"{self.path / name} is in the way and is not from a run"
                    raise UserError(f"run.dir: {problem}; choose another folder")
            yield

    def begin(self, config: Config, steps_done: int, revisions: Mapping[str, str]) -> None:
        """Archives or rewinds earlier outputs, and records the config and versions, with hub `revisions`."""
        self._check_inputs(config, starts_over=not steps_done)
        if steps_done:
            if self._read("status") == "finished\n":  # its best model is a final result, so never delete it
                self.protect(self._files_of("best"))
            with contextlib.suppress(yaml.YAMLError):
                self.earlier_config = yaml.safe_load(self._read("config.yaml")) or {}
            self._rewind(steps_done)
        elif earlier := [name for name in self._existing_files() if not self.files[name].is_lasting]:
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
        lines = self._read("metrics.jsonl").splitlines()
        return any(line.startswith(f'{{"step": {step},') and '"time/eval"' in line for line in lines)

    def truncate_metrics_from(self, step: int) -> None:
        _truncate_after(self.path / "metrics.jsonl", step - 1)

    def step_of(self, model: str) -> int | None:
        """The step at which the model in that folder was written, if that is known."""
        file = self.files.get(f"{model}/config.json")
        return file.step if file else None

    def retire(self, model: str) -> Path:
        """Moves a model and its adapter to `previous/`."""
        return self.set_aside(self._files_of(model))

    def revisions_to_resume(self) -> dict[str, str]:
        """The hub commits that the run began from, if it has a checkpoint. This needs no lock."""
        with contextlib.suppress(ValueError, AttributeError):
            if any(self.path.glob("checkpoints/step_*[0-9]")):
                return dict(json.loads(self._read("versions.json")).get("hub", {}))
        return {}

    def _read(self, name: str) -> str:
        return (self.path / name).read_text(encoding="utf-8") if (self.path / name).is_file() else ""

    def _files_of(self, model: str) -> list[str]:
        return [name for name in self._existing_files() if Path(name).parts[0] in (model, MODELS[model])]

    def _existing_files(self) -> list[str]:
        return [name for name in self.files if os.path.lexists(self.path / name)]

    def _adopt_legacy_run(self) -> None:
        has_status = self._read("status") in ("running\n", "stopped\n", "finished\n")
        if not (has_status or any(self.path.glob("checkpoints/step_*/manifest.json"))):
            return
        paths = (path for pattern in _LEGACY_FILES for path in self.path.glob(pattern))
        names = [str(path.relative_to(self.path)) for path in paths]
        steps = [int(match[1]) if match else None for match in map(_STEP_FILE.fullmatch, names)]
        self.adopt(map(OwnedFile, names, steps))
        caches = (*self.path.glob(".data/*/*"), *self.path.glob("token_budget.json"))
        self.adopt(OwnedFile(str(path.relative_to(self.path)), is_lasting=True) for path in caches)

    def _check_inputs(self, config: Config, starts_over: bool) -> None:
        """Rejects a run that would move or replace one of its own inputs, which a resume needs too."""
        models = [name for name, is_written in (("hf", True), ("best", config.checkpoint.best)) if is_written]
        models += [MODELS[name] for name in models if config.lora.is_on]
        replaced = [(self.path / name).resolve() for name in models if config.train.steps]
        moved = [(self.path / name).resolve() for name in self._existing_files()] if starts_over else []
        moved = [file for file in moved if file.parent != self.path.resolve()]
        for key in _INPUT_KEYS:
            value = attrgetter(key)(config)
            names = value if isinstance(value, list) else [value]
            for path in (Path(name).resolve() for name in names if name):
                if path in replaced or any(path in (file, file.parent) for file in moved):
                    raise UserError(
                        f"{key} is an output of the earlier run in {self.path}, or stands where this one "
                        "writes; choose another run.dir"
                    )

    def _rewind(self, step: int) -> None:
        """Removes what was logged after `step`, which is about to be run again."""
        later = [name for name, file in self.files.items() if (file.step or 0) > step]
        self.remove([name for name in later if _STEP_FILE.fullmatch(name)])
        for name in self.files.keys() & {"metrics.jsonl", "changes.jsonl"}:
            _truncate_after(self.path / name, step)


def _truncate_after(path: Path, step: int) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        end = 0
        for line in file:
            logged = re.match(rb'{"step": (\d+)', line)
            if not line.endswith(b"\n") or (logged and int(logged[1]) > step):
                break
            end += len(line)
        file.truncate(end)
