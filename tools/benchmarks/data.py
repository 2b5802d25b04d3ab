"""Seconds and peak memory to open prompt files of 100,000 and 1,000,000 rows, each in a new process."""

import csv
import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import pyarrow.json
import pyarrow.parquet

from megarl.config.data import DataConfig
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.order import PromptOrder
from megarl.data.sources import DataFile

QUESTION = (
    "A shop sells {} apples on Monday and twice as many on Tuesday. How many does it sell on both days?"
)


def write_files(folder: Path, count: int) -> None:
    rows = [{"prompt": QUESTION.format(n), "answer": str(3 * n)} for n in range(count)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rows.json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.json.read_json(folder / "rows.jsonl"), folder / "rows.parquet")
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(rows[0]), *(list(row.values()) for row in rows)])


def open_and_read(path: Path) -> tuple[float, float]:
    started = time.perf_counter()
    order = PromptOrder(
        Dataset(build_dataset([[DataFile.at(path)]], DataConfig(), path.parent / "copy")),
        seed=0,
        shuffle=True,
    )
    assert all(order[position].example.messages for position in range(100))
    return time.perf_counter() - started, peak_mib()


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    print("| Rows | Format | First start, s | Peak MiB | Later starts, s | Peak MiB |")
    print("|---" * 6 + "|")
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), count)
            for path in sorted(Path(folder).glob("rows.*")):
                with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                    cells = ["{:.2f} | {:.0f}".format(*pool.apply(open_and_read, [path])) for _ in range(2)]
                print(f"| {count:,} | {path.suffix[1:]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
