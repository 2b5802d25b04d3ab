"""Chooses the trajectory files for a report, so that the page stays small enough to open."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

BUDGET = 128_000_000  # bytes of trajectory files, over all runs
_MIN_STEPS = 32  # huge steps are cut short, so that at least this many fit

_NAME = re.compile(r"(train|eval(?:-[\w-]+)?)_(\d+)\.(csv|jsonl)")


@dataclass(frozen=True)
class StepFile:
    """The trajectory file of one step and split."""

    run: int  # its position among the report's runs
    split: str
    step: int
    path: Path
    size: int


def find_step_files(folders: Sequence[Path]) -> list[StepFile]:
    files = {}
    for run, folder in enumerate(folders):
        # JSONL, whose text is exact, comes after CSV and replaces it.
        for path in sorted((folder / "trajectories").glob("*")):
            if match := _NAME.fullmatch(path.name):
                split, step = match[1], int(match[2])
                with suppress(OSError):  # a run that resumes removes its latest files
                    files[run, split, step] = StepFile(run, split, step, path, path.stat().st_size)
    return [files[key] for key in sorted(files)]


def select(found: list[StepFile]) -> tuple[list[StepFile], int]:
    """Returns the files that the report includes, and how many bytes to read of each.

    Takes every file if all fit. Otherwise takes evenly spread steps of each run and split, ends first.
    """
    if sum(file.size for file in found) <= BUDGET:
        return found, BUDGET
    limit = BUDGET // min(len(found), _MIN_STEPS)
    rank: dict[StepFile, int] = {}
    for sequence in {(file.run, file.split) for file in found}:
        files = [file for file in found if (file.run, file.split) == sequence]
        rank |= {files[index]: order for order, index in enumerate(_spread(len(files)))}
    chosen, remaining = set(), BUDGET
    for file in sorted(found, key=rank.__getitem__):
        if (remaining := remaining - min(file.size, limit)) < 0:
            break
        chosen.add(file)
    return [file for file in found if file in chosen], limit


def _spread(count: int) -> Iterator[int]:
    """Yields `range(count)` in an order whose every prefix covers the range about evenly."""
    yield from dict.fromkeys((count - 1, 0))
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(middle, high), (low, middle)]
