"""The sample store: Arrow files that one rank writes and others map, so that only metadata travels."""

import contextlib
import dataclasses
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from megarl.distributed import Mesh, check_shared
from megarl.errors import RunError, UserError
from megarl.rollout.tables import from_row, to_table
from megarl.samples import IGNORED, Sample, SampleIndex, SampleInfo, Trajectory, common_prefix, hash_opening

_PREFIX = "megarl-store-"


class Shelf:
    """The files of one rollout or evaluation."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mapped: dict[str, pa.RecordBatch] = {}

    def write_samples(self, label: str, groups: Sequence[Sequence[Sample]]) -> list[tuple[SampleInfo, ...]]:
        """Writes one file, and describes each group's samples."""
        file = f"samples-{label}.arrow"
        self._write(file, to_table([sample for group in groups for sample in group]))
        rows = np.cumsum([0, *map(len, groups)]).tolist()
        return [tuple(_describe(group, file, row)) for group, row in zip(groups, rows, strict=False)]

    def write_trajectories(self, label: str, trajectories: Sequence[Trajectory]) -> str:
        file = f"text-{label}.arrow"
        self._write(file, pa.RecordBatch.from_pylist([dataclasses.asdict(each) for each in trajectories]))
        return file

    def read_samples(self, infos: Sequence[SampleInfo]) -> list[Sample]:
        samples = []
        for info in infos:
            table = self._map(info.file)
            sample = from_row(table, info.row) if 0 <= info.row < len(table) else None
            if sample is None or (sample.episode_id, len(sample.input_ids)) != (info.episode_id, info.length):
                raise RunError(f"the store's {info.file} has no episode {info.episode_id} at row {info.row}")
            samples.append(sample)
        return samples

    def read_trajectories(self, file: str) -> list[Trajectory]:
        return [Trajectory(**row) for row in self._map(file).to_pylist()]

    def unmap(self) -> None:
        self._mapped.clear()

    def _write(self, file: str, table: pa.RecordBatch) -> None:
        try:
            self._folder.mkdir(exist_ok=True)
            with (self._folder / file).open("wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
                writer.write_batch(table)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise UserError(
                f"no room for {table.nbytes / 2**20:.1f} MiB of samples in {self._folder.parents[1]}; "
                "enlarge it (in Docker, --shm-size or --ipc=host) or name another folder in rollout.store"
            ) from error

    def _map(self, file: str) -> pa.RecordBatch:
        if file not in self._mapped:
            try:
                self._mapped[file] = pa.ipc.open_file(pa.memory_map(str(self._folder / file))).get_batch(0)
            except (OSError, pa.ArrowException) as error:
                raise RunError(f"the store has no readable {self._folder / file}: {error}") from error
        return self._mapped[file]


@dataclass(frozen=True)
class Rollout:
    """A step's samples. Every rank has the index, and reads only the payloads that it needs."""

    index: SampleIndex
    shelf: Shelf
    temperature: float

    def read(self, infos: Sequence[SampleInfo]) -> list[Sample]:
        return self.shelf.read_samples(infos)


class SampleStore:
    def __init__(self, root: Path, mesh: Mesh) -> None:
        self.root, self._mesh = root, mesh

    @contextlib.contextmanager
    def shelf(self, name: str) -> Iterator[Shelf]:
        """All ranks enter this together. The files are gone however the block ends."""
        shelf = Shelf(self.root / name)
        remove = partial(shutil.rmtree, self.root / name, ignore_errors=True)
        try:
            yield shelf
        except BaseException:
            if self._mesh.size == 1:  # else it goes with the store, once the failure has been noted
                remove()
            raise
        shelf.unmap()
        self._mesh.barrier()  # others may still be reading
        if self._mesh.rank == 0:
            remove()


@contextlib.contextmanager
def open_store(folder: str | None, run_dir: Path, mesh: Mesh) -> Iterator[SampleStore]:
    """In shared memory on one node, and in the run's folder, which all nodes see, on several."""
    in_memory = len(set(mesh.nodes)) == 1 and os.access("/dev/shm", os.W_OK)
    parent = Path(folder) if folder else Path("/dev/shm") if in_memory else run_dir
    with contextlib.ExitStack() as stack:
        root = mesh.broadcast(stack.enter_context(_claim(parent)) if mesh.rank == 0 else None)
        check_shared(root, "rollout.store", mesh)
        try:
            yield SampleStore(root, mesh)
        except BaseException:
            shutil.rmtree(root, ignore_errors=True)  # rank 0 may be killed before it can
            raise


@contextlib.contextmanager
def _claim(parent: Path) -> Iterator[Path]:
    """A new folder, locked while this process lives. An unlocked one is a killed run's, and is removed."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        raise UserError(f"cannot keep the sample store in {parent}: {error.strerror}") from error
    for marker in parent.glob(f"{_PREFIX}*/lock"):
        with contextlib.suppress(OSError), marker.open("r+") as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(marker.parent)
    try:
        with (root / "new").open("w") as lock:
            with contextlib.suppress(OSError):  # where nothing can be locked, nothing is removed either
                fcntl.flock(lock, fcntl.LOCK_EX)
            (root / "new").rename(root / "lock")  # others never see it unlocked
            yield root
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _describe(group: Sequence[Sample], file: str, first_row: int) -> Iterator[SampleInfo]:
    for number, sample in enumerate(group):
        yield SampleInfo(
            group_id=sample.group_id,
            episode_id=sample.episode_id,
            length=len(sample.input_ids),
            shared=common_prefix(group[number - 1].input_ids, sample.input_ids) if number else 0,
            trained=int((sample.labels != IGNORED).sum()),
            reward=float(sample.rewards[sample.labels != IGNORED].sum(dtype=np.float64)),
            file=file,
            row=first_row + number,
            opening=b"" if number else hash_opening(sample.input_ids),
        )
