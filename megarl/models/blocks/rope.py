"""Rotary position embedding, as transformers derives it from a configuration."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megarl.models.fields import Fields, not_implemented

# The others change their frequencies with the length of the sequence.
_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # [head_dim / 2] angles per position
    amplitude: float = 1.0  # of their sines and cosines

    @classmethod
    def of(cls, fields: Fields, head_dim: int) -> "Rope":
        parameters = fields.rope_parameters
        if parameters["rope_type"] not in _TYPES:
            raise not_implemented(rope_type=parameters["rope_type"])
        if parameters.get("partial_rotary_factor", 1) != 1:
            raise not_implemented(partial_rotary_factor=parameters["partial_rotary_factor"])
        if parameters["rope_type"] == "default":
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies, amplitude = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](fields.parsed)
        return cls(tuple(frequencies.cpu().tolist()), amplitude)

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, 1, head_dim / 2] each, in fp32."""
        angles = positions[:, None, None].float() * _on_device(self.frequencies, positions.device)
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


@cache
def _on_device(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(frequencies, dtype=torch.float32, device=device)


def longest_context(fields: Fields) -> int:
    """YaRN is usually switched on without touching `max_position_embeddings`."""
    parameters, stretched = fields.rope_parameters, 0
    if parameters["rope_type"] == "yarn":
        stretched = (parameters.get("factor") or 0) * parameters["original_max_position_embeddings"]
    return int(max(fields.max_position_embeddings, stretched))
