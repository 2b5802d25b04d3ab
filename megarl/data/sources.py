"""Resolves an entry of `data.train` or `data.eval` to files: a glob, `save_to_disk` folder or hub dataset."""

import glob
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from megarl.data.files import FORMATS, format_of
from megarl.errors import UserError

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<subset>[\w.-]+))?(?:@(?P<split>[\w.]+))?")
_USUAL_SPLITS = {"data.train": ("train",), "data.eval": ("test", "validation")}


@dataclass(frozen=True)
class DataFile:
    """A data file, with the source name that its rows get if they have no `data_source`."""

    path: Path
    source: str

    @classmethod
    def at(cls, path: Path) -> "DataFile":
        return cls(path, re.sub(r"\.\w+(\.gz)?$", "", path.name, flags=re.IGNORECASE))


def is_hub_name(entry: str) -> bool:
    """Whether the entry has the form `owner/name[:subset][@split]`, and cannot be a local path."""
    is_path = os.path.exists(entry.partition("/")[0]) or format_of(Path(entry)) in FORMATS
    is_path &= ":" not in entry or os.path.exists(entry)
    return bool(_HUB_NAME.fullmatch(entry)) and not is_path


def needs_datasets(entry: str) -> bool:
    return is_hub_name(entry) or _saved_folder(entry) is not None


def find_files(entry: str, key: str) -> list[DataFile]:
    """Returns the entry's files, downloading a hub dataset if needed. `key` is named in errors."""
    if is_hub_name(entry):
        return _from_hub(entry, key)
    if saved := _saved_folder(entry):
        return _from_saved(*saved, key)
    pattern = os.path.expanduser(entry)
    if os.path.isdir(pattern):
        raise UserError(f"{key}: {pattern} is a folder; name its files, as in {pattern}/*.parquet")
    matches = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not (files := [DataFile.at(Path(match)) for match in matches if os.path.isfile(match)]):
        raise UserError(f"{key}: no such file: {pattern}")
    return files


def with_distinct_sources(files: list[list[DataFile]], entries: list[str]) -> list[list[DataFile]]:
    """Makes source names unique: `gsm/test.jsonl` and `math/test.jsonl` become `gsm/test` and `math/test`.

    `files` lists each entry's files. Hub and saved datasets are told apart by the text of their entries.
    """
    origins = {
        file: Path(entry) if needs_datasets(entry) else file.path.absolute().with_name(file.source)
        for entry_files, entry in zip(files, entries, strict=True)
        for file in entry_files
    }
    by_source: dict[str, set[Path]] = defaultdict(set)
    for file, origin in origins.items():
        by_source[file.source].add(origin)

    def renamed(file: DataFile) -> DataFile:
        if len(clashing := by_source[file.source]) == 1:
            return file
        length = next(n for n in count(1) if len({path.parts[-n:] for path in clashing}) == len(clashing))
        return DataFile(file.path, "/".join(origins[file].parts[-length:]))

    return [list(map(renamed, entry_files)) for entry_files in files]


def _saved_folder(entry: str) -> tuple[Path, str | None] | None:
    """Returns the folder and split that `folder[@split]` names, if `save_to_disk` wrote that folder."""
    before, _, after = entry.rpartition("@")
    for name, split in ((entry, None), (before, after)):
        folder = Path(name).expanduser()
        if name and any(os.path.isfile(folder / marker) for marker in ("state.json", "dataset_dict.json")):
            return folder, split
    return None


def _from_saved(folder: Path, split: str | None, key: str) -> list[DataFile]:
    datasets = _import_datasets(str(folder), key)
    try:
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:  # its errors share no base class
        raise UserError(f"{key}: cannot read {folder}: {error}") from error
    if isinstance(saved, datasets.DatasetDict):
        saved = saved[_choose_split(list(saved), split, str(folder), key)]
    elif split:
        raise UserError(f"{key}: {folder} has no splits, so leave out @{split}")
    return _files_of(saved, folder.resolve().name, key)


def _from_hub(entry: str, key: str) -> list[DataFile]:
    datasets, match = _import_datasets(entry, key), _HUB_NAME.fullmatch(entry)
    assert match
    try:
        splits = datasets.load_dataset(match["name"], match["subset"], keep_in_memory=False)
    except Exception as error:
        reason = " ".join(str(error).split())
        problem = f"{entry} is no file, and as owner/name:subset@split on the hub: {reason}"
        raise UserError(f"{key}: {problem}") from error
    return _files_of(splits[_choose_split(list(splits), match["split"], entry, key)], match["name"], key)


def _choose_split(splits: list[str], requested: str | None, entry: str, key: str) -> str:
    matching = [split for split in splits if split in ([requested] if requested else _USUAL_SPLITS[key])]
    if len(matching) != 1:
        fix = f"choose one by ending its name in @{splits[-1]}"
        raise UserError(f"{key}: {entry} has the splits {splits}; {fix}")
    return matching[0]


def _files_of(dataset: Any, source: str, key: str) -> list[DataFile]:
    if not dataset.cache_files:
        raise UserError(f"{key}: {source} has no rows")
    return [DataFile(Path(file["filename"]), source) for file in dataset.cache_files]


def _import_datasets(entry: str, key: str) -> Any:
    try:
        import datasets
    except ImportError as error:
        fix = "For a hub dataset or a saved one, install megarl's `datasets` extra"
        raise UserError(f"{key}: {entry} is no file. {fix}") from error
    return datasets
