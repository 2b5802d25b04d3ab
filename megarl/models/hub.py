"""Fetches a model's or an adapter's files from the Hugging Face hub, all of them from one commit."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError, RevisionNotFoundError

from megarl.errors import UserError

_PARALLEL_DOWNLOADS = 8


def is_on_hub(path: str) -> bool:
    return not os.path.isdir(os.path.expanduser(path))


class HubRepository:
    """A hub repository, pinned to the commit from which it fetches `first_file` when it is opened."""

    def __init__(self, address: str, first_file: str, key: str) -> None:
        """`address` is `name` or `name@revision`. `key` is the config key that errors name."""
        self.name, _, revision = address.partition("@")
        self._key = key
        if self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1:
            raise UserError(f"{key}: no such folder: {address}")
        self.commit = revision or "main"
        self.folder = self._download(first_file, is_optional=False) or Path()
        self.commit = self.folder.name

    @property
    def address(self) -> str:
        return f"{self.name}@{self.commit}"

    def fetch(self, patterns: Sequence[str], usual_names: Sequence[str] = ()) -> None:
        """Downloads the files that match `patterns`. On a mirror that lists no files, tries `usual_names`."""
        if self._listing is None:
            names = [*usual_names, *(name for name in patterns if "*" not in name)]
        else:
            names = [name for name in self._listing if any(fnmatch(name, glob) for glob in patterns)]
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(self._download, [name for name in names if not (self.folder / name).exists()]))

    @cached_property
    def _listing(self) -> list[str] | None:
        try:
            return list(list_repo_files(self.name, revision=self.commit))
        except HfHubHTTPError:
            return None
        except Exception:  # offline, only files that are already cached can be used
            return []

    def _download(self, file: str, is_optional: bool = True) -> Path | None:
        """Returns the commit's folder in the cache, if the file exists."""
        try:
            try:
                return self._snapshot(file, self.commit)
            except (RemoteEntryNotFoundError, RevisionNotFoundError):
                if re.fullmatch("[0-9a-f]{40}", self.commit):
                    with suppress(HfHubHTTPError):  # a mirror may serve this commit only as `main`
                        if (folder := self._snapshot(file, "main")).name == self.commit:
                            return folder
                if is_optional:
                    return None
                raise
        except Exception as error:  # huggingface_hub's errors share no base class
            reason = " ".join(line.strip() for line in str(error).splitlines() if line.strip())
            problem = f"{self.name} is not a folder, and the hub says: {reason[:600]}"
            raise UserError(f"{self._key}: {problem}") from error

    def _snapshot(self, file: str, revision: str) -> Path:
        return Path(hf_hub_download(self.name, file, revision=revision)).parents[file.count("/")]
