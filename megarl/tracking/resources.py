"""Peak memory, and traces of where a step's time goes."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megarl.distributed.ranks import Mesh
from megarl.tracking.tracker import Outputs


def peak_memory(mesh: Mesh) -> dict[str, float]:
    """The worst rank's GiB: on the host since it started, and on the GPU since the last call."""
    own = {"memory/host_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
    if mesh.device.type == "cuda":
        own["memory/device_gib"] = torch.cuda.max_memory_allocated() / 2**30
        own["memory/reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
        torch.cuda.reset_peak_memory_stats()
    worst = mesh.reduce(own, lambda first, second: {name: max(first[name], second[name]) for name in own})
    return worst or {}


@contextmanager
def trace(folder: Outputs, step: int, mesh: Mesh) -> Iterator[None]:
    """One rank of each pipeline stage writes a trace, which Perfetto opens. All ranks enter this together."""
    tracing = range(0, mesh.size, mesh.size // mesh.layout.pp)
    names = {rank: f"profile/step_{step:06}_rank_{rank}.json.gz" for rank in tracing}
    for name in names.values() if mesh.rank == 0 else ():
        folder.claim(name, step)
    mesh.barrier()
    if mesh.rank not in names:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(folder.path / names[mesh.rank]))
