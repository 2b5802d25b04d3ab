"""Estimates memory from shapes alone. On a CPU, "device" means the memory of one process."""

import math
from dataclasses import dataclass, replace
from functools import cache

from megarl.config import Config
from megarl.distributed.layout import Layout
from megarl.engines.local.cache import GROWTH
from megarl.engines.sglang.capacity import MOST_RUNNING, Capacity, Workload, replica_capacity
from megarl.estimates.activations import TrainingPass
from megarl.estimates.state import ADAM_BYTES, ModelMemory, model_state
from megarl.models.adapter import Adapter
from megarl.models.architecture import Architecture
from megarl.models.blocks.base import PassSize, RecurrentBlock, SoftmaxAttention
from megarl.models.entries import Split
from megarl.models.placement import stage_layers
from megarl.models.pretrained import Pretrained
from megarl.models.serving import shard_bytes, weight_bytes
from megarl.models.table import parameter_count, parameter_table
from megarl.models.vision import Vision

MIB, GIB = 2**20, 2**30
CONTEXTS = 4 * GIB  # CUDA contexts and NCCL buffers of the trainer and the engine, never offloaded
FRAGMENTATION = 0.05  # the share of a GPU that the allocator is assumed to hold without using it
LIBRARIES = 0.75 * GIB  # a CPU process before it has a model
WIDTHS = {"bfloat16": 2, "float32": 4}
_LOCAL_SERVING = 4 * GIB  # the local engine's activations and CUDA graphs
_HOST_PROCESSES = 6 * GIB  # a trainer and an SGLang rank, with their libraries
_HOST_ADAM_BYTES = 16  # per parameter, with a copy of the gradient
_USUAL_PROMPT = 1024  # the tokens assumed if `data.max_prompt_tokens` is unset


@dataclass(frozen=True)
class TrainerMemory:
    """The trainer's bytes on a rank of one pipeline stage, without margins."""

    state: ModelMemory  # of the actor
    offloadable: float  # all models' weights and optimizer states, which an offload moves to the host
    resident: float  # `offloadable` and the gradients
    activations: float
    columns: float  # routes and sampling supports, for all of the rank's samples in a step
    on_host: float  # with `train.optimizer_offload`

    @property
    def peak(self) -> float:
        return self.resident + self.activations + self.columns


@dataclass(frozen=True)
class EngineMemory:
    """The engine's bytes on one rank."""

    weights: float
    idle: float  # outside the rollout, if the engine is not offloaded
    generating: float
    capacity: Capacity
    on_host: float = 0


@dataclass(frozen=True)
class Estimate:
    """The bytes on the fullest device in each phase of a step, including the margins."""

    trainer: TrainerMemory  # of the fullest pipeline stage, without margins
    training: float
    sync: float
    rollout: float
    capacity: Capacity  # of a replica
    host: float  # host memory for each GPU


def longest_episode(config: Config) -> int:
    """The most tokens in an episode, judged from the configuration without the data."""
    rollout = config.rollout
    assert rollout.max_context
    if config.is_interactive:
        return rollout.max_context
    return min(rollout.max_context, (config.data.max_prompt_tokens or _USUAL_PROMPT) + rollout.max_new_tokens)


@dataclass(frozen=True)
class MemoryModel:
    """Estimates the memory of a model and configuration under any layout."""

    model: Architecture
    config: Config
    gpu: float | None  # bytes; None on a CPU
    longest: int  # the most tokens in a sample
    critic: bool
    adapter: Adapter | None = None
    teacher: Architecture | None = None
    vision: Vision | None = None  # if the run can have images
    largest_image: int = 0  # in tokens
    reward_model: Architecture | None = None

    @classmethod
    def of(
        cls,
        source: Pretrained,
        config: Config,
        gpu: float | None,
        longest: int,
        critic: bool,
        largest_image: int,
    ) -> "MemoryModel":
        teacher = source.teacher.architecture if source.teacher else None
        reward_model = source.reward_model.architecture if source.reward_model else None
        vision = source.vision if largest_image else None
        return cls(
            source.architecture,
            config,
            gpu,
            longest,
            critic,
            source.adapter,
            teacher,
            vision,
            largest_image,
            reward_model,
        )

    @property
    def reward_model_bytes(self) -> float:
        """The weights of `reward.model` and the working memory of its pass, on the first GPU of a replica."""
        if not (model := self.reward_model):
            return 0
        tokens = max(self.config.train.micro_batch_tokens, self.longest)
        size = PassSize(Layout(), tokens, self.width, is_fused=False, key_copies=1, norm_copies=1)
        return self.width * (
            parameter_count(model) + max(block.kept_activations(size) for block in model.blocks)
        )

    @property
    def frozen_tower_bytes(self) -> int:
        return self.vision.size * self.width if self.vision and not self.model.tower else 0

    @property
    def tower_pass_bytes(self) -> float:
        """The peak while the tower runs on the largest image, which is outside the passes of the model."""
        if not self.vision:
            return 0
        keeps_layers = bool(self.model.tower) and not self.config.train.recompute
        gradient = self.vision.size if self.model.tower else 0  # of one image, before it is added up
        elements = self.vision.activations(self.largest_image, keeps_layers) + gradient
        return self.frozen_tower_bytes + self.width * elements

    def feature_bytes(self, tokens: float) -> float:
        """The bytes of image features, if all of so many tokens belong to images."""
        return tokens * self.vision.levels * self.model.hidden * self.width if self.vision else 0

    def stored_feature_bytes(self, layout: Layout) -> float:
        """The most host memory that a rank needs for a step's features, and for their gradients."""
        rollout = self.config.rollout
        groups = self.config.rows_per_step
        episodes = math.ceil(groups / layout.dp) * (rollout.group_size if self.config.is_interactive else 1)
        copies = 2 + 4 / self.width if self.model.tower else 1
        return copies * self.feature_bytes(episodes * self.longest)

    @property
    def margin(self) -> float:
        return LIBRARIES if self.gpu is None else CONTEXTS + FRAGMENTATION * self.gpu

    def estimate(self, layout: Layout) -> Estimate:
        rollout, stages = self.config.rollout, self.trainer(layout)
        fullest, engine = max(stages, key=lambda stage: stage.peak), self._engine(layout)
        resident, weights = max(s.resident for s in stages), max(s.state.weights for s in stages)
        trainer_resident = 0 if rollout.offload and self.gpu else resident
        idle = 0 if rollout.offload else engine.idle
        sending = max(trainer_resident, weights) + self._fp8_copy_bytes(stages) + max(idle, engine.weights)
        if rollout.ranks:  # no device holds both
            trainer_resident, idle, sending = 0, 0, max(resident + self._fp8_copy_bytes(stages), engine.idle)
        on_host = max(s.on_host + (s.offloadable if rollout.offload else 0) for s in stages)
        return Estimate(
            fullest,
            training=self.margin + fullest.peak + idle,
            sync=self.margin + sending + self._bucket_bytes,
            rollout=self.margin + trainer_resident + engine.generating,
            capacity=engine.capacity,
            host=_HOST_PROCESSES + on_host + engine.on_host + self.stored_feature_bytes(layout),
        )

    def fits(self, layout: Layout) -> bool:
        """Whether each phase fits, with KV cache for a group and for an episode per attention DP rank."""
        assert self.gpu
        estimate, rollout = self.estimate(layout), self.config.rollout
        needed = max(rollout.group_size, rollout.attention_dp) * self.longest
        has_room = not self.uses_sglang or estimate.capacity.cache_tokens >= needed
        peak = max(estimate.training, estimate.sync, estimate.rollout)
        return has_room and peak <= self.gpu + 1  # one byte for rounding

    def trainer(self, layout: Layout) -> list[TrainerMemory]:
        """The trainer's memory on each pipeline rank."""
        return [self._stage(layout, pp_rank) for pp_rank in range(layout.pp)]

    def workload(self, layout: Layout) -> Workload:
        """What SGLang is sized for. A replica may get twice its share of the episodes, as others lag."""
        assert self.gpu
        rollout, stages = self.config.rollout, self.trainer(layout)
        reserved = self.margin + self._serving_bytes + self.reward_model_bytes
        if rollout.ranks or not rollout.offload:  # the KV cache then stays allocated during a sync
            reserved += self._bucket_bytes
        if not (rollout.ranks or rollout.offload):
            syncing = max(s.resident for s in stages) + self._fp8_copy_bytes(stages)
            reserved += max(syncing, *(s.peak for s in stages))
        episodes = min(rollout.max_concurrency or MOST_RUNNING, 2 * self.episodes_per_replica(layout))
        return Workload(episodes, longest_episode(self.config), reserved)

    def episodes_per_replica(self, layout: Layout) -> int:
        """A replica's even share of the episodes that may run at once."""
        rollout = self.config.rollout
        groups = rollout.prompts_per_step * (rollout.max_staleness + 1)
        return math.ceil(groups * rollout.tp / (rollout.ranks or layout.world)) * rollout.group_size

    def route_bytes(self, layers: int) -> int:
        """The bytes of one token's routes in this many layers."""
        experts = self.model.experts
        return 2 * layers * experts.active if experts and self.config.train.replay_routing else 0

    @property
    def support_bytes(self) -> int:
        """The most bytes of one token's sampling support, under top-k or top-p."""
        return 4 * (self.config.rollout.largest_support or 0) if self.config.generates else 0

    @property
    def uses_sglang(self) -> bool:
        return self.config.generates and self.config.rollout.engine == "sglang"

    @property
    def width(self) -> int:
        return WIDTHS[self.config.model.dtype]

    @property
    def _bucket_bytes(self) -> float:
        """A bucket being filled, one that SGLang may still read, and the messages. Shards stay whole."""
        rollout = self.config.rollout
        bucket = rollout.bucket_mb * MIB
        largest = max(shard_bytes(self.model, rollout.layout, self.width).values()) if self.uses_sglang else 0
        return 2 * max(bucket, largest) + bucket

    @property
    def _serving_bytes(self) -> float:
        """SGLang's activations and CUDA graphs. With the fragmentation margin, it is what SGLang reserves."""
        assert self.gpu
        rollout = self.config.rollout
        requests = min(rollout.max_concurrency or MOST_RUNNING, MOST_RUNNING)
        graphs = requests * (5 if rollout.attention_dp > 1 else 2) * MIB
        return 0.1 * self.gpu + (0.5 + rollout.tp / 8) * GIB + graphs

    def _fp8_copy_bytes(self, stages: list[TrainerMemory]) -> float:
        """During a sync in FP8, a rank also holds its own weights quantised."""
        return max(s.state.weights for s in stages) / self.width if self.config.rollout.layout.fp8 else 0

    def _stage(self, layout: Layout, pp_rank: int) -> TrainerMemory:
        config, width, on_host = self.config, self.width, 0.0
        state = model_state(self.model, layout, pp_rank, width, self.adapter)
        if config.train.optimizer_offload:
            on_host = state.optimizer / ADAM_BYTES[width] * _HOST_ADAM_BYTES
            state = replace(state, optimizer=0 if self.gpu else on_host)
        learners = 2 if self.critic else 1
        has_reference = config.algorithm.kl_coef > 0 or config.preference.trains == "policy"
        reference = state.weights if has_reference and not self.adapter else 0
        teacher = model_state(self.teacher, layout, pp_rank, width).weights if self.teacher else 0
        offloadable = teacher + learners * (state.weights + state.optimizer) + reference
        resident = offloadable + learners * state.gradients
        training = self._training_pass(layout)
        features = self.feature_bytes(training.tokens / layout.cp / (layout.tp if layout.sequence else 1))
        activations = max(training.peak_bytes(pp_rank) + features, self.tower_pass_bytes)
        columns = self._column_bytes(layout, pp_rank)
        return TrainerMemory(state, offloadable, resident, activations, columns, learners * on_host)

    def _column_bytes(self, layout: Layout, pp_rank: int) -> float:
        rollout, chunks = self.config.rollout, stage_layers(self.model, layout)[pp_rank :: layout.pp]
        episodes = math.ceil(rollout.prompts_per_step / layout.dp) * rollout.group_size / layout.cp
        routes = self.longest * self.route_bytes(sum(map(len, chunks)))
        return episodes * (routes + self.sampled_tokens * self.support_bytes)

    @property
    def sampled_tokens(self) -> int:
        """The most sampled tokens in an episode."""
        config = self.config
        return self.longest if config.is_interactive else min(self.longest, config.rollout.max_new_tokens)

    def _training_pass(self, layout: Layout) -> TrainingPass:
        config, rollout, train = self.config, self.config.rollout, self.config.train
        tokens, copies, on_cuda = max(train.micro_batch_tokens, self.longest), 1.0, self.gpu is not None
        if config.generates and not config.is_interactive:  # then an update has one sample for each episode
            group = flat = rollout.group_size * self.longest
            if train.share_prefixes and not on_cuda:
                group -= (rollout.group_size - 1) * max(0, self.longest - rollout.max_new_tokens)
            tokens = min(tokens, (train.prompts_per_update or rollout.prompts_per_step) * group)
            copies = flat / group
        return TrainingPass(self.model, layout, tokens, self.width, train.recompute, on_cuda, copies)

    def _engine(self, layout: Layout) -> EngineMemory:
        if not self.config.generates or (self.uses_sglang and not self.gpu):  # SGLang has its own process
            return EngineMemory(0, 0, 0, Capacity(0, 0, 0))
        engine, reward = (
            self._sglang(layout) if self.uses_sglang else self._local_engine(layout),
            self.reward_model_bytes,
        )
        on_host = engine.on_host + (reward if self.config.rollout.offload else 0)
        return replace(
            engine, idle=engine.idle + reward, generating=engine.generating + reward, on_host=on_host
        )

    def _sglang(self, layout: Layout) -> EngineMemory:
        assert self.gpu
        rollout, workload = self.config.rollout, self.workload(layout)
        weights = weight_bytes(self.model, rollout.layout, self.width)
        fraction = rollout.given_memory_fraction
        pool = max(weights, fraction * (self.gpu - CONTEXTS) if fraction else self.gpu - workload.reserved)
        tower = self.frozen_tower_bytes
        capacity = replica_capacity(self.model, rollout.layout, self.width, pool - tower, workload)
        weights += tower
        # On the host, SGLang keeps all cached tokens' routes in int32, and LoRA's base while it is offloaded.
        routes = 2 * self.route_bytes(len(self.model.layers)) * capacity.cache_tokens / rollout.attention_dp
        backup = weights if self.adapter and rollout.offload else 0
        return EngineMemory(weights, pool, pool + self._serving_bytes, capacity, routes + backup)

    def _local_engine(self, layout: Layout) -> EngineMemory:
        model, rollout = self.model, self.config.rollout
        width = WIDTHS[rollout.dtype or self.config.model.dtype]
        weights = weight_bytes(model, rollout.layout, width)
        shapes = [
            block.shape(tp=1)
            for block in model.by_layer(SoftmaxAttention).values()
            if block.keys_from is None
        ]
        per_token = width * sum(2 * kv_heads * head_dim for _, kv_heads, head_dim in shapes)
        states = sum(block.state_bytes(4) for block in model.by_layer(RecurrentBlock).values())
        episodes = min(rollout.max_concurrency or 1, self.episodes_per_replica(layout))
        tokens = episodes * self.longest
        unshared = weights
        same_layout = width == self.width and layout.tp == layout.pp == 1
        if same_layout and not (rollout.offload or rollout.ranks):
            unshared = width * _unborrowable_parameters(model)
        # On a CPU the weights are packed, and a narrower head is widened first.
        widened_head = 6 * model.vocab * model.hidden if width == 2 else 0
        extra = _LOCAL_SERVING if self.gpu else weights + widened_head
        cache = GROWTH * tokens * per_token + states * episodes
        return EngineMemory(
            unshared,
            unshared,
            unshared + extra + cache + self.tower_pass_bytes,
            Capacity(tokens, episodes, 0),
        )


@cache
def _unborrowable_parameters(model: Architecture) -> int:
    """Counts the parameters that the local engine lays out unlike Megatron, and so cannot share."""
    entries = [e for e in parameter_table(model) if e.split is Split.QKV or e.expert is not None]
    return sum(math.prod(shape) for entry in entries for shape in entry.tensors.values())
