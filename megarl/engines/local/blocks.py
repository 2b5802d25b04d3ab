"""The local engine's forward pass of each kind of block, over the modules of a transformers layer.

Decoding multiplies few rows, so the count of operations matters as much as their size. transformers'
own layer takes about twice as many as these.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megarl.compat.cpu_norm import rms_norm
from megarl.engines.local.attention import Attend
from megarl.engines.local.products import Product
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import DenseMLP


@dataclass
class ForwardPass:
    """What the layers of one pass share."""

    positions: Tensor  # [tokens]
    attend: Attend
    rotations: dict[int, "_Rotation"] = field(default_factory=dict)  # by the id of a rope


class LocalBlock:
    """It is made anew for each version of the weights."""

    linears: ClassVar[dict[str, list[str]]] = {}  # the layer's, with those that take one input together
    norm = "post_attention_layernorm"

    def __init__(self, block: Any, layer: Any, number: int, eps: float) -> None:
        self.products = {name: Product.of(linears) for name, linears in self.find_linears(layer).items()}
        self._block, self._layer, self._number, self._eps = block, layer, number, eps
        self._norm = layer.get_submodule(self.norm).weight

    @classmethod
    def find_linears(cls, layer: Any) -> dict[str, list[nn.Linear]]:
        return {name: list(map(layer.get_submodule, paths)) for name, paths in cls.linears.items()}

    def add_to(self, hidden: Tensor, shared: ForwardPass) -> None:
        """`hidden` is [tokens, hidden]."""
        hidden += self._compute(rms_norm(hidden, self._norm, self._eps), shared)

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        raise NotImplementedError


class _Attention(LocalBlock):
    linears: ClassVar = {
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "output": ["self_attn.o_proj"],
    }
    norm = "input_layernorm"

    def __init__(self, block: Attention, layer: Any, number: int, eps: float) -> None:
        super().__init__(block, layer, number, eps)
        self._head_norms = None  # [heads + kv heads, head_dim]
        if block.qk_norm:
            queries, keys = layer.self_attn.q_norm.weight, layer.self_attn.k_norm.weight
            self._head_norms = torch.stack([queries] * block.heads + [keys] * block.kv_heads)

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, tokens = self._block, len(normed)
        fused = self.products["qkv"](normed).view(tokens, -1, block.head_dim)
        if self._head_norms is not None:
            queries_and_keys = fused[:, : len(self._head_norms)]
            queries_and_keys.copy_(rms_norm(queries_and_keys, self._head_norms, self._eps))
        if block.rope:
            if id(block.rope) not in shared.rotations:
                shared.rotations[id(block.rope)] = _Rotation(block, shared.positions)
            fused = shared.rotations[id(block.rope)](fused)
        query, key_value = fused.split_with_sizes([block.heads, 2 * block.kv_heads], 1)
        attended = shared.attend(self._number, block.scaled(query), key_value)
        return self.products["output"](attended.reshape(tokens, -1))


class _Rotation:
    """Rope for queries, keys and values at once, by an angle of 0 for the last."""

    def __init__(self, block: Attention, positions: Tensor) -> None:
        assert block.rope
        cos, sin = block.rope.cos_sin(positions)
        heads = torch.arange(block.heads + 2 * block.kv_heads, device=positions.device)
        turns = heads[:, None] < block.heads + block.kv_heads
        # Both are [tokens, heads + 2 * kv heads, head_dim].
        self._cos = torch.cat([cos, cos], -1).where(turns, 1)
        self._sin = torch.cat([-sin, sin], -1).where(turns, 0)

    def __call__(self, states: Tensor) -> Tensor:
        swapped = states.roll(states.shape[2] // 2, 2)
        return (states * self._cos).addcmul_(swapped, self._sin).to(states.dtype)


class _DenseMLP(LocalBlock):
    linears: ClassVar = {"gate_up": ["mlp.gate_proj", "mlp.up_proj"], "down": ["mlp.down_proj"]}

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        gate, up = self.products["gate_up"](normed).chunk(2, -1)
        return self.products["down"](F.silu(gate).mul_(up))


class _Experts(LocalBlock):
    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        return self._layer.mlp(normed[None])[0]


LOCAL_BLOCKS: dict[type, type[LocalBlock]] = {Attention: _Attention, DenseMLP: _DenseMLP, Experts: _Experts}
