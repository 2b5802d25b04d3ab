"""DeepSeek's multi-head latent attention (MLA)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.models.blocks.base import PassSize, SoftmaxAttention
from megarl.models.blocks.rope import Rope
from megarl.models.entries import Split, TableEntry, single_tensor
from megarl.models.fields import Fields

LATENT_EPS = 1e-6
"""The epsilon of the two latent norms, for which transformers does not use `rms_norm_eps`."""


@dataclass(frozen=True)
class LatentAttention(SoftmaxAttention):
    """Attention whose keys and values, and usually also queries, are projected from low-rank latents."""

    hidden: int
    heads: int
    query_rank: int | None  # None if the queries come straight from the input
    rank: int  # the width of the keys' and values' latent
    nope_dim: int  # the dimensions of a query or key that rope does not rotate
    value_dim: int
    rope: Rope  # for the rotated dimensions, whose keys all heads share
    interleaved: bool  # rope pairs neighbours, not halves
    scale: float  # multiplies the scores

    window = None
    sglang_derives_weights = True  # SGLang absorbs `kv_b_proj` into the queries and the output

    @classmethod
    def of(cls, fields: Fields) -> "LatentAttention":
        fields.require("num_key_value_heads", fields.num_attention_heads)
        scale, rope = (fields.qk_nope_head_dim + fields.qk_rope_head_dim) ** -0.5, fields.rope_parameters
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
            scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
        return cls(
            hidden=fields.hidden_size,
            heads=fields.num_attention_heads,
            query_rank=fields.q_lora_rank,
            rank=fields.kv_lora_rank,
            nope_dim=fields.qk_nope_head_dim,
            value_dim=fields.v_head_dim,
            rope=Rope.of(fields, fields.qk_rope_head_dim),
            interleaved=bool(fields.rope_interleave),
            scale=scale,
        )

    @property
    def key_dim(self) -> int:
        return self.nope_dim + self.rope.dimensions

    @property
    def head_dim(self) -> int:
        """The attention kernels need one head size, so the narrower of keys and values is padded."""
        return max(self.key_dim, self.value_dim)

    @property
    def down_sizes(self) -> list[int]:
        """The widths of the down projection's outputs: query latent, KV latent and shared rotary keys."""
        return [self.query_rank or 0, self.rank, self.rope.dimensions]

    def shape(self, tp: int) -> tuple[int, int, int]:
        return self.heads // tp, self.heads // tp, self.head_dim

    def scaled(self, query: Tensor) -> Tensor:
        return query * (self.scale * self.head_dim**0.5)

    def arrange(self, queries: Tensor, keys_and_values: Tensor, shared_keys: Tensor) -> list[Tensor]:
        """Turns projections [tokens, ...] into queries, keys and values [tokens, heads, head_dim].

        The rotary dimensions come first and are paired by halves, as in the other attention blocks.
        """
        nope_dim = self.nope_dim
        query, rotary = queries.unflatten(1, (-1, self.key_dim)).split([nope_dim, self.rope.dimensions], 2)
        key, value = keys_and_values.unflatten(1, (query.shape[1], -1)).split([nope_dim, self.value_dim], 2)
        query = torch.cat([*self._halves(rotary), query], 2)
        key = torch.cat([*self._halves(shared_keys[:, None].expand_as(rotary)), key], 2)
        return [F.pad(states, (0, self.head_dim - states.shape[2])) for states in (query, key, value)]

    def _halves(self, states: Tensor) -> list[Tensor]:
        return [states[..., 0::2], states[..., 1::2]] if self.interleaved else [states]

    def entries(self, layer: int) -> Iterator[TableEntry]:
        def entry(name: str, shape: tuple[int, ...], split: Split, megatron: str) -> TableEntry:
            megatron = f"self_attention.{megatron}.weight"
            return single_tensor(f"self_attn.{name}.weight", shape, split, megatron, layer)

        module, norm = f"model.layers.{layer}.self_attn", "input_layernorm.weight"
        yield single_tensor(norm, (self.hidden,), Split.NONE, norm, layer)
        rows = {"q_a_proj": self.query_rank, "kv_a_proj_with_mqa": self.rank + self.rope.dimensions}
        yield TableEntry(
            tensors={f"{module}.{name}.weight": (size, self.hidden) for name, size in rows.items() if size},
            split=Split.NONE,
            megatron="self_attention.down",
            sglang=f"{module}.{'fused_qkv_a' if self.query_rank else 'kv_a'}_proj_with_mqa.weight",
            layer=layer,
        )
        if self.query_rank:
            yield entry("q_a_layernorm", (self.query_rank,), Split.NONE, "query_norm")
        shape = (self.heads * self.key_dim, self.query_rank or self.hidden)
        yield entry("q_b_proj" if self.query_rank else "q_proj", shape, Split.ROWS, "query_up")
        yield entry("kv_a_layernorm", (self.rank,), Split.NONE, "latent_norm")
        yield entry("kv_b_proj", (self.heads * (self.nope_dim + self.value_dim), self.rank), Split.ROWS, "up")
        yield entry("o_proj", (self.hidden, self.heads * self.value_dim), Split.COLUMNS, "linear_proj")

    def tp_problem(self, tp: int) -> str | None:
        return f"does not divide the model's {self.heads} attention heads" if self.heads % tp else None

    @property
    def products_per_token(self) -> int:
        per_head = self.key_dim * (self.query_rank or self.hidden) + self.value_dim * self.hidden
        per_head += (self.nope_dim + self.value_dim) * self.rank
        return sum(self.down_sizes) * self.hidden + self.heads * per_head

    @property
    def products_per_pair(self) -> int:
        return self.heads * (self.key_dim + self.value_dim)

    def kept_activations(self, size: PassSize) -> float:
        per_head = size.tokens * self.heads / size.layout.tp * self.head_dim
        latents = (1 + size.norm_copies) * size.stream_tokens * sum(self.down_sizes)
        copies = 3 + 2 * size.layout.cp * size.key_copies
        return size.normed_input(self.hidden) + latents + per_head * copies

    def working_activations(self, size: PassSize) -> float:
        return 5 * size.tokens * self.heads / size.layout.tp * self.head_dim

    def cached_per_token(self, tp: int) -> int:
        """SGLang keeps the latent, whole on every rank."""
        return self.rank + self.rope.dimensions
