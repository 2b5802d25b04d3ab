"""Environments and tools as users write them, and some that misbehave."""

import asyncio
import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import megarl


class Counting:
    """Asks for more, as many times as its row says, and pays a little each turn."""

    def __init__(self, window=False):
        self.window = window

    def reset(self, row, seed):
        self.left = int(row.get("turns", 3))
        return [{"role": "user", "content": "go"}]

    def step(self, reply):
        self.left -= 1
        context = (
            [{"role": "user", "content": "..."}, {"role": "assistant", "content": reply}]
            if self.window
            else None
        )
        return megarl.Step("more", sum(map(ord, reply)) % 5 / 4, done=self.left == 0, context=context)


class Uneven:
    """Episodes of one to three turns, whose tool takes a while. Those of every fifth row are slow."""

    async def reset(self, row, seed):
        self.number, self.left = int(row["answer"]), 1 + int(row["answer"]) % 3
        self.thread = threading.current_thread()
        return row["messages"]

    async def step(self, reply):
        assert threading.current_thread() is self.thread
        score = sum(map(ord, reply)) % 7 / 6
        await asyncio.sleep(score * (0.3 if self.number % 5 == 0 else 0.03))
        self.left -= 1
        return megarl.Step("more", score, done=self.left == 0)


class Faulty:
    release = threading.Event()

    def reset(self, row, seed):
        self.fault = row["fault"]
        return [{"role": "user", "content": "go"}]

    def step(self, reply):
        match self.fault:
            case "raise":
                next(iter([]))
            case "exit":
                sys.exit(0)
            case "hang":
                self.release.wait(60)
            case "tuple":
                return "more", 1, True
        return megarl.Step(reward={"none": None, "nan": float("nan")}.get(self.fault, 1), done=True)


class FaultyAsync(Faulty):
    async def step(self, reply):
        await asyncio.sleep(60 * (self.fault == "hang"))
        return super().step(reply)


class Relay(Counting):
    """The episode of one turn waits in its step until the episode of three has ended."""

    ended = threading.Event()

    def step(self, reply):
        if self.left == 1 and not hasattr(self, "busy"):
            assert self.ended.wait(20)
        self.busy = True
        result = super().step(reply)
        if result.done:
            self.ended.set()
        return result


async def secret(word: str) -> dict:
    """Looks a word up.

    Args:
        word: What to look up
    """
    return {"answer": {"life": 42}[word]}


class Awkward:
    limit = asyncio.Semaphore(1)

    async def reset(self, row, seed):
        self.fault = row["fault"]
        return "undecodable \udcff"

    async def step(self, reply):
        async with self.limit:
            await asyncio.sleep(0)
        if self.fault == "hang in a thread":
            await asyncio.to_thread(threading.Event().wait)
        if self.fault == "exit in a task":
            await asyncio.create_task(leave())
        if self.fault == "ignore the deadline":
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(60)
        if self.fault == "cancel":
            raise asyncio.CancelledError
        return megarl.Step(context=[]) if self.fault == "forget all" else megarl.Step(reward=1, done=True)


async def leave():
    sys.exit(0)


class Neighbour:
    """Two turns that pay 1 each, unless its fault disturbs the whole process."""

    def reset(self, row, seed):
        self.fault, self.turns = row["fault"], 0
        return "go"

    def step(self, reply):
        time.sleep(0.1)
        match self.fault:
            case "hold the GIL":
                9**9**9**9
            case "spin":
                while True:
                    pass
            case "crash":
                os._exit(0)
            case "block":
                time.sleep(600)
            case "stuck pool":
                ThreadPoolExecutor(1).submit(time.sleep, 600)
        self.turns += 1
        return megarl.Step("more", 1, done=self.turns == 2)


class AsyncNeighbour(Neighbour):
    async def step(self, reply):
        await asyncio.sleep(0.1)
        return super().step(reply)


class Scripted:
    """Each step does the next thing in its row's `script`. A number is a reward."""

    def reset(self, row, seed):
        if "fails_unless" in row and _is_first_time(row["fails_unless"]):
            raise ConnectionError("not yet")
        self.script = list(row["script"])
        return "go"

    def step(self, reply):
        match action := self.script.pop(0):
            case "raise":
                raise ValueError("what is this reply?")
            case "unscorable":
                raise megarl.Unscorable("the service is down")
            case "crash":
                os._exit(3)
            case "hang":
                time.sleep(60)
            case {"signal": number, "unless": marker}:
                if _is_first_time(marker):
                    os.kill(os.getpid(), number)
                    time.sleep(60)
                action = 0
        return megarl.Step("more", action, done=not self.script)


def _is_first_time(marker):
    is_first = not os.path.exists(marker)
    open(marker, "w").close()
    return is_first
