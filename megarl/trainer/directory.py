"""The run's folder, which rank 0 manages."""

import contextlib
import fcntl
import importlib.metadata
import json
import logging
import platform
import re
import uuid
from collections.abc import Iterator
from itertools import count, filterfalse
from pathlib import Path

from megarl.config import Config, dump_config
from megarl.errors import UserError

logger = logging.getLogger(__name__)

_OUTPUTS = (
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
        except OSError as error:  # such as Lustre mounted without `flock`
            logger.warning(f"{folder} cannot be locked ({error.strerror}), so start only one job in it")
        yield


def start_afresh(config: Config) -> None:
    """An earlier run's outputs are moved aside, never overwritten."""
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


def rewind(folder: Path, step: int) -> None:
    """Removes what was logged after `step`, which is about to be run again."""
    for path in [*folder.glob("trajectories/*_*"), *folder.glob("rollouts/step_*")]:
        if (named := re.fullmatch(r"(train|eval|step)_(\d+)", path.stem)) and int(named[2]) > step:
            path.unlink()
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("r+b") as metrics:
        end = 0
        for line in metrics:
            logged = re.match(rb'{"step": (\d+)', line)
            if not line.endswith(b"\n") or (logged and int(logged[1]) > step):
                break
            end += len(line)
        metrics.truncate(end)


def begin(config: Config) -> None:
    """Records what runs."""
    folder = Path(config.run.dir)
    set_status(folder, "running")
    _replace(folder / "config.yaml", dump_config(config))
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    (folder / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")


def set_status(folder: Path, status: str) -> None:
    _replace(folder / "status", status + "\n")


def _replace(path: Path, text: str) -> None:
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
