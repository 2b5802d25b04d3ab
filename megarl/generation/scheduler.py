"""Decides which prompts start on which replica, and which groups a step takes.

It does no I/O and reads no clock. Every generating rank has one and gives it the same news, so all agree.
A prompt is *open* from its start until a step takes it, and *live* while it is open and not dropped.

1. Prompts start in data order. One that is put back starts again before any new one.
2. A prompt that starts under version `v` is due by step `v + 1 + staleness`, or by the run's last step.
3. For every step, the live prompts due by it fit into the steps up to it. Admission keeps this true, and a
   step waits until it can take groups that keep it true. So no group is ever too old to train on.
4. A step takes `per_step` whole groups, the earliest of the accepted ones.
5. Every prompt is taken once, as a trained group or a dropped one. The state holds those still to be taken.
6. At most `(staleness + 1) * per_step * max_refill` prompts are open.
7. While a step is not ready, a group is running or `admit` starts one, unless the limit of 6 is reached.
8. A prompt waits until some replica has room for its group, in episodes and in KV cache, and then starts on
   the least loaded of those. An idle replica always has room. Every group is forecast to need the same
   cache, so room decides when and where prompts start, and never which.

Without staleness, a step takes the first accepted groups in data order, whichever finished first. It may
then start more than 3 allows, to make up for drops, and puts the surplus back.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megarl.generation.cache_use import CacheForecast, CacheUse, Need

# A replica is given episodes for this many times its cache. The engine queues the surplus, and so has a
# request to start as soon as another ends, also when its replies are shorter than forecast.
OVERBOOKING = 1.5
_REMEMBERED_STEPS = 2  # by the forecast


@dataclass(frozen=True)
class StepDemand:
    """What the steps need."""

    per_step: int  # groups
    staleness: int = 0
    last_step: int = 0  # of the run
    max_refill: int = 1
    # Without staleness only. Prompts start together, and the next ones when all those have finished. What
    # starts then does not depend on timing.
    in_waves: bool = False


@dataclass(frozen=True)
class EngineCapacity:
    """What the engine can run."""

    replicas: int
    group_size: int
    concurrency: int  # episodes on one replica; a lone group may exceed it


@dataclass(frozen=True)
class Progress:
    """What has happened on some replicas."""

    ended: Mapping[int, int] = field(default_factory=dict)  # episodes, by replica; grading may go on
    finished: Mapping[int, bool] = field(default_factory=dict)  # whether a group is accepted, by position
    cache_use: CacheUse = field(default_factory=CacheUse)
    held: Mapping[int, int] = field(default_factory=dict)  # `CacheMeter.held` by replica, if it changed

    def __or__(self, other: "Progress") -> "Progress":
        return Progress(
            {**self.ended, **other.ended},
            {**self.finished, **other.finished},
            self.cache_use + other.cache_use,
            {**self.held, **other.held},
        )


class Scheduler:
    """For each step: `begin`, then `admit` and `note` until it `is_ready`, then `take`.

    With staleness, `admit` and `note` may go on between steps. Prompts are named by their positions.
    """

    def __init__(self, demand: StepDemand, supply: EngineCapacity) -> None:
        self.demand, self._supply = demand, supply
        self.cache_tokens: int | None = None  # that a replica holds, if there is a limit
        self.held = [0] * supply.replicas  # the cache tokens that each is thought to hold now
        self.forecast = CacheForecast(_REMEMBERED_STEPS * demand.per_step * supply.group_size)
        self._next = 0  # the first position that has never started
        self._put_back: deque[int] = deque()
        self._running: dict[int, int] = {}  # the step by which each is due
        self._accepted: dict[int, int] = {}  # likewise
        self._dropped: list[int] = []
        self._episodes = [0] * supply.replicas  # that each is playing
        self._step = 0  # the next to take groups
        self._due = -1  # the step by which a prompt that starts now is due; none starts before `begin`
        self._wave = 0  # prompts of the current wave that have yet to start
        self._tries_per_group = 1.0  # in the step before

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
        """The engine has version `step - 1`. With staleness, steps must follow one another."""
        self._step = step
        self._due = max(step, min(step + self.demand.staleness, self.demand.last_step))

    def admit(self) -> dict[int, int]:
        """The prompts to start now, each with its replica."""
        wanted, supply = self._wanted(), self._supply
        if wanted <= 0:
            return {}
        room, need = math.inf, Need(tokens=1, growth=0)  # with which only episodes count
        if self.cache_tokens and (forecast := self.forecast.need):
            room, need = OVERBOOKING * self.cache_tokens, forecast
        # The most episodes beside which another group may start.
        most = max(0, min(supply.concurrency, room / need.tokens) - supply.group_size)
        loads = [  # in cache tokens
            (max(episodes * need.tokens, self.held[replica] + episodes * need.growth), replica)
            for replica, episodes in enumerate(self._episodes)
            if not episodes or (episodes <= most and self.held[replica] <= room)
        ]
        heapq.heapify(loads)
        admitted: dict[int, int] = {}
        while loads and len(admitted) < wanted:
            load, replica = heapq.heappop(loads)
            admitted[self._next_position()] = replica
            self._episodes[replica] += supply.group_size
            if self._episodes[replica] <= most:
                heapq.heappush(loads, (load + supply.group_size * need.tokens, replica))
        self._running |= dict.fromkeys(admitted, self._due)
        self._wave = wanted - len(admitted)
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
            return not (self._running or self._wave)
        if not self.demand.staleness:
            return min(self._running, default=math.inf) > self._earliest_accepted()[-1]
        return self._rest_would_fit()

    def take(self) -> list[int]:
        """The step's groups, and those that were dropped on the way to them, in data order.

        Without staleness, the caller must give up all the others.
        """
        trained = self._earliest_accepted()
        dropped = [each for each in self._dropped if self.demand.staleness or each < trained[-1]]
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
        untaken, following = (
            sorted([*self._running, *self._accepted, *self._dropped, *self._put_back]),
            self._next,
        )
        while untaken and untaken[-1] == following - 1:
            following = untaken.pop()
        return {"next_prompt": following, **({"in_flight": untaken} if untaken else {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Nothing is open afterwards."""
        self._next, self._put_back = state.get("next_prompt", 0), deque(state.get("in_flight", ()))
        self._running, self._accepted, self._dropped = {}, {}, []
        self._episodes, self._wave = [0] * self._supply.replicas, 0
        self.held = [0] * self._supply.replicas

    def _wanted(self) -> int:
        """How many more prompts should start, given room on the replicas."""
        demand = self.demand
        if self._step > self._due:
            return 0
        missing = demand.per_step - self.accepted
        if demand.staleness:
            wanted = (self._due - self._step + 1) * demand.per_step - self.running - self.accepted
        elif not demand.in_waves:
            wanted = math.ceil(missing * self._tries_per_group) - self.running
        elif self._running or self._wave:
            wanted = self._wave
        else:
            wanted = math.ceil(missing * ((self.open + 1) / (self.accepted + 1)))
        return min(wanted, (demand.staleness + 1) * demand.per_step * demand.max_refill - self.open)

    def _rest_would_fit(self) -> bool:
        """Whether rule 3 would hold after this step, even if all the running groups are accepted."""
        per_step, running, accepted = (
            self.demand.per_step,
            Counter(self._running.values()),
            Counter(self._accepted.values()),
        )
        running_by_then = accepted_by_then = 0
        for due in sorted(running.keys() | accepted.keys()):
            running_by_then += running[due]
            accepted_by_then += accepted[due]
            left = running_by_then + max(0, accepted_by_then - per_step)
            if left > (due - self._step) * per_step:
                return False
        return True

    def _earliest_accepted(self) -> list[int]:
        """As prompts start in data order, these are also due first."""
        return heapq.nsmallest(self.demand.per_step, self._accepted)

    def _next_position(self) -> int:
        if self._put_back:
            return self._put_back.popleft()
        self._next += 1
        return self._next - 1
