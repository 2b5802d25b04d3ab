"""Estimates memory from shapes alone. On a CPU, "device" means the memory of one process."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from megarl.cli.activations import TrainingPass
from megarl.config import Config
from megarl.distributed.config import ParallelConfig
from megarl.distributed.layout import Layout
from megarl.engines.local.cache import GROWTH
from megarl.keys import walk
from megarl.models.architecture import Architecture
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.entries import Split
from megarl.models.layouts import engine_problem, node_problem, training_problem
from megarl.models.lora.adapter import Adapter
from megarl.models.placement import padded_vocab, sglang_placement, stage_layers
from megarl.models.table import parameter_table

GIB = 2**30
CONTEXTS = 4 * GIB  # CUDA contexts and NCCL buffers of the trainer and the engine, which never leave
FRAGMENTATION = 0.05  # the share of a GPU that the allocator is assumed to hold without using it
LIBRARIES = 0.75 * GIB  # a CPU process before it has a model
_SERVING = 4 * GIB  # the engine's activations and CUDA graphs
_HOST_PROCESSES = 6 * GIB  # a trainer and an SGLang rank, with their libraries
_STATES_PER_CACHE = 0.9  # SGLang's default for the memory of delta nets' states, to that of keys and values
_WIDTHS = {"bfloat16": 2, "float32": 4}
_ADAM_BYTES = {2: 12, 4: 8}  # for a parameter, by its width: two moments, and in bf16 a master weight
_HOST_ADAM_BYTES = 16  # with a copy of the gradient

_Counts = Counter[tuple[int | None, str]]  # of parameters, by layer and by how they are split


@dataclass(frozen=True)
class ModelMemory:
    """Bytes of one trained model on one rank."""

    weights: float
    gradients: float
    optimizer: float


@dataclass(frozen=True)
class Estimate:
    """Bytes on the fullest device in each phase, with the margins."""

    state: ModelMemory
    activations: float
    training: float
    sync: float
    rollout: float
    cache_tokens: int  # that a replica's KV cache holds
    host: float  # for each GPU


@dataclass(frozen=True)
class EngineMemory:
    """Bytes on one rank."""

    weights: float
    idle: float  # through the other phases, if it does not take turns with the trainer
    generating: float
    cache_tokens: int


@dataclass(frozen=True)
class MemoryModel:
    model: Architecture
    config: Config
    gpu: float | None  # bytes; None on a CPU
    longest: int  # tokens in a sample
    critic: bool
    adapter: Adapter | None = None
    teacher: Architecture | None = None

    @property
    def margin(self) -> float:
        return LIBRARIES if self.gpu is None else CONTEXTS + FRAGMENTATION * self.gpu

    def estimate(self, layout: Layout) -> Estimate:
        stages = [self._stage(layout, pp_rank) for pp_rank in range(layout.pp)]
        worst = {name: max(getattr(stage, name) for stage in stages) for name in ("sync", "rollout", "host")}
        return replace(max(stages, key=lambda stage: stage.training), **worst)

    def _bucket(self, width: int) -> float:
        """Sent by name, a tensor is never cut, and the embedding is the largest."""
        model, rollout = self.model, self.config.rollout
        is_whole = rollout.engine == "sglang" and model.sglang.by_name
        return max(rollout.bucket_mb * 2**20, is_whole * width * model.vocab * model.hidden)

    def _stage(self, layout: Layout, pp_rank: int) -> Estimate:
        model, config, rollout, train = self.model, self.config, self.config.rollout, self.config.train
        width, on_cuda = _WIDTHS[config.model.dtype], self.gpu is not None
        state, on_host = model_state(model, layout, pp_rank, width), 0.0
        if self.adapter:
            factors = _state_of(_layer_parameters(self.adapter), model, layout, pp_rank, width)
            state = replace(factors, weights=state.weights + factors.weights)
        if train.optimizer_offload:
            on_host = state.optimizer / _ADAM_BYTES[width] * _HOST_ADAM_BYTES
            state = replace(state, optimizer=0 if on_cuda else on_host)
        learners = 2 if self.critic else 1
        reference = state.weights if config.algorithm.kl_coef > 0 and not self.adapter else 0
        teacher = model_state(self.teacher, layout, pp_rank, width).weights if self.teacher else 0
        kept = teacher + learners * (state.weights + state.optimizer) + reference
        trainer = kept + learners * state.gradients
        activations = self._pass(layout).peak_bytes(pp_rank)

        engine = self._engine(layout)
        backup = engine.weights if self.adapter and rollout.engine == "sglang" else 0  # its base, on the host
        staying = 0 if rollout.offload and on_cuda else trainer
        idle = 0 if rollout.offload else engine.idle
        sending = max(staying, state.weights) + max(idle, engine.weights) + 3 * self._bucket(width)
        if rollout.ranks:  # no device holds both
            staying, idle, sending = 0, 0, max(trainer, engine.idle) + 3 * self._bucket(width)
        return Estimate(
            state,
            activations,
            training=self.margin + trainer + activations + idle,
            sync=self.margin + sending,
            rollout=self.margin + staying + engine.generating,
            cache_tokens=engine.cache_tokens,
            host=_HOST_PROCESSES + learners * on_host + (kept + backup if rollout.offload else 0),
        )

    def _pass(self, layout: Layout) -> TrainingPass:
        config, rollout, train = self.config, self.config.rollout, self.config.train
        tokens, copies, on_cuda = max(train.micro_batch_tokens, self.longest), 1.0, self.gpu is not None
        if config.generates and not config.is_interactive:  # then an update has one sample for each episode
            group = flat = rollout.group_size * self.longest
            if train.share_prefixes and not on_cuda:
                group -= (rollout.group_size - 1) * max(0, self.longest - rollout.max_new_tokens)
            tokens = min(tokens, (train.prompts_per_update or rollout.prompts_per_step) * group)
            copies = flat / group
        return TrainingPass(
            self.model, layout, tokens, _WIDTHS[config.model.dtype], train.recompute, on_cuda, copies
        )

    def _engine(self, layout: Layout) -> EngineMemory:
        model, rollout = self.model, self.config.rollout
        is_in_another_process = rollout.engine == "sglang" and not self.gpu
        if is_in_another_process or not self.config.generates:
            return EngineMemory(0, 0, 0, 0)
        width = _WIDTHS[rollout.dtype or self.config.model.dtype]
        weights = width * _engine_parameters(model, rollout.tp)
        blocks = [block for layer in model.layers for block in layer.blocks]
        if rollout.engine == "sglang" and self.gpu:
            per_token = width * sum(block.cached_per_token(rollout.tp) for block in blocks)
            pool = max(weights, rollout.memory_fraction * (self.gpu - CONTEXTS))
            for_tokens = (pool - weights) / (1 + _STATES_PER_CACHE if model.delta_net else 1)
            return EngineMemory(weights, pool, pool + _SERVING, int(for_tokens // per_token))
        _, kv_heads, head_dim = model.attention.shape(tp=1)
        states = [block.state_size for block in blocks if isinstance(block, DeltaNet)]
        per_token = width * 2 * kv_heads * head_dim * (len(model.layers) - len(states))
        groups = rollout.prompts_per_step * (rollout.max_staleness + 1)
        episodes = math.ceil(groups / (rollout.ranks or layout.world)) * rollout.group_size
        tokens = min(rollout.max_concurrency or 1, episodes) * self.longest
        own = weights
        alike = width == _WIDTHS[self.config.model.dtype] and layout.tp == layout.pp == 1
        if alike and not (rollout.offload or rollout.ranks):
            own = width * _never_borrowed(model)
        # On a CPU the weights are packed, and a narrower head is widened first.
        widened_head = 6 * model.vocab * model.hidden if width == 2 else 0
        extra = _SERVING if self.gpu else weights + widened_head
        cache = GROWTH * tokens * per_token + 4 * sum(states) * tokens / self.longest
        return EngineMemory(own, own, own + extra + cache, tokens)

    def fits(self, layout: Layout) -> bool:
        """The engine must have room for a whole group."""
        assert self.gpu
        estimate, rollout = self.estimate(layout), self.config.rollout
        room = (
            not self.config.generates
            or rollout.engine == "local"
            or estimate.cache_tokens >= rollout.group_size * self.longest
        )
        return bool(room) and max(estimate.training, estimate.sync, estimate.rollout) <= self.gpu

    def suggest(self, world: int, per_node: int) -> str | None:
        """Tries more model parallelism first, then recomputation, and then offloading the optimizer.

        `world` counts the ranks that train.
        """
        sizes, given = [n for n in range(1, world + 1) if world % n == 0], self.config
        generating = given.rollout.ranks or world
        layouts = sorted(self._layouts(world, sizes, per_node), key=lambda c: (c.tp * c.pp, c.pp, c.ep))
        engines = [
            replace(given.rollout, tp=tp, memory_fraction=min(given.rollout.memory_fraction, 0.8))
            for tp in (range(1, generating + 1) if given.rollout.engine == "sglang" else [1])
            if not (engine_problem(self.model, tp, generating) or node_problem(tp, min(generating, per_node)))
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


def model_state(model: Architecture, layout: Layout, pp_rank: int, width: int) -> ModelMemory:
    first, last, outside = pp_rank == 0, pp_rank == layout.pp - 1, 0.0
    embedding = padded_vocab(model.vocab, layout.tp) / layout.tp * model.hidden
    if first:
        outside += embedding
    if last:  # the final norm and the head
        outside += model.hidden + (0 if first and model.tied else embedding)
    return _state_of(_layer_parameters(model), model, layout, pp_rank, width, outside)


def _state_of(
    counts: _Counts, model: Architecture, layout: Layout, pp_rank: int, width: int, outside_layers: float = 0
) -> ModelMemory:
    layers = [layer for stage in stage_layers(model, layout)[pp_rank :: layout.pp] for layer in stage]
    dense = sum(counts[layer, "whole"] + counts[layer, "split"] / layout.tp for layer in layers)
    experts = sum(counts[layer, "experts"] for layer in layers) / (layout.ep * layout.etp)
    dense += outside_layers
    owned = dense / (layout.dp * layout.cp) + experts / (layout.world / (layout.pp * layout.ep * layout.etp))
    return ModelMemory(width * (dense + experts), 4 * (dense + experts), _ADAM_BYTES[width] * owned)


@cache
def _layer_parameters(holder: Architecture | Adapter) -> _Counts:
    counts: _Counts = Counter()
    for entry in holder.table if isinstance(holder, Adapter) else parameter_table(holder):
        kind = "experts" if entry.expert is not None else "whole" if entry.split is Split.NONE else "split"
        counts[entry.layer, kind] += sum(map(math.prod, entry.tensors.values()))
    return counts


@cache
def _engine_parameters(model: Architecture, tp: int) -> int:
    return sum(shard.size for shard in sglang_placement(model, tp, range(tp)).shards(0))


@cache
def _never_borrowed(model: Architecture) -> int:
    """The parameters that the local engine lays out differently from Megatron."""
    entries = [e for e in parameter_table(model) if e.split is Split.QKV or e.expert is not None]
    return sum(math.prod(shape) for entry in entries for shape in entry.tensors.values())
