"""Estimates memory from shapes alone. Weights and optimizer state are counted; the rest is a rough model."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from megarl.config import Config, ParallelConfig
from megarl.config.validation import walk
from megarl.distributed import Layout
from megarl.kernels.head import CHUNK_BYTES
from megarl.models.architecture import Architecture
from megarl.models.layouts import engine_problem, node_problem, training_problem
from megarl.models.placement import padded_vocab, sglang_placement, stage_layers
from megarl.models.table import Split, parameter_table

GIB = 2**30
_CONTEXTS = 4 * GIB  # CUDA contexts and NCCL buffers of the trainer and the engine, which never leave
_SERVING = 4 * GIB  # the engine's activations and CUDA graphs
_HOST_PROCESSES = 6 * GIB  # a trainer and an SGLang rank, with their libraries


@dataclass(frozen=True)
class State:
    """Bytes of one trained model on one rank."""

    weights: float
    gradients: float
    optimizer: float


@dataclass(frozen=True)
class Estimate:
    """Bytes on the fullest GPU in each phase."""

    state: State
    activations: float
    training: float
    sync: float
    rollout: float
    cache_tokens: int  # that a replica's KV cache holds
    host: float  # for each GPU


@dataclass(frozen=True)
class Job:
    model: Architecture
    config: Config
    gpu: float  # bytes
    longest: int  # tokens in a sample
    critic: bool

    def estimate(self, layout: Layout) -> Estimate:
        model, config, rollout = self.model, self.config, self.config.rollout
        width = 2 if config.model.dtype == "bfloat16" else 4
        states = [model_state(model, layout, stage, width) for stage in range(layout.pp)]
        state = max(states, key=lambda each: each.weights + each.gradients + each.optimizer)
        on_host = state.optimizer * 16 / (12 if width == 2 else 8) if config.train.optimizer_offload else 0
        if on_host:
            state = replace(state, optimizer=0)
        learners, reference = 1 + self.critic, state.weights * (config.algorithm.kl_coef > 0)
        kept = learners * (state.weights + state.optimizer) + reference
        trainer = kept + learners * state.gradients
        activations = self._activations(layout, width)

        weights = 0 if rollout.replay else width * _engine_parameters(model, rollout.tp)
        per_token = 2 * width * model.layers * max(1, model.kv_heads // rollout.tp) * model.head_dim
        if rollout.engine == "sglang":
            engine = max(weights, rollout.memory_fraction * (self.gpu - _CONTEXTS))
        else:
            episodes = min(
                rollout.max_concurrency or 1,
                -(-rollout.prompts_per_step // layout.world) * rollout.group_size,
            )
            engine = weights + episodes * self.longest * per_token
        staying = 0 if rollout.offload else trainer
        # Without taking turns, the engine keeps all its memory through the other phases.
        idle_engine = 0 if rollout.offload or rollout.replay else engine
        return Estimate(
            state,
            activations,
            training=_CONTEXTS + trainer + activations + idle_engine,
            sync=_CONTEXTS
            + max(staying, state.weights)
            + max(idle_engine, weights)
            + 3 * rollout.bucket_mb * 2**20,
            rollout=_CONTEXTS + staying + (engine + _SERVING) * (not rollout.replay),
            cache_tokens=int((engine - weights) // per_token),
            host=_HOST_PROCESSES + learners * on_host + kept * bool(rollout.offload),
        )

    def fits(self, layout: Layout) -> bool:
        """The engine must have room for a whole group."""
        estimate, rollout = self.estimate(layout), self.config.rollout
        room = (
            rollout.replay
            or rollout.engine == "local"
            or estimate.cache_tokens >= rollout.group_size * self.longest
        )
        return bool(room) and max(estimate.training, estimate.sync, estimate.rollout) <= self.gpu

    def suggest(self, world: int, per_node: int) -> str | None:
        """Tries more model parallelism first, then recomputation, and then offloading the optimizer."""
        sizes, given = [n for n in range(1, world + 1) if world % n == 0], self.config
        layouts = sorted(self._layouts(world, sizes, per_node), key=lambda c: (c.tp * c.pp, c.pp, c.ep))
        engines = [
            replace(given.rollout, tp=tp, memory_fraction=min(given.rollout.memory_fraction, 0.8))
            for tp in (sizes if given.rollout.engine == "sglang" else [1])
            if not (engine_problem(self.model, tp, world) or node_problem(tp, min(world, per_node)))
        ]
        recomputing = replace(given.train, recompute=True)
        trains = [given.train, recomputing, replace(recomputing, optimizer_offload=True)]
        for train, layout, rollout in product(trains, layouts, engines):
            config = replace(given, train=train, rollout=rollout)
            if replace(self, config=config).fits(layout):
                config.parallel = ParallelConfig(
                    layout.tp, layout.pp, ep=layout.ep, etp=1 if self.model.experts else None
                )
                pairs = zip(walk(config), walk(given), strict=True)
                return " ".join(
                    f"{key}={json.dumps(new)}" for (key, _, new), (_, _, old) in pairs if new != old
                )
        return None

    def _layouts(self, world: int, sizes: list[int], per_node: int) -> Iterator[Layout]:
        for tp, pp, ep in product(sizes, sizes, sizes if self.model.experts else [1]):
            layout = Layout(world, tp, pp, ep=ep, etp=1 if self.model.experts else tp, sequence=tp > 1)
            if tp <= per_node and not training_problem(self.model, layout):
                yield layout

    def _activations(self, layout: Layout, width: int) -> float:
        """The first stage keeps a micro-batch for each stage, which is as much as all layers of one."""
        model, train = self.model, self.config.train
        tokens = max(train.micro_batch_tokens, self.longest) / layout.cp
        stream = model.hidden / (layout.tp if layout.sequence else 1)
        attention = 4 * (model.heads + model.kv_heads) * model.head_dim
        mlp = model.active_experts * (4 * model.expert_ffn + 2 * model.hidden) or 4 * model.ffn
        layer = 6 * stream + (attention + mlp) / layout.tp
        kept = model.layers * stream + 2 * layer if train.recompute else (model.layers + 1) * layer
        return width * (tokens * kept + model.vocab * model.hidden / layout.tp) + CHUNK_BYTES["cuda"]


def model_state(model: Architecture, layout: Layout, pp_rank: int, width: int) -> State:
    layers = [layer for stage in stage_layers(model, layout)[pp_rank :: layout.pp] for layer in stage]
    counts = _layer_parameters(model)
    dense = sum(counts[layer, "whole"] + counts[layer, "split"] / layout.tp for layer in layers)
    experts = sum(counts[layer, "experts"] for layer in layers) / (layout.ep * layout.etp)
    first, last = pp_rank == 0, pp_rank == layout.pp - 1
    tables = 1 if first and last and model.tied else first + last
    dense += (tables * padded_vocab(model.vocab, layout.tp) / layout.tp + last) * model.hidden
    owned = dense / (layout.dp * layout.cp) + experts / (layout.world / (layout.pp * layout.ep * layout.etp))
    # Two moments, and in bf16 a master weight.
    return State(width * (dense + experts), 4 * (dense + experts), (12 if width == 2 else 8) * owned)


@cache
def _layer_parameters(model: Architecture) -> Counter[tuple[int | None, str]]:
    counts: Counter[tuple[int | None, str]] = Counter()
    for entry in parameter_table(model):
        kind = "experts" if entry.expert is not None else "whole" if entry.split is Split.NONE else "split"
        counts[entry.layer, kind] += sum(map(math.prod, entry.tensors.values()))
    return counts


@cache
def _engine_parameters(model: Architecture, tp: int) -> int:
    return sum(shard.size for shard in sglang_placement(model, tp, tp).shards(0))
