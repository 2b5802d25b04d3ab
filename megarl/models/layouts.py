"""Which layouts a model can be trained and served at."""

import math
from collections.abc import Iterable
from dataclasses import replace

from megarl.distributed.layout import Layout
from megarl.errors import UserError
from megarl.models.architecture import Architecture


def check_training_layout(model: Architecture, layout: Layout) -> None:
    if problem := training_problem(model, layout):
        sizes = [n for n in range(1, layout.world + 1) if layout.world % n == 0]
        plain = replace(layout, vpp=1, cp=1, ep=1, sequence=True)
        choices = [replace(plain, tp=tp, etp=tp, pp=pp) for tp in sizes for pp in sizes]
        working = "; ".join(f"tp={c.tp} pp={c.pp}" for c in choices if not training_problem(model, c))
        raise UserError(f"{problem}. With {_ranks(layout.world)}, these layouts work: {working}")


def check_engine_layout(
    model: Architecture, engine: str, tp: int, world: int, context: int | None = None
) -> None:
    """`context` is `rollout.max_context`."""
    if engine == "local" and tp > 1:
        raise UserError("the local engine keeps a whole model on each rank; use rollout.tp=1 or SGLang")
    if engine == "sglang" and model.sglang.ignores:
        raise UserError(f"for this family SGLang ignores {model.sglang.ignores}; use rollout.engine=local")
    window = min(model.windows, default=math.inf)
    if engine == "sglang" and model.sglang.ignores_windows and window < (context or model.context):
        raise UserError(
            f"for this family SGLang ignores sliding_window={window}; "
            f"set rollout.max_context={window} or less, or use rollout.engine=local"
        )
    if problem := engine_problem(model, tp, world):
        working = ", ".join(
            str(size) for size in range(1, world + 1) if not engine_problem(model, size, world)
        )
        raise UserError(f"rollout.tp={tp} {problem}. With {_ranks(world)}, it can be: {working}")


def training_problem(model: Architecture, layout: Layout) -> str | None:
    world, tp, pp, vpp = layout.world, layout.tp, layout.pp, layout.vpp
    if world % (tp * pp * layout.cp):
        return f"parallel.tp x pp x cp = {tp * pp * layout.cp} does not divide the {_ranks(world)} started"
    if vpp > 1 and pp == 1:
        return f"parallel.vpp={vpp} interleaves pipeline stages, so parallel.pp must be above 1"
    if pp * vpp > len(model.layers):
        return f"parallel.pp x vpp = {pp * vpp} is more than the model's {len(model.layers)} layers"
    if not model.experts and (layout.ep > 1 or layout.etp != tp):
        return "parallel.ep and parallel.etp need a model with experts"
    return _first(block.training_problem(layout) for block in model.blocks)


def engine_problem(model: Architecture, tp: int, world: int) -> str | None:
    if world % tp:
        return f"does not divide the {_ranks(world)} started"
    return _first(block.serving_problem(tp) for block in model.blocks)


def node_problem(tp: int, per_node: int, first: int = 0) -> str | None:
    """`first` is the first rank that generates."""
    if (tp % per_node and per_node % tp) or first % min(tp, per_node):
        return f"rollout.tp={tp} spreads a replica unevenly over nodes of {per_node} GPUs"
    return None


def _first(problems: Iterable[str | None]) -> str | None:
    return next(filter(None, problems), None)


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count != 1)}"
