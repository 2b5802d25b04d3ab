"""The parameter table: which checkpoint tensors make up each parameter, and how TP splits it.

Loading, engine sync and export are all derived from it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

from megarl.models.architecture import Architecture
from megarl.models.families import Experts

Shape = tuple[int, ...]


class Split(Enum):
    NONE = auto()  # every rank holds it whole
    VOCAB = auto()  # by rows, after padding
    QKV = auto()  # by heads, in an order that depends on the program
    ROWS = auto()  # each tensor by rows; a rank's parts are concatenated
    COLUMNS = auto()


@dataclass(frozen=True)
class Entry:
    """One fused parameter. Megatron's names for those in a layer are relative to the layer."""

    tensors: Mapping[str, Shape]  # in the checkpoint
    split: Split
    megatron: str  # with the local layer spec
    sglang: str
    te: str | None = (
        None  # where Transformer Engine's spec has another name; `{}` is an expert's local number
    )
    transformers: str | None = None  # where transformers fuses the tensors too
    layer: int | None = None
    expert: int | None = None  # all but Transformer Engine stack a layer's experts along a first axis

    @property
    def axis(self) -> int:
        return int(self.split is Split.COLUMNS)


EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"


@cache
def parameter_table(model: Architecture) -> tuple[Entry, ...]:
    words = (model.vocab, model.hidden)
    entries = [_single("model.embed_tokens.weight", words, Split.VOCAB, EMBEDDING)]
    for layer in range(model.layers):
        entries += _attention(model, layer)
        sparse = model.family.experts if layer in model.expert_layers else None
        entries += _experts(model, layer, sparse) if sparse else _mlp(model, layer)
    entries.append(
        _single("model.norm.weight", (model.hidden,), Split.NONE, "decoder.final_layernorm.weight")
    )
    if not model.tied:
        entries.append(_single("lm_head.weight", words, Split.VOCAB, OUTPUT))
    return tuple(entries)


def _single(
    name: str, shape: Shape, split: Split, megatron: str, layer: int | None = None, te: str | None = None
) -> Entry:
    """A parameter that is one checkpoint tensor, whose name SGLang keeps."""
    name = name if layer is None else f"model.layers.{layer}.{name}"
    return Entry({name: shape}, split, megatron, name, te=te, layer=layer)


def _attention(model: Architecture, layer: int) -> Iterator[Entry]:
    hidden, at = model.hidden, f"model.layers.{layer}.self_attn"
    q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
    fused_norm = "self_attention.linear_qkv.layer_norm_weight"
    yield _single(
        "input_layernorm.weight", (hidden,), Split.NONE, "input_layernorm.weight", layer, fused_norm
    )
    for kind in ("weight", "bias") if model.family.qkv_bias else ("weight",):
        inputs = (hidden,) if kind == "weight" else ()
        tensors = {f"{at}.{x}_proj.{kind}": (rows, *inputs) for x, rows in (("q", q), ("k", kv), ("v", kv))}
        yield Entry(
            tensors, Split.QKV, f"self_attention.linear_qkv.{kind}", f"{at}.qkv_proj.{kind}", layer=layer
        )
    for x in "qk" if model.family.qk_norm else "":
        megatron = f"self_attention.{x}_layernorm.weight"
        yield _single(f"self_attn.{x}_norm.weight", (model.head_dim,), Split.NONE, megatron, layer)
    yield _single(
        "self_attn.o_proj.weight", (hidden, q), Split.COLUMNS, "self_attention.linear_proj.weight", layer
    )


def _mlp_norm(model: Architecture, layer: int, te: str | None) -> Entry:
    name = "post_attention_layernorm.weight"
    return _single(name, (model.hidden,), Split.NONE, "pre_mlp_layernorm.weight", layer, te)


def _mlp(model: Architecture, layer: int) -> Iterator[Entry]:
    at = f"model.layers.{layer}.mlp"
    yield _mlp_norm(model, layer, te="mlp.linear_fc1.layer_norm_weight")
    tensors = dict.fromkeys((f"{at}.gate_proj.weight", f"{at}.up_proj.weight"), (model.ffn, model.hidden))
    yield Entry(tensors, Split.ROWS, "mlp.linear_fc1.weight", f"{at}.gate_up_proj.weight", layer=layer)
    yield _single(
        "mlp.down_proj.weight", (model.hidden, model.ffn), Split.COLUMNS, "mlp.linear_fc2.weight", layer
    )


def _experts(model: Architecture, layer: int, names: Experts) -> Iterator[Entry]:
    at, module = f"model.layers.{layer}.{names.block}", f"model.layers.{layer}.mlp"
    yield _mlp_norm(model, layer, te=None)
    router = f"{at}.gate.weight"
    yield Entry(
        {router: (model.experts, model.hidden)},
        Split.NONE,
        "mlp.router.weight",
        router,
        transformers=f"{module}.gate.weight",
        layer=layer,
    )
    projections = (
        ((names.gate, names.up), (model.expert_ffn, model.hidden), Split.ROWS, "fc1", "w13", "gate_up_proj"),
        ((names.down,), (model.hidden, model.expert_ffn), Split.COLUMNS, "fc2", "w2", "down_proj"),
    )
    for parts, shape, split, te, sglang, transformers in projections:
        for expert in range(model.experts):
            yield Entry(
                {f"{at}.experts.{expert}.{part}.weight": shape for part in parts},
                split,
                f"mlp.experts.{transformers.removesuffix('_proj')}",
                f"{at}.experts.{sglang}_weight",
                te=f"mlp.experts.linear_{te}.weight{{}}",
                transformers=f"{module}.experts.{transformers}",
                layer=layer,
                expert=expert,
            )
