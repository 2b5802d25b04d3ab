"""Which layouts a model can be trained and served at."""

from dataclasses import replace

from megarl.config import RolloutConfig
from megarl.distributed import Layout
from megarl.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.families import FAMILIES


def check_training_layout(model: Architecture, layout: Layout) -> None:
    if problem := training_problem(model, layout):
        sizes = [n for n in range(1, layout.world + 1) if layout.world % n == 0]
        plain = replace(layout, vpp=1, cp=1, ep=1, sequence=True)
        choices = [replace(plain, tp=tp, etp=tp, pp=pp) for tp in sizes for pp in sizes]
        working = "; ".join(f"tp={c.tp} pp={c.pp}" for c in choices if not training_problem(model, c))
        raise UserError(f"{problem}. With {_ranks(layout.world)}, these layouts work: {working}")


def check_engine_layout(model: Architecture, config: RolloutConfig, world: int) -> None:
    if config.engine == "local" and config.tp > 1:
        raise UserError("the local engine keeps a whole model on each rank; use rollout.tp=1 or SGLang")
    if config.engine == "sglang" and (feature := _beyond_sglang(model)):
        raise UserError(f"SGLang's {model.family.architecture} ignores {feature}; use rollout.engine=local")
    if problem := engine_problem(model, config.tp, world):
        working = ", ".join(str(tp) for tp in range(1, world + 1) if not engine_problem(model, tp, world))
        raise UserError(f"rollout.tp={config.tp} {problem}. With {_ranks(world)}, it can be: {working}")


def training_problem(model: Architecture, layout: Layout) -> str | None:
    world, tp, pp, vpp, ep, etp = layout.world, layout.tp, layout.pp, layout.vpp, layout.ep, layout.etp
    if world % (tp * pp * layout.cp):
        return f"parallel.tp x pp x cp = {tp * pp * layout.cp} does not divide the {_ranks(world)} started"
    if problem := _tensor_problem(model, tp):
        return f"parallel.tp={tp} {problem}"
    if (model.heads + 2 * model.kv_heads) * model.head_dim % tp:
        return f"parallel.tp={tp} does not divide the rows of the fused QKV projection"
    if vpp > 1 and pp == 1:
        return f"parallel.vpp={vpp} interleaves pipeline stages, so parallel.pp must be above 1"
    if pp * vpp > model.layers:
        return f"parallel.pp x vpp = {pp * vpp} is more than the model's {model.layers} layers"
    if not model.experts:
        return "parallel.ep and parallel.etp need a model with experts" if ep > 1 or etp != tp else None
    if world % (etp * ep * pp):
        return f"parallel.etp x ep x pp = {etp * ep * pp} does not divide the {_ranks(world)} started"
    if model.experts % ep:
        return f"parallel.ep={ep} does not divide the model's {model.experts} experts"
    if model.expert_ffn % etp:
        return f"parallel.etp={etp} does not divide the experts' width of {model.expert_ffn}"
    if tp > 1 and not layout.sequence:
        return "Megatron's experts need parallel.sequence=true when parallel.tp is above 1"
    return None


def engine_problem(model: Architecture, tp: int, world: int) -> str | None:
    if world % tp:
        return f"does not divide the {_ranks(world)} started"
    if model.expert_ffn % tp:
        return f"does not divide the experts' width of {model.expert_ffn}"
    return _tensor_problem(model, tp)


def node_problem(tp: int, per_node: int) -> str | None:
    if tp % per_node and per_node % tp:
        return f"rollout.tp={tp} spreads a replica unevenly over nodes of {per_node} GPUs"
    return None


def _beyond_sglang(model: Architecture) -> str | None:
    """What its 1.0.1 model classes would compute differently from transformers'."""
    if model.family.experts and len(model.expert_layers) < model.layers:
        return "mlp_only_layers and decoder_sparse_step"
    if model.family.experts and model.tied:
        return "tie_word_embeddings"
    if model.family is FAMILIES["mixtral"] and (
        model.scaled_rope or model.head_dim * model.heads != model.hidden
    ):
        return "rope scaling and head_dim"
    return None


def _tensor_problem(model: Architecture, tp: int) -> str | None:
    if model.heads % tp:
        return f"does not divide the model's {model.heads} attention heads"
    if model.kv_heads % tp and tp % model.kv_heads:
        return f"is neither a divisor nor a multiple of the model's {model.kv_heads} KV heads"
    if model.ffn % tp and len(model.expert_layers) < model.layers:
        return f"does not divide the MLP's width of {model.ffn}"
    return None


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count != 1)}"
