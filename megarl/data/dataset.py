"""One checked copy of the prompt files, which all ranks map and read rows from at random."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megarl.config import DataConfig
from megarl.data.files import read_rows
from megarl.errors import UserError
from megarl.samples import Message, Row


@dataclass(frozen=True)
class Example:
    row: Row
    messages: list[Message]
    source: str


def build_dataset(files: Sequence[Path], config: DataConfig, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    key, ends = config.prompt_key or "prompt", [0]
    with (folder / "rows").open("wb") as output:
        for path in files:
            for where, row in read_rows(path):
                prompt = row.get(key)
                if not prompt or not isinstance(prompt, str | list):
                    raise UserError(
                        f"{where}: no prompt in column {key!r}; set data.prompt_key to one of {list(row)}"
                    )
                messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                record = [row, messages, row.get("data_source") or path.stem]
                ends.append(ends[-1] + output.write(json.dumps(record, default=str).encode()))
    if len(ends) == 1:
        raise UserError(f"no rows in {', '.join(map(str, files))}")
    np.save(folder / "ends.npy", ends)
    return folder


class Dataset:
    def __init__(self, folder: Path) -> None:
        self._rows = np.memmap(folder / "rows", mode="r")
        self._ends = np.load(folder / "ends.npy", mmap_mode="r")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> Example:
        return Example(*json.loads(self._rows[self._ends[number] : self._ends[number + 1]].tobytes()))
