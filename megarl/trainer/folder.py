"""The run's folder. Rank 0 manages it."""

import contextlib
import fcntl
import importlib.metadata
import json
import logging
import platform
import re
import uuid
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path

from megarl.config import Config, dump_config
from megarl.errors import UserError
from megarl.trainer.identity import Change

logger = logging.getLogger(__name__)

_OUTPUTS = (
    "best",
    "changes.jsonl",
    "checkpoints",
    "config.yaml",
    "hf",
    "logs",
    "metrics.jsonl",
    "profile",
    "rollouts",
    "stop_reason",
    "tensorboard",
    "trajectories",
    "versions.json",
    "status",  # moved last, as it marks the others as a run's
)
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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"run.dir: another job is writing to {self.path}") from None
            except OSError as error:  # such as Lustre mounted without `flock`
                logger.warning(
                    f"{self.path} cannot be locked ({error.strerror}), so start only one job in it"
                )
            yield

    def begin(self, config: Config, steps_done: int) -> None:
        """Makes room for the steps to come, and records what runs."""
        if steps_done:
            self._rewind(steps_done)
        else:
            self._archive({"model.path": config.model.path, "rollout.replay": config.rollout.replay})
        self.set_status("running")
        replace_text(self.path / "config.yaml", dump_config(config))
        versions = {"python": platform.python_version()}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        (self.path / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")

    def set_status(self, status: str) -> None:
        replace_text(self.path / "status", status + "\n")

    def record_change(self, first_step: int, change: Change) -> None:
        row = {"step": first_step, "key": change.key, "from": change.before, "to": change.after}
        with (self.path / "changes.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _archive(self, inputs: Mapping[str, str | None]) -> None:
        """An earlier run's outputs are moved aside, never overwritten."""
        folder = self.path
        earlier = [folder / name for name in _OUTPUTS if (folder / name).exists()]
        if not earlier:
            return
        if not (folder / "status").is_file():
            raise UserError(
                f"run.dir: {earlier[0]} is in the way and is not from a run; choose another folder"
            )
        for key, path in inputs.items():
            if path and any(Path(path).is_relative_to(output) for output in earlier):
                raise UserError(f"{key} is an output of the earlier run in {folder}; choose another run.dir")
        candidates = (folder / "previous" / str(number) for number in count(1))
        archive = next(candidate for candidate in candidates if not candidate.exists())
        archive.mkdir(parents=True)
        for output in earlier:
            output.rename(archive / output.name)
        logger.info(f"The earlier run in {folder} was moved to {archive}.")

    def _rewind(self, step: int) -> None:
        """Removes what was logged after `step`, which is about to be run again."""
        for path in [*self.path.glob("trajectories/*_*"), *self.path.glob("rollouts/step_*")]:
            named = re.fullmatch(r"(train|eval|step)_(\d+)", path.stem)
            if named and int(named[2]) > step:
                path.unlink()
        for name in ("metrics.jsonl", "changes.jsonl"):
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


def replace_text(path: Path, text: str) -> None:
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
