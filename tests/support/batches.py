"""A batch made straight from rows in the format of saved rollouts, with no model."""

import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np

import megarl
from megarl.batching.batch import build_batch
from megarl.batching.plan import Limits
from megarl.rollout.store import Shelf
from megarl.samples import Sample, SampleIndex


def make_batch(rows, mesh):
    samples = [
        Sample(**{k: np.array(v) if isinstance(v, list) else v for k, v in row.items()}) for row in rows
    ]
    with tempfile.TemporaryDirectory() as folder:
        shelf = Shelf(Path(folder))
        groups = shelf.write_samples("", [list(same) for _, same in groupby(samples, lambda s: s.group_id)])
        index = SampleIndex([info for group in groups for info in group])
        return build_batch(index, shelf.read_samples, 1.0, Limits(mesh.layout.dp, 4096), mesh)


def make_algorithm(**settings):
    arguments = [f"algorithm.{key}={value}" for key, value in settings.items()]
    return megarl.Algorithm(
        megarl.load_config(["model.path=m", "env.cls=e", "rollout.max_new_tokens=10", *arguments])
    )
