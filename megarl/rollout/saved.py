"""Rollouts saved as Parquet, for `rollout.save` and `rollout.replay`. docs/outputs.md defines the format.

Unlike in the store, a column has a value at every position: zeros or an empty list where nothing is trained.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from megarl.chat.dialects import Unreadable
from megarl.columns import REWARDS, ROLLOUT_LOGPROBS, SAMPLING_SUPPORT, Alignment, Column, flatten_ragged
from megarl.errors import UserError
from megarl.images import KEPT_IMAGES, Image, PlacedImage
from megarl.models.vision import Vision
from megarl.rollout.tables import IDS, TOKENS, declared_columns, read_cell, read_column, schema_of, to_table
from megarl.samples import IGNORED, Rollout, Sample, Scoring

# A file with images has format 2, so that a release that knows no images refuses it. Others have format 1.
FORMAT = 2
_PLACE = pa.struct([("path", pa.string()), ("offset", pa.int32()), ("tokens", pa.int32())])
_IMAGES = pa.field("images", pa.list_(_PLACE))
_REQUIRED = (ROLLOUT_LOGPROBS, REWARDS)  # a file has these columns, but need not declare them
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class SavedRollout:
    """The samples of one step, loaded from its file."""

    groups: list[list[Sample]]
    temperature: float | None  # at which they were sampled, if the file says


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step_{step:06}.parquet"


def save_rollout(rollout: Rollout, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    partial, infos = path.with_name(f".unfinished-{path.name}"), rollout.index.infos
    columns = _required_first(rollout.columns)
    if SAMPLING_SUPPORT in columns and not _has_support(rollout):  # an agent that asked for no schema
        columns.remove(SAMPLING_SUPPORT)
    scorings = {_episode_key(info.group_id, info.episode_id): vars(info.scoring) for info in infos}
    has_images = rollout.index.image_tokens.any()
    metadata = {
        "megarl.format": str(FORMAT if has_images else 1),
        "megarl.temperature": repr(rollout.temperature),
        "megarl.episodes": json.dumps(scorings),
    }
    schema = pa.schema([*schema_of(columns), *([_IMAGES] if has_images else [])], metadata)
    with pq.ParquetWriter(partial, schema, compression="zstd") as writer:
        for start in range(0, len(infos), _ROWS_AT_ONCE):
            samples = rollout.samples.read(infos[start : start + _ROWS_AT_ONCE])
            table = to_table(samples, columns, _on_every_position)
            if has_images:
                places = [[_save_image(placed, path) for placed in sample.images] for sample in samples]
                table = table.append_column(_IMAGES, pa.array(places, _IMAGES.type))
            writer.write_batch(table)
    partial.rename(path)


def _has_support(rollout: Rollout) -> bool:
    samples = (sample for info in rollout.index.infos for sample in rollout.samples.read([info]))
    return any(len(ids) for sample in samples for ids in sample.columns[SAMPLING_SUPPORT])


def _save_image(placed: PlacedImage, file: Path) -> dict[str, Any]:
    name = placed.image.copied_to(file.parent.parent / KEPT_IMAGES).name
    return {"path": f"../{KEPT_IMAGES}/{name}", "offset": placed.offset, "tokens": placed.tokens}


def load_rollout(path: Path, vocab: int, vision: Vision | None = None) -> SavedRollout:
    """`vision` is the model's, which a file with images needs."""
    try:
        table = pq.read_table(path)
        metadata = table.schema.metadata or {}
        if int(metadata.get(b"megarl.format", FORMAT)) > FORMAT:
            raise UserError(f"{path} was saved by a newer megarl")
        columns = _columns(table.schema)
        rows, places = _checked_rows(table, schema_of(columns), path)
        episodes = json.loads(metadata.get(b"megarl.episodes", "{}"))
        scorings = {key: Scoring(**fields) for key, fields in episodes.items()}
        temperature = float(metadata[b"megarl.temperature"]) if b"megarl.temperature" in metadata else None
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    samples, opened = [], dict[str, Image]()
    for row in range(len(rows)):
        group_id, episode_id, first_turn = (rows[name][row].as_py() for name in IDS)
        input_ids, labels = (read_cell(rows, name, row) for name in TOKENS)
        values = {column: read_column(rows, column, row) for column in columns}
        if problem := _problem(input_ids, labels, values, vocab):
            raise UserError(f"{path}, episode {episode_id}: {problem}")
        for column in columns:
            if column.on is Alignment.TRAINED:
                values[column] = values[column][labels != IGNORED]
        scoring = scorings.get(_episode_key(group_id, episode_id), Scoring())
        try:
            images = _load_images(places[row] or [], input_ids, path.parent, vision, opened)
        except Unreadable as error:
            raise UserError(f"{path}, episode {episode_id}: {error}") from error
        samples.append(Sample(group_id, episode_id, first_turn, input_ids, labels, values, scoring, images))
    groups = [list(members) for _, members in groupby(samples, lambda sample: sample.group_id)]
    return SavedRollout(groups, temperature)


def _load_images(
    places: Sequence[Any], ids: NDArray[Any], folder: Path, vision: Vision | None, opened: dict[str, Image]
) -> tuple[PlacedImage, ...]:
    """Opens a sample's images, and checks that its placeholders fit them. `opened` is a cache, by path."""
    images, end = [], 0
    for place in places:
        if not vision:
            raise Unreadable("it has images, which model.path does not take")
        match place:
            case {"path": str(path), "offset": int(offset)} if end <= offset < len(ids):
                if path not in opened:
                    opened[path] = vision.open_image(str(folder / path))
            case _:
                raise Unreadable(f"its images need a path, and ascending offsets within it: {place}")
        images.append(placed := PlacedImage(opened[path], offset, vision.tokens(opened[path])))
        positions = placed.positions(ids)
        is_whole = len(positions) == placed.tokens and place.get("tokens") in (None, placed.tokens)
        if ids[offset] != vision.placeholder_id or not is_whole:
            raise Unreadable(
                f"it does not have the {placed.tokens} placeholders of {path} at {offset}; "
                "data.image_kwargs must be those of the run that saved it"
            )
        end = positions[-1] + 1
    return tuple(images)


def saved_columns(path: Path) -> list[Column]:
    try:
        return _columns(pq.read_schema(path))
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _columns(schema: pa.Schema) -> list[Column]:
    columns = _required_first(declared_columns(schema))
    if SAMPLING_SUPPORT.name in schema.names:  # by name, as a tool may have dropped its declaration
        return [*(column for column in columns if column.name != SAMPLING_SUPPORT.name), SAMPLING_SUPPORT]
    return columns


def _required_first(columns: Sequence[Column]) -> list[Column]:
    required = [column.name for column in _REQUIRED]
    return [*_REQUIRED, *(column for column in columns if column.name not in required)]


def _episode_key(group_id: int, episode_id: int) -> str:
    return f"{group_id}/{episode_id}"


def _on_every_position(sample: Sample, column: Column) -> NDArray[Any]:
    if column.on is Alignment.INPUT:
        return sample.columns[column]
    values = column.zeros(len(sample.labels))
    values[sample.trained] = sample.columns[column]
    return values


def _checked_rows(table: pa.Table, schema: pa.Schema, path: Path) -> tuple[pa.RecordBatch, list[Any]]:
    """The table cast to the schema and sorted by group, episode and turn, and each row's images."""
    if missing := [name for name in schema.names if name not in table.column_names]:
        raise UserError(f"{path} is not a saved rollout: it has no column {missing[0]}")
    if len(table) == 0 or any(table[name].null_count for name in schema.names):
        raise UserError(f"{path} is empty or has empty cells")
    typed = table.select(schema.names).cast(schema)
    order = pc.sort_indices(typed, [(name, "ascending") for name in IDS])
    (rows,) = typed.take(order).combine_chunks().to_batches()
    has_images = _IMAGES.name in table.column_names
    places = table[_IMAGES.name].take(order).to_pylist() if has_images else [None] * len(rows)
    entries = [rows[name].values for name in schema.names[len(IDS) :]]
    entries += [array.values for array in entries if pa.types.is_nested(array.type)]
    if any(array.null_count for array in entries):
        raise UserError(f"{path} has lists with empty entries")
    return rows, places


def _problem(
    input_ids: NDArray[Any], labels: NDArray[Any], values: dict[Column, NDArray[Any]], vocab: int
) -> str | None:
    if any(len(array) != len(labels) for array in (input_ids, *values.values())):
        return "its lists differ in length"
    trained = labels != IGNORED
    if not trained.any():
        return "it has no trained position"
    tokens = np.append(input_ids, labels[trained])
    if tokens.min() < 0 or tokens.max() >= vocab:
        return f"it has tokens outside the model's vocabulary of {vocab}"
    if not np.isfinite([values[column][trained] for column in _REQUIRED]).all():
        return "a trained position's logprob or reward is not finite"
    if np.nan_to_num(values[REWARDS][~trained], posinf=0, neginf=0).any():
        return "it has a reward on a position that is not trained"
    if SAMPLING_SUPPORT in values:
        return _support_problem(values[SAMPLING_SUPPORT], labels, vocab)
    return None


def _support_problem(support: NDArray[np.object_], labels: NDArray[Any], vocab: int) -> str | None:
    trained = labels != IGNORED
    is_shifted = any(map(len, support[~trained]))  # in which case an empty list is no whole vocabulary
    support, labels = support[trained], labels[trained]
    ids, offsets = flatten_ragged(support, SAMPLING_SUPPORT.dtype)
    if ((ids < 0) | (ids >= vocab)).any():
        return f"it has sampling support tokens outside the model's vocabulary of {vocab}"
    position = np.repeat(np.arange(len(support)), np.diff(offsets))
    if not np.diff(np.sort(position * vocab + ids)).all():
        return "a sampling support has a token twice"
    if np.count_nonzero(ids == labels[position]) < np.count_nonzero(np.diff(offsets) + is_shifted):
        return "a trained position's label is not in its sampling support"
    return None
