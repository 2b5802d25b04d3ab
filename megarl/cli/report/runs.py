"""Reads a run folder's status, settings and metrics. The run may still be writing to it."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from megarl.errors import UserError
from megarl.masking import masked

# Reports get shared, and the free-form settings, whose keys end like this, may hold secrets under any name.
_PRIVATE = (".args", "_args", "eval.suites")


@dataclass(frozen=True)
class Curve:
    """One metric's values over the steps."""

    steps: list[int]
    values: list[float | None]  # None where the run logged null, NaN or an infinity


@dataclass(frozen=True)
class RunRecord:
    """What the report shows of one run, apart from its trajectories."""

    name: str
    status: str
    step: int  # the last one logged
    settings: dict[str, str]  # by dotted key
    curves: dict[str, Curve]
    hidden: tuple[str, ...] = ()  # keys that differ from another run's, and whose values are left out
    variant: int = 0  # equal for runs whose settings that are left out are equal


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    try:
        runs = [_read_run(folder, _name(folder, folders)) for folder in folders]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    return [_without_private_settings(run, runs) for run in runs]


def _without_private_settings(run: RunRecord, runs: Sequence[RunRecord]) -> RunRecord:
    private = [(key, value) for key, value in run.settings.items() if key.endswith(_PRIVATE)]
    hidden = [key for key, value in private if any(other.settings.get(key, value) != value for other in runs)]
    shown = {key: value for key, value in run.settings.items() if not key.endswith(_PRIVATE)}
    variant = next(
        n for n, other in enumerate(runs) if all(other.settings.get(key) == value for key, value in private)
    )
    return replace(run, settings=shown, hidden=tuple(hidden), variant=variant)


def _name(folder: Path, folders: Sequence[Path]) -> str:
    """Returns the shortest suffix of the path that distinguishes it from the other folders."""
    parts, others = folder.parts, [other.parts for other in folders if other != folder]
    length = 1
    while any(other[-length:] == parts[-length:] for other in others):
        length += 1
    return str(Path(*parts[-length:]))


def _read_run(folder: Path, name: str) -> RunRecord:
    status, metrics = folder / "status", folder / "metrics.jsonl"
    if not folder.exists():
        raise UserError(f"{folder} does not exist")
    if not (status.is_file() or metrics.is_file()):
        inside = sorted(str(file.parent) for file in folder.glob("*/metrics.jsonl"))
        hint = f". Runs inside it: {', '.join(inside[:5])}" if inside else ""
        raise UserError(f"{folder} is not a run folder: it has neither `status` nor `metrics.jsonl`{hint}")
    rows = _read_metrics(metrics) if metrics.is_file() else {}
    curves: dict[str, Curve] = defaultdict(lambda: Curve([], []))
    for step in sorted(rows):
        for key, value in rows[step].items():
            curves[key].steps.append(step)
            curves[key].values.append(value)
    state = status.read_text(errors="replace").strip() if status.is_file() else ""
    settings = _read_settings(folder / "config.yaml")
    return RunRecord(name, state or "unknown", max(rows, default=0), settings, dict(curves))


def _read_metrics(file: Path) -> dict[int, dict[str, float | None]]:
    rows: dict[int, dict[str, float | None]] = {}
    for number, line in enumerate(file.read_bytes().splitlines(keepends=True), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError:
            if not line.endswith(b"\n"):  # the run is in the middle of writing it
                break
            raise UserError(f"{file} is damaged: line {number} is not JSON") from None
        if not isinstance(row, dict) or not isinstance(step := row.pop("step", None), int):
            raise UserError(f"{file} is damaged: line {number} has no step number")
        for key, value in row.items():
            if not isinstance(value, int | float | None):
                raise UserError(f"{file} is damaged: on line {number}, {key} is not a number")
        rows[step] = rows.get(step, {}) | {key: finite(value) for key, value in row.items()}
    return rows


def finite(value: float | None) -> float | None:
    """Maps NaN and infinities to None, as a browser's JSON has neither."""
    return float(value) if value is not None and math.isfinite(value) else None


def _read_settings(file: Path) -> dict[str, str]:
    """Returns no settings if the file is unreadable, as they only label the run."""
    try:
        config = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    settings = {}
    for section, members in config.items() if isinstance(config, dict) else ():
        for name, value in members.items() if isinstance(members, dict) else ():
            key = f"{section}.{name}"
            value = value if key.endswith(_PRIVATE) else masked(value)
            settings[key] = value if isinstance(value, str) else json.dumps(value, default=str)
    return settings
