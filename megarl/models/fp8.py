"""Block-scaled FP8: dequantises checkpoints as they are read, and quantises weights for an engine."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SCALE_SUFFIX = "_scale_inv"  # a tensor's key plus this suffix is the key of its scales
BLOCK = 128  # the rows and columns that share a scale in an engine
DTYPE = torch.float8_e4m3fn
_LARGEST = torch.finfo(DTYPE).max


def block_size(raw_config: Mapping[str, Any]) -> tuple[int, int] | None:
    """The rows and columns that share a scale, or None if the checkpoint is not in block-scaled FP8."""
    match raw_config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            return (rows, columns) if min(rows, columns) > 0 else None
    return None


def scale_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=False)))


def dequantize(values: Tensor, scales: Tensor, block: tuple[int, int], corner: tuple[int, int]) -> Tensor:
    """Returns fp32. `values` [..., rows, columns] start at `corner` of the matrix with these `scales`."""
    rows = (corner[0] + torch.arange(values.shape[-2])) // block[0]
    columns = (corner[1] + torch.arange(values.shape[-1])) // block[1]
    return values.float().mul_(scales.float()[..., columns][..., rows, :])


def block_maxima(values: Tensor, corner: tuple[int, ...]) -> Tensor:
    """The largest magnitude in each block that `values` touch. They begin at `corner` of their matrix."""
    return _in_blocks(values, corner).abs().amax((1, 3)).float()


def scales_for(maxima: Tensor) -> Tensor:
    """Scales that map each block's maximum to FP8's. The clamp only keeps a block of zeros finite."""
    return maxima.clamp(min=1e-30) / _LARGEST


def quantize(values: Tensor, scales: Tensor, corner: tuple[int, ...]) -> Tensor:
    """Returns `values` in FP8. `scales` has one scale for each block that `values` touch."""
    blocks = (_in_blocks(values, corner) / scales[:, None, :, None]).to(DTYPE).flatten(2).flatten(0, 1)
    return blocks.narrow(0, corner[0] % BLOCK, len(values)).narrow(1, corner[1] % BLOCK, values.shape[1])


def _in_blocks(values: Tensor, corner: tuple[int, ...]) -> Tensor:
    """Pads `values` with zeros to whole blocks: [blocks down, BLOCK, blocks across, BLOCK]."""
    (top, left), (rows, columns) = (index % BLOCK for index in corner), values.shape
    padding = left, -(left + columns) % BLOCK, top, -(top + rows) % BLOCK
    padded = F.pad(values, padding) if any(padding) else values
    return padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
