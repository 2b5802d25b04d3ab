"""A batch made straight from rows in the format of saved rollouts, with no model."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import megarl
from megarl.batching.batch import build_batch
from megarl.batching.plan import PlanLimits
from megarl.rollout.saved import load_rollout
from megarl.rollout.store import SampleFiles


def store_groups(groups, folder, temperature=1.0, label=""):
    files = SampleFiles(Path(folder))
    return files.rollout([info for group in files.write(label, groups) for info in group], temperature)


def make_batch(rows, mesh):
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.Table.from_pylist(rows), saved := Path(folder, "saved.parquet"))
        rollout = store_groups(load_rollout(saved, vocab=1000).groups, folder)
        return build_batch(rollout, PlanLimits(mesh.layout.dp, 4096), mesh)


def make_algorithm(**settings):
    arguments = [f"algorithm.{key}={value}" for key, value in settings.items()]
    return megarl.Algorithm(
        megarl.load_config(["model.path=m", "env.cls=e", "rollout.max_new_tokens=10", *arguments])
    )
