"""The run's folder. Rank 0 alone manages it."""

import contextlib
import fcntl
import importlib.metadata
import json
import logging
import platform
from collections.abc import Iterator
from itertools import count, filterfalse
from pathlib import Path

from megarl.config import Config, dump_config
from megarl.errors import UserError

logger = logging.getLogger(__name__)

_OUTPUTS = (
    "config.yaml",
    "hf",
    "logs",
    "metrics.jsonl",
    "profile",
    "rollouts",
    "status",
    "tensorboard",
    "trajectories",
    "versions.json",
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


@contextlib.contextmanager
def lock_directory(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"run.dir: cannot write to {folder}: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"run.dir: another job is writing to {folder}") from None
        yield


def begin(config: Config) -> None:
    """Records what runs. An earlier run's outputs are moved aside, never overwritten."""
    folder = Path(config.run.dir)
    if earlier := [folder / name for name in _OUTPUTS if (folder / name).exists()]:
        if not (folder / "status").is_file():
            raise UserError(
                f"run.dir: {earlier[0]} is in the way and is not from a run; choose another folder"
            )
        for key, path in {"model.path": config.model.path, "rollout.replay": config.rollout.replay}.items():
            if path and any(Path(path).is_relative_to(output) for output in earlier):
                raise UserError(f"{key} is an output of the earlier run in {folder}; choose another run.dir")
        archive = next(filterfalse(Path.exists, (folder / "previous" / str(n) for n in count(1))))
        archive.mkdir(parents=True)
        for output in earlier:
            output.rename(archive / output.name)
        logger.info(f"The earlier run in {folder} was moved to {archive}.")
    set_status(folder, "running")
    (folder / "config.yaml").write_text(dump_config(config), encoding="utf-8")
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    (folder / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")


def set_status(folder: Path, status: str) -> None:
    (folder / ".status").write_text(status + "\n")
    (folder / ".status").replace(folder / "status")
