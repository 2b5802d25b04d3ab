"""Estimates of sync time, storage and host memory, and the problems of a layout that fits its GPUs."""

from dataclasses import dataclass

import torch

from megarl.distributed.layout import Layout
from megarl.engines.sglang.capacity import Capacity
from megarl.engines.sglang.model import served_entries
from megarl.engines.sglang.targets import Targets
from megarl.estimates.memory import GIB, MIB, MemoryModel
from megarl.models.placement import megatron_placement
from megarl.models.serving import linear_parameters, quantized_parameters, weight_bytes
from megarl.models.table import parameter_count
from megarl.resharding.flows import Flows, Traffic
from megarl.resharding.quantize import Quantizer

_CHECKPOINT_BYTES = 12  # per trained parameter: its weight and Adam's two moments, in fp32
# A replica lacks cache if it runs only a few episodes at once, and has many times as many to run.
_FEW_EPISODES, _MANY_TIMES = 32, 8
_SLOW_SYNC = 60  # seconds
_LARGEST_HOST = 2048 * GIB  # of the usual nodes with eight GPUs


@dataclass(frozen=True)
class SyncCost:
    """The cost of one weight sync to SGLang."""

    handed: int  # the bytes that each engine rank receives
    share: float  # `handed` over the bytes of that rank's weights
    seconds: float  # simulated, on the wire


def simulate_sync(memory: MemoryModel, layout: Layout, per_node: int) -> SyncCost:
    """Estimates a sync's cost from the resharding plan that a run would carry out."""
    model, adapter, rollout = memory.model, memory.adapter, memory.config.rollout
    world, dtype = layout.world + rollout.ranks, getattr(torch, memory.config.model.dtype)
    generating = range(layout.world if rollout.ranks else 0, world)
    nodes = [rank // per_node for rank in range(world)]
    targets = Targets(model, rollout.layout, generating, adapter).of_sync(only_merged=bool(adapter))
    source, placements = megatron_placement(model, layout, te=False), [t.placement for t in targets]
    if adapter:
        source = adapter.with_factors(source)
        placements.append(adapter.whole(generating, served_entries(adapter, rollout.layout)))
    handed, seconds = 0, 0.0
    for target in placements:
        handed += sum(shard.nbytes(dtype) for shard in target.owners[0].shards)
        flows = Flows(Quantizer(source, target).placement, target, nodes, int(rollout.bucket_mb * MIB), dtype)
        seconds += Traffic.of(flows).wire_seconds
    return SyncCost(handed, handed / weight_bytes(model, rollout.layout, memory.width), seconds)


def longest_at_once(memory: MemoryModel, capacity: Capacity) -> int:
    """How many episodes of the greatest length fit into a replica's KV cache together."""
    dp = memory.config.rollout.attention_dp
    return capacity.cache_tokens // dp // memory.longest * dp


def stored_columns(memory: MemoryModel) -> dict[str, int]:
    """The most bytes that a step stores of routes and of sampling supports, if the run has them."""
    rollout = memory.config.rollout
    per_episode = {
        "routes": memory.longest * memory.route_bytes(len(memory.model.layers)),
        "sampling supports": memory.sampled_tokens * memory.support_bytes,
    }
    episodes = rollout.prompts_per_step * rollout.group_size
    return {name: episodes * size for name, size in per_episode.items() if size}


def checkpoint_bytes(memory: MemoryModel) -> int:
    """A checkpoint's size, without its copy of untrained tensors such as a vision tower."""
    trained = memory.adapter.size if memory.adapter else parameter_count(memory.model)
    return _CHECKPOINT_BYTES * trained * (2 if memory.critic else 1)


def unquantized_kinds(memory: MemoryModel) -> list[str]:
    quantized = set(quantized_parameters(memory.model, memory.config.rollout.layout))
    kinds = {p.kind.removesuffix(".weight") for p in linear_parameters(memory.model) if p not in quantized}
    return ["the embedding", "the head", *sorted(kinds)]


def scaling_problems(
    memory: MemoryModel, layout: Layout, per_node: int, sync: SyncCost | None = None
) -> list[str]:
    """Why a run on GPUs would be absurdly slow, or would not fit its nodes."""
    estimate, problems = memory.estimate(layout), []
    if memory.uses_sglang:
        running, episodes = longest_at_once(memory, estimate.capacity), memory.episodes_per_replica(layout)
        if running < _FEW_EPISODES and episodes >= _MANY_TIMES * running:
            problems.append(f"a replica has cache for only {running} of its {episodes:,} episodes at a time")
    if sync and sync.seconds > _SLOW_SYNC:
        problems.append(f"each sync would spend {sync.seconds:,.0f} s on the wire")
    if max(layout.tp, layout.etp) > per_node:
        problems.append("the trainer's tensor parallelism would cross the network in every layer")
    if per_node * estimate.host > _LARGEST_HOST:
        problems.append(f"a node would need {per_node * estimate.host / GIB:,.0f} GiB of host memory")
    return problems
