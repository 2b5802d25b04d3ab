"""Llama 2 and 3, and the models that use its class, such as SmolLM2 and the text model of SmolVLM."""

from typing import Any

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields, not_implemented

ARCHITECTURE = "LlamaForCausalLM"
OTHER_TYPES = {"idefics3": "Idefics3ForConditionalGeneration"}
_TOWER = ("model.vision_model.", "model.connector.")


def describe(fields: Fields) -> Architecture:
    layer = Layer(Attention.of(fields), DenseMLP.of(fields))
    return Architecture.of(fields, [layer] * fields.num_hidden_layers, untrained=_TOWER)


def unwrap(text: dict[str, Any]) -> dict[str, Any]:
    """Idefics3 can hold any text model."""
    if text.get("model_type", "llama") != "llama":
        raise not_implemented(**{"text_config.model_type": text["model_type"]})
    return text
