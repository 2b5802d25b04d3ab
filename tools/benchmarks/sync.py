"""Plans the weight syncs of large models, and simulates their time on the wire. No weights are needed.

python -m tools.benchmarks.sync
"""

import time
from dataclasses import dataclass

import numpy as np
import torch

from megarl.config.engine import EngineLayout
from megarl.distributed.layout import Layout
from megarl.engines.sglang.targets import Targets
from megarl.models.families import read_architecture
from megarl.models.placement import megatron_placement
from megarl.models.serving import weight_bytes
from megarl.resharding.flows import Flows, Traffic
from megarl.resharding.plan import plan_transfer
from megarl.resharding.quantize import Quantizer
from tools.benchmarks.models import DEEPSEEK_V3, GLM_4_5_AIR, QWEN3_235B, Shape

BUCKET_BYTES, DTYPE, PER_NODE = 512 << 20, torch.bfloat16, 8


@dataclass(frozen=True)
class Job:
    name: str
    shape: Shape
    trainer: Layout
    generating: range
    engine: EngineLayout


def trainer(world: int, tp: int, pp: int, ep: int) -> Layout:
    return Layout(world, tp, pp, ep=ep, sequence=True)


JOBS = [
    Job("GLM-4.5-Air", GLM_4_5_AIR, trainer(64, 2, 4, 8), range(64), EngineLayout(8)),
    Job("Qwen3-235B", QWEN3_235B, trainer(256, 4, 8, 8), range(256), EngineLayout(16)),
    Job("Qwen3-235B", QWEN3_235B, trainer(512, 4, 8, 16), range(512), EngineLayout(16)),
    Job("DeepSeek-V3", DEEPSEEK_V3, trainer(256, 4, 8, 32), range(256), EngineLayout(32)),
    Job("DeepSeek-V3", DEEPSEEK_V3, trainer(256, 4, 8, 32), range(256, 512), EngineLayout(32)),
    Job("DeepSeek-V3", DEEPSEEK_V3, trainer(256, 4, 8, 32), range(256), EngineLayout(32, 32, 8, fp8=True)),
    Job(
        "DeepSeek-V3", DEEPSEEK_V3, trainer(256, 4, 8, 32), range(256, 512), EngineLayout(32, 32, 8, fp8=True)
    ),
]


def measure(job: Job) -> str:
    """The plan is that of the job's first rank, with Transformer Engine's one parameter for each expert."""
    model, nodes = read_architecture(job.shape), [rank // PER_NODE for rank in range(job.generating.stop)]
    source = megatron_placement(model, job.trainer, te=True)  # which the trainer has made for itself
    started = time.process_time()
    (target,) = (each.placement for each in Targets(model, job.engine, job.generating).of_sync())
    source = Quantizer(source, target).placement
    plan_transfer(source, target, 0, nodes, BUCKET_BYTES, DTYPE)
    planning = time.process_time() - started
    traffic = Traffic.of(Flows(source, target, nodes, BUCKET_BYTES, DTYPE))
    handed = sum(shard.nbytes(DTYPE) for shard in target.owners[0].shards)
    ranks = f"{job.trainer.world}{f' + {len(job.generating)}' * bool(job.generating.start)}"
    engine = f"{job.engine.tp}, {job.engine.ep}, {job.engine.attention_dp}{', FP8' * job.engine.fp8}"
    figures = [
        f"{handed / 1e9:.1f}",
        f"{handed / weight_bytes(model, job.engine, DTYPE.itemsize):.2f}",
        f"{np.median((traffic.sent[:, 0].sum(2) > 0).sum(1)):.0f}",
        f"{traffic.wire_seconds:.1f}",
        f"{planning:.1f}",
    ]
    return f"| {' | '.join([job.name, ranks, engine, *figures])} |"


if __name__ == "__main__":
    print("| Model | Ranks | Engine TP, EP, DP | GB a rank | Share | Senders a round | Wire s | Planning s |")
    for job in JOBS:
        print(measure(job), flush=True)
