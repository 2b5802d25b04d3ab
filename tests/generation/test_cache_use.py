"""What a leader measures of its cache, and the simulated replica that the scheduler is benchmarked on."""

import asyncio
import random

import numpy as np
import pytest

from megarl.concurrency import run_to_end
from megarl.engines.protocol import Completion, Request, Sampling
from megarl.generation.cache_use import CacheMeter, CacheUse
from megarl.generation.pausable import PausableEngine
from tests.support.scripted import ScriptedEngine
from tools.benchmarks import simulated_replica as simulated


def request(episode, prompt, turn=0):
    return Request((episode, turn), np.array(prompt, np.int32), 8, Sampling(1.0), seed=0)


def test_a_groups_prompt_counts_once_and_a_prefix_of_all_groups_not_again():
    meter, system = CacheMeter(group_size=2), [1] * 100
    first, second = [*system, *[2] * 10], [*system, *[3] * 30]
    with meter.episode(0), meter.episode(1), meter.episode(2), meter.episode(3):
        for episode, prompt in enumerate([first, first, second, second]):
            meter.note_sent(request(episode, prompt))
        assert meter.held(tokens_per_second=5) == 100 + 10 + 30
        meter.note_serving(seconds=2)
        meter.note_returned(request(3, second), sampled=4)
        assert meter.take() == CacheUse(4, 4 * (15 + 2), 4 * 2, request_seconds=8, episode_seconds=8)
        meter.note_sent(request(3, [*second, *[4] * 7], turn=1))
        assert meter.held(tokens_per_second=5) == 100 + 10 + 30 + 7 + 3 * 2 * 5


def test_time_in_tools_counts_for_the_episode_and_time_behind_a_closed_gate_for_nothing(monkeypatch):
    clock = [0]

    class Clock:
        monotonic = staticmethod(lambda: clock[0])

    def answer(request):
        clock[0] += 2
        return Completion([5, 5], [0.0, 0.0], True)

    async def play():
        pausable = PausableEngine(ScriptedEngine(answer=answer), group_size=1)
        await pausable.resume(0)
        with pausable.episode(0):
            await pausable.generate(request(0, [1] * 9))
            clock[0] += 6
            await pausable.pause()
            clock[0] += 100
            await pausable.resume(1)
            cancelled = asyncio.create_task(pausable.generate(request(0, [1] * 20, turn=1)))
            await asyncio.sleep(0)
            cancelled.cancel()
            await asyncio.wait([cancelled])
        clock[0] += 50
        return pausable.take_cache_use(tokens_per_second=1)

    monkeypatch.setattr("megarl.generation.pausable.time", Clock)
    assert run_to_end(play()) == (CacheUse(2, 2 * (9 + 1), 2, request_seconds=2, episode_seconds=8), 0)


def run_alone(groups):
    replica, ended, seconds = simulated.SimulatedReplica(), [], 0
    replica.send([simulated.Reply(n, length) for n, group in enumerate(groups) for length in group], 0)
    while replica.next_event < float("inf"):
        seconds = replica.next_event
        ended += replica.run_event()
    assert sorted(reply.sampled for reply in ended) == sorted(length for group in groups for length in group)
    return seconds, replica.recomputed


def test_the_simulated_replica_takes_the_sum_of_its_passes_while_its_cache_has_room():
    lengths = [random.Random(seed).randint(1, 3000) for seed in range(8)]
    expected = simulated.PASS_SECONDS + simulated.PROMPT_TOKENS / simulated.PREFILL_TOKENS_PER_SECOND
    for done in range(max(lengths)):
        reading = (simulated.PROMPT_TOKENS + done) * simulated.SECONDS_PER_CONTEXT_TOKEN
        running = sum(length > done for length in lengths)
        expected += simulated.PASS_SECONDS + running * (simulated.SECONDS_PER_SEQUENCE + reading)
    assert run_alone([lengths]) == (pytest.approx(expected), 0)


def test_a_simulated_replica_whose_cache_overflows_computes_tokens_again_and_ends_every_reply():
    groups = [[simulated.MAX_NEW_TOKENS] * 8] * 6
    seconds, recomputed = run_alone(groups)
    assert recomputed > simulated.CACHE_TOKENS / 2
    assert seconds > sum(map(simulated.least_seconds, groups))
