"""Checks that a model can be sharded over a training layout or an engine layout."""

import math
from collections.abc import Iterable
from dataclasses import replace

from megarl.config.engine import EngineLayout
from megarl.distributed.layout import Layout
from megarl.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fp8 import BLOCK


def check_training_layout(model: Architecture, layout: Layout) -> None:
    if problem := training_problem(model, layout):
        sizes = [n for n in range(1, layout.world + 1) if layout.world % n == 0]
        plain = replace(layout, vpp=1, cp=1, ep=1, sequence=True)
        choices = [replace(plain, tp=tp, etp=tp, pp=pp) for tp in sizes for pp in sizes]
        working = "; ".join(f"tp={c.tp} pp={c.pp}" for c in choices if not training_problem(model, c))
        raise UserError(f"{problem}. With {_ranks(layout.world)}, these layouts work: {working}")


def check_engine_layout(
    model: Architecture, engine: str, layout: EngineLayout, world: int, context: int | None = None
) -> None:
    """`context` is `rollout.max_context`."""
    if engine == "local" and layout.tp > 1:
        raise UserError("the local engine keeps a whole model on each rank; use rollout.tp=1 or SGLang")
    if engine == "local" and layout.fp8:
        raise UserError("the local engine has no FP8; use rollout.quantization=none or rollout.engine=sglang")
    if engine == "sglang" and model.sglang.ignores:
        raise UserError(f"for this family SGLang ignores {model.sglang.ignores}; use rollout.engine=local")
    window = min(model.windows, default=math.inf)
    if engine == "sglang" and model.sglang.ignores_windows and window < (context or model.context):
        raise UserError(
            f"for this family SGLang ignores sliding_window={window}; "
            f"set rollout.max_context={window} or less, or use rollout.engine=local"
        )
    if problem := engine_problem(model, layout, world):
        sizes = [tp for tp in range(1, world + 1) if not engine_problem(model, replace(layout, tp=tp), world)]
        if sizes and problem.startswith("rollout.tp"):
            problem += f". With {_ranks(world)}, it can be: {', '.join(map(str, sizes))}"
        raise UserError(problem)


def training_problem(model: Architecture, layout: Layout) -> str | None:
    world, tp, pp, vpp = layout.world, layout.tp, layout.pp, layout.vpp
    if world % (tp * pp * layout.cp):
        return f"parallel.tp x pp x cp = {tp * pp * layout.cp} does not divide the {_ranks(world)} started"
    if vpp > 1 and pp == 1:
        return f"parallel.vpp={vpp} interleaves pipeline stages, so parallel.pp must be above 1"
    if pp * vpp > len(model.layers):
        return f"parallel.pp x vpp = {pp * vpp} is more than the model's {len(model.layers)} layers"
    if pp * vpp > (most := min(model.key_sources, default=math.inf) + 1):
        return (
            f"parallel.pp x vpp = {pp * vpp} is more than {most}: the layers from {most - 1} on "
            "share keys and values, and must be in one stage"
        )
    if not model.experts and (layout.ep > 1 or layout.etp != tp):
        return "parallel.ep and parallel.etp need a model with experts"
    return _first(block.training_problem(layout) for block in model.blocks)


def engine_problem(model: Architecture, layout: EngineLayout, world: int) -> str | None:
    if problem := _replica_problem(model, layout):
        return problem
    if world % layout.tp:
        return f"rollout.tp={layout.tp} does not divide the {_ranks(world)} started"
    if problem := _first(block.serving_problem(layout) for block in model.blocks):
        return f"rollout.tp={layout.tp} {problem}"
    return _fp8_problem(model, layout) if layout.fp8 else None


def _replica_problem(model: Architecture, layout: EngineLayout) -> str | None:
    for key, size in (("rollout.ep", layout.ep), ("rollout.attention_dp", layout.attention_dp)):
        if size > 1 and not model.experts:
            return f"{key} needs a model with experts; for more data parallelism, lower rollout.tp"
        if layout.tp % size:
            return f"{key}={size} does not divide rollout.tp={layout.tp}, the ranks of a replica"
    if model.experts and model.experts.count % layout.ep:
        return f"rollout.ep={layout.ep} does not divide the model's {model.experts.count} experts"
    if layout.attention_dp > 1 and not model.sglang.has_attention_dp:
        return "SGLang has no data-parallel attention for this model; set rollout.attention_dp=1"
    return None


def _fp8_problem(model: Architecture, layout: EngineLayout) -> str | None:
    """Checks that FP8 blocks fit the MLP's shards. Smaller layers that do not fit just stay unquantised."""
    if not model.sglang.has_fp8:
        return "megarl cannot serve this model in FP8; set rollout.quantization=none"
    mlp = model.experts or next((block for block in model.blocks if isinstance(block, DenseMLP)), None)
    parts, owner = (layout.expert_tp, "experts'") if model.experts else (layout.tp, "MLP's")
    if not mlp or mlp.width // parts % BLOCK == 0:
        return None
    if mlp.width % BLOCK:
        remedy = "set rollout.quantization=none"
    else:
        remedy = "raise rollout.ep" if model.experts else "lower rollout.tp"
    return (
        f"rollout.quantization=fp8 needs whole blocks of {BLOCK}, but a rank would have "
        f"{mlp.width // parts} of the {owner} width of {mlp.width}; {remedy}"
    )


def node_problem(tp: int, per_node: int, first: int = 0) -> str | None:
    """`first` is the first rank that generates."""
    if (tp % per_node and per_node % tp) or first % min(tp, per_node):
        return f"rollout.tp={tp} spreads a replica unevenly over nodes of {per_node} GPUs"
    return None


def _first(problems: Iterable[str | None]) -> str | None:
    return next(filter(None, problems), None)


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"
