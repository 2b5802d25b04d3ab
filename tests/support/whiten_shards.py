"""On three ranks: two hold [0, 2] and [4, 6], and one holds nothing."""

import torch

from megarl.algorithms.experience import Experience
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from tests.support.batches import make_batch
from tests.support.oracle import make_row

with open_mesh(Layout(3)) as mesh:
    batch = make_batch([make_row(n, n, [1], [2, 3], 0) for n in range(2)], mesh)
    values = 4.0 * batch.episode + 2 * torch.arange(len(batch.episode))
    experience = Experience(batch, batch.rewards)
    results = mesh.gather([experience.mean(values), values.tolist(), experience.whiten(values).tolist()])
    if mesh.rank == 0:
        print(sorted(results))
