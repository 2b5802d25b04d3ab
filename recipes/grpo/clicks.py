"""The reward of `qwen3.5_9b_screenshots.yaml`: a click must land on the element that the prompt names.

A row's `box` is that element's left, top, right and bottom in the screenshot's own pixels. The model answers
in thousandths of the width and the height, so resizing the screenshot for the model changes no answer.
"""

import re
from typing import Any

import PIL.Image
import PIL.ImageOps

from megarl.chat.reasoning import after_thinking
from megarl.images import image_parts

_POINT = re.compile(r"[(\[]\s*(\d{1,4})\s*,\s*(\d{1,4})\s*[)\]]")


def reward(response: str, messages: list[dict[str, Any]], row: dict[str, Any]) -> float:
    """An answer with several different points earns nothing, or listing many would pay."""
    left, top, right, bottom = row["box"]
    if len(points := {(int(x), int(y)) for x, y in _POINT.findall(after_thinking(response))}) != 1:
        return 0.0
    with PIL.Image.open(image_parts(messages)[-1]["image"]) as screenshot:
        width, height = PIL.ImageOps.exif_transpose(screenshot).size
    ((x, y),) = points
    return float(left <= x * width / 1000 <= right and top <= y * height / 1000 <= bottom)
