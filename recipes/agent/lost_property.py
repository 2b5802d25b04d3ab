"""The demo's agent, on OpenAI's SDK. One call picks what to look up, and another reads the result."""

import random
import re
from typing import Any

import openai

import megarl

THINGS = [
    "umbrella",
    "wallet",
    "scarf",
    "camera",
    "ring",
    "passport",
    "jacket",
    "book",
    "phone",
    "hat",
    "key",
]
HELD_OUT = ["bicycle", "laptop", "ticket", "bottle", "violin"]
NAMES = ["Anna", "Ben", "Carla", "David", "Elena", "Farid"]
ROOMS = ["kitchen", "garden", "attic", "cellar", "office", "garage"]


def rows(held_out: bool) -> list[dict[str, str]]:
    return [
        {"prompt": f"{name} has lost a {thing}. What did {name} lose?", "thing": thing}
        for thing in (HELD_OUT if held_out else THINGS)
        for name in NAMES
    ]


def agent(row: dict[str, Any], endpoint: megarl.Endpoint) -> dict[str, float]:
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = list(row["messages"])

    def choose(options: list[str]) -> str | None:
        """Calls the model, and returns the first of the `options` that its reply names."""
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
        messages.append({"role": "assistant", "content": reply.content})
        words = re.findall(r"[a-z]+", (reply.content or "").lower())
        return next((word for word in words if word in options), None)

    if choose(THINGS + HELD_OUT) != row["thing"]:
        return {"score": 0, "looked_up": 0}
    room = random.Random(endpoint.seed).choice(ROOMS)
    messages.append({"role": "user", "content": f"It was found in the {room}. Where is it?"})
    return {"score": 1 if choose(ROOMS) == room else 0.5, "looked_up": 1}
