"""A short game that cannot be won without reading each observation."""

import random
import re
from typing import Any

from megarl.chat.reasoning import after_thinking
from megarl.envs.step import Step

COLOURS = ("red", "green", "blue", "white")
RULES = "Each room has a red, a green, a blue and a white door. Reply with only the colour of the open one."


class DoorsEnv:
    """A row of rooms, each worth `1 / rooms`. A reply's first colour picks a door, and a wrong one loses."""

    def __init__(self, rooms: int = 3) -> None:
        self._rooms = rooms

    def reset(self, row: dict[str, Any], seed: int) -> list[dict[str, Any]]:
        self._open = random.Random(seed).choices(COLOURS, k=self._rooms)
        return [{"role": "user", "content": f"{RULES}\n{self._describe()}"}]

    def step(self, reply: str) -> Step:
        tried = re.search(rf"\b({'|'.join(COLOURS)})\b", after_thinking(reply).lower())
        if not tried or tried[0] != self._open.pop(0):
            return Step(done=True)
        return Step(self._describe() if self._open else None, 1 / self._rooms, done=not self._open)

    def _describe(self) -> str:
        return f"The {self._open[0]} door is open."
