"""Resharding beside the usual colocated sync, which gathers each whole tensor on every rank.

torchrun --nproc-per-node 4 tools/benchmarks/resharding.py
"""

import re
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.config.engine import EngineLayout
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Mesh
from megarl.distributed.startup import open_mesh, world_size
from megarl.models.architecture import Architecture
from megarl.models.families import read_architecture
from megarl.models.placement import Placement, megatron_placement
from megarl.models.serving import sglang_placement
from megarl.models.table import parameter_table
from megarl.resharding.plan import Bucket
from megarl.resharding.transfer import ShardedWeights, carve

_QWEN3 = dict(model_type="qwen3", rope_theta=1e6, head_dim=128)
SMALL = read_architecture(  # 317M parameters
    _QWEN3
    | dict(num_hidden_layers=16, hidden_size=1024, intermediate_size=3072, vocab_size=32_000)
    | dict(num_attention_heads=16, num_key_value_heads=8)
)
BUCKET_BYTES = 64 << 20
DTYPE = torch.bfloat16


def received(plan: Sequence[Bucket]) -> int:
    messages = (message for bucket in plan for exchange in bucket.exchanges for message in exchange.receives)
    return sum(message.nbytes for message in messages) // DTYPE.itemsize


def held(placement: Placement, rank: int) -> int:
    return sum(shard.size for shard in placement.shards(rank))


def gathered(model: Architecture, source: Placement, rank: int) -> int:
    """The least that the baseline receives: everything that the rank lacks."""
    return sum(torch.Size(s).numel() for e in parameter_table(model) for s in e.tensors.values()) - held(
        source, rank
    )


def gather_everything(
    source: Placement, target: Placement, own: dict[str, Tensor], mesh: Mesh
) -> Callable[[], None]:
    """For each parameter: all-gather over TP, broadcast over PP, then cut out the engine's slice."""
    tp, stage_size = mesh.layout.tp, mesh.size // mesh.layout.pp
    tp_group = dist.new_subgroups(tp)[0]
    pp_group = dist.new_subgroups_by_enumeration(
        [list(range(n, mesh.size, stage_size)) for n in range(stage_size)]
    )[0]
    wanted = {piece.tensor: piece for shard in target.shards(mesh.rank) for piece in shard.pieces}
    stages = [[source.shards(stage * stage_size + n) for n in range(tp)] for stage in range(mesh.layout.pp)]

    def sync() -> None:
        for stage, by_rank in enumerate(stages):
            for shards in zip(*by_rank, strict=True):
                parts = torch.empty(tp, *shards[0].shape, dtype=DTYPE, device=mesh.device)
                if stage == mesh.at.pp:
                    dist.all_gather(list(parts), own[shards[0].name], group=tp_group)
                dist.broadcast(parts, group=pp_group, group_src=stage)
                axis = shards[0].axis
                for tensor in dict.fromkeys(piece.tensor for piece in shards[0].pieces):
                    pieces = [
                        (part, p)
                        for part, s in zip(parts, shards, strict=True)
                        for p in s.pieces
                        if p.tensor == tensor
                    ]
                    whole = torch.cat(
                        [part.narrow(axis, p.offset, p.stop - p.start) for part, p in pieces], axis
                    )
                    whole.narrow(
                        axis, wanted[tensor].start, wanted[tensor].stop - wanted[tensor].start
                    ).contiguous()

    return sync


def seconds(work: Callable[[], None], mesh: Mesh) -> float:
    mesh.barrier()
    started = time.perf_counter()
    work()
    torch.get_device_module(mesh.device).synchronize()
    mesh.barrier()
    return time.perf_counter() - started


def extra_bytes(work: Callable[[], None], device: torch.device) -> int:
    """How far the peak rises while `work` runs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")
    peaks = []
    for action in (lambda: None, work):
        action()
        peaks.append(int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024)
    return peaks[1] - peaks[0]


def move(layout: Layout, engine_tp: int) -> None:
    with open_mesh(layout) as mesh:
        source, target = (
            megatron_placement(SMALL, layout, te=False),
            sglang_placement(SMALL, EngineLayout(engine_tp), range(mesh.size)),
        )
        own = {s.name: torch.ones(s.shape, dtype=DTYPE, device=mesh.device) for s in source.shards(mesh.rank)}
        weights = ShardedWeights(source, own, DTYPE, mesh.job, BUCKET_BYTES)

        def ours() -> None:
            for _ in weights.stream(target, partial(carve, weights.allocate(target))):
                pass

        shard, baseline = held(target, mesh.rank), gather_everything(source, target, own, mesh)
        allowance = max(BUCKET_BYTES, *(s.size * DTYPE.itemsize for s in target.shards(mesh.rank)))
        ratios = [received(weights.plan(target)) / shard, gathered(SMALL, source, mesh.rank) / shard]
        ratios.append(extra_bytes(ours, mesh.device) / allowance)
        worst = [f"{max(each):.2f}" for each in zip(*mesh.gather(ratios), strict=True)]
        timings = [(seconds(ours, mesh), seconds(baseline, mesh)) for _ in range(5)]
        fast, slow = map(statistics.median, zip(*timings, strict=True))
        if mesh.rank == 0:
            name = f"TP {layout.tp} x PP {layout.pp} to {engine_tp}"
            print(f"| {name} | {' | '.join(worst)} | {fast:.2f} | {slow:.2f} | {slow / fast:.1f} |")


if __name__ == "__main__":
    # Columns: received / shard, the same for the baseline, extra memory / bucket, both times, speed-up.
    for tp, pp, engine_tp in ((2, 2, 2), (2, 2, world_size()), (world_size(), 1, 2), (2, 1, 2)):
        move(Layout(world_size(), tp=tp, pp=pp, etp=tp), engine_tp)
