"""The scheduler alone, on many replicas and a virtual clock. `test_schedules.py` adds episodes and tokens."""

import heapq
import json
import random
from collections import Counter

import pytest

from megarl.generation.cache_use import CacheUse
from megarl.generation.scheduler import OVERBOOKING, EngineCapacity, Progress, Scheduler, StepDemand


class Cluster:
    """One seeded run. Whether a prompt is dropped depends on its position alone; its duration does not."""

    def __init__(self, seed):
        self.seed, self.draw = seed, random.Random(seed)
        draw = self.draw
        staleness = draw.choice([0, 0, 1, 2, 4])
        in_waves = not staleness and draw.random() < 0.5
        self.demand = StepDemand(draw.randint(1, 5), staleness, draw.randint(1, 10), 60, in_waves)
        self.supply = EngineCapacity(draw.randint(1, 5), draw.randint(1, 4), draw.choice([1, 5, 12, 1000]))
        self.cache_tokens = draw.choice([None, 1, 300, 10_000])
        self.drop_rate, self.overlaps = draw.choice([0, 0.2, 0.6]), draw.random() < 0.5
        self.now, self.steps = 0, {}  # each step's positions
        self.start_process({})

    def start_process(self, state):
        self.scheduler = Scheduler(self.demand, self.supply)
        self.scheduler.cache_tokens = self.cache_tokens
        self.scheduler.load_state_dict(json.loads(json.dumps(state)))
        self.events, self.started_under, self.playing = [], {}, Counter()

    def is_accepted(self, position):
        return random.Random(f"{self.seed} {position}").random() >= self.drop_rate

    def round(self, version):
        """Returns whether anything is running."""
        admitted, size = self.scheduler.admit(), self.supply.group_size
        assert list(admitted) == sorted(admitted) and min(admitted, default=1e9) > max(
            self.started_under, default=-1
        )
        for position, replica in admitted.items():
            self.started_under[position] = version
            self.playing[replica] += size
            assert self.playing[replica] <= max(size, self.supply.concurrency)
            ends = [self.now + self.draw.choice([1, 1, 2, 3, 200]) * self.draw.random() for _ in range(size)]
            for end in ends:
                heapq.heappush(self.events, (end, replica, -1))
            heapq.heappush(self.events, (max(ends) + self.draw.choice([0.01, 5]), replica, position))
        assert len(self.started_under) == self.scheduler.open
        assert (
            self.scheduler.open <= (self.demand.staleness + 1) * self.demand.per_step * self.demand.max_refill
        )
        if not self.events:
            return False
        if self.draw.random() < 0.02:  # a replica is lost, and is back much later
            lost = self.draw.randrange(self.supply.replicas)
            self.events = sorted(
                (at + 500 * (replica == lost), replica, what) for at, replica, what in self.events
            )
        self.now, ended, finished = self.events[0][0] + self.draw.choice([0, 0.5]), Counter(), {}
        while self.events and self.events[0][0] <= self.now:
            _, replica, position = heapq.heappop(self.events)
            if position < 0:
                ended[replica] += 1
            else:
                finished[position] = self.is_accepted(position)
        self.playing -= ended
        use = CacheUse.of_request(self.draw.choice([0, 30, 5000]), self.draw.randrange(100))
        held = {replica: self.draw.choice([0, 100, 10**6]) for replica in ended}
        self.scheduler.note(Progress(ended, finished, use + CacheUse(0, 0, 0, self.draw.random(), 1), held))
        return True

    def step(self, step):
        self.scheduler.begin(step)
        while not self.scheduler.is_ready():
            assert self.round(step - 1), "the step waits for nothing"
        self.steps[step] = taken = self.scheduler.take()
        unfinished = {position for _, _, position in self.events}
        for position in taken:
            version = self.started_under.pop(position)
            assert position not in unfinished
            assert version >= step - 1 - self.demand.staleness or not self.is_accepted(position)
        if not self.demand.staleness:
            self.events, self.started_under, self.playing = [], {}, Counter()
        for _ in range(self.draw.randrange(20) * self.overlaps):
            self.round(step - 1)

    def run(self):
        step, saved = 1, (0, {})
        while step <= self.demand.last_step:
            self.step(step)
            if self.draw.random() < 0.4:
                saved = step, self.scheduler.state_dict()
            if self.draw.random() < 0.1:  # the job is killed, and resumes
                step = saved[0]
                self.start_process(saved[1])
            step += 1


@pytest.mark.parametrize("thousand", range(3))
def test_the_bound_holds_and_every_prompt_is_taken_once_in_any_schedule(thousand):
    for seed in range(1000 * thousand, 1000 * (thousand + 1)):
        cluster = Cluster(seed)
        cluster.run()
        demand, steps = cluster.demand, [cluster.steps[step] for step in sorted(cluster.steps)]
        assert [sum(map(cluster.is_accepted, taken)) for taken in steps] == [
            demand.per_step
        ] * demand.last_step
        taken, state = [position for each in steps for position in each], cluster.scheduler.state_dict()
        assert sorted(taken + state.get("in_flight", [])) == list(range(state["next_prompt"])), seed
        assert not any(map(cluster.is_accepted, state.get("in_flight", []))), seed  # no work is left over
        if not demand.staleness:
            assert taken == list(range(len(taken))) and all(cluster.is_accepted(each[-1]) for each in steps)


def finish(scheduler, *positions):
    scheduler.note(Progress(finished=dict.fromkeys(positions, True)))


def test_a_step_passes_a_slow_group_until_that_is_due_and_then_waits_for_it():
    scheduler = Scheduler(StepDemand(1, staleness=2, last_step=9), EngineCapacity(1, 1, 100))
    for step, started, quick in ((1, [0, 1, 2], [1, 2]), (2, [3], [3]), (3, [4], [4])):
        scheduler.begin(step)
        assert list(scheduler.admit()) == started
        finish(scheduler, *quick)
        assert scheduler.is_ready() == (step < 3)
        assert step == 3 or scheduler.take() == [step]
    finish(scheduler, 0)
    assert scheduler.is_ready() and scheduler.take() == [0]


def test_a_step_waits_early_if_the_slow_groups_would_not_fit_into_the_one_that_they_are_due_by():
    scheduler = Scheduler(StepDemand(1, staleness=2, last_step=9), EngineCapacity(1, 1, 100))
    scheduler.begin(1)
    scheduler.admit()
    finish(scheduler, 2)
    scheduler.take()
    scheduler.begin(2)
    finish(scheduler, *scheduler.admit())
    assert not scheduler.is_ready()  # 0 and 1 are both due by step 3


def forecasting(per_step=100, replicas=2, inputs=90, in_engine=1.0):
    """Groups of 4, and caches that take 6,000 tokens when overbooked. A reply has 400 tokens."""
    scheduler = Scheduler(StepDemand(per_step), EngineCapacity(replicas, 4, 1000))
    scheduler.cache_tokens = 6000 / OVERBOOKING
    scheduler.begin(1)
    times = CacheUse(request_seconds=in_engine, episode_seconds=1)
    scheduler.note(Progress(cache_use=CacheUse.of_request(inputs, 400) + times))
    return scheduler


@pytest.mark.parametrize(
    ("inputs", "in_engine", "groups"),
    [
        (90, 1, 5),
        (90, 0.25, 20),  # in tools for three quarters of the time
        (90, 2, 2),  # an agent's two calls at once
        (10**6, 1, 1),  # a group that exceeds the whole cache runs alone
    ],
)
def test_a_replica_gets_the_groups_that_its_cache_is_forecast_to_hold(inputs, in_engine, groups):
    admitted = forecasting(inputs=inputs, in_engine=in_engine).admit()
    assert Counter(admitted.values()) == {0: groups, 1: groups}


def test_a_waiting_group_starts_on_the_replica_that_first_has_room():
    scheduler = forecasting(replicas=3)
    assert len(scheduler.admit()) == 15
    scheduler.note(Progress({0: 3, 2: 2}))
    assert not scheduler.admit()
    scheduler.note(Progress({2: 2}))
    assert scheduler.admit() == {15: 2}


def test_a_replica_with_few_episodes_that_overfill_its_cache_gets_no_group_until_they_have_left():
    scheduler = forecasting()
    scheduler.admit()
    scheduler.note(Progress({0: 16, 1: 4}, held={0: 6500}))
    assert list(scheduler.admit().values()) == [1]
    scheduler.note(Progress(held={0: 100}))
    assert list(scheduler.admit().values()) == [0] * 4


def test_a_group_avoids_the_replica_with_fewer_episodes_if_those_hold_more_tokens():
    scheduler = forecasting(per_step=11)
    assert Counter(scheduler.admit().values()) == {0: 5, 1: 5}
    scheduler.note(Progress({0: 16, 1: 10}, held={0: 3000, 1: 500}))
    assert scheduler.admit() == {10: 1}
