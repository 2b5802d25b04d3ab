"""The vision demo's task: name the colour of the square, among three shapes of different colours.

Every row has the same words and each answer is equally frequent, so a model that ignores the picture
scores a quarter. One that sees the colours but not the shapes scores a third.
"""

import random
import re
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageDraw

QUESTION = "What color is the square? Answer with one word."
COLOURS = {"red": "#e01010", "green": "#10a020", "blue": "#1030e0", "yellow": "#f0d000"}
SIDE = 256


def draw(seed: int, answer: str) -> PIL.Image.Image:
    """A square, a circle and a triangle, each in a random quarter of the picture."""
    rng, picture = random.Random(seed), PIL.Image.new("RGB", (SIDE, SIDE), "white")
    colours = [answer, *rng.sample([name for name in COLOURS if name != answer], 2)]
    corners = rng.sample([(x, y) for x in (0, SIDE // 2) for y in (0, SIDE // 2)], 3)
    drawing = PIL.ImageDraw.Draw(picture)
    for shape, colour, corner in zip(("square", "circle", "triangle"), colours, corners, strict=True):
        size = rng.randrange(70, 110)
        left, top = (start + rng.randrange(4, SIDE // 2 - size - 3) for start in corner)
        right, bottom = left + size, top + size
        if shape == "triangle":
            drawing.polygon([(left, bottom), (right, bottom), (left + size // 2, top)], COLOURS[colour])
        else:
            method = drawing.rectangle if shape == "square" else drawing.ellipse
            method((left, top, right, bottom), COLOURS[colour])
    return picture


def rows(folder: Path, seeds: range, blank: bool = False) -> list[dict[str, str]]:
    """Draws a picture for each seed into `folder`. With `blank`, the pictures are white."""
    folder.mkdir(parents=True, exist_ok=True)
    made = []
    for seed in seeds:
        answer = list(COLOURS)[seed % len(COLOURS)]
        path = folder.absolute() / ("blank.png" if blank else f"{seed}.png")
        (PIL.Image.new("RGB", (SIDE, SIDE), "white") if blank else draw(seed, answer)).save(path)
        made.append({"prompt": QUESTION, "image": str(path), "answer": answer})
    return made


def reward(response: str, row: dict[str, Any]) -> float:
    first_colour = re.search("|".join(COLOURS), response.lower())
    return float(first_colour is not None and first_colour[0] == row["answer"])
