"""Qwen3: Llama's layers, with a norm on each head's queries and keys. It is also Qwen3-VL's text model."""

from dataclasses import replace
from typing import Any

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention, windows_by_layer
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "Qwen3ForCausalLM"
OTHER_TYPES = {"qwen3_vl": "Qwen3VLForConditionalGeneration"}
TOWER = ("model.visual.", "visual.")


def describe(fields: Fields) -> Architecture:
    attention, mlp = Attention.of(fields, qk_norm=True), DenseMLP.of(fields)
    layers = [Layer(replace(attention, window=window), mlp) for window in windows_by_layer(fields)]
    return Architecture.of(fields, layers, untrained=TOWER)


def unwrap(text: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the fields of three-axis rope, which `vision/qwen.py` reads. On text it is plain rope."""
    ropes = {name: text[name] for name in ("rope_parameters", "rope_scaling") if text.get(name)}
    plain = {name: {k: v for k, v in rope.items() if "mrope" not in k} for name, rope in ropes.items()}
    return text | plain
