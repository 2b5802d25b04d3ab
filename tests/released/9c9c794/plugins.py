"""Plug-ins as a user wrote them from the manual of 9c9c794."""

import asyncio

import megarl


def reward(response: str, row: dict) -> float:
    return sum(map(ord, response)) % 7 / 6


def brevity(response: str, row: dict) -> float:
    return -len(response) / 6


class Uneven:
    """Episodes of one or two turns. Those of every third row are slow, so later prompts overtake them."""

    async def reset(self, row: dict, seed: int) -> list[dict]:
        self.number = int(row["prompt"].split()[1])
        self.turns_left = 1 + self.number % 2
        return row["messages"]

    async def step(self, reply: str) -> megarl.Step:
        await asyncio.sleep(0.0 if self.number % 3 else 1.5)
        self.turns_left -= 1
        return megarl.Step("more", reward(reply, {}), done=self.turns_left == 0)
