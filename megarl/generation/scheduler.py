"""Decides which prompts start on which replica, and which groups a step takes.

It does no I/O and reads no clock. Every generating rank has a scheduler and reports the same progress to it,
so all agree. A prompt is *open* from its start until a step takes it, and *live* while open and not dropped.

1. Prompts start in data order. A prompt that was put back restarts before any new one.
2. A prompt that starts under version `v` is due by step `v + 1 + staleness`, or by the run's last step.
3. For every step `s`, the steps up to `s` can train all live prompts that are due by `s`. A prompt starts,
   and a step takes its groups, only if that stays true. So no group is ever too stale to train on.
4. A step takes `per_step` whole groups, the earliest of the accepted ones.
5. Every prompt is taken once, as a trained group or a dropped one. The state lists those not yet taken.
6. At most `(staleness + 1) * per_step * max_refill` prompts are open.
7. While a step is not ready, a group is running or `admit` starts one, unless rule 6 forbids it.
8. A prompt waits until some replica has room for its group, in episodes and in KV cache, and then starts on
   the least loaded of those. An idle replica always has room. Every group is forecast to need the same cache,
   so room decides when and where prompts start, but never which ones.

Without staleness, a step takes the first accepted groups in data order, regardless of which finished first.
It may then start more prompts than rule 3 allows, to make up for drops, and puts the surplus back.
"""

import heapq
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from megarl.generation.cache_use import CacheForecast, CacheNeed, CacheUse

# A replica is given episodes for this many times its cache. The engine queues the surplus, and so has a
# request to start as soon as another ends, also when its replies are shorter than forecast.
OVERBOOKING = 1.5
_FORECAST_MEMORY_STEPS = 2


@dataclass(frozen=True)
class StepDemand:
    """How many groups each step needs, and how stale they may be."""

    per_step: int  # groups
    staleness: int = 0
    last_step: int = 0  # of the run
    max_refill: int = 1
    # Only without staleness. Prompts start in waves, each after the previous one has finished, so that which
    # prompts start does not depend on timing.
    in_waves: bool = False


@dataclass(frozen=True)
class EngineCapacity:
    """How many episodes the engine can run at once."""

    replicas: int
    group_size: int
    concurrency: int  # episodes on one replica; a lone group may exceed it


@dataclass(frozen=True)
class Progress:
    """What has happened on some replicas since their last report."""

    ended: dict[int, int] = field(default_factory=dict)  # episodes, by replica; grading may go on
    finished: dict[int, bool] = field(default_factory=dict)  # whether a group is accepted, by position
    cache_use: CacheUse = field(default_factory=CacheUse)
    held: dict[int, int] = field(default_factory=dict)  # `CacheMeter.held` by replica, if it changed

    def __or__(self, other: "Progress") -> "Progress":
        ended, finished = self.ended | other.ended, self.finished | other.finished
        return Progress(ended, finished, self.cache_use + other.cache_use, self.held | other.held)


class Scheduler:
    """Admits prompts and picks each step's groups. A prompt is identified by its position in the data order.

    For each step, call `begin`, then `admit` and `note` until `is_ready`, then `take`. With staleness,
    `admit` and `note` may also be called between steps.
    """

    def __init__(self, demand: StepDemand, capacity: EngineCapacity) -> None:
        self.demand, self._capacity = demand, capacity
        self.cache_tokens: int | None = None  # the size of a replica's KV cache, if it is limited
        self.held = [0] * capacity.replicas  # each replica's estimated KV cache use, in tokens
        self.forecast = CacheForecast(_FORECAST_MEMORY_STEPS * demand.per_step * capacity.group_size)
        self._next = 0  # the first position that has never started
        self._put_back: deque[int] = deque()
        self._running: dict[int, int] = {}  # by position, the step by which the prompt is due
        self._accepted: dict[int, int] = {}  # likewise
        self._dropped: list[int] = []
        self._episodes = [0] * capacity.replicas  # running on each replica
        self._step = 0  # the next step to take groups
        self._due = -1  # the step by which a prompt that starts now is due; none starts before `begin`
        self._wave_remaining = 0  # prompts of the current wave that have yet to start
        self._tries_per_group = 1.0  # prompts taken for each trained group, in the previous step

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def accepted(self) -> int:
        return len(self._accepted)

    @property
    def open(self) -> int:
        return len(self._running) + len(self._accepted) + len(self._dropped)

    def begin(self, step: int) -> None:
        """Begins `step`, with version `step - 1` in the engine. With staleness, no step may be skipped."""
        self._step = step
        self._due = max(step, min(step + self.demand.staleness, self.demand.last_step))

    def admit(self) -> dict[int, int]:
        """Admits the prompts that should start now, and returns each one's replica by position."""
        wanted, capacity = self._prompts_wanted(), self._capacity
        if wanted <= 0:
            return {}
        room, need = math.inf, CacheNeed(tokens=1, growth=0)  # without a forecast, balance by episodes alone
        if self.cache_tokens and (forecast := self.forecast.need):
            room, need = OVERBOOKING * self.cache_tokens, forecast
        # A replica can take another group while it runs at most this many episodes.
        max_episodes = max(0, min(capacity.concurrency, room / need.tokens) - capacity.group_size)
        loads = [  # in cache tokens
            (max(episodes * need.tokens, self.held[replica] + episodes * need.growth), replica)
            for replica, episodes in enumerate(self._episodes)
            if not episodes or (episodes <= max_episodes and self.held[replica] <= room)
        ]
        heapq.heapify(loads)
        admitted: dict[int, int] = {}
        while loads and len(admitted) < wanted:
            load, replica = heapq.heappop(loads)
            admitted[self._next_position()] = replica
            self._episodes[replica] += capacity.group_size
            if self._episodes[replica] <= max_episodes:
                heapq.heappush(loads, (load + capacity.group_size * need.tokens, replica))
        self._running |= dict.fromkeys(admitted, self._due)
        self._wave_remaining = wanted - len(admitted)
        return admitted

    def note(self, progress: Progress) -> None:
        for replica, episodes in progress.ended.items():
            self._episodes[replica] -= episodes
        for replica, tokens in progress.held.items():
            self.held[replica] = tokens
        self.forecast.note(progress.cache_use, sum(progress.ended.values()))
        for position, is_accepted in progress.finished.items():
            due = self._running.pop(position)
            if is_accepted:
                self._accepted[position] = due
            else:
                self._dropped.append(position)

    def is_ready(self) -> bool:
        if self.accepted < self.demand.per_step:
            return False
        if self.demand.in_waves:
            return not (self._running or self._wave_remaining)
        if not self.demand.staleness:
            return min(self._running, default=math.inf) > self._earliest_accepted()[-1]
        return self._remaining_would_fit()

    def take(self) -> list[int]:
        """Takes the step's groups and the dropped ones before them. Returns their positions in data order.

        With staleness, all dropped groups are taken. Without it, the caller must discard all other groups.
        """
        trained = self._earliest_accepted()
        dropped = [position for position in self._dropped if self.demand.staleness or position < trained[-1]]
        for position in trained:
            del self._accepted[position]
        self._dropped = sorted(set(self._dropped).difference(dropped))
        self._step += 1
        self._tries_per_group = 1 + len(dropped) / len(trained)
        if not self.demand.staleness:
            self.load_state_dict(self.state_dict())
        return sorted([*trained, *dropped])

    def state_dict(self) -> dict[str, Any]:
        """The prompts that no step has taken: those in `in_flight`, and all from `next_prompt` on."""
        untaken = sorted([*self._running, *self._accepted, *self._dropped, *self._put_back])
        next_prompt = self._next
        while untaken and untaken[-1] == next_prompt - 1:
            next_prompt = untaken.pop()
        return {"next_prompt": next_prompt, **({"in_flight": untaken} if untaken else {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state. No prompt is open afterwards, and those in `in_flight` will start again."""
        self._next, self._put_back = state.get("next_prompt", 0), deque(state.get("in_flight", ()))
        self._running, self._accepted, self._dropped = {}, {}, []
        self._episodes, self._wave_remaining = [0] * self._capacity.replicas, 0
        self.held = [0] * self._capacity.replicas

    def _prompts_wanted(self) -> int:
        """How many more prompts should start, given room on the replicas."""
        demand = self.demand
        if self._step > self._due:
            return 0
        missing = demand.per_step - self.accepted
        if demand.staleness:
            wanted = (self._due - self._step + 1) * demand.per_step - self.running - self.accepted
        elif not demand.in_waves:
            wanted = math.ceil(missing * self._tries_per_group) - self.running
        elif self._running or self._wave_remaining:
            wanted = self._wave_remaining
        else:
            wanted = math.ceil(missing * ((self.open + 1) / (self.accepted + 1)))
        return min(wanted, (demand.staleness + 1) * demand.per_step * demand.max_refill - self.open)

    def _remaining_would_fit(self) -> bool:
        """Whether rule 3 would hold after this step, even if all the running groups are accepted."""
        per_step = self.demand.per_step
        running, accepted = Counter(self._running.values()), Counter(self._accepted.values())
        running_by_then = accepted_by_then = 0
        for due in sorted(running.keys() | accepted.keys()):
            running_by_then += running[due]
            accepted_by_then += accepted[due]
            left = running_by_then + max(0, accepted_by_then - per_step)
            if left > (due - self._step) * per_step:
                return False
        return True

    def _earliest_accepted(self) -> list[int]:
        """The first `per_step` accepted prompts. Prompts start in data order, so these are also due first."""
        return heapq.nsmallest(self.demand.per_step, self._accepted)

    def _next_position(self) -> int:
        if self._put_back:
            return self._put_back.popleft()
        self._next += 1
        return self._next - 1
