"""The arithmetic in a training pass, and what known GPUs can do in a second."""

import math
from functools import cache

from megarl.models.architecture import Architecture
from megarl.models.table import parameter_table

# Nominal dense bf16 TFLOP/s. The first entry that is in the device's name counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H800 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
}


def peak_flops(device_name: str) -> float | None:
    return next(
        (
            peak * 1e12
            for name, peak in _PEAKS.items()
            if f" {name}" in device_name and "RTX" not in device_name
        ),
        None,
    )


def training_flops(model: Architecture, tokens: int, pairs: int, trained: int) -> float:
    """Forward and backward, without recomputation. Only `trained` positions pass the output layer."""
    weights = layer_weights_per_token(model)
    attention = 2 * model.layers * model.heads * model.head_dim
    return 6.0 * (weights * tokens + attention * pairs + model.vocab * model.hidden * trained)


@cache
def layer_weights_per_token(model: Architecture) -> float:
    """The weights of all layers by which a token is multiplied."""
    return sum(
        math.prod(shape) * (1 if entry.expert is None else model.active_experts / model.experts)
        for entry in parameter_table(model)
        for shape in entry.tensors.values()
        if entry.layer is not None and len(shape) == 2
    )
