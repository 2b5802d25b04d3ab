"""Puts images' features into the residual stream, in training and in the local engine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megarl.batching.images import ImageSpan, PackedImages
from megarl.models.vision import Vision


@dataclass(frozen=True)
class PlacedFeatures:
    """The image features and the rope positions of one forward pass, on the device."""

    positions: Tensor | None  # [tokens, rope frequencies], under three-axis rope
    tokens: Tensor  # [image tokens] indices into this rank's residual stream
    by_level: Mapping[int, Tensor]  # [image tokens, hidden], for those levels that this stage applies

    @classmethod
    def of(
        cls,
        vision: Vision,
        packed: PackedImages,
        spans: Sequence[ImageSpan],
        features: Mapping[str, Tensor],
        levels: Collection[int],
        device: torch.device,
    ) -> "PlacedFeatures":
        """`features` are on the host, by the image's name. Nothing here waits for the device."""
        positions = packed.positions
        if positions is not None:
            positions = positions.index_select(1, _upload(torch.tensor(vision.rope_axes), device))
        tokens = np.concatenate([np.empty(0, np.int64), *(span.tokens for span in spans)])
        by_level = {
            level: _upload(torch.cat([features[span.image.name][span.rows, level] for span in spans]), device)
            for level in (levels if spans else ())
        }
        return cls(positions, _upload(torch.from_numpy(tokens), device), by_level)

    def embed(self, hidden: Tensor) -> Tensor:
        """Replaces the placeholders' embeddings."""
        if 0 not in self.by_level:
            return hidden
        return hidden.index_copy(0, self.tokens, self._shaped_like(hidden, 0))

    def after_layer(self, layer: int, hidden: Tensor) -> Tensor:
        if layer + 1 not in self.by_level:
            return hidden
        return hidden.index_add(0, self.tokens, self._shaped_like(hidden, layer + 1))

    def _shaped_like(self, hidden: Tensor, level: int) -> Tensor:
        return self.by_level[level].to(hidden.dtype).view(-1, *hidden.shape[1:])


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
