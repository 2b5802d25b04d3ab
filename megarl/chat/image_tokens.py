"""Carries images through a chat template, which knows only text, into a prompt's token ids.

The template writes one placeholder for each image. In the rendered text, that placeholder is replaced by a
marker that names the image. The same characters in anyone's text stay an ordinary token.
"""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from megarl.errors import UserError
from megarl.images import Image, ImageLayout

# Private-use characters and a random key, so that no text can pass for a marker.
_OPENING = f"\U0010fffc{secrets.token_hex(8)}"
_MARKER = re.compile(_OPENING + r":([\w.]+):(\d+):(\d+);")
_ESCAPED = _OPENING + "!"


def hide_placeholders(value: Any, layout: ImageLayout) -> Any:
    """Escapes the placeholder's text in a template's arguments. `mark_images` restores it."""
    if isinstance(value, dict):
        return {hide_placeholders(name, layout): hide_placeholders(v, layout) for name, v in value.items()}
    if isinstance(value, list | tuple):
        return [hide_placeholders(item, layout) for item in value]
    return value.replace(layout.placeholder, _ESCAPED) if isinstance(value, str) else value


def mark_images(text: str, images: Sequence[Image], layout: ImageLayout) -> str:
    """Replaces the placeholders that the template has written by markers of `images`."""
    first, *others = text.split(layout.placeholder)
    if len(others) != len(images):
        raise UserError(
            f"the chat template shows {len(others)} of the conversation's {len(images)} images; "
            f"it must write {layout.mark} for each"
        )
    marked = (f"{marker(image)}{after}" for image, after in zip(images, others, strict=True))
    return (first + "".join(marked)).replace(_ESCAPED, layout.placeholder)


def marker(image: Image) -> str:
    return f"{_OPENING}:{image.name}:{image.width}:{image.height};"


def has_markers(text: str) -> bool:
    return _OPENING in text


def expand_markers(text: str, layout: ImageLayout) -> tuple[str, list[int]]:
    """Returns the text as the model's processor would write it, and the id for each placeholder in it."""
    first, *others = _MARKER.split(text)
    pieces, ids = [first], [layout.placeholder_id] * first.count(layout.placeholder)
    for name, width, height, after in zip(*[iter(others)] * 4, strict=True):
        image = Image(name, int(width), int(height))
        pieces += [layout.expansion(image), after]
        ids += [image.id] * layout.tokens(image) + [layout.placeholder_id] * after.count(layout.placeholder)
    return "".join(pieces), ids
