"""Rotary position embedding, as transformers derives it from a configuration."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megarl.errors import UserError
from megarl.models.fields import Fields, not_implemented

# The other rope types change their frequencies with the sequence length.
_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True)
class Rope:
    """The frequencies and amplitude of a rotary position embedding."""

    frequencies: tuple[float, ...]  # [dimensions / 2] angles per position
    amplitude: float = 1.0  # multiplies the sines and cosines

    @classmethod
    def of(cls, fields: Fields, head_dim: int, partial: bool = False, layer_type: str | None = None) -> Self:
        """Reads the config. Only some families allow `partial` rope, or have parameters by `layer_type`."""
        parameters = fields.rope_parameters[layer_type] if layer_type else fields.rope_parameters
        written = fields.raw.get("rope_scaling") or fields.raw.get("rope_parameters") or {}
        if not layer_type and written.get("rope_theta", fields.raw.get("rope_theta")) is None:
            raise UserError(
                "config.json gives no rope_theta; add it (models that predate the field use 10000)"
            )
        if parameters["rope_type"] not in _TYPES:
            raise not_implemented(rope_type=parameters["rope_type"])
        # Proportional rope spans the whole head, and gives its other dimensions a frequency of 0.
        factor = (
            1 if parameters["rope_type"] == "proportional" else parameters.get("partial_rotary_factor", 1)
        )
        dimensions = int(head_dim * factor)
        if factor != 1 and not (partial and 0 < dimensions < head_dim and dimensions % 2 == 0):
            raise not_implemented(partial_rotary_factor=factor)
        if parameters["rope_type"] == "default":
            exponents = torch.arange(0, dimensions, 2, dtype=torch.float32) / dimensions
            frequencies, amplitude = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            derive = ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
            frequencies, amplitude = derive(fields.parsed, layer_type=layer_type)
        return cls._interned(tuple(frequencies.cpu().tolist()), amplitude)

    @classmethod
    @cache
    def _interned(cls, frequencies: tuple[float, ...], amplitude: float) -> Self:
        """Equal ropes are one object, so that the local engine can find a layer's rotation by `id`."""
        return cls(frequencies, amplitude)

    @property
    def dimensions(self) -> int:
        """How many of each head's leading dimensions are rotated."""
        return 2 * len(self.frequencies)

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines, each [tokens, 1, dimensions / 2] in fp32.

        `positions` is [tokens], or under three-axis rope [tokens, dimensions / 2].
        """
        by_frequency = positions.view(len(positions), 1, -1).float()
        angles = by_frequency * _on_device(self.frequencies, positions.device)
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


@cache
def _on_device(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(frequencies, dtype=torch.float32, device=device)


def longest_context(fields: Fields) -> int:
    """The maximum sequence length. Configs often enable YaRN without raising `max_position_embeddings`."""
    parameters, stretched = fields.rope_parameters.get("full_attention", fields.rope_parameters), 0
    if parameters["rope_type"] == "yarn":
        stretched = (parameters.get("factor") or 0) * parameters["original_max_position_embeddings"]
    return int(max(fields.max_position_embeddings, stretched))
