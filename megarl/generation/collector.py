"""Runs the scheduler's prompts on all replicas at once, until a step has its groups.

The generating ranks work in rounds. In each round, a leader starts the prompts that the scheduler has
admitted for its replica, and then all ranks exchange what has finished.

- A prompt's position in the data order is its group's id, and determines its seeds.
- A whole group runs on one leader. If that leader's replica is lost, its turns wait for the restart.
- Tokens go to the store and text stays with the leader. The other ranks learn ids, lengths and scores.
- The exchange runs on the CPU and on a separate thread, so a slow rank delays no other rank's episodes.
"""

import asyncio
import operator
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from megarl.concurrency import DaemonThreads, event_loop, loop_in_background, run_to_end, wait_for
from megarl.data.order import Prompt, PromptOrder
from megarl.distributed.groups import HostGroup
from megarl.errors import Interrupted, StepAbandoned, TooFewGroups
from megarl.generation.group_runner import GroupRunner
from megarl.generation.pausable import PausableEngine
from megarl.generation.scheduler import EngineCapacity, Progress, Scheduler, StepDemand
from megarl.processes import stop_signals
from megarl.rollout.endings import SourceFloors
from megarl.rollout.groups import Acceptance, Group
from megarl.rollout.metrics import drop_counts
from megarl.rollout.runner import Runner, Scorer
from megarl.rollout.store import SampleFiles
from megarl.samples import SampleInfo

ROUND_SECONDS = 0.05  # the longest that a rank waits for progress before it joins the exchange
NOTABLE_SHARE = 0.02  # of a replica's KV cache; a leader does not report smaller changes in its use
_SHUTDOWN_SECONDS = 10  # for tools and graders to finish when the run ends


@dataclass(frozen=True)
class Collection:
    """The groups that a step has taken."""

    # The samples of all ranks' groups, by group id and in data order. A dropped group has none.
    samples: dict[int, tuple[SampleInfo, ...]] = field(default_factory=dict)
    local_groups: list[Group] = field(default_factory=list)  # those that this rank ran

    @property
    def infos(self) -> list[SampleInfo]:
        return [info for group in self.samples.values() for info in group]


class _RoundReport(NamedTuple):
    """What the ranks exchange at the end of a round."""

    progress: Progress
    has_lost_engine: bool
    is_interrupted: bool  # by a signal that stops the job
    keep_generating: bool  # in `generate_ahead`, some rank's `until` is not done yet

    def __or__(self, other: "_RoundReport") -> "_RoundReport":
        return _RoundReport(*map(operator.or_, self, other))


class Collector(AbstractContextManager["Collector"]):
    """Collects the groups of one data split from all replicas.

    All generating ranks call its methods together. The caller pauses it before the weights change.
    """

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
        self._groups = GroupRunner(replace(runner, engine=engine), scorer, acceptance, concurrency)
        rank = engine.leaders[0] + ranks.rank  # in the job, where the generating ranks come last
        self._replica = engine.leaders.index(rank) if rank in engine.leaders else None
        if engine.lockstep:  # a leader gets its whole share of a wave, and cuts it into batches
            demand, concurrency = replace(demand, in_waves=True), sys.maxsize
        capacity = EngineCapacity(len(engine.leaders), settings.group_size, concurrency)
        self.scheduler, self.floors = Scheduler(demand, capacity), SourceFloors()
        self._finished: dict[int, Group] = {}  # this rank's, until a step takes them
        self._unchecked = 0  # groups that have finished since the last outage check
        self._outage: StepAbandoned | None = None  # found between steps
        self._version = 0
        self._exchange_thread = DaemonThreads(limit=1)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Ends the running episodes. It uses no collective, so it is safe after an exception."""
        if error is None:
            with suppress(Exception):  # no step needs these episodes any more
                wait_for(asyncio.wait_for(self._discard_episodes(), _SHUTDOWN_SECONDS))
        wait_for(self._groups.cancel(_SHUTDOWN_SECONDS))
        self._exchange_thread.shutdown()

    def collect(self, step: int, files: SampleFiles, pause: bool = True) -> Collection:
        """Collects `step` with version `step - 1`. Without `pause`, generation may continue afterwards."""
        self._version = step - 1
        self._begin(step)
        if self._outage:
            raise self._outage
        if not self.scheduler.is_ready():  # else the step would wait for prefills that it does not need
            run_to_end(self.engine.resume(self._version))
        self._check_outage()
        while not self.scheduler.is_ready():
            if not self._round_with_recovery():
                raise self._too_few_groups()
            self._check_outage()
        # A signal may have come since the last round, or before the first.
        if self._ranks.reduce(self._is_interrupted(), operator.or_):
            raise Interrupted
        if pause:
            self.pause()
        taken = self.scheduler.take()
        local_groups = [self._finished.pop(position) for position in taken if position in self._finished]
        if not self.scheduler.demand.staleness:
            run_to_end(self._discard_episodes())
            self._finished = {}
        self.floors.apply(local_groups, self._ranks)
        by_id = {group.group_id: group.samples() for group in local_groups}
        written = files.write(str(self._ranks.rank), list(by_id.values())) if by_id else []
        samples = self._ranks.merge(dict(zip(by_id, written, strict=True)))
        assert list(samples) == taken
        return Collection(samples, local_groups)

    def run_once(self) -> list[Group]:
        """Plays the first `per_step` prompts with no refill, for evaluation. Returns this rank's groups."""
        self.scheduler.load_state_dict({})
        self._begin(1)
        run_to_end(self.engine.resume(self._version))
        while self._round_with_recovery():
            pass
        groups = [self._finished.pop(position) for position in sorted(self._finished)]
        self.floors.apply(groups, self._ranks)
        return groups

    def generate_ahead(self, version: int, until: Future[Any]) -> None:
        """Generates for later steps, until `until` is done on all ranks or the scheduler admits no more.

        A lost replica is not restarted, and a reward outage is not raised, until the next step.
        """
        if self._outage:
            return
        loop = event_loop()
        until.add_done_callback(lambda _: loop.call_soon_threadsafe(self._groups.wake))
        run_to_end(self.engine.resume(version))
        try:
            while (report := self._round(until)) and report.keep_generating:
                self._check_outage()
        except StepAbandoned as outage:
            self._outage = outage

    def pause(self) -> None:
        """Interrupts the running turns. Tools and graders keep running."""
        run_to_end(self.engine.pause())
        self.engine.rest()

    def _begin(self, step: int) -> None:
        """Also finds the smallest KV cache of any replica, since a restart may have changed its size."""
        self.scheduler.begin(step)
        if not self.engine.lockstep:  # lockstep batches must not depend on a forecast
            self.scheduler.cache_tokens = self._ranks.reduce(self.engine.cache_tokens, min)

    def _round_with_recovery(self) -> bool:
        report = self._round()
        if report and report.has_lost_engine:
            self.pause()
            with loop_in_background():  # or calls to tools and graders would time out meanwhile
                self._recover()
            run_to_end(self.engine.resume(self._version))
        return report is not None

    def _round(self, until: Future[Any] | None = None) -> _RoundReport | None:
        """Runs one round. Returns None if no group is running and none may start."""
        admitted = self.scheduler.admit()
        if not self.scheduler.running:
            return None
        if admitted:
            self._prompts.reserve(list(admitted))
        positions = [position for position, replica in admitted.items() if replica == self._replica]
        report = run_to_end(self._play([self._prompts[position] for position in positions], until))
        if report.is_interrupted:
            raise Interrupted
        self.scheduler.note(report.progress)
        self._unchecked += len(report.progress.finished)
        return report

    async def _play(self, prompts: Sequence[Prompt], until: Future[Any] | None) -> _RoundReport:
        if self.engine.lockstep:
            await self._groups.run_in_lockstep(prompts, should_abort=self._is_interrupted)
        else:
            self._groups.start(prompts)
            waits_for_trainers = until is not None and not until.done()
            waits_for_own_groups = until is None and self._groups.is_busy
            if waits_for_trainers or waits_for_own_groups:
                await self._groups.wait_for_progress(ROUND_SECONDS)
        ended, groups = self._groups.progress()
        self._finished |= {group.group_id: group for group in groups}
        progress, keep_generating = self._progress(ended, groups), not (until and until.done())
        report = _RoundReport(progress, self.engine.has_lost_engine, self._is_interrupted(), keep_generating)
        if self._ranks.size == 1:
            return report
        return await self._exchange_thread.call(partial(self._ranks.reduce, report, operator.or_)) or report

    def _is_interrupted(self) -> bool:
        lost_to_signal = self.engine.has_lost_engine and stop_signals.was_signalled()
        return stop_signals.must_give_up_rollout() or lost_to_signal

    def _progress(self, ended: int, groups: Sequence[Group]) -> Progress:
        """This replica's progress. It holds only what has changed, because every rank receives it."""
        if (replica := self._replica) is None:
            return Progress()
        scheduler = self.scheduler
        use, held = self.engine.take_cache_use(scheduler.forecast.tokens_per_second)
        limit, change = scheduler.cache_tokens, abs(held - scheduler.held[replica])
        has_changed = limit and scheduler.forecast.need and change > NOTABLE_SHARE * limit
        finished = {group.group_id: not group.dropped for group in groups}
        new_held = {replica: held} if has_changed else {}
        return Progress({replica: ended} if ended else {}, finished, use, new_held)

    async def _discard_episodes(self) -> None:
        """Ends episodes at their next request. Cancelling a tool call would leave its environment open."""
        await self.engine.reject_requests()
        await self._groups.discard()

    def _check_outage(self) -> None:
        """Checks only after a step's worth of groups, or once idle: failures may return before successes."""
        scheduler = self.scheduler
        if self._unchecked >= scheduler.demand.per_step or (self._unchecked and not scheduler.running):
            self._unchecked = 0
            self._scorer.check_outage(self._ranks)

    def _too_few_groups(self) -> TooFewGroups:
        scheduler, counts = self.scheduler, drop_counts(list(self._finished.values()), self._ranks)
        reasons = ", ".join(f"{count} {reason}" for reason, count in counts.items() if count)
        return TooFewGroups(
            f"only {scheduler.accepted} of {scheduler.open} prompts gave a group to train on, "
            f"and a step needs {scheduler.demand.per_step} (dropped: {reasons}). "
            "Fix the cause, or raise rollout.max_refill"
        )
