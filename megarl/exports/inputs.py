"""Lets a checkpoint stand wherever the path of a model or an adapter does.

The run exports it once, into its own folder. That copy outlasts the checkpoint, which its run may prune.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from megarl.checkpoints.folders import MANIFEST
from megarl.checkpoints.state import ADAPTER_FILE, MODEL, STATE_FILE
from megarl.errors import UserError
from megarl.exports.checkpoint import export_checkpoint

COPIES = ".models"  # in `run.dir`


def loadable(path: str, key: str, copies: Path, runs: Sequence[Path], needs_weights: bool) -> str:
    """The folder to load for the setting `key=path`: `path` itself, unless that is or was a checkpoint.

    A new copy goes to `copies`. If the checkpoint is gone, one of the `runs` may have a copy.
    """
    folder, is_adapter = Path(os.path.abspath(os.path.expanduser(path))), key == "lora.path"
    stem, inside = _digest(f"{folder}{is_adapter}".encode()), "adapter" if is_adapter else ""
    if not (folder / STATE_FILE).is_file():
        if not (folder / "config.json").exists() and (folder / "checkpoints").is_dir():
            choices = f"{folder / ('adapter' if is_adapter else 'hf')}, or one of its checkpoints"
            raise UserError(f"{key}: {path} is a run's folder; name {choices}")
        earlier = [] if folder.exists() else [copy for run in runs for copy in run.glob(f"{COPIES}/{stem}-*")]
        return str(max(earlier, key=os.path.getmtime) / inside) if earlier else path
    if is_adapter and not (folder / ADAPTER_FILE).exists():
        raise UserError(f"lora.path: {path} holds all weights and no adapter; name it in model.path")
    if not (needs_weights or is_adapter):
        return str(folder / MODEL)
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{key}: {path} is damaged or still being written: it has no {MANIFEST}")
    copy = copies / f"{stem}-{_digest((folder / MANIFEST).read_bytes())}"
    copies.mkdir(parents=True, exist_ok=True)
    with FileLock(copies / "exporting.lock"):  # the first rank exports, and the others wait
        try:
            if not copy.exists():
                export_checkpoint(folder, copy, None, None, only_adapter=is_adapter)
        except OSError:
            if not copy.exists():  # else a node that does not share the lock was faster
                raise
    return str(copy / inside)


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:12]
