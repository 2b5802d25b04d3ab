"""The local engine's forward pass, over the parameters of transformers' model.

Decoding multiplies few rows, so the count of operations matters as much as their size. transformers'
own layer takes about twice as many as the one here.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from megarl.compat.cpu_matmul import pack, project
from megarl.compat.cpu_norm import rms_norm
from megarl.engines.local.attention import Attend
from megarl.models.pretrained import Pretrained

# Packed weights gain nothing for fewer rows. Packing costs what it saves in about ten passes, so it
# waits until as many have shown that generation will go on.
_PACKED_ROWS = 3
_PASSES_BEFORE_PACKING = 10


class Network:
    """Its weights come from the trainer, so none are read or drawn."""

    def __init__(self, source: Pretrained, dtype: torch.dtype, device: torch.device) -> None:
        with no_init_weights(), device:
            self.model: Any = AutoModelForCausalLM.from_config(copy.deepcopy(source.config), dtype=dtype)
        self.model.tie_weights()
        self.model.eval().requires_grad_(False)
        self._source = source
        for layer in self.model.model.layers:
            for linears in _fused_linears(layer).values():
                _lay_end_to_end(linears)
        self.forget()

    def forget(self) -> None:
        """Frees all that was derived from the weights, which may then change."""
        self._passes = 0
        self._prepared: _Prepared | None = None

    def hidden(self, input_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[tokens, hidden] from [tokens]."""
        prepared = self._prepare()
        if len(input_ids) >= _PACKED_ROWS:
            self._passes += 1
            if self._passes == _PASSES_BEFORE_PACKING:
                prepared.pack()
        trunk = self.model.model
        hidden = trunk.embed_tokens(input_ids)
        rotation = self._rotation(positions)
        for layer in prepared.layers:
            hidden = layer(hidden, rotation, attend)
        return trunk.norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, never having been rounded to the model's precision."""
        head = self._prepare().head
        if head.weight.dtype == torch.float32:
            return head(hidden.float())
        return torch.mm(hidden, head.weight.T, out_dtype=torch.float32)

    def _prepare(self) -> "_Prepared":
        self._prepared = self._prepared or _Prepared(self.model, self._source)
        return self._prepared

    def _rotation(self, positions: Tensor) -> "_Rotation":
        model = self._source.architecture
        cos, sin = self.model.model.rotary_emb(positions[:0].float(), positions[:, None])  # in fp32
        first, second = sin.chunk(2, -1)
        heads = torch.arange(model.heads + 2 * model.kv_heads, device=positions.device)
        turns = heads[:, None] < model.heads + model.kv_heads
        return _Rotation(cos.where(turns, 1), torch.cat([-first, second], -1).where(turns, 0))


class _Prepared:
    """What is derived from one version of the weights."""

    def __init__(self, model: Any, source: Pretrained) -> None:
        self.layers = [_Layer(layer, number, source) for number, layer in enumerate(model.model.layers)]
        weight = model.lm_head.weight
        self.head = _Product(weight.float() if weight.is_cpu else weight)  # only CUDA takes bf16 into fp32

    def pack(self) -> None:
        for product in (self.head, *(each for layer in self.layers for each in layer.products.values())):
            product.pack()


@dataclass(frozen=True)
class _Rotation:
    """Rope for queries, keys and values at once, by an angle of 0 for the last."""

    cos: Tensor  # [tokens, heads + 2 * kv heads, head_dim]
    sin: Tensor  # the same, with its first half negated

    def __call__(self, states: Tensor) -> Tensor:
        swapped = states.roll(states.shape[2] // 2, 2)
        return (states * self.cos).addcmul_(swapped, self.sin).to(states.dtype)


class _Layer:
    def __init__(self, layer: Any, number: int, source: Pretrained) -> None:
        self.products = {name: _Product.of(linears) for name, linears in _fused_linears(layer).items()}
        self._number, self._model, self._eps = number, source.architecture, source.config.rms_norm_eps
        self._attention_norm = layer.input_layernorm.weight
        self._mlp_norm = layer.post_attention_layernorm.weight
        self._experts = None if "gate_up" in self.products else layer.mlp
        self._head_norms = None  # [heads + kv heads, head_dim]
        if self._model.family.qk_norm:
            attention, model = layer.self_attn, self._model
            weights = [attention.q_norm.weight] * model.heads + [attention.k_norm.weight] * model.kv_heads
            self._head_norms = torch.stack(weights)

    def __call__(self, hidden: Tensor, rotation: _Rotation, attend: Attend) -> Tensor:
        """Overwrites `hidden`."""
        model, products, tokens = self._model, self.products, len(hidden)
        fused = products["qkv"](rms_norm(hidden, self._attention_norm, self._eps)).view(
            tokens, -1, model.head_dim
        )
        if self._head_norms is not None:
            queries_and_keys = fused[:, : len(self._head_norms)]
            queries_and_keys.copy_(rms_norm(queries_and_keys, self._head_norms, self._eps))
        query, key_value = rotation(fused).split_with_sizes([model.heads, 2 * model.kv_heads], 1)
        hidden += products["output"](attend(self._number, query, key_value).reshape(tokens, -1))

        normed = rms_norm(hidden, self._mlp_norm, self._eps)
        if self._experts is not None:
            return hidden.add_(self._experts(normed[None])[0])
        gate, up = products["gate_up"](normed).chunk(2, -1)
        return hidden.add_(products["down"](F.silu(gate).mul_(up)))


class _Product:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self._bias = weight, bias
        self._packed: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, linears: Sequence[nn.Linear]) -> "_Product":
        biases: list[Tensor] = [linear.bias for linear in linears if linear.bias is not None]
        return cls(_join([linear.weight for linear in linears]), torch.cat(biases) if biases else None)

    def pack(self) -> None:
        self._packed = pack(self.weight, self._bias)

    def __call__(self, rows: Tensor) -> Tensor:
        if self._packed and len(rows) >= _PACKED_ROWS:
            return self._packed(rows)
        return project(rows, self.weight, self._bias)


def _fused_linears(layer: Any) -> dict[str, list[nn.Linear]]:
    """A layer's linear layers, with those that take the same input together. Experts are left out."""
    attention, mlp = layer.self_attn, layer.mlp
    linears = {"qkv": [attention.q_proj, attention.k_proj, attention.v_proj], "output": [attention.o_proj]}
    if hasattr(mlp, "gate_proj"):
        linears |= {"gate_up": [mlp.gate_proj, mlp.up_proj], "down": [mlp.down_proj]}
    return linears


def _lay_end_to_end(linears: Sequence[nn.Linear]) -> None:
    sizes = [linear.out_features for linear in linears]
    joint = linears[0].weight.new_empty(sum(sizes), linears[0].in_features)
    for linear, part in zip(linears, joint.split(sizes), strict=True):
        linear.weight.data = part


def _join(weights: Sequence[Tensor]) -> Tensor:
    """A view where they lie end to end, as also the trainer's do when they are borrowed; else a copy."""
    first, rows = weights[0], 0
    for weight in weights:
        follows = weight.storage_offset() == first.storage_offset() + rows * first.shape[1]
        if not (follows and weight.untyped_storage() is first.untyped_storage()):
            return torch.cat(list(weights))
        rows += len(weight)
    return first.as_strided((rows, first.shape[1]), first.stride())
