"""The arithmetic in a training pass, and what known GPUs can do in a second."""

from megarl.models.architecture import Architecture
from megarl.models.blocks.base import SoftmaxAttention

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


def training_flops(
    model: Architecture, tokens: int, pairs: int, trained: int, is_frozen: bool = False
) -> float:
    """Forward and backward, without recomputation. Only `trained` positions pass the output layer."""
    attending = 0
    for block in model.by_layer(SoftmaxAttention).values():
        attending += block.products_per_pair * (min(pairs, tokens * block.window) if block.window else pairs)
    products = products_per_token(model) * tokens + model.vocab * model.hidden * trained
    return 6.0 * attending + (4.0 if is_frozen else 6.0) * products  # a frozen weight has no gradient


def products_per_token(model: Architecture) -> int:
    """In all layers, without the head."""
    return sum(block.products_per_token for layer in model.layers for block in layer.blocks)
