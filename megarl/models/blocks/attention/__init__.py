"""Causal grouped-query attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megarl.distributed.layout import Layout
from megarl.errors import UserError
from megarl.models.blocks.base import PassSize, SoftmaxAttention
from megarl.models.blocks.rope import Rope
from megarl.models.entries import Split, TableEntry, single_tensor
from megarl.models.fields import Fields, not_implemented


@dataclass(frozen=True)
class Attention(SoftmaxAttention):
    """A grouped-query attention block. Its rope, scale and window may differ from layer to layer."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    qkv_bias: bool = False
    qk_norm: bool = False  # each head's queries and keys are normalised
    scale: float | None = None  # multiplies the scores; None means 1 / sqrt(head_dim)
    window: int | None = None
    gated: bool = False  # each head's query is followed by a sigmoid gate for its output
    qk_norm_over_heads: bool = False  # a token's queries are normalised together, and so are its keys
    output_bias: bool = False
    sinks: bool = False
    value_norm: bool = False  # each head's values are normalised, without a weight
    keys_as_values: bool = False  # the key projection gives the values too
    keys_from: int | None = None
    lends_keys: bool = False  # later layers read its keys and values
    module: str = "self_attn"  # the checkpoint's names in the layer
    norm: str = "input_layernorm"

    @classmethod
    def of(
        cls, fields: Fields, partial_rope: bool = False, layer_type: str | None = None, **others: Any
    ) -> "Attention":
        hidden, heads = fields.hidden_size, fields.num_attention_heads
        head_dim = fields.get("head_dim") or hidden // heads
        rope = Rope.of(fields, head_dim, partial_rope, layer_type)
        return cls(hidden, heads, fields.num_key_value_heads, head_dim, rope, **others)

    @property
    def query_heads(self) -> int:
        """The heads in the query projection, where each gate counts as a head."""
        return self.heads * (2 if self.gated else 1)

    @property
    def kv_projections(self) -> tuple[str, ...]:
        if self.keys_from is not None:
            return ()
        return ("k_proj",) if self.keys_as_values else ("k_proj", "v_proj")

    @property
    def fused_heads(self) -> int:
        """The heads in the fused projection of queries, keys and values."""
        return self.query_heads + len(self.kv_projections) * self.kv_heads

    @property
    def is_stock(self) -> bool:
        """Whether Megatron's own self-attention can compute the block."""
        has_more = self.gated or self.qk_norm_over_heads or self.output_bias or self.sinks or self.value_norm
        return not (has_more or self.lends_keys) and len(self.kv_projections) == 2

    def shape(self, tp: int) -> tuple[int, int, int]:
        return self.heads // tp, max(1, self.kv_heads // tp), self.head_dim

    def scaled(self, query: Tensor) -> Tensor:
        return query if self.scale is None else query * (self.scale * self.head_dim**0.5)

    def entries(self, layer: int) -> Iterator[TableEntry]:
        hidden, module = self.hidden, f"model.layers.{layer}.{self.module}"
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        norm, fused_norm = "input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"
        te = fused_norm if self.is_stock else None
        yield single_tensor(f"{self.norm}.weight", (hidden,), Split.NONE, norm, layer, te)
        for kind in ("weight", "bias") if self.qkv_bias else ("weight",):
            inputs = (hidden,) if kind == "weight" else ()
            rows = {"q_proj": self.query_heads * self.head_dim} | dict.fromkeys(self.kv_projections, keys)
            yield TableEntry(
                tensors={f"{module}.{name}.{kind}": (count, *inputs) for name, count in rows.items()},
                split=Split.QKV,
                megatron=f"self_attention.linear_qkv.{kind}",
                sglang=f"{module}.qkv_proj.{kind}",
                layer=layer,
                kv_heads=self.kv_heads,
                head_dim=self.head_dim,
            )
        for side, width in [("q", queries), ("k", keys)] if self.kv_projections else [("q", queries)]:
            stored, megatron = f"{self.module}.{side}_norm.weight", f"self_attention.{side}"
            if self.qk_norm:
                yield single_tensor(
                    stored, (self.head_dim,), Split.NONE, f"{megatron}_layernorm.weight", layer
                )
            if self.qk_norm_over_heads:
                yield single_tensor(stored, (width,), Split.NONE, f"{megatron}_scale", layer)
        megatron = "self_attention.linear_proj.weight"
        yield single_tensor(f"{self.module}.o_proj.weight", (hidden, queries), Split.COLUMNS, megatron, layer)
        if self.output_bias:
            megatron = "self_attention.linear_proj.bias"
            yield single_tensor(f"{self.module}.o_proj.bias", (hidden,), Split.NONE, megatron, layer)
        if self.sinks:
            yield single_tensor(
                f"{self.module}.sinks", (self.heads,), Split.ROWS, "self_attention.sinks", layer
            )

    def tp_problem(self, tp: int) -> str | None:
        if self.heads % tp:
            return f"does not divide the model's {self.heads} attention heads"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"is neither a divisor nor a multiple of the model's {self.kv_heads} KV heads"
        return None

    def training_problem(self, layout: Layout) -> str | None:
        if problem := super().training_problem(layout):
            return problem
        if self.fused_heads * self.head_dim % layout.tp:
            return f"parallel.tp={layout.tp} does not divide the rows of the fused QKV projection"
        return None

    @property
    def served_adapters(self) -> set[str]:
        """Gated QKV is left out, because SGLang sizes the QKV adapter without the gates."""
        return {"o_proj"} if self.gated else {"qkv_proj", "o_proj"}

    @property
    def products_per_token(self) -> int:
        return (self.fused_heads + self.heads) * self.head_dim * self.hidden

    @property
    def products_per_pair(self) -> int:
        return 2 * self.heads * self.head_dim

    def kept_activations(self, size: PassSize) -> float:
        heads, kv_heads, head_dim = self.shape(size.layout.tp)
        queries, keys = size.tokens * heads * head_dim, size.tokens * kv_heads * head_dim
        # The queries, the output, and all CP ranks' keys and values. Unfused, the output is kept twice:
        # before and after it is put in order.
        kept = (2 if size.is_fused else 3) * queries + 2 * keys * size.layout.cp * size.key_copies
        if self.qk_norm or self.qk_norm_over_heads:  # the keys' norm holds on to the whole fused projection
            kept += (1 + size.norm_copies) * (queries + keys)
        if self.value_norm:
            kept += size.norm_copies * keys
        if self.gated:  # the gate, its sigmoid and the product
            kept += 3 * queries
        return size.normed_input(self.hidden) + kept

    def working_activations(self, size: PassSize) -> float:
        heads, kv_heads, head_dim = self.shape(size.layout.tp)
        return size.tokens * (heads + 2 * kv_heads) * head_dim


def layer_types(fields: Fields, *implemented: str) -> list[str]:
    if others := set(fields.layer_types) - set(implemented):
        raise not_implemented(layer_types=others)
    return list(fields.layer_types[: fields.num_hidden_layers])


def windows_by_layer(fields: Fields) -> list[int | None]:
    """Each layer's window, for a family whose `layer_types` say which layers use `sliding_window`."""
    types, window = layer_types(fields, "full_attention", "sliding_attention"), fields.sliding_window
    if "sliding_attention" in types and not window:
        raise UserError("config.json has layer_types with sliding_attention, but no sliding_window in use")
    return [window if kind == "sliding_attention" else None for kind in types]
