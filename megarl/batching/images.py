"""Finds the images' tokens in a pack of prefix trees, and gives all tokens their three-axis positions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megarl.images import Image, Integers, PromptImages


@dataclass(frozen=True)
class ImageSpan:
    """Where one image's tokens lie in a micro-batch. Under CP, a rank may hold none of them."""

    image: Image
    tokens: Integers  # [tokens here] indices among this rank's tokens
    rows: Integers  # [tokens here] each token's row in the image's features


@dataclass(frozen=True)
class PackedImages:
    """The images of one forward pass."""

    images: PromptImages
    tokens: int  # in this rank's pack, of text and images
    spans: tuple[ImageSpan, ...]  # one for each distinct image
    positions: Tensor | None  # [tokens, 3] time, height and width, for a model with three-axis rope


def pack_images(
    sequences: Sequence[Integers],
    places: Sequence[Integers],
    images: PromptImages,
    tokens: int,
    device: torch.device,
) -> PackedImages | None:
    """`places` gives each sequence's indices among the pack's `tokens`, and -1 for a token outside it."""
    ids, rows, positions = np.zeros(tokens, np.int64), np.zeros(tokens, np.int64), np.zeros((tokens, 3), int)
    found: dict[Image, None] = {}
    for sequence, indices in zip(sequences, places, strict=True):
        occurrences, own_rows = images.occurrences(sequence), np.zeros(len(sequence), np.int64)
        for image, at in occurrences:
            found[image], own_rows[at] = None, np.arange(len(at))
        is_here = indices >= 0
        ids[indices[is_here]], rows[indices[is_here]] = sequence[is_here], own_rows[is_here]
        positions[indices[is_here]] = three_axis_positions(sequence, images)[:-1][is_here]
    if not found:
        return None
    by_image = {image: np.flatnonzero(ids == image.id) for image in found}
    spans = (ImageSpan(image, at, rows[at]) for image, at in by_image.items())
    has_axes = any(map(images.layout.grid, found))
    on_device = torch.tensor(positions, device=device) if has_axes else None
    return PackedImages(images, tokens, tuple(spans), on_device)


def three_axis_positions(ids: Integers, images: PromptImages) -> Integers:
    """[tokens + 1, 3] The time, height and width positions of the tokens, and of the token after them.

    Text has one position on all three axes. An image starts at the next position, adds its tokens' rows and
    columns on two axes, and takes up as many positions as its longer side has tokens.
    """
    advances, offsets = np.ones(len(ids), np.int64), np.zeros((len(ids) + 1, 3), np.int64)
    for image, at in images.occurrences(ids):
        if grid := images.layout.grid(image):
            advances[at], advances[at[-1]] = 0, max(grid)
            offsets[at, 1], offsets[at, 2] = np.divmod(np.arange(len(at)), grid[1])
    return np.append(0, advances.cumsum())[:, None] + offsets
