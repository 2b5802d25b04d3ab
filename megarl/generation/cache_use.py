"""How much of a replica's KV cache the episodes use, and so how much the next ones will need.

A reply's length is unknown until it ends, and an engine does not report on a request that is running. So each
leader measures the requests that return, and every rank forecasts from the sum of those measurements.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from megarl.engines.protocol import Request
from megarl.samples import Integers, common_prefix


@dataclass(frozen=True, slots=True)
class CacheUse:
    """Sums over some requests and some time. They can be added over replicas."""

    sampled: float = 0.0  # tokens
    held: float = 0.0  # for each sampled token, the cache tokens that its request held at the time
    grown: float = 0.0  # the part of `held` that the requests had sampled themselves
    request_seconds: float = 0.0  # for which requests were in the engine
    episode_seconds: float = 0.0  # for which episodes were open while the engine was serving

    @classmethod
    def of_request(cls, inputs: float, sampled: int) -> "CacheUse":
        return cls(sampled, sampled * (inputs + sampled / 2), sampled * sampled / 2)

    def __add__(self, other: "CacheUse") -> "CacheUse":
        return CacheUse(
            self.sampled + other.sampled,
            self.held + other.held,
            self.grown + other.grown,
            self.request_seconds + other.request_seconds,
            self.episode_seconds + other.episode_seconds,
        )

    def __mul__(self, weight: float) -> "CacheUse":
        return CacheUse(
            weight * self.sampled,
            weight * self.held,
            weight * self.grown,
            weight * self.request_seconds,
            weight * self.episode_seconds,
        )


@dataclass(frozen=True)
class Need:
    """The cache tokens that an open episode holds on average."""

    tokens: float
    growth: float  # the part of those that its running requests have sampled


class CacheMeter:
    """Measures one replica's `CacheUse`. The engine keeps one copy of a prefix that requests share.

    So a request is charged for only its share of the group's opening prompt, and not at all for the part of
    that prompt which the group before it also had, such as a system prompt.
    """

    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._use = CacheUse()
        self._inputs: dict[tuple[int, ...], float] = {}  # the charge of each request in the engine
        self._seconds = 0.0  # for which the engine has served
        self._sent_at: dict[tuple[int, ...], float] = {}  # on that clock
        self._shared: dict[int, float | None] = {}  # by open episode: the tokens that it is not charged for
        self._last_opening: Integers = np.empty(0, np.int32)
        self._common = 0  # tokens that the last two different openings began with

    def held(self, tokens_per_second: float) -> int:
        """The cache tokens of the requests now in the engine, if each has been sampling at that rate."""
        seconds = len(self._sent_at) * self._seconds - sum(self._sent_at.values())
        return round(sum(self._inputs.values()) + tokens_per_second * seconds)

    @contextmanager
    def episode(self, episode_id: int) -> Iterator[None]:
        self._shared[episode_id] = None
        try:
            yield
        finally:
            del self._shared[episode_id]

    def note_sent(self, request: Request) -> None:
        if (shared := self._shared.get(request.episode, 0.0)) is None:
            shared = self._shared[request.episode] = self._shared_tokens(request.prompt)
        self._inputs[request.order] = max(0.0, len(request.prompt) - shared)
        self._sent_at[request.order] = self._seconds

    def note_returned(self, request: Request, sampled: int) -> None:
        self._use += CacheUse.of_request(self._inputs.pop(request.order), sampled)
        del self._sent_at[request.order]

    def note_serving(self, seconds: float) -> None:
        """The engine has served for that long, and no request or episode has come or gone meanwhile."""
        self._seconds += seconds
        self._use += CacheUse(
            request_seconds=seconds * len(self._inputs), episode_seconds=seconds * len(self._shared)
        )

    def take(self) -> CacheUse:
        """Since the last call."""
        use, self._use = self._use, CacheUse()
        return use

    def _shared_tokens(self, opening: Integers) -> float:
        if not np.array_equal(opening, self._last_opening):
            self._common, self._last_opening = common_prefix(opening, self._last_opening), opening
        return self._common + (len(opening) - self._common) * (1 - 1 / self._group_size)


class CacheForecast:
    """An episode's `Need`, from the recent `CacheUse` of all replicas.

    That is the mean length of a running request, times the share of an episode's time that it spends in the
    engine. The first replies to end are the shortest, so a new forecast is too low, and holds nothing back.
    """

    def __init__(self, memory: int) -> None:
        """A measurement's weight falls by a factor of e while `memory` more episodes end."""
        self._memory, self._use = memory, CacheUse()

    def note(self, use: CacheUse, ended: int) -> None:
        self._use = self._use * math.exp(-ended / self._memory) + use

    @property
    def tokens_per_second(self) -> float:
        """That one request samples."""
        use = self._use
        return use.sampled / use.request_seconds if use.request_seconds else 0.0

    @property
    def need(self) -> Need | None:
        """None until a request has returned."""
        use = self._use
        if not (use.sampled and use.request_seconds and use.episode_seconds):
            return None
        in_engine = use.request_seconds / use.episode_seconds
        return Need(in_engine * use.held / use.sampled, in_engine * use.grown / use.sampled)
