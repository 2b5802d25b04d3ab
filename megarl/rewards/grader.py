"""Calls the reward function."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from megarl.config import RewardConfig
from megarl.plugins import load_plugin
from megarl.samples import Dropped, Message, Reply, Row, Unusable


@dataclass(frozen=True)
class Grade:
    score: float
    metrics: Mapping[str, float] = field(default_factory=dict)


class Grader:
    def __init__(self, config: RewardConfig) -> None:
        self._reward = load_plugin(str(config.fn), "reward.fn", {})

    async def grade(self, row: Row, messages: list[Message], reply: Reply) -> Grade:
        result = self._reward(reply.text, row)
        if inspect.isawaitable(result):
            result = await result
        metrics = dict(result) if isinstance(result, Mapping) else {"score": result}
        score = metrics.pop("score")
        if score is None or not math.isfinite(score):
            raise Unusable(Dropped.UNSCORABLE)
        return Grade(float(score), {name: float(value) for name, value in metrics.items()})
