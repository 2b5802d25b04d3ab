"""Rollouts kept as Parquet, for `rollout.save` and `rollout.replay`."""

from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from megarl.errors import UserError
from megarl.rollout.store import Rollout
from megarl.rollout.tables import IDS, SCHEMA, from_row, to_table
from megarl.samples import IGNORED, Sample

FORMAT = 1
_ROWS_AT_ONCE = 1024


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step_{step:06}.parquet"


def save_rollout(rollout: Rollout, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    partial, infos = path.with_suffix(".partial"), rollout.index.infos
    schema = SCHEMA.with_metadata(
        {"megarl.format": str(FORMAT), "megarl.temperature": repr(rollout.temperature)}
    )
    with pq.ParquetWriter(partial, schema, compression="zstd") as writer:
        for start in range(0, len(infos), _ROWS_AT_ONCE):
            writer.write_batch(to_table(rollout.read(infos[start : start + _ROWS_AT_ONCE])))
    partial.rename(path)


def load_rollout(path: Path, vocab: int) -> tuple[list[list[Sample]], float | None]:
    """The samples by group, and the temperature that they were drawn at if the file says."""
    try:
        table = pq.read_table(path)
        notes = table.schema.metadata or {}
        if int(notes.get(b"megarl.format", FORMAT)) > FORMAT:
            raise UserError(f"{path} was saved by a newer megarl")
        if missing := [name for name in SCHEMA.names if name not in table.column_names]:
            raise UserError(f"{path} is not a saved rollout: it has no column {missing[0]}")
        if len(table) == 0 or any(table[name].null_count for name in SCHEMA.names):
            raise UserError(f"{path} is empty or has empty cells")
        ordered = table.select(SCHEMA.names).cast(SCHEMA).sort_by([(name, "ascending") for name in IDS])
        (batch,) = ordered.combine_chunks().to_batches()
        samples = [from_row(batch, row) for row in range(len(batch))]
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    for sample in samples:
        if problem := _problem(sample, vocab):
            raise UserError(f"{path}, episode {sample.episode_id}: {problem}")
    temperature = notes.get(b"megarl.temperature")
    groups = [list(members) for _, members in groupby(samples, lambda sample: sample.group_id)]
    return groups, float(temperature) if temperature else None


def _problem(sample: Sample, vocab: int) -> str | None:
    if (
        len({len(sample.input_ids), len(sample.labels), len(sample.rollout_logprobs), len(sample.rewards)})
        > 1
    ):
        return "its lists differ in length"
    trained = sample.labels != IGNORED
    if not trained.any():
        return "it has no trained position"
    tokens = np.append(sample.input_ids, sample.labels[trained])
    if tokens.min() < 0 or tokens.max() >= vocab:
        return f"it has tokens outside the model's vocabulary of {vocab}"
    if not np.isfinite([sample.rollout_logprobs[trained], sample.rewards[trained]]).all():
        return "a trained position's logprob or reward is not finite"
    if np.nan_to_num(sample.rewards[~trained], posinf=0, neginf=0).any():
        return "it has a reward on a position that is not trained"
    return None
