"""The collector, its pausable and real episodes on a virtual clock, with an engine that can be lost."""

import asyncio
import random
import selectors
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, nullcontext

import pytest

from megarl.chat.message import Message
from megarl.columns import ROLLOUT_LOGPROBS, WEIGHT_VERSIONS
from megarl.concurrency import run_to_end
from megarl.engines.protocol import Completion, EngineLost
from megarl.generation.collector import Collector
from megarl.generation.scheduler import StepDemand
from megarl.rollout.groups import Acceptance
from megarl.rollout.store import SampleFiles
from megarl.rollout.task import Feedback, FirstMessages
from tests.support.scripted import GROUP_SIZE, NO_REWARDS, TOKENIZER, make_prompts, make_runner

LETTER = TOKENIZER.encode("a")[0]
ROWS = 7


class VirtualClock(selectors.DefaultSelector):
    now = 0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return super().select(0)


@contextmanager
def slow_restart():
    """Tools go on meanwhile, as on the loop's own thread, which would race the virtual clock."""
    run_to_end(asyncio.sleep(0.1))
    yield


class Engine:
    """A token's logprob tells which version sampled it."""

    leaders, lockstep = range(1), False

    def __init__(self, draw):
        self.draw, self.version, self.is_lost = draw, 0, False
        self.running, self.interrupted = set(), set()
        self.cache_tokens = draw.choice([None, 1, 30])

    def load(self, version):
        assert not self.running
        self.version, self.is_lost = version, False

    def episode(self, episode_id):
        return nullcontext()

    def rest(self):
        assert not self.running

    async def interrupt(self, request):
        if request.order in self.running and self.draw.random() < 0.7:  # else it came too early
            self.interrupted.add(request.order)

    async def generate(self, request):
        length, sampled = length_of(request.episode) - request.continued, 0
        self.running.add(request.order)
        try:
            while sampled < length and request.order not in self.interrupted:
                await asyncio.sleep(0.01 * self.draw.random())
                self.is_lost |= self.draw.random() < 0.002
                if self.is_lost:
                    raise EngineLost("injected")
                sampled += 1
        finally:
            self.running.remove(request.order)
            self.interrupted.discard(request.order)
        return Completion([LETTER] * sampled, [-self.version] * sampled, False, interrupted=sampled < length)


def length_of(episode_id):
    return 8 if episode_id % 11 == 0 else 2


class Tasks:
    """Two turns, with a tool that is sometimes slow. A row says whether its scores vary."""

    def __init__(self, draw):
        self.draw, self.open_now, self.most_open = draw, 0, 0

    @asynccontextmanager
    async def open(self, alone=False):
        self.open_now += 1
        self.most_open = max(self.most_open, self.open_now)
        try:
            yield Task(self.draw)
        finally:
            self.open_now -= 1


class Task:
    def __init__(self, draw):
        self.draw, self.turns = draw, 0

    async def reset(self, example, seed):
        self.varies = example.row["scores"]
        return FirstMessages(example.messages)

    async def step(self, reply):
        await asyncio.sleep(1 if self.draw.random() < 0.05 else 0.02)
        self.turns += 1
        return Feedback(self.draw.random() * self.varies, self.turns == 2, [Message.of("user", "on")])


def run_schedule(seed, job, folder, loop):
    draw = random.Random(seed)
    demand = StepDemand(draw.randint(1, 3), draw.choice([0, 1, 2, 4]), draw.randint(2, 6), max_refill=30)
    varies = [True, *(draw.random() < 0.7 for _ in range(ROWS - 1))]
    concurrency, overlaps = draw.choice([3, 8, 100]), demand.staleness and draw.random() < 0.5
    engine, tasks = Engine(draw), Tasks(draw)
    runner = make_runner(engine, tasks, TOKENIZER)
    saved, steps = (0, {}), {}
    while saved[0] < demand.last_step:  # each time, the job has been killed
        arguments = runner, NO_REWARDS, make_prompts(varies), Acceptance(True, True), demand, concurrency
        with Collector(*arguments, job, recover=lambda: engine.load(engine.version)) as collector:
            collector.scheduler.load_state_dict(saved[1])
            for step in range(saved[0] + 1, demand.last_step + 1):
                collector.pause()
                engine.load(step - 1)
                files = SampleFiles(folder / f"{seed}-{draw.random()}")
                collected = collector.collect(step, files, pause=not overlaps)
                check_step(step, demand, files.read(collected.infos))
                steps[step], state = collected.samples, collector.scheduler.state_dict()
                trained = Future()
                loop.call_later(0.3 * draw.random(), trained.set_result, None)
                if overlaps:
                    collector.generate_ahead(step - 1, trained)
                run_to_end(wait(trained))
                if draw.random() < 0.5 or step == demand.last_step:
                    saved = step, state
                if draw.random() < 0.1:
                    break
        assert not tasks.open_now and not asyncio.all_tasks(loop)
    assert tasks.most_open <= concurrency
    taken = {position: infos for step in steps.values() for position, infos in step.items()}
    assert sum(map(len, steps.values())) == len(taken)
    assert sorted([*taken, *saved[1].get("in_flight", [])]) == list(range(saved[1]["next_prompt"]))
    assert all(bool(infos) == varies[position % ROWS] for position, infos in taken.items())


async def wait(future):
    await asyncio.wrap_future(future)


def check_step(step, demand, samples):
    groups = sorted({sample.group_id for sample in samples})
    episodes = [group * GROUP_SIZE + attempt for group in groups for attempt in range(GROUP_SIZE)]
    assert len(groups) == demand.per_step and [sample.episode_id for sample in samples] == episodes
    for sample in samples:
        versions = (-sample.columns[ROLLOUT_LOGPROBS]).tolist()
        assert len(versions) == 2 * length_of(sample.episode_id)
        assert step - 1 - demand.staleness <= min(versions) and max(versions) < step
        assert not demand.staleness or sample.columns[WEIGHT_VERSIONS].tolist() == versions


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 2100), marks=pytest.mark.slow)])
def test_groups_are_whole_and_in_time_whatever_is_slow_lost_or_killed(mesh, tmp_path, monkeypatch, seeds):
    clock = VirtualClock()
    loop = asyncio.SelectorEventLoop(clock)

    def time():
        assert clock.now < deadline, "the schedule makes no progress"
        return clock.now

    loop.time = time
    for module in ("concurrency", "generation.collector"):
        monkeypatch.setattr(f"megarl.{module}.event_loop", lambda: loop)
    monkeypatch.setattr("megarl.generation.collector.loop_in_background", slow_restart)
    for seed in seeds:
        deadline = clock.now + 300
        run_schedule(seed, mesh.job, tmp_path, loop)
    loop.close()
