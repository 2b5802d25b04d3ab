"""Runs the scheduler's prompts on all replicas at once, until a step has its groups.

The generating ranks work in rounds. In each, a leader starts what the scheduler has admitted for it, and
then all ranks learn what has finished anywhere.

- A prompt's position in the data order is its group's id, and fixes its seeds.
- A group runs whole on one leader. If that leader's replica is lost, its turns wait until it is back.
- Tokens go to the store and text stays with the leader. The other ranks learn ids, lengths and scores.
- The ranks meet only on the host, and on a thread, so a slow rank holds up no other's episodes.
"""

import asyncio
import operator
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from megarl.concurrency import DaemonThreads, event_loop, loop_in_background, run_to_end, wait_for
from megarl.data.order import Prompt, PromptOrder
from megarl.distributed.groups import HostGroup
from megarl.errors import Interrupted, StepAbandoned, TooFewGroups
from megarl.generation.group_runner import GroupRunner
from megarl.generation.pausable import PausableEngine
from megarl.generation.scheduler import EngineCapacity, Progress, Scheduler, StepDemand
from megarl.processes import stop_signals
from megarl.rollout.floor import SourceFloors
from megarl.rollout.groups import Acceptance, Group
from megarl.rollout.metrics import drop_counts
from megarl.rollout.runner import Runner, Scorer
from megarl.rollout.store import SampleFiles
from megarl.samples import SampleInfo

ROUND_SECONDS = 0.05  # that a busy rank with no news lets the others wait
NOTABLE_SHARE = 0.02  # of a replica's cache: its leader reports no smaller change in the tokens held
_WIND_UP_SECONDS = 10  # for the tools and graders of a run that ends


@dataclass(frozen=True)
class Collection:
    # Of all ranks' groups, by id and in data order. A dropped group has none.
    samples: dict[int, tuple[SampleInfo, ...]] = field(default_factory=dict)
    own: list[Group] = field(default_factory=list)  # those that this rank ran

    @property
    def infos(self) -> list[SampleInfo]:
        return [info for group in self.samples.values() for info in group]


@dataclass(frozen=True)
class _News:
    progress: Progress
    has_lost_engine: bool
    is_spoilt: bool  # by a signal that stops the job
    goes_on: bool  # in `generate_ahead`, some rank has no reason to stop yet

    def __or__(self, other: "_News") -> "_News":
        return _News(
            self.progress | other.progress,
            self.has_lost_engine or other.has_lost_engine,
            self.is_spoilt or other.is_spoilt,
            self.goes_on or other.goes_on,
        )


class Collector:
    """All generating ranks call its methods together. The caller pauses it before the weights change."""

    def __init__(
        self,
        runner: Runner,
        scorer: Scorer,
        prompts: PromptOrder,
        acceptance: Acceptance,
        demand: StepDemand,
        concurrency: int,
        ranks: HostGroup,
        recover: Callable[[], None],
    ) -> None:
        self._scorer, self._prompts, self._ranks, self._recover = scorer, prompts, ranks, recover
        settings = runner.settings
        self.engine = engine = PausableEngine(
            runner.engine, settings.group_size, stamps_versions=demand.staleness > 0
        )
        self._groups = GroupRunner(runner.through(engine), scorer, acceptance, concurrency)
        rank = engine.leaders[0] + ranks.rank  # in the job, of whose ranks these are the last
        self._replica = engine.leaders.index(rank) if rank in engine.leaders else None
        if engine.lockstep:  # a leader gets its whole share of a wave, and cuts it into batches
            demand, concurrency = replace(demand, in_waves=True), sys.maxsize
        supply = EngineCapacity(len(engine.leaders), settings.group_size, concurrency)
        self.scheduler, self.floors = Scheduler(demand, supply), SourceFloors()
        self._finished: dict[int, Group] = {}  # this rank's, until a step takes them
        self._unchecked = 0  # groups that have finished since the last look for an outage
        self._outage: StepAbandoned | None = None  # found between steps
        self._version = 0
        self._messenger = DaemonThreads(limit=1)

    def __enter__(self) -> "Collector":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """It involves no other rank."""
        if error is None:
            with suppress(Exception):  # no step needs these episodes any more
                wait_for(asyncio.wait_for(self._give_up(), _WIND_UP_SECONDS))
        wait_for(self._groups.cancel(_WIND_UP_SECONDS))
        self._messenger.shutdown()

    def collect(self, step: int, files: SampleFiles, pause: bool = True) -> Collection:
        """The engine has version `step - 1`. Without `pause`, it may go on generating afterwards."""
        self._version = step - 1
        self._begin(step)
        if self._outage:
            raise self._outage
        if not self.scheduler.is_ready():  # else the step would wait for prefills that it does not need
            run_to_end(self.engine.resume(self._version))
        self._check_outage()
        while not self.scheduler.is_ready():
            if not self._round_in_step():
                raise self._too_few()
            self._check_outage()
        if self._ranks.reduce(self._is_spoilt(), operator.or_):  # since the last round, or before the first
            raise Interrupted
        if pause:
            self.pause()
        taken, own = self._take()
        self.floors.apply(own, self._ranks)
        written = files.write(str(self._ranks.rank), [group.samples() for group in own]) if own else []
        samples = self._ranks.merge(
            {group.group_id: infos for group, infos in zip(own, written, strict=True)}
        )
        assert list(samples) == taken
        return Collection(samples, own)

    def run_once(self) -> list[Group]:
        """The first `per_step` prompts, with no refill, as in evaluation. Returns this rank's groups."""
        self.scheduler.load_state_dict({})
        self._begin(1)
        run_to_end(self.engine.resume(self._version))
        while self._round_in_step():
            pass
        groups = [self._finished.pop(position) for position in sorted(self._finished)]
        self.floors.apply(groups, self._ranks)
        return groups

    def generate_ahead(self, version: int, until: Future[Any]) -> None:
        """Generates for later steps, until all ranks' `until` are done or admission allows no more.

        A replica that is lost meanwhile waits for the next step, and so does news of a reward that is down.
        """
        if self._outage:
            return
        loop = event_loop()
        until.add_done_callback(lambda _: loop.call_soon_threadsafe(self._groups.wake))
        run_to_end(self.engine.resume(version))
        try:
            while (news := self._round(until)) and news.goes_on:
                self._check_outage()
        except StepAbandoned as outage:
            self._outage = outage

    def pause(self) -> None:
        """Turns stop where they are. Tools and graders go on."""
        run_to_end(self.engine.pause())
        self.engine.rest()

    def _begin(self, step: int) -> None:
        """A replica that has restarted may have another size of cache. The smallest counts for all."""
        self.scheduler.begin(step)
        if not self.engine.lockstep:  # whose batches must not depend on a forecast
            self.scheduler.cache_tokens = self._ranks.reduce(self.engine.cache_tokens, min)

    def _round_in_step(self) -> bool:
        news = self._round()
        if news and news.has_lost_engine:
            self.pause()
            with loop_in_background():  # or calls to tools and graders would time out meanwhile
                self._recover()
            run_to_end(self.engine.resume(self._version))
        return news is not None

    def _round(self, until: Future[Any] | None = None) -> _News | None:
        """None if no group is running, and none may start."""
        admitted = self.scheduler.admit()
        if not self.scheduler.running:
            return None
        if admitted:
            self._prompts.reserve(list(admitted))
        own = [self._prompts[position] for position, replica in admitted.items() if replica == self._replica]
        news = run_to_end(self._play(own, until))
        if news.is_spoilt:
            raise Interrupted
        self.scheduler.note(news.progress)
        self._unchecked += len(news.progress.finished)
        return news

    async def _play(self, prompts: Sequence[Prompt], until: Future[Any] | None) -> _News:
        if self.engine.lockstep:
            await self._groups.run_in_lockstep(prompts, gives_up=self._is_spoilt)
        else:
            self._groups.start(prompts)
            waits_for_the_trainers = until is not None and not until.done()
            waits_for_own_groups = until is None and self._groups.is_busy
            if waits_for_the_trainers or waits_for_own_groups:
                await self._groups.wait_for_news(ROUND_SECONDS)
        ended, groups = self._groups.progress()
        self._finished |= {group.group_id: group for group in groups}
        own = _News(
            self._progress(ended, groups),
            self.engine.has_lost_engine,
            self._is_spoilt(),
            goes_on=not (until and until.done()),
        )
        if self._ranks.size == 1:
            return own
        return await self._messenger.call(partial(self._ranks.reduce, own, operator.or_)) or own

    def _is_spoilt(self) -> bool:
        return stop_signals.must_give_up_rollout() or (
            self.engine.has_lost_engine and stop_signals.was_signalled()
        )

    def _progress(self, ended: int, groups: Sequence[Group]) -> Progress:
        """Only what has changed, as every rank receives it."""
        if (replica := self._replica) is None:
            return Progress()
        scheduler = self.scheduler
        use, held = self.engine.take_cache_use(scheduler.forecast.tokens_per_second)
        limit = scheduler.cache_tokens
        is_news = (
            limit and scheduler.forecast.need and abs(held - scheduler.held[replica]) > NOTABLE_SHARE * limit
        )
        return Progress(
            {replica: ended} if ended else {},
            {group.group_id: not group.dropped for group in groups},
            use,
            {replica: held} if is_news else {},
        )

    def _take(self) -> tuple[list[int], list[Group]]:
        """The positions of the step's groups, and those of the groups that this rank ran."""
        taken = self.scheduler.take()
        own = [self._finished.pop(position) for position in taken if position in self._finished]
        if not self.scheduler.demand.staleness:
            run_to_end(self._give_up())
            self._finished = {}
        return taken, own

    async def _give_up(self) -> None:
        """Episodes end at their next request. Cancelling a tool's call would leave its environment open."""
        await self.engine.reject_requests()
        await self._groups.discard()

    def _check_outage(self) -> None:
        """Over a step's worth of groups at least, as failures may come back sooner than answers."""
        scheduler = self.scheduler
        if self._unchecked >= scheduler.demand.per_step or (self._unchecked and not scheduler.running):
            self._unchecked = 0
            self._scorer.check_outage(self._ranks)

    def _too_few(self) -> TooFewGroups:
        scheduler, counts = self.scheduler, drop_counts(list(self._finished.values()), self._ranks)
        reasons = ", ".join(f"{count} {reason}" for reason, count in counts.items() if count)
        return TooFewGroups(
            f"only {scheduler.accepted} of {scheduler.open} prompts gave a group to train on, "
            f"and a step needs {scheduler.demand.per_step} (dropped: {reasons}). "
            "Fix the cause, or raise rollout.max_refill"
        )
