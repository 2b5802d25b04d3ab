"""`megarl check`: what a run would do and need, found without weights or a GPU."""

import math
from collections.abc import Sequence

from megarl.algorithms.algorithm import Algorithm
from megarl.cli.memory import CONTEXTS, FRAGMENTATION, GIB, MemoryModel
from megarl.cli.rehearsal import rehearse
from megarl.cli.supervised_rehearsal import rehearse_conversations
from megarl.config import Config
from megarl.distributed.layout import Layout
from megarl.errors import UserError
from megarl.models.layouts import node_problem
from megarl.models.table import parameter_count
from megarl.tracking.trajectories import find_loggers
from megarl.trainer.probe import configuration_of
from megarl.trainer.resolve import open_source, resolve_for_any_machine, timid_adapter


def check(program: str, settings: Sequence[str], gpus: int | None, gpu_gib: int, per_node: int) -> bool:
    """Prints its findings, and returns whether the run should fit. A mistake raises `UserError`."""
    config = configuration_of(program, settings)
    algorithm, source = Algorithm(config), open_source(config)
    find_loggers(config.log)
    sizes, world = config.parallel, gpus or _fewest_ranks(config)
    config = resolve_for_any_machine(config, source, world, on_cuda=gpus != 0)
    layout = Layout.of(sizes, world - config.rollout.ranks)
    first_generating = layout.world if config.rollout.ranks and world > per_node else 0
    if problem := node_problem(config.rollout.tp, min(world, per_node), first_generating):
        raise UserError(problem)
    devices = "CPU" if gpus == 0 else f"{world} x {gpu_gib} GiB"
    print(
        f"{config.model.path} in {config.model.dtype} on {devices}: "
        f"TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}, EP {layout.ep}"
    )
    trained = source.adapter.size if source.adapter else parameter_count(source.architecture)
    print(f"Parameters that are trained: {trained:,}")
    if problem := timid_adapter(config):
        print(f"warning: {problem}")
    longest = 0
    if config.sft.enabled:
        longest = rehearse_conversations(config, source)
    elif config.generates:
        _show_steps(config, layout)
        longest = rehearse(config, source)
    gpu = None if gpus == 0 else gpu_gib * GIB
    teacher = source.teacher.architecture if source.teacher else None
    memory = MemoryModel(
        source.architecture, config, gpu, longest, algorithm.needs_critic, source.adapter, teacher
    )
    _show_memory(memory, layout, min(world, per_node))
    if gpu is None:
        print("\nThe configuration is valid.")
        return True
    if memory.fits(layout):
        print("\nThe configuration is valid, and should fit.")
    elif suggestion := memory.suggest(layout.world, per_node):
        print(f"\nThis is unlikely to fit. These settings should:\n  {suggestion}")
    else:
        print("\nThis is unlikely to fit at any layout. Use more GPUs, or shorter micro-batches or replies.")
    return memory.fits(layout)


def _fewest_ranks(config: Config) -> int:
    sizes, rollout = config.parallel, config.rollout
    trainers = math.lcm(sizes.tp * sizes.pp * sizes.cp, (sizes.etp or sizes.tp) * sizes.ep * sizes.pp)
    return (
        trainers + rollout.ranks if rollout.ranks and not rollout.replay else math.lcm(trainers, rollout.tp)
    )


def _show_steps(config: Config, layout: Layout) -> None:
    rollout, train = config.rollout, config.train
    prompts, replicas = rollout.prompts_per_step, (rollout.ranks or layout.world) // rollout.tp
    per_update = train.prompts_per_update or prompts
    episodes, updates = prompts * rollout.group_size, prompts // per_update * train.epochs
    where = ", on ranks of their own" if rollout.ranks else ""
    print(f"Replicas of the {rollout.engine} engine: {replicas}, at TP {rollout.tp}{where}")
    print(f"\n{'':<10}{'prompts':>12}{'episodes':>12}{'optimizer steps':>18}")
    for label, steps in (("A step", 1), ("The run", train.steps)):
        print(f"{label:<10}{steps * prompts:>12,}{steps * episodes:>12,}{steps * updates:>18,}")
    if (at_once := prompts * (rollout.max_staleness + 1)) < replicas:
        print(f"warning: {replicas - at_once} replicas would sit idle; raise rollout.prompts_per_step")
    if per_update * rollout.group_size < layout.dp:
        print(f"warning: an optimizer step has too few episodes to keep {layout.dp} DP ranks busy")


def _show_memory(memory: MemoryModel, layout: Layout, per_node: int) -> None:
    estimate = memory.estimate(layout)
    parts = vars(estimate.state) | {"activations": estimate.activations}
    shares = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())
    print(f"\nEstimated GiB {'on the fullest GPU' if memory.gpu else 'in the fullest trainer process'}")
    print(f"  training {estimate.training / GIB:7.1f}  (the actor's {shares})")
    rollout = memory.config.rollout
    if memory.config.generates and (memory.gpu or rollout.engine == "local"):
        if memory.gpu:
            print(f"  sync     {estimate.sync / GIB:7.1f}")
        episodes = estimate.cache_tokens // memory.longest
        cache = f"{estimate.cache_tokens:,} tokens, or {episodes:,} longest episodes"
        print(f"  rollout  {estimate.rollout / GIB:7.1f}  (a replica caches {cache})")
    if memory.gpu:
        print(
            f"Each includes {CONTEXTS / GIB:.1f} for CUDA and NCCL, "
            f"and {FRAGMENTATION * memory.gpu / GIB:.1f} for fragmentation."
        )
        if memory.model.delta_net:
            print(
                "This assumes flash-linear-attention, the `fla` extra. Without it, training needs far more."
            )
        print(f"Estimated GiB of host memory on a node: {per_node * estimate.host / GIB:.0f}")
