"""The FLOPs of a training pass, and the peak FLOP/s of known GPUs."""

from megarl.models.architecture import Architecture
from megarl.models.blocks.base import SoftmaxAttention

# Nominal dense bf16 TFLOP/s. The first name that occurs in the device's name decides.
_PEAKS = {
    756: ("H100 PCIe", "H800 PCIe"),
    835: ("H100 NVL", "H200 NVL"),
    989: ("H100", "H200", "H800"),
    2500: ("GB200",),
    2250: ("B200",),
    312: ("A100", "A800"),
    362: ("L40S",),
}


def peak_flops(device_name: str) -> float | None:
    for peak, names in _PEAKS.items():
        if "RTX" not in device_name and any(f" {name}" in device_name for name in names):
            return peak * 1e12
    return None


def training_flops(
    model: Architecture, tokens: int, pairs: int, trained: int, is_frozen: bool = False
) -> float:
    """FLOPs of a forward and backward pass, without recomputation. The head sees only `trained` tokens."""
    attention = 0
    for block in model.by_layer(SoftmaxAttention).values():
        attention += block.products_per_pair * (min(pairs, tokens * block.window) if block.window else pairs)
    products = products_per_token(model) * tokens + model.vocab * model.hidden * trained
    return 6.0 * attention + (4.0 if is_frozen else 6.0) * products  # a frozen weight has no gradient


def products_per_token(model: Architecture) -> int:
    """The multiplications for one token in all layers, without the head."""
    return sum(block.products_per_token for layer in model.layers for block in layer.blocks)
