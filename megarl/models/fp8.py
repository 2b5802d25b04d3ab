"""Checkpoints in block-scaled FP8, as DeepSeek and Kimi publish them. They are widened as they are read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

SCALE_SUFFIX = "_scale_inv"  # of the key of a tensor's scales


def block_size(raw_config: Mapping[str, Any]) -> tuple[int, int] | None:
    """The rows and columns that share a scale. None for any other kind of checkpoint."""
    match raw_config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return rows, columns
    return None


def scale_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return (*shape[:-2], *(-(-size // each) for size, each in zip(shape[-2:], block, strict=False)))


def widen(values: Tensor, scales: Tensor, block: tuple[int, int], corner: tuple[int, int]) -> Tensor:
    """In fp32. `values` [..., rows, columns] begin at `corner` of the matrix that has these `scales`."""
    rows = (corner[0] + torch.arange(values.shape[-2])) // block[0]
    columns = (corner[1] + torch.arange(values.shape[-1])) // block[1]
    return values.float().mul_(scales.float()[..., columns][..., rows, :])
