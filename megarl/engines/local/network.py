"""transformers' model, with its matrix products arranged for decoding."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from megarl.compat.cpu_matmul import pack, project
from megarl.engines.local.attention import ATTENTION, Attend
from megarl.models.pretrained import Pretrained

# Linear layers of one module that take the same input.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# Packed weights gain nothing for fewer rows. Packing costs what it saves in some tens of passes, so it
# waits until this many have shown that generation will go on.
_PACKED_ROWS = 3
_PASSES_BEFORE_PACKING = 12
_USUAL_ROWS = 64


class Network:
    """Its weights come from the trainer, so none are read or drawn."""

    def __init__(self, source: Pretrained, dtype: torch.dtype, device: torch.device) -> None:
        with no_init_weights(), device:
            self.model: Any = AutoModelForCausalLM.from_config(
                copy.deepcopy(source.config), dtype=dtype, attn_implementation=ATTENTION
            )
        self.model.tie_weights()
        self.model.eval().requires_grad_(False)
        self._products = [
            _Product(each) for module in self.model.model.modules() for each in _siblings(module)
        ]
        self._head = _Product([self.model.lm_head], in_fp32=True)
        self._passes = 0

    def forget(self) -> None:
        """Frees all that was derived from the weights, which may then change."""
        self._passes = 0
        for product in (*self._products, self._head):
            product.forget()

    def hidden(self, input_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[tokens, hidden] from [tokens]."""
        self._passes += len(input_ids) >= _PACKED_ROWS
        if self._passes == _PASSES_BEFORE_PACKING:
            self._passes += 1
            for product in (*self._products, self._head):
                product.pack(min(len(input_ids), _USUAL_ROWS))
        output = self.model.model(
            input_ids=input_ids[None], position_ids=positions[None], use_cache=False, attend=attend
        )
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, never having been rounded to the model's precision."""
        return self._head.multiply(hidden)


def _siblings(module: nn.Module) -> list[list[nn.Linear]]:
    """The module's own linear layers, with those that take the same input together."""
    linears = {name: child for name, child in module.named_children() if isinstance(child, nn.Linear)}
    fused = [[linears.pop(name) for name in names] for names in _FUSED if linears.keys() >= set(names)]
    return [*fused, *([linear] for linear in linears.values())]


class _Product:
    """One matrix product in place of one or several linear layers, whose weights it lays end to end."""

    def __init__(self, linears: Sequence[nn.Linear], in_fp32: bool = False) -> None:
        self._linears, self._in_fp32 = linears, in_fp32
        self._sizes = [linear.out_features for linear in linears]
        if len(linears) > 1:
            joint = linears[0].weight.new_empty(sum(self._sizes), linears[0].in_features)
            for linear, part in zip(linears, joint.split(self._sizes), strict=True):
                linear.weight.data = part
        for number, linear in enumerate(linears):
            linear.forward = partial(self._output, number)  # type: ignore[method-assign]
        self.forget()

    def forget(self) -> None:
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        self._packed: Tensor | None = None
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}  # of `_input`, and not yet asked for

    def pack(self, rows: int) -> None:
        self._packed = pack(self._joint_weight(), rows)

    def multiply(self, inputs: Tensor) -> Tensor:
        weight = self._joint_weight()
        if self._in_fp32 and weight.dtype != torch.float32:
            return torch.mm(inputs, weight.T, out_dtype=torch.float32)
        if self._packed is not None and inputs.shape[-2] >= _PACKED_ROWS:
            weight = self._packed
        return project(inputs.float() if self._in_fp32 else inputs, weight, self._bias)

    def _output(self, number: int, inputs: Tensor) -> Tensor:
        if len(self._linears) == 1:
            return self.multiply(inputs)
        if inputs is not self._input or number not in self._outputs:
            self._input, self._outputs = inputs, dict(enumerate(self.multiply(inputs).split(self._sizes, -1)))
        output = self._outputs.pop(number)
        if not self._outputs:
            self._input = None
        return output

    def _joint_weight(self) -> Tensor:
        if self._weight is None:
            self._weight = _join([linear.weight for linear in self._linears])
            if self._in_fp32 and self._weight.is_cpu:  # only CUDA multiplies bf16 into fp32
                self._weight = self._weight.float()
            if self._linears[0].bias is not None:
                self._bias = torch.cat([linear.bias for linear in self._linears])
        return self._weight


def _join(weights: Sequence[Tensor]) -> Tensor:
    """A view where they lie end to end, as also the trainer's do when they are borrowed; else a copy."""
    first, rows = weights[0], 0
    for weight in weights:
        follows = weight.storage_offset() == first.storage_offset() + rows * first.shape[1]
        if not (follows and weight.untyped_storage() is first.untyped_storage()):
            return torch.cat(list(weights))
        rows += len(weight)
    return first.as_strided((rows, first.shape[1]), first.stride())
