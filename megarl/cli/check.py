"""`megarl check`: reports what a run would do and need, without loading weights or using a GPU."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from megarl.algorithms.algorithm import Algorithm
from megarl.cli.dry_run import Sizes, dry_run
from megarl.cli.suggestions import suggest
from megarl.config import Config
from megarl.distributed.layout import Layout
from megarl.errors import UserError
from megarl.estimates import scale
from megarl.estimates.memory import CONTEXTS, FRAGMENTATION, GIB, MemoryModel
from megarl.generation.engine_choice import describe_merged
from megarl.models.flops import products_per_token
from megarl.models.layouts import node_problem
from megarl.models.table import parameter_count
from megarl.resharding.flows import BETWEEN_NODES, WITHIN_NODE
from megarl.tracking.trackers import find_trackers
from megarl.tracking.trajectories import find_loggers
from megarl.trainer.inputs import open_source
from megarl.trainer.resolve import lora_lr_warning, resolve_for_any_machine
from megarl.trainer.script_config import configuration_of


def check(program: str, settings: Sequence[str], gpus: int | None, gpu_gib: int, per_node: int) -> bool:
    """Prints the report, and returns whether the run fits and is sound. A bad config raises `UserError`."""
    config = configuration_of(program, settings)
    with tempfile.TemporaryDirectory() as scratch:
        algorithm, source = Algorithm(config), open_source(config, Path(scratch))
    find_loggers(config.log)
    find_trackers(config.log)
    sizes, world = config.parallel, gpus or fewest_ranks(config)
    per_node = min(world, per_node)
    config = resolve_for_any_machine(config, source, world, on_cuda=gpus != 0)
    layout = Layout.of(sizes, world - config.rollout.ranks)
    first_generating = layout.world if config.rollout.ranks and world > per_node else 0
    if problem := node_problem(config.rollout.tp, per_node, first_generating):
        raise UserError(problem)
    devices = "CPU" if gpus == 0 else f"{world} x {gpu_gib} GiB"
    print(
        f"{config.model.path} in {config.model.dtype} on {devices}: "
        f"TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}, EP {layout.ep}"
    )
    model = source.architecture
    trained = source.adapter.size if source.adapter else parameter_count(model)
    print(f"Parameters that are trained: {trained:,}")
    if problem := lora_lr_warning(config):
        print(f"warning: {problem}")
    if config.generates:
        _show_steps(config, layout)
    found = Sizes() if config.rollout.replay else dry_run(config, source)
    gpu = None if gpus == 0 else gpu_gib * GIB
    memory = MemoryModel.of(source, config, gpu, found.longest, algorithm.needs_critic, found.largest_image)
    _show_tower(memory, layout)
    if memory.reward_model:
        size, gib = parameter_count(memory.reward_model), memory.reward_model_bytes / GIB
        print(f"\nThe reward model has {size:,} parameters, and takes {gib:.1f} GiB beside each replica.")
    _show_memory(memory, layout, per_node)
    for name, size in scale.stored_columns(memory).items():
        print(f"A step's {name} take up to {size / GIB:,.1f} GiB in the sample store.")
    sync = scale.simulate_sync(memory, layout, per_node) if gpu and memory.uses_sglang else None
    _show_sync(memory, sync)
    _show_disk(memory)
    if gpu is None:
        print("\nThe configuration is valid.")
        return True
    return _show_verdict(memory, layout, per_node, sync)


def _show_verdict(memory: MemoryModel, layout: Layout, per_node: int, sync: scale.SyncCost | None) -> bool:
    if not memory.fits(layout):
        verdict = "This is unlikely to fit"
        fallback = " at any layout. Use more GPUs, or shorter micro-batches or replies."
    elif problems := scale.scaling_problems(memory, layout, per_node, sync):
        verdict, fallback = f"This fits, but is not sound: {'; '.join(problems)}", ". More GPUs may help."
    else:
        print("\nThe configuration is valid, and should fit.")
        return True
    if suggestion := suggest(memory, layout, per_node):
        print(f"\n{verdict}. These settings should do:\n  {suggestion}")
    else:
        print(f"\n{verdict}{fallback}")
    return False


def fewest_ranks(config: Config) -> int:
    sizes, rollout = config.parallel, config.rollout
    trainers = math.lcm(sizes.tp * sizes.pp * sizes.cp, (sizes.etp or sizes.tp) * sizes.ep * sizes.pp)
    if rollout.ranks and not rollout.replay:
        return trainers + rollout.ranks
    return math.lcm(trainers, rollout.tp)


def _show_steps(config: Config, layout: Layout) -> None:
    rollout, train = config.rollout, config.train
    prompts, replicas = rollout.prompts_per_step, (rollout.ranks or layout.world) // rollout.tp
    per_update = train.prompts_per_update or prompts
    episodes, updates = prompts * rollout.group_size, prompts // per_update * train.epochs
    others = {"EP": rollout.ep, "attention DP": rollout.attention_dp}
    sizes = ", ".join([f"TP {rollout.tp}", *(f"{name} {size}" for name, size in others.items() if size > 1)])
    where = ", on ranks of their own" if rollout.ranks else ""
    print(f"Replicas of the {rollout.engine} engine: {replicas}, at {sizes}{where}")
    print(f"\n{'':<10}{'prompts':>12}{'episodes':>12}{'optimizer steps':>18}")
    for label, steps in (("A step", 1), ("The run", train.steps)):
        print(f"{label:<10}{steps * prompts:>12,}{steps * episodes:>12,}{steps * updates:>18,}")
    if (at_once := prompts * (rollout.max_staleness + 1)) < replicas:
        print(f"warning: {replicas - at_once} replicas would sit idle; raise rollout.prompts_per_step")
    if per_update * rollout.group_size < layout.dp:
        print(f"warning: an optimizer step has too few episodes to keep {layout.dp} DP ranks busy")


def _show_tower(memory: MemoryModel, layout: Layout) -> None:
    if not (vision := memory.vision):
        return
    tokens, model = memory.largest_image, memory.model
    share = vision.products(tokens) / (tokens * products_per_token(model))
    state = "trained" if model.tower else "frozen"
    print(
        f"\nThe vision tower has {vision.size:,} parameters, and is {state}. On the largest image, of "
        f"{tokens:,} tokens, it takes {memory.tower_pass_bytes / GIB:.1f} GiB, and {share:.2f} times the "
        f"FLOPs of the language model's forward pass. A step's features take up to "
        f"{memory.stored_feature_bytes(layout) / GIB:.1f} GiB of a rank's host memory."
    )


def _show_memory(memory: MemoryModel, layout: Layout, per_node: int) -> None:
    estimate = memory.estimate(layout)
    trainer = estimate.trainer
    parts = vars(trainer.state) | {"activations": trainer.activations}
    shares = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())
    print(f"\nEstimated GiB {'on the fullest GPU' if memory.gpu else 'in the fullest trainer process'}")
    columns = f"; routes and supports {trainer.columns / GIB:.1f}" if trainer.columns else ""
    print(f"  training {estimate.training / GIB:7.1f}  (the actor's {shares}{columns})")
    rollout = memory.config.rollout
    if memory.config.generates and (memory.gpu or rollout.engine == "local"):
        if memory.gpu:
            print(f"  sync     {estimate.sync / GIB:7.1f}")
        print(f"  rollout  {estimate.rollout / GIB:7.1f}")
    if memory.gpu:
        contexts, wasted = CONTEXTS / GIB, FRAGMENTATION * memory.gpu / GIB
        print(f"Each includes {contexts:.1f} for CUDA and NCCL, and {wasted:.1f} for fragmentation.")
        if memory.model.recurrent_blocks:
            print(
                "This assumes flash-linear-attention, the `fla` extra. Without it, training needs far more."
            )
        print(f"Estimated GiB of host memory on a node: {per_node * estimate.host / GIB:.0f}")
    if (capacity := estimate.capacity).requests:
        slots = f", and has {capacity.state_slots:,} state slots" if capacity.state_slots else ""
        requests = min(capacity.requests, rollout.max_concurrency or capacity.requests)
        print(
            f"\nA replica caches {capacity.cache_tokens:,} tokens, "
            f"or {scale.longest_at_once(memory, capacity):,} longest episodes{slots}. "
            f"It runs up to {requests:,} requests at once; "
            f"its share of the episodes is {memory.episodes_per_replica(layout):,}."
        )


def _show_sync(memory: MemoryModel, sync: scale.SyncCost | None) -> None:
    if memory.adapter and memory.config.generates:
        print(describe_merged(memory.adapter, memory.config.rollout) or "No adapter needs merging.")
    if sync:
        print(
            f"A sync hands each engine rank {sync.handed / GIB:,.1f} GiB, {sync.share:.2f} of its weights. "
            f"Simulated, that is {sync.seconds:.2f} s on the wire, at {BETWEEN_NODES / 1e9:.0f} GB/s a GPU "
            f"between nodes and {WITHIN_NODE / 1e9:.0f} within."
        )
    if memory.uses_sglang and memory.config.rollout.layout.fp8:
        print(f"In FP8, these keep their precision: {', '.join(scale.unquantized_kinds(memory))}.")


def _show_disk(memory: MemoryModel) -> None:
    size, kept = scale.checkpoint_bytes(memory), memory.config.checkpoint.keep
    if memory.config.checkpoint.every:
        print(
            f"A checkpoint takes {size / GIB:,.1f} GiB of disk, so {(kept + 1) * size / GIB:,.1f} "
            f"while one is written beside the {kept} kept."
        )
    print(f"An export takes {parameter_count(memory.model) * memory.width / GIB:,.1f} GiB.")
