"""Fetches a model's or an adapter's files from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import snapshot_download

from megarl.errors import UserError


def download(name: str, patterns: list[str], key: str) -> Path:
    """`name` is the value of `key`, and is no local folder."""
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"{key}: no such folder: {name}")
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # its errors share no base class
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{key}: {name} is not a folder, and the hub says: {reason}") from error
