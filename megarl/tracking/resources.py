"""Peak memory metrics and torch profiler traces."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megarl.checkpoints.ownership import OwnedFolder
from megarl.distributed.ranks import Mesh


def peak_memory(mesh: Mesh) -> dict[str, float]:
    """Returns the peak GiB over all ranks: on the host since start-up, and on the GPU since the last call."""
    local = {"memory/host_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
    if mesh.device.type == "cuda":
        local["memory/device_gib"] = torch.cuda.max_memory_allocated() / 2**30
        local["memory/reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
        torch.cuda.reset_peak_memory_stats()
    peak = mesh.reduce(local, lambda first, second: {name: max(first[name], second[name]) for name in local})
    return peak or {}


@contextmanager
def trace(folder: OwnedFolder, step: int, mesh: Mesh) -> Iterator[None]:
    """Profiles one rank of each pipeline stage, for Perfetto. All ranks enter this together."""
    traced_ranks = range(0, mesh.size, mesh.size // mesh.layout.pp)
    names = {rank: f"profile/step_{step:06}_rank_{rank}.json.gz" for rank in traced_ranks}
    if mesh.rank == 0:
        for name in names.values():
            folder.claim(name, step)
    mesh.barrier()
    if mesh.rank not in names:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(folder.path / names[mesh.rank]))
