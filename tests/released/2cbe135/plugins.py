"""Plug-ins as a user wrote them from the manual of 2cbe135."""

import json
import random
from pathlib import Path

import megarl


def reward(response: str, row: dict) -> float:
    return sum(map(ord, response)) % 7 / 6


class Guess:
    def reset(self, row: dict, seed: int) -> list[dict]:
        self.secret = random.Random(seed).randint(0, 2)
        return [{"role": "user", "content": "Guess my digit."}]

    def step(self, reply: str) -> megarl.Step:
        if sum(map(ord, reply)) % 3 == self.secret:
            return megarl.Step(reward=1.0, done=True)
        return megarl.Step("No. Try again.")


def loss(tokens, config):
    return -tokens.advantages * (tokens.logprobs - tokens.old_logprobs).exp()


def estimator(experience, config):
    return experience.whiten(experience.discount(config.gamma))


estimator.needs_groups = False


class Logger:
    def __init__(self, folder):
        self.folder = Path(folder)

    def log(self, step, prompts, responses, rewards):
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"own_{step}.json").write_text(json.dumps([prompts, responses, rewards]))
