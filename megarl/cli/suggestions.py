"""Finds settings with which a run should fit its GPUs, and be sound."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from megarl.config.keys import walk
from megarl.config.parallel import ParallelConfig
from megarl.config.rollout import RolloutConfig
from megarl.distributed.layout import Layout
from megarl.estimates.memory import MemoryModel
from megarl.estimates.scale import unsound
from megarl.models.layouts import engine_problem, node_problem, training_problem


def suggest(memory: MemoryModel, layout: Layout, per_node: int) -> str | None:
    """Tries the given `layout` first, then more model parallelism, recomputation, and optimizer offload.

    It never suggests FP8, which changes what is sampled.
    """
    assert memory.gpu
    given = memory.config
    engines = list(_engines(memory, given.rollout.ranks or layout.world, per_node))
    others = sorted(_layouts(memory, layout.world, per_node), key=lambda c: (c.tp * c.pp, c.pp, c.ep))
    recomputing = replace(given.train, recompute=True)
    selective = replace(given.train, recompute=given.train.recompute or "selective")
    trains = [given.train, selective, recomputing, replace(recomputing, optimizer_offload=True)]
    for train, choice in product(trains, [layout, *others]):
        trainer = replace(memory, config=replace(given, train=train))
        if memory.margin + max(stage.peak for stage in trainer.trainer(choice)) > memory.gpu:
            continue
        for rollout in engines:
            tried = replace(trainer, config=replace(trainer.config, rollout=rollout))
            if tried.fits(choice) and not unsound(tried, choice, per_node):
                if choice is not layout:
                    sizes = ParallelConfig(
                        choice.tp, choice.pp, ep=choice.ep, etp=1 if memory.model.experts else None
                    )
                    tried.config.parallel = replace(sizes, dispatcher=given.parallel.dispatcher)
                pairs = zip(walk(tried.config), walk(given), strict=True)
                return " ".join(f"{key}={_typed(new)}" for (key, _, new), (_, _, old) in pairs if new != old)
    return None


def _typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _layouts(memory: MemoryModel, world: int, per_node: int) -> Iterator[Layout]:
    model, sizes = memory.model, _divisors(world)
    for tp, pp, ep in product(sizes, sizes, sizes if model.experts else [1]):
        layout = Layout(world, tp, pp, ep=ep, etp=1 if model.experts else tp, sequence=tp > 1)
        if tp <= per_node and not training_problem(model, layout):
            yield layout


def _engines(memory: MemoryModel, generating: int, per_node: int) -> Iterator[RolloutConfig]:
    """The given one, and then the smallest replicas first, and of those the plainest."""
    yield (given := memory.config.rollout)
    for tp in _divisors(generating) if memory.uses_sglang else []:
        for attention_dp, ep in product(_divisors(tp), sorted({1, tp})):
            engine = replace(given, tp=tp, ep=ep, attention_dp=attention_dp, memory_fraction="auto")
            if not (
                engine_problem(memory.model, engine.layout, generating)
                or node_problem(tp, min(generating, per_node))
            ):
                yield engine


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
