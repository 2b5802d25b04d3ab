"""The scheduler alone, on many replicas and a virtual clock. `test_schedules.py` adds episodes and tokens."""

import heapq
import json
import random
from collections import Counter

import pytest

from megarl.rollout.scheduler import Demand, Progress, Scheduler, Supply


class Cluster:
    """One seeded run. Whether a prompt is dropped depends on its position alone; its duration does not."""

    def __init__(self, seed):
        self.seed, self.draw = seed, random.Random(seed)
        draw = self.draw
        staleness = draw.choice([0, 0, 1, 2, 4])
        in_waves = not staleness and draw.random() < 0.5
        self.demand = Demand(draw.randint(1, 5), staleness, draw.randint(1, 10), 60, in_waves)
        self.supply = Supply(draw.randint(1, 5), draw.randint(1, 4), draw.choice([1, 5, 12, 1000]))
        self.drop_rate, self.overlaps = draw.choice([0, 0.2, 0.6]), draw.random() < 0.5
        self.now, self.steps = 0, {}  # each step's positions
        self.start_process({})

    def start_process(self, state):
        self.scheduler = Scheduler(self.demand, self.supply)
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
        self.scheduler.note(Progress(ended, finished))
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
    scheduler = Scheduler(Demand(1, staleness=2, last_step=9), Supply(1, 1, 100))
    for step, started, quick in ((1, [0, 1, 2], [1, 2]), (2, [3], [3]), (3, [4], [4])):
        scheduler.begin(step)
        assert list(scheduler.admit()) == started
        finish(scheduler, *quick)
        assert scheduler.is_ready() == (step < 3)
        assert step == 3 or scheduler.take() == [step]
    finish(scheduler, 0)
    assert scheduler.is_ready() and scheduler.take() == [0]


def test_a_step_waits_early_if_the_slow_groups_would_not_fit_into_the_one_that_they_are_due_by():
    scheduler = Scheduler(Demand(1, staleness=2, last_step=9), Supply(1, 1, 100))
    scheduler.begin(1)
    scheduler.admit()
    finish(scheduler, 2)
    scheduler.take()
    scheduler.begin(2)
    finish(scheduler, *scheduler.admit())
    assert not scheduler.is_ready()  # 0 and 1 are both due by step 3
