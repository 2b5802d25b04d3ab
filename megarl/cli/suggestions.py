"""Searches for settings under which a run fits its GPUs and is sound, for `megarl check` to suggest."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from megarl.config.keys import walk
from megarl.config.model import ParallelConfig
from megarl.config.rollout import RolloutConfig
from megarl.distributed.layout import Layout
from megarl.estimates.memory import MemoryModel
from megarl.estimates.scale import scaling_problems
from megarl.models.layouts import engine_problem, node_problem, training_problem


def suggest(memory: MemoryModel, layout: Layout, per_node: int) -> str | None:
    """Returns the first `key=value` changes that work, or None.

    It tries `layout` first, then more model parallelism, recomputation and optimizer offload. It never
    suggests FP8, which changes what is sampled.
    """
    assert memory.gpu
    config = memory.config
    engines = list(_engines(memory, config.rollout.ranks or layout.world, per_node))
    others = sorted(_layouts(memory, layout.world, per_node), key=lambda c: (c.tp * c.pp, c.pp, c.ep))
    recomputing = replace(config.train, recompute=True)
    selective = replace(config.train, recompute=config.train.recompute or "selective")
    trains = [config.train, selective, recomputing, replace(recomputing, optimizer_offload=True)]
    for train, choice in product(trains, [layout, *others]):
        trainer = replace(memory, config=replace(config, train=train))
        if memory.margin + max(stage.peak for stage in trainer.trainer(choice)) > memory.gpu:
            continue
        for rollout in engines:
            candidate = replace(trainer, config=replace(trainer.config, rollout=rollout))
            if candidate.fits(choice) and not scaling_problems(candidate, choice, per_node):
                if choice is not layout:
                    etp = 1 if memory.model.experts else None
                    sizes = ParallelConfig(choice.tp, choice.pp, ep=choice.ep, etp=etp)
                    candidate.config.parallel = replace(sizes, dispatcher=config.parallel.dispatcher)
                pairs = zip(walk(candidate.config), walk(config), strict=True)
                changes = [(key, new) for (key, _, new), (_, _, old) in pairs if new != old]
                return " ".join(f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in changes)
    return None


def _layouts(memory: MemoryModel, world: int, per_node: int) -> Iterator[Layout]:
    model, sizes = memory.model, _divisors(world)
    for tp, pp, ep in product(sizes, sizes, sizes if model.experts else [1]):
        layout = Layout(world, tp, pp, ep=ep, etp=1 if model.experts else tp, sequence=tp > 1)
        if tp <= per_node and not training_problem(model, layout):
            yield layout


def _engines(memory: MemoryModel, generating: int, per_node: int) -> Iterator[RolloutConfig]:
    """Yields the configured engine, then the others by replica size, attention DP and EP, smallest first."""
    configured = memory.config.rollout
    yield configured
    for tp in _divisors(generating) if memory.uses_sglang else []:
        for attention_dp, ep in product(_divisors(tp), sorted({1, tp})):
            engine = replace(configured, tp=tp, ep=ep, attention_dp=attention_dp, memory_fraction="auto")
            problem = engine_problem(memory.model, engine.layout, generating)
            if not (problem or node_problem(tp, min(generating, per_node))):
                yield engine


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
