"""The local engine's forward pass of each kind of block, over the modules of a transformers layer.

Decoding multiplies few rows, so the count of operations matters as much as their size. transformers'
own layer takes about twice as many as these.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megarl.compat.cpu_norm import centred_rms_norm, rms_norm
from megarl.engines.local.attention import Attend
from megarl.engines.local.cpu_kernels import LANES, CpuKernels
from megarl.engines.local.products import Product
from megarl.engines.local.recurring import NetInputs
from megarl.models.architecture import Architecture, SoftmaxAttention
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.delta_net import DeltaNet, log_decay
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.latent import LATENT_EPS, LatentAttention
from megarl.models.blocks.mlp import DenseMLP


@dataclass
class ForwardPass:
    """What the layers of one pass share."""

    positions: Tensor  # [tokens]
    attend: Attend
    rotations: dict[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # by the id of a rope


class LocalBlock:
    """It is made anew for each version of the weights."""

    linears: ClassVar[dict[str, list[str]]] = {}  # the layer's, with those that take one input together
    norm, output_norm = "input_layernorm", "post_attention_layernorm"

    def __init__(
        self, block: Any, layer: Any, number: int, model: Architecture, kernels: CpuKernels | None
    ) -> None:
        self.products = {name: Product.of(each, kernels) for name, each in self.find_linears(layer).items()}
        self._kernels = kernels
        self._block, self._layer, self._number, self._eps = block, layer, number, model.norm_eps
        self._normalise = centred_rms_norm if model.centred_norms else rms_norm
        self._normalise_rows = kernels.rms_norm if kernels and not model.centred_norms else self._normalise
        self._norm = layer.get_submodule(getattr(block, "norm", self.norm)).weight
        self._output_norm = None
        if model.layers[number].output_norms:
            self._output_norm = layer.get_submodule(self.output_norm).weight

    @classmethod
    def find_linears(cls, layer: Any) -> dict[str, list[nn.Linear]]:
        """Those that the layer's configuration leaves out are None in transformers."""
        found = {name: [attrgetter(path)(layer) for path in paths] for name, paths in cls.linears.items()}
        return {name: present for name, linears in found.items() if (present := list(filter(None, linears)))}

    def add_to(self, hidden: Tensor, shared: ForwardPass) -> None:
        """`hidden` is [tokens, hidden]."""
        output = self._compute(self._normalise_rows(hidden, self._norm, self._eps), shared)
        if self._output_norm is not None:
            output = self._normalise_rows(output, self._output_norm, self._eps)
        hidden += output

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        raise NotImplementedError

    def _attend(self, fused: Tensor, shared: ForwardPass) -> Tensor:
        """`fused` is [tokens, heads + 2 * kv heads, head_dim], before rope."""
        block = self._block
        if block.rope:
            if id(block.rope) not in shared.rotations:
                shared.rotations[id(block.rope)] = _rotation(block, shared.positions, self._kernels)
            fused = shared.rotations[id(block.rope)](fused)
        query, key_value = fused.split_with_sizes([block.heads, fused.shape[1] - block.heads], 1)
        return shared.attend(self._number, block.scaled(query), key_value, block.window)


class _Attention(LocalBlock):
    linears: ClassVar = {
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "output": ["self_attn.o_proj"],
    }

    def __init__(
        self, block: Attention, layer: Any, number: int, model: Architecture, kernels: CpuKernels | None
    ) -> None:
        super().__init__(block, layer, number, model, kernels)
        self._head_norms = None  # [heads + kv heads, head_dim]
        if block.qk_norm:
            queries, keys = layer.self_attn.q_norm.weight, layer.self_attn.k_norm.weight
            self._head_norms = torch.stack([queries] * block.heads + [keys] * block.kv_heads)

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, tokens, gate = self._block, len(normed), None
        fused = self.products["qkv"](normed).view(tokens, -1, block.head_dim)
        if block.gated:
            query, gate = fused[:, : block.query_heads].unflatten(1, (-1, 2)).unbind(2)
            fused = torch.cat([query, fused[:, block.query_heads :]], 1)
        if self._head_norms is not None:
            queries_and_keys = fused[:, : len(self._head_norms)]
            queries_and_keys.copy_(self._normalise(queries_and_keys, self._head_norms, self._eps))
        attended = self._attend(fused, shared).reshape(tokens, -1)
        return self.products["output"](attended if gate is None else attended * gate.sigmoid().flatten(1))


class _LatentAttention(LocalBlock):
    """It caches whole keys and values, as for any other attention."""

    linears: ClassVar = {
        "down": ["self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"],
        "query_up": ["self_attn.q_proj", "self_attn.q_b_proj"],
        "up": ["self_attn.kv_b_proj"],
        "output": ["self_attn.o_proj"],
    }

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, module, products = self._block, self._layer.self_attn, self.products
        narrow_queries, latent, shared_keys = products["down"](normed).split_with_sizes(block.down_sizes, 1)
        if block.query_rank:
            normed = rms_norm(narrow_queries, module.q_a_layernorm.weight, LATENT_EPS)
        keys_and_values = products["up"](rms_norm(latent, module.kv_a_layernorm.weight, LATENT_EPS))
        fused = torch.cat(block.arrange(products["query_up"](normed), keys_and_values, shared_keys), 1)
        return products["output"](self._attend(fused, shared)[..., : block.value_dim].flatten(1))


def _rotation(
    block: SoftmaxAttention, positions: Tensor, kernels: CpuKernels | None
) -> Callable[[Tensor], Tensor]:
    """Rope for [tokens, heads + 2 * kv heads, head_dim], which it may overwrite."""
    if not kernels:
        return _Rotation(block, positions)
    assert block.rope
    (cos, sin), (heads, kv_heads, _) = block.rope.cos_sin(positions), block.shape(tp=1)
    return lambda states: kernels.rotate_(states, cos, sin, heads + kv_heads)


class _Rotation:
    """Rope for queries, keys and values at once, by an angle of 0 for the last."""

    def __init__(self, block: SoftmaxAttention, positions: Tensor) -> None:
        assert block.rope
        cos, sin = block.rope.cos_sin(positions)
        heads, kv_heads, _ = block.shape(tp=1)
        turns = torch.arange(heads + 2 * kv_heads, device=positions.device)[:, None] < heads + kv_heads
        # Both are [tokens, heads + 2 * kv heads, the rope's dimensions].
        self._cos = torch.cat([cos, cos], -1).where(turns, 1)
        self._sin = torch.cat([-sin, sin], -1).where(turns, 0)

    def __call__(self, states: Tensor) -> Tensor:
        size = self._cos.shape[2]
        if size < states.shape[2]:
            return torch.cat([self(states[..., :size]), states[..., size:]], 2)
        return (states * self._cos).addcmul_(states.roll(size // 2, 2), self._sin).to(states.dtype)


class _DeltaNet(LocalBlock):
    linears: ClassVar = {
        "input": [f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")],
        "output": ["linear_attn.out_proj"],
    }

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, module = self._block, self._layer.linear_attn
        channels, gate, rate, steps = self.products["input"](normed).split_with_sizes(block.projected, 1)
        decay = log_decay(steps, module.A_log, module.dt_bias)
        inputs = NetInputs(block, module.conv1d.weight, channels, decay, rate.sigmoid())
        output = rms_norm(shared.attend.recur(self._number, inputs), module.norm.weight, self._eps)
        return self.products["output"](output.flatten(1) * F.silu(gate))


class _DenseMLP(LocalBlock):
    linears: ClassVar = {"gate_up": ["mlp.gate_proj", "mlp.up_proj"], "down": ["mlp.down_proj"]}
    output_norm = "post_feedforward_layernorm"

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        gate_up = self.products["gate_up"](normed)
        if self._kernels and not self._block.gelu and self._block.width % LANES == 0:
            return self.products["down"](self._kernels.swiglu(gate_up))
        gate, up = gate_up.chunk(2, -1)
        return self.products["down"](self._block.activation(gate).mul_(up))


class _Experts(LocalBlock):
    norm = "post_attention_layernorm"

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, module = self._block, self._layer.mlp
        logits = F.linear(normed.float(), module.gate.weight.float())  # in fp32, as the trainer's
        bias = module.gate.e_score_correction_bias if block.routing.sigmoid else None
        chosen = block.routing.choose(logits, bias)
        shared.attend.note_routes(self._number, chosen)
        output = module.experts(normed, chosen, block.routing.weigh(logits, chosen))
        if block.shared_width:
            common = module.get_submodule(block.names.shared)(normed)
            output += common * module.shared_expert_gate(normed).sigmoid() if block.shared_gate else common
        return output


LOCAL_BLOCKS: dict[type, type[LocalBlock]] = {
    Attention: _Attention,
    LatentAttention: _LatentAttention,
    DeltaNet: _DeltaNet,
    DenseMLP: _DenseMLP,
    Experts: _Experts,
}
