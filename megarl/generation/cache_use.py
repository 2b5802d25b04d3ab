"""Measures how much of a replica's KV cache the episodes use, and forecasts what the next ones will need.

A reply's length is unknown until it ends, and an engine does not report on a running request. So each leader
measures the requests that return, and every rank forecasts from the sum of those measurements.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

import numpy as np

from megarl.engines.protocol import Request
from megarl.samples import Integers, common_prefix


@dataclass(frozen=True, slots=True)
class CacheUse:
    """KV cache use, summed over some requests and some time. It can be added across replicas."""

    sampled: float = 0.0  # tokens
    held: float = 0.0  # for each sampled token, the cache tokens that its request held at the time
    grown: float = 0.0  # the part of `held` that the requests had sampled themselves
    request_seconds: float = 0.0  # for which requests were in the engine
    episode_seconds: float = 0.0  # for which episodes were open while the engine was serving

    @classmethod
    def of_request(cls, inputs: float, sampled: int) -> "CacheUse":
        return cls(sampled, sampled * (inputs + sampled / 2), sampled * sampled / 2)

    def __add__(self, other: "CacheUse") -> "CacheUse":
        return CacheUse(*map(operator.add, _totals(self), _totals(other)))

    def __mul__(self, weight: float) -> "CacheUse":
        return CacheUse(*(weight * total for total in _totals(self)))


_totals = operator.attrgetter(*(field.name for field in fields(CacheUse)))  # `astuple` is far slower


@dataclass(frozen=True)
class CacheNeed:
    """The cache tokens that an open episode holds on average."""

    tokens: float
    growth: float  # the part of `tokens` that its running requests have sampled


class CacheMeter:
    """Measures one replica's `CacheUse`, given that the engine stores a shared prefix only once.

    A request is charged only its share of the group's first prompt. It is charged nothing for the prefix that
    this prompt has in common with the previous group's, such as a system prompt.
    """

    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._use = CacheUse()
        self._charged: dict[tuple[int, ...], float] = {}  # prompt tokens, by running request
        self._seconds = 0.0  # for which the engine has served
        self._sent_at: dict[tuple[int, ...], float] = {}  # by running request, the value of `_seconds`
        self._free_tokens: dict[int, float | None] = {}  # by open episode, the tokens not charged
        self._last_prompt: Integers = np.empty(0, np.int32)
        self._common_prefix = 0  # of the last two different first prompts, in tokens

    def held(self, tokens_per_second: float) -> int:
        """The cache tokens of the requests now in the engine, if each has been sampling at that rate."""
        seconds = len(self._sent_at) * self._seconds - sum(self._sent_at.values())
        return round(sum(self._charged.values()) + tokens_per_second * seconds)

    @contextmanager
    def episode(self, episode_id: int) -> Iterator[None]:
        self._free_tokens[episode_id] = None
        try:
            yield
        finally:
            del self._free_tokens[episode_id]

    def note_sent(self, request: Request) -> None:
        if (shared := self._free_tokens.get(request.episode, 0.0)) is None:
            shared = self._free_tokens[request.episode] = self._shared_tokens(request.prompt)
        self._charged[request.order] = max(0.0, len(request.prompt) - shared)
        self._sent_at[request.order] = self._seconds

    def note_returned(self, request: Request, sampled: int) -> None:
        self._use += CacheUse.of_request(self._charged.pop(request.order), sampled)
        del self._sent_at[request.order]

    def note_serving(self, seconds: float) -> None:
        """Records `seconds` of serving, during which no request or episode started or ended."""
        self._seconds += seconds
        self._use += CacheUse(
            request_seconds=seconds * len(self._charged), episode_seconds=seconds * len(self._free_tokens)
        )

    def take(self) -> CacheUse:
        """Returns the use since the last call."""
        use, self._use = self._use, CacheUse()
        return use

    def _shared_tokens(self, prompt: Integers) -> float:
        if not np.array_equal(prompt, self._last_prompt):
            self._common_prefix, self._last_prompt = common_prefix(prompt, self._last_prompt), prompt
        return self._common_prefix + (len(prompt) - self._common_prefix) * (1 - 1 / self._group_size)


class CacheForecast:
    """Forecasts an episode's `CacheNeed` from the recent `CacheUse` of all replicas.

    The need is the mean length of a running request, times the share of an episode's time that it spends in
    the engine. The shortest replies end first, so an early forecast is too low and delays no prompt.
    """

    def __init__(self, memory: int) -> None:
        """A measurement's weight falls by a factor of e while `memory` more episodes end."""
        self._memory, self._use = memory, CacheUse()

    def note(self, use: CacheUse, ended: int) -> None:
        self._use = self._use * math.exp(-ended / self._memory) + use

    @property
    def tokens_per_second(self) -> float:
        """The sampling rate of a single request."""
        use = self._use
        return use.sampled / use.request_seconds if use.request_seconds else 0.0

    @property
    def need(self) -> CacheNeed | None:
        """The forecast, or None until a request has returned."""
        use = self._use
        if not (use.sampled and use.request_seconds and use.episode_seconds):
            return None
        in_engine = use.request_seconds / use.episode_seconds
        return CacheNeed(in_engine * use.held / use.sampled, in_engine * use.grown / use.sampled)
