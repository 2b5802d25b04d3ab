"""SIMULATED: one SGLang server on one GPU. Its costs are assumed: roughly Qwen3-8B in bf16 on an H100.

What it does with its KV cache follows SGLang 1.0.1's scheduler at the default settings:

- Requests wait in a queue, first come, first served. The first one starts if its uncached tokens and its
  remaining `max_new_tokens`, up to 4,096, fit beside the cached tokens and the running requests' reserve.
- That reserve is a share of the same figure for each running request. The share is 0.7 on an idle server, and
  falls to 0.098 within 600 decode passes.
- Once a request has been refused, none starts until a running one leaves.
- If the next decode pass does not fit, the requests with the fewest output tokens are retracted. A retracted
  request goes to the back of the queue, and its tokens are computed again. The share is then estimated anew.
- The requests of a group share one copy of their prompt. Here it is evicted when none of them is running.
- A prefill pass comes before any decode pass, and computes about 8,192 tokens at most.
"""

import heapq
import math
from collections import Counter, deque
from dataclasses import dataclass

# 70% of 80 GB, less 16.4 GB of weights, at 147 kB a token.
CACHE_TOKENS = 270_000
# A pass reads the weights. A decode pass also multiplies for each sequence, and reads all their keys and
# values at 80% of the memory's 3.35 TB/s.
PASS_SECONDS, SECONDS_PER_SEQUENCE, SECONDS_PER_CONTEXT_TOKEN = 0.008, 3e-5, 5.5e-8
PREFILL_TOKENS_PER_SECOND = 25_000
PROMPT_TOKENS, MAX_NEW_TOKENS = 500, 16_384

_LARGEST_RESERVE, _PREFILL_CHUNK = 4096, 8192
_FIRST_SHARE, _LEAST_SHARE, _DECAY_PASSES, _RETRACT_PASSES = 0.7, 0.098, 600, 20


@dataclass(eq=False, slots=True)
class Reply:
    group: int
    length: int  # its final length in tokens
    sampled: int = 0  # while it is running: the tokens that it had when it last started
    sent_with: int = 0  # tokens that were sampled before its request was sent, and are part of the input
    origin: int = 0  # while it is running, it has sampled the replica's passes less this
    end: int = -1  # the pass in which it ends, while it is running


def least_seconds(lengths: list[int]) -> float:
    """What a group takes of a replica whose cache is always full, and which computes no token twice."""
    tokens, held = sum(lengths), sum(length * (length - 1) // 2 for length in lengths)
    return (
        PROMPT_TOKENS / PREFILL_TOKENS_PER_SECOND
        + tokens * SECONDS_PER_SEQUENCE
        + (held + tokens * PROMPT_TOKENS) * SECONDS_PER_CONTEXT_TOKEN
        + (held + max(lengths) * PROMPT_TOKENS) / CACHE_TOKENS * PASS_SECONDS
    )


class SimulatedReplica:
    """A simulated server that jumps from one event to the next: a reply's end, or a full cache."""

    def __init__(self) -> None:
        self.next_event = math.inf  # in seconds
        self.recomputed = 0  # sampled tokens that were prefilled, after a retraction or an interruption
        self._seconds, self._passes = 0.0, 0  # at the end of the last pass
        self._sent: dict[Reply, None] = {}  # in order
        self._clear()

    def send(self, replies: list[Reply], now: float) -> None:
        """All events up to `now` must have been run."""
        self._catch_up(now)
        for reply in replies:
            reply.sent_with, self._sent[reply] = reply.sampled, None
        self._queue.extend(replies)
        self._prefill()

    def run_event(self) -> list[Reply]:
        """Returns the replies that have ended."""
        self._decode(self._passes_to_event())
        ended = []
        while self._ends and self._ends[0][0] <= self._passes:
            end, _, reply = heapq.heappop(self._ends)
            if reply.end == end:  # else it was retracted
                self._stop(reply)
                del self._sent[reply]
                ended.append(reply)
        if not ended and self._free() < len(self._running):
            self._retract()
        self._prefill()
        return ended

    def interrupt(self, now: float) -> list[Reply]:
        """Aborts all requests, and flushes the cache. Returns the unfinished replies, in the order sent."""
        self._catch_up(now)
        for reply in list(self._running):
            self._stop(reply)
        unfinished, self._sent = list(self._sent), {}
        self._clear()
        self._seconds, self.next_event = now, math.inf
        return unfinished

    def _clear(self) -> None:
        self._queue: deque[Reply] = deque()
        self._running: dict[Reply, None] = {}
        self._long: dict[Reply, None] = {}  # running replies that will come near `MAX_NEW_TOKENS`
        self._ends: list[tuple[int, int, Reply]] = []
        self._prompts: Counter[int] = Counter()  # the running requests of each group
        self._sampled = self._started = 0  # tokens of the running requests; a count that breaks ties
        self._share, self._is_full = _FIRST_SHARE, False

    def _free(self) -> int:
        return CACHE_TOKENS - self._sampled - PROMPT_TOKENS * len(self._prompts)

    def _prefill(self) -> None:
        if not (self._running or self._queue):
            self._share = _FIRST_SHARE
        while self._queue and not self._is_full:
            reserve = _LARGEST_RESERVE * len(self._running)
            for reply in self._long:
                reserve -= max(0, _LARGEST_RESERVE - (MAX_NEW_TOKENS - self._passes + reply.origin))
            room, computed, before = self._free() - self._share * reserve, 0, len(self._running)
            while self._queue and computed < _PREFILL_CHUNK:
                reply = self._queue[0]
                uncached = reply.sampled + (0 if reply.group in self._prompts else PROMPT_TOKENS)
                if uncached + min(MAX_NEW_TOKENS - reply.sampled, _LARGEST_RESERVE) >= room:
                    self._is_full = True
                    break
                room -= uncached + min(MAX_NEW_TOKENS - reply.sent_with, _LARGEST_RESERVE)
                computed += uncached
                self._start(self._queue.popleft())
            if len(self._running) > before:
                self._seconds += PASS_SECONDS + computed / PREFILL_TOKENS_PER_SECOND
        self.next_event = math.inf
        if self._running:
            self.next_event = self._seconds + self._seconds_for(self._passes_to_event())

    def _start(self, reply: Reply) -> None:
        reply.origin = self._passes - reply.sampled
        reply.end, self._running[reply] = reply.origin + reply.length, None
        if reply.length > MAX_NEW_TOKENS - _LARGEST_RESERVE:
            self._long[reply] = None
        self._started += 1
        heapq.heappush(self._ends, (reply.end, self._started, reply))
        self._prompts[reply.group] += 1
        self._sampled += reply.sampled
        self.recomputed += reply.sampled

    def _stop(self, reply: Reply) -> None:
        reply.sampled, reply.end = self._passes - reply.origin, -1
        del self._running[reply]
        self._long.pop(reply, None)
        self._prompts[reply.group] -= 1
        if not self._prompts[reply.group]:
            del self._prompts[reply.group]
        self._sampled -= reply.sampled
        self._is_full = False

    def _retract(self) -> None:
        while self._free() < len(self._running):
            reply = max(self._running, key=lambda each: (each.origin + each.sent_with, each.sent_with))
            self._stop(reply)
            self._queue.append(reply)
        count, in_inputs = len(self._running), sum(reply.sent_with for reply in self._running)
        decoded = self._sampled - in_inputs + _RETRACT_PASSES * count
        self._share = min(1.0, decoded / (MAX_NEW_TOKENS * count - in_inputs + 1))

    def _passes_to_event(self) -> int:
        while self._ends[0][0] != self._ends[0][2].end:
            heapq.heappop(self._ends)
        return min(self._ends[0][0] - self._passes, self._free() // len(self._running))

    def _seconds_for(self, passes: int) -> float:
        first, growth = self._pass_seconds()
        return passes * (first + growth * (passes - 1) / 2)

    def _pass_seconds(self) -> tuple[float, float]:
        """The seconds of the next decode pass, and how much longer each further one takes."""
        count = len(self._running)
        reading = (self._sampled + PROMPT_TOKENS * count) * SECONDS_PER_CONTEXT_TOKEN
        return PASS_SECONDS + count * SECONDS_PER_SEQUENCE + reading, count * SECONDS_PER_CONTEXT_TOKEN

    def _decode(self, passes: int) -> None:
        self._seconds += self._seconds_for(passes)
        self._passes += passes
        self._sampled += passes * len(self._running)
        if passes:
            decay = (_FIRST_SHARE - _LEAST_SHARE) / _DECAY_PASSES
            self._share = max(_LEAST_SHARE, self._share - passes * decay)

    def _catch_up(self, now: float) -> None:
        """Runs the passes that end by `now`."""
        if not self._running:
            self._seconds = max(self._seconds, now)
        elif now > self._seconds:
            first, growth = self._pass_seconds()
            linear = first - growth / 2
            passes = (math.sqrt(linear**2 + 2 * growth * (now - self._seconds)) - linear) / growth
            self._decode(max(0, min(int(passes), self._passes_to_event() - 1)))
