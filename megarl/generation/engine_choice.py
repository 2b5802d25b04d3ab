"""Builds the engine that `rollout.engine` names, and reports which LoRA layers it cannot serve."""

import logging
import math
from pathlib import Path

import torch

from megarl.algorithms.algorithm import Algorithm
from megarl.compat.cpu_matmul import has_fast_bf16
from megarl.config import Config
from megarl.config.engine import EngineConfig
from megarl.config.loading import suites_of
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Replicas
from megarl.engines.local.engine import LocalEngine
from megarl.engines.local.network import unmerged_tensors
from megarl.engines.protocol import Engine
from megarl.engines.sglang.capacity import Workload
from megarl.engines.sglang.engine import SGLangEngine
from megarl.engines.sglang.model import served_entries
from megarl.estimates.memory import MemoryModel, longest_episode
from megarl.models.adapter import Adapter
from megarl.models.pretrained import Pretrained

logger = logging.getLogger(__name__)


def make_engine(
    config: Config, source: Pretrained, replicas: Replicas, largest_image: int, is_served: bool = False
) -> Engine:
    """Builds the engine without starting it. `largest_image` is in tokens, and 0 for a run on text alone."""
    rollout, is_first = config.rollout, replicas.rank == 0
    dtype, on_cuda = rollout.dtype or config.model.dtype, replicas.device.type == "cuda"
    has_endpoint = is_served or any(each.agent.key for each in (config, *suites_of(config).values()))
    if rollout.engine == "sglang":
        if (difference := source.architecture.sglang.differs) and is_first:
            logger.info(
                f"SGLang {difference}. That adds to rollout/logprob_gap, and algorithm.importance "
                "corrects for it."
            )
        logs = Path(config.run.dir, "logs")
        workload = _workload(config, source, replicas, largest_image) if on_cuda else None
        routes, vision = config.train.replay_routing, source.vision if largest_image else None
        return SGLangEngine(source, dtype, rollout, logs, replicas, routes, workload, vision, has_endpoint)
    if rollout.dtype == "bfloat16" and not on_cuda and not has_fast_bf16() and is_first:
        logger.warning("this processor has no bf16 instructions, so rollout.dtype=bfloat16 slows generation")
    lockstep = not (rollout.max_staleness or has_endpoint)
    borrows, trainer_dtype = not rollout.offload, getattr(torch, config.model.dtype)
    return LocalEngine(source, getattr(torch, dtype), replicas, borrows, lockstep, trainer_dtype)


def describe_merged(adapter: Adapter, config: EngineConfig) -> str | None:
    """A note that names the merged layers, or None if the engine serves the whole adapter."""
    is_sglang = config.engine == "sglang"
    unmerged = served_entries(adapter, config.layout) if is_sglang else unmerged_tensors(adapter)
    merged = {tensor: adapter.entries[tensor] for tensor in adapter.targets.difference(unmerged)}
    if not merged:
        return None
    names = sorted({entry.module_of(tensor).split(".", 3)[3] for tensor, entry in merged.items()})
    size = sum(math.prod(entry.tensors[tensor]) for tensor, entry in merged.items())
    return (
        f"No adapter is served for {', '.join(names)}, so each sync sends those merged: "
        f"{size:,} parameters. lora.targets can leave them out."
    )


def _workload(config: Config, source: Pretrained, replicas: Replicas, largest_image: int) -> Workload:
    """The workload for which SGLang's memory is sized."""
    gpu = torch.cuda.get_device_properties(replicas.device).total_memory
    longest, critic = longest_episode(config), Algorithm(config).needs_critic
    memory = MemoryModel.of(source, config, gpu, longest, critic, largest_image)
    return memory.workload(Layout.of(config.parallel, replicas.job.size - config.rollout.ranks))
