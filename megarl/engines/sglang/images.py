"""Puts a prompt with images into the fields of SGLang's `/generate`."""

import asyncio
from typing import Any

import numpy as np

from megarl.images import Integers, PromptImages
from megarl.models.architecture import Architecture
from megarl.models.vision import Vision


def served_placeholder(model: Architecture) -> int:
    """The placeholder id that megarl's own servers are configured with.

    SGLang takes every placeholder in a prompt for an image. This id is beyond the vocabulary, so the model
    cannot sample it, and the real placeholder is an ordinary token to the server.
    """
    return model.vocab + 1024


async def prompt_fields(
    prompt: Integers, images: PromptImages | None, vision: Vision | None, placeholder_id: int
) -> dict[str, Any]:
    """SGLang takes one placeholder for each image, and expands it again."""
    if not (images and (occurrences := images.occurrences(prompt))):
        return {"input_ids": prompt.tolist()}
    assert vision, "this server has no vision tower"
    is_kept = prompt >= 0
    is_kept[[positions[0] for _, positions in occurrences]] = True
    urls = await asyncio.to_thread(lambda: [vision.sglang_url(image) for image, _ in occurrences])
    return {"input_ids": np.where(prompt < 0, placeholder_id, prompt)[is_kept].tolist(), "image_data": urls}


def expansion_problem(meta_info: dict[str, Any], prompt: Integers) -> str | None:
    """Says so if the server has given a prompt's images other numbers of tokens than megarl has."""
    if prompt.min() >= 0 or meta_info.get("prompt_tokens") == len(prompt):
        return None
    return f"SGLang has made {meta_info.get('prompt_tokens')} tokens of a prompt of {len(prompt)} with images"
