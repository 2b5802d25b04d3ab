"""The sample store: Arrow files that one rank writes and others memory-map, so only metadata is sent."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from megarl.columns import Column, common_columns
from megarl.distributed.groups import HostGroup, check_shared
from megarl.distributed.ranks import Job
from megarl.errors import RunError, UserError, is_full_disk
from megarl.images import Image, PlacedImage
from megarl.processes.claimed_folder import claimed_folder
from megarl.rollout.tables import declared_columns, from_row, to_table
from megarl.samples import Rollout, Sample, SampleIndex, SampleInfo, describe_group

STORE_PREFIX = "megarl-store-"
_IMAGES = "images"  # the folder of a step's images, and the field that says where they are in a sample


@dataclass(eq=False)
class SampleFiles:
    """The store's files for one step. Their layout may change from release to release."""

    _folder: Path
    _columns: Sequence[Column] | None = None  # of every sample; by default, those of the first that is read
    _mapped: dict[str, pa.RecordBatch] = field(default_factory=dict, repr=False)

    def write(self, label: str, groups: Sequence[Sequence[Sample]]) -> list[tuple[SampleInfo, ...]]:
        """Writes the groups to one file, and returns the metadata of each group's samples."""
        file = f"samples-{label}.arrow"
        samples = [sample for group in groups for sample in group]
        columns = common_columns([sample.columns for sample in samples])
        table = to_table(samples, columns, lambda sample, column: sample.columns[column])
        try:
            self._folder.mkdir(exist_ok=True)
            if any(sample.images for sample in samples):
                table = table.append_column(_IMAGES, pa.array(map(self._write_images, samples), pa.string()))
            with (self._folder / file).open("wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
                writer.write_batch(table)
        except OSError as error:
            if not is_full_disk(error):
                raise
            raise UserError(
                f"no room for {table.nbytes / 2**20:.1f} MiB of samples in {self._folder.parents[1]}; "
                "enlarge it (in Docker, --shm-size or --ipc=host) or name another folder in rollout.store"
            ) from error
        starts = accumulate(map(len, groups), initial=0)
        return [tuple(describe_group(group, file, row)) for group, row in zip(groups, starts, strict=False)]

    def rollout(self, infos: Sequence[SampleInfo], temperature: float) -> Rollout:
        columns = declared_columns(self._map(infos[0].file).schema)
        return Rollout(SampleIndex(infos), columns, replace(self, _columns=columns), temperature)

    def unmap(self) -> None:
        self._mapped.clear()

    def read(self, infos: Sequence[SampleInfo]) -> list[Sample]:
        columns = self._columns
        if columns is None:
            columns = declared_columns(self._map(infos[0].file).schema)
        for file in {info.file for info in infos}:
            if set(declared_columns(self._map(file).schema)) != set(columns):
                raise RunError(f"the store's {file} has other columns than the step's first sample")
        samples = []
        for info in infos:
            table = self._map(info.file)
            sample = from_row(table, info.row, columns, info.scoring) if 0 <= info.row < len(table) else None
            if sample is None or (sample.episode_id, len(sample.input_ids)) != (info.episode_id, info.length):
                raise RunError(f"the store's {info.file} has no episode {info.episode_id} at row {info.row}")
            if _IMAGES in table.schema.names:
                sample = replace(sample, images=self._read_images(table[_IMAGES][info.row].as_py()))
            samples.append(sample)
        return samples

    def _write_images(self, sample: Sample) -> str:
        """Stores those of the sample's images that the step does not have yet. Returns their places."""
        places = []
        for placed in sample.images:
            image = placed.image.copied_to(self._folder / _IMAGES)
            places.append([image.name, image.width, image.height, placed.offset, placed.tokens])
        return json.dumps(places)

    def _read_images(self, places: str) -> tuple[PlacedImage, ...]:
        return tuple(
            PlacedImage(Image(name, width, height, str(self._folder / _IMAGES / name)), offset, tokens)
            for name, width, height, offset, tokens in json.loads(places)
        )

    def _map(self, file: str) -> pa.RecordBatch:
        if file not in self._mapped:
            try:
                self._mapped[file] = pa.ipc.open_file(pa.memory_map(str(self._folder / file))).get_batch(0)
            except (OSError, pa.ArrowException) as error:
                raise RunError(f"the store has no readable {self._folder / file}: {error}") from error
        return self._mapped[file]


class SampleStore:
    """The folder that holds each step's `SampleFiles` while the step lasts."""

    def __init__(self, root: Path, readers: HostGroup) -> None:
        self.root, self._readers = root, readers

    @contextlib.contextmanager
    def files(self, name: str) -> Iterator[SampleFiles]:
        """All readers enter this together. The files are removed however the block ends."""
        folder = self.root / name
        files = SampleFiles(folder)
        try:
            yield files
        except BaseException:
            if self._readers.size == 1:  # else `open_store` removes it, after the failure is recorded
                shutil.rmtree(folder, ignore_errors=True)
            raise
        files.unmap()
        self._readers.barrier()  # others may still be reading
        if self._readers.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def open_store(
    folder: str | None, run_dir: Path, job: Job, readers: HostGroup | None = None
) -> Iterator[SampleStore]:
    """Opens the store in `folder`. The default is /dev/shm on one node, and the shared `run_dir` on several.

    The `readers` are the ranks that train: by default, all.
    """
    in_memory = len(set(job.nodes)) == 1 and os.access("/dev/shm", os.W_OK)
    parent = Path(folder or ("/dev/shm" if in_memory else run_dir))
    with contextlib.ExitStack() as stack:
        try:
            claimed = stack.enter_context(claimed_folder(parent, STORE_PREFIX)) if job.rank == 0 else None
        except OSError as error:
            raise UserError(f"cannot keep the sample store in {parent}: {error.strerror}") from error
        root = job.broadcast(claimed)
        check_shared(root, "rollout.store", job)
        try:
            yield SampleStore(root, readers or job)
        except BaseException:
            shutil.rmtree(root, ignore_errors=True)  # rank 0 may be killed before it can
            raise
