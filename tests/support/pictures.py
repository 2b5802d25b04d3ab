"""Made-up pictures. This imports little, as environments, rewards and agents use it."""

import io

import numpy as np
import PIL.Image


def picture(seed, width=24, height=16):
    """Blocks of random colours, which no rotation or mirroring leaves alike."""
    blocks = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return PIL.Image.fromarray(blocks).resize((width, height), PIL.Image.Resampling.BILINEAR)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()
