"""Checkpoints whose stacked experts are in MXFP4, as gpt-oss is published. They are widened on load."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BLOCKS, SCALES = "_blocks", "_scales"  # a stack's key plus these are the keys of its parts
GROUP = 32  # inputs that share a scale
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of E2M1, whose highest bit is the sign
_VALUES = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)])
_PAIRS = torch.cartesian_prod(_VALUES, _VALUES).flip(1)  # [256, 2] by byte, the low four bits first
_EXPONENT_BIAS = 127


def is_used(raw_config: Mapping[str, Any]) -> bool:
    settings = raw_config.get("quantization_config")
    return isinstance(settings, Mapping) and settings.get("quant_method") == "mxfp4"


@dataclass(frozen=True)
class Mxfp4Stack:
    """A stack [experts, inputs, outputs] that is widened to fp32 as it is sliced, an expert at a time."""

    blocks: Any  # [experts, outputs, inputs / 32, 16] in uint8
    scales: Any  # [experts, outputs, inputs / 32] in uint8, the exponents of two
    inputs: int

    def __getitem__(self, index: tuple[Any, ...]) -> Tensor:
        expert, inputs, outputs = (*index, slice(None))[:3]
        start, stop, _ = inputs.indices(self.inputs)
        groups = slice(start // GROUP, -(-stop // GROUP))
        values = _PAIRS[self.blocks[expert, outputs, groups].int()].flatten(2)
        factors = torch.exp2(self.scales[expert, outputs, groups].float() - _EXPONENT_BIAS)
        return (values * factors[..., None]).flatten(1).narrow(1, start % GROUP, stop - start).T
