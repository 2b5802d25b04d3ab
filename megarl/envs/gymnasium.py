"""`env.cls=gymnasium`: Gymnasium environments, played through text."""

import re
from typing import Any

from megarl.chat.reasoning import after_thinking
from megarl.envs.step import Step
from megarl.plugins import import_extra


class GymnasiumEnv:
    """A Gymnasium environment whose observations are text, or its `ansi` rendering.

    The action is the reply after any reasoning. For a discrete space, it is the first integer in that text.
    """

    def __init__(self, id: str, instructions: str = "", **options: Any) -> None:
        gymnasium = import_extra("gymnasium", "gymnasium")
        self._env = gymnasium.make(id, **options)
        self._instructions = instructions
        self._discrete = isinstance(self._env.action_space, gymnasium.spaces.Discrete)

    def reset(self, row: dict[str, Any], seed: int) -> list[dict[str, Any]]:
        observation, _ = self._env.reset(seed=int(row.get("seed", seed)))
        opening = "\n\n".join(filter(None, [self._instructions, self._as_text(observation)]))
        return [*row.get("messages", []), {"role": "user", "content": opening}]

    def step(self, reply: str) -> Step:
        action: Any = after_thinking(reply).strip()
        if self._discrete:
            space, number = self._env.action_space, re.search(r"-?[0-9]{1,9}", action)
            if not number or (action := int(number[0])) not in space:
                return Step(f"Reply with a number from {space.start} to {space.start + space.n - 1}.")
        observation, reward, terminated, truncated, _ = self._env.step(action)
        return Step(self._as_text(observation), float(reward), terminated or truncated)

    def close(self) -> None:
        self._env.close()

    def _as_text(self, observation: Any) -> str:
        if isinstance(observation, str) or self._env.render_mode != "ansi":
            return str(observation)
        # Toy-text games mark the player's cell by its background colour alone.
        marked = re.sub(r"\x1b\[4\dm(.)", r"[\1]", self._env.render())
        return re.sub(r"\x1b\[[\d;]*m", "", marked).strip("\n")
