"""Gemma 4, text only: Gemma 3's layers, with wider heads where there is no window and soft-capped logits.

The larger types use their keys as values, and one has experts beside each MLP. The E types have per-layer
embeddings, and their last layers read the keys and values of earlier ones.
"""

from dataclasses import replace

from megarl.models.architecture import Architecture, EmbeddingSharding, Layer, Serving
from megarl.models.blocks.attention import Attention, windows_by_layer
from megarl.models.blocks.base import Block
from megarl.models.blocks.experts.routing import Routing
from megarl.models.blocks.experts_beside_mlp import ExpertsBesideMLP
from megarl.models.blocks.mlp import Activation, DenseMLP
from megarl.models.blocks.per_layer_input import PerLayerInput
from megarl.models.blocks.rope import Rope
from megarl.models.entries import Shape
from megarl.models.fields import Fields, not_implemented

ARCHITECTURE = "Gemma4ForCausalLM"
OTHER_TYPES = {"gemma4": "Gemma4ForConditionalGeneration"}
_TOWERS = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")


def describe(fields: Fields) -> Architecture:
    fields.require("hidden_activation", "gelu_pytorch_tanh")
    fields.require("use_bidirectional_attention", "vision")  # which leaves text causal
    attentions, third_blocks = _attentions(fields), _per_layer_input(fields)
    layers = [
        Layer(block, _mlp(fields, block), *third_blocks, output_norms=True, scaled=True)
        for block in attentions
    ]
    unread = _unread_tensors(attentions)
    nested = (name.replace("model.", "model.language_model.", 1) for name in unread)
    sglang = Serving(
        _sglang_ignores(fields),
        ignores_windows=False,
        has_fp8=not (unread or third_blocks or fields.enable_moe_block),
        serves_adapters=False,
        cpu_attention="intel_amx",
        fields=(("num_experts_per_tok", fields.top_k_experts),) if fields.enable_moe_block else (),
        own_buffers=("v_norm.weight", "router.norm.weight", "root_size", "embed_scale"),
        unread=tuple(unread.items()),
        embedding=EmbeddingSharding.WHOLE_AND_UNPADDED,
    )
    return Architecture.of(
        fields,
        layers,
        embedding_scale=fields.hidden_size**0.5,
        logit_cap=fields.final_logit_softcapping,
        untrained=(*_TOWERS, *unread, *nested),
        sglang=sglang,
    )


def _attentions(fields: Fields) -> list[Attention]:
    blocks: list[Attention] = []
    first_reader = fields.num_hidden_layers - fields.num_kv_shared_layers
    for number, (kind, window) in enumerate(zip(fields.layer_types, windows_by_layer(fields), strict=True)):
        head_dim, kv_heads = fields.of_layer(number, "head_dim", "num_key_value_heads")
        rope = Rope.of(fields, head_dim, layer_type=kind)
        block = Attention(fields.hidden_size, fields.num_attention_heads, kv_heads, head_dim, rope)
        keys_as_values = fields.attention_k_eq_v and not window
        block = replace(
            block, qk_norm=True, value_norm=True, scale=1.0, window=window, keys_as_values=keys_as_values
        )
        if number >= first_reader:  # it reads from the last layer of its kind that has keys
            sources = [n for n in range(first_reader) if fields.layer_types[n] == kind]
            if not sources:
                raise not_implemented(num_kv_shared_layers=fields.num_kv_shared_layers)
            blocks[sources[-1]] = replace(blocks[sources[-1]], lends_keys=True)
            block = replace(block, keys_from=sources[-1])
        blocks.append(block)
    return blocks


def _mlp(fields: Fields, attention: Attention) -> Block:
    hidden, width, gelu = fields.hidden_size, fields.intermediate_size, Activation.TANH_GELU
    expert_width, count, active = fields.moe_intermediate_size, fields.num_experts, fields.top_k_experts
    is_double = fields.use_double_wide_mlp and attention.keys_from is not None
    if not fields.enable_moe_block:
        return DenseMLP(hidden, 2 * width if is_double else width, gelu, "pre_feedforward_layernorm")
    if is_double or not (expert_width and count and active):
        raise not_implemented(
            use_double_wide_mlp=is_double,
            moe_intermediate_size=expert_width,
            num_experts=count,
            top_k_experts=active,
        )
    return ExpertsBesideMLP(hidden, expert_width, count, Routing(active), width, activation=gelu)


def _per_layer_input(fields: Fields) -> list[Block]:
    width, rows = fields.hidden_size_per_layer_input, fields.vocab_size_per_layer_input
    if width and rows != fields.vocab_size:
        raise not_implemented(vocab_size_per_layer_input=rows)
    return [PerLayerInput(fields.hidden_size, width, fields.num_hidden_layers, rows)] if width else []


def _unread_tensors(attentions: list[Attention]) -> dict[str, Shape]:
    """Published checkpoints and SGLang also have key and value weights in layers that read another's."""
    shapes: dict[str, Shape] = {}
    for number, block in enumerate(attentions):
        if block.keys_from is not None:
            module, matrix = (
                f"model.layers.{number}.self_attn",
                (block.kv_heads * block.head_dim, block.hidden),
            )
            shapes |= {f"{module}.{name}_proj.weight": matrix for name in "kv"}
            shapes[f"{module}.k_norm.weight"] = (block.head_dim,)
    return shapes


def _sglang_ignores(fields: Fields) -> str | None:
    for rope in fields.rope_parameters.values():
        if rope["rope_type"] not in ("default", "proportional") or rope.get("factor", 1) != 1:
            return "rope scaling"
    return None
