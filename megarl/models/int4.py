"""Checkpoints in INT4, as compressed-tensors packs them and Kimi publishes them. They are widened on load."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PACKED, SCALES, SHAPE = "_packed", "_scale", "_shape"  # a matrix's key plus these are the keys of its parts
PER_WORD = 8


def group_size(raw_config: Mapping[str, Any]) -> int | None:
    """The columns that share a scale, or None unless the weights alone are in symmetric INT4."""
    inner = raw_config.get("text_config") or {}
    settings = raw_config.get("quantization_config") or inner.get("quantization_config")
    match settings:
        case {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": dict(groups),
        }:
            sizes = {_size_in(group) for group in groups.values()}
            return sizes.pop() if len(sizes) == 1 else None
    return None


def _size_in(group: Any) -> int | None:
    match group:
        case {
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "group_size": int(size)} as weights
        }:
            is_plain = size > 0 and size % PER_WORD == 0 and weights.get("actorder") in (None, "weight")
            return size if is_plain else None
    return None


@dataclass(frozen=True)
class Int4Matrix:
    """A stored matrix that is widened to fp32 as it is sliced. It reads only the groups that it needs."""

    packed: Any  # [rows, columns / 8] in int32. Each holds eight values plus 8, the first in its lowest bits.
    scales: Any  # [rows, columns / group]
    group: int
    columns: int

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        rows, columns = (*index, slice(None))[:2]
        start, stop, _ = columns.indices(self.columns)
        first, last, words = start // self.group, -(-stop // self.group), self.group // PER_WORD
        nibbles = self.packed[rows, first * words : last * words][..., None] >> torch.arange(0, 32, 4).int()
        values = ((nibbles & 15) - 8).flatten(1).unflatten(1, (-1, self.group))
        widened = (values * self.scales[rows, first:last][..., None].float()).flatten(1)
        return widened[:, start - first * self.group : stop - first * self.group]
