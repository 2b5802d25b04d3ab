"""Nothing grows through one rank but ids and lengths."""

import asyncio
import csv
import operator
import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from megarl.algorithms.experience import Experience
from megarl.batching.batch import build_batch
from megarl.batching.plan import PlanLimits
from megarl.config.run import LogConfig
from megarl.distributed.layout import Layout
from megarl.engines.protocol import Completion
from megarl.generation.collector import Collector
from megarl.generation.scheduler import StepDemand
from megarl.rollout.groups import Acceptance
from megarl.rollout.metrics import training_metrics
from megarl.rollout.store import SampleFiles
from megarl.tracking.resources import peak_memory
from megarl.tracking.trajectories import TrajectoryLog
from tests.support.scripted import GROUP_SIZE, NO_REWARDS, ScriptedEngine, make_prompts, make_runner
from tests.support.simulated import simulate
from tests.support.tiny import make_tokenizer


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 33])
def test_a_reduction_combines_in_order_of_rank_and_passes_over_none(size):
    results, _ = simulate(
        size, lambda ranks: ranks.reduce([ranks.rank] if ranks.rank % 3 else None, operator.add)
    )
    assert results == [[rank for rank in range(size) if rank % 3] or None] * size


def busiest_bytes(size, reply_tokens, folder):
    """Of a step's rollout, logs and advantages, with a group for each rank."""
    ids, layout = make_tokenizer().encode("1" * reply_tokens), Layout(size)
    reply = Completion(ids, [-1.0] * reply_tokens, False)
    runner = make_runner(ScriptedEngine(range(size), lockstep=True, answer=lambda request: reply))
    folder.mkdir()

    def step(ranks):
        ranks.layout, ranks.at, ranks.device = layout, layout.coordinates(ranks.rank), torch.device("cpu")
        files, ranks.phase = SampleFiles(folder / "store"), "index"
        collector = Collector(
            runner,
            NO_REWARDS,
            make_prompts([[0, 1, 0]]),
            Acceptance(),
            StepDemand(size),
            64,
            ranks,
            recover=None,
        )
        collected = collector.collect(1, files)
        ranks.phase = "trajectories"
        log = TrajectoryLog(LogConfig(trajectories=["csv", "jsonl"]), folder, ranks, None)
        log.log(1, "train", [each for group in collected.local_groups for each in group.trajectories()])
        ranks.phase = "sums"
        assert training_metrics(collected.local_groups, ranks)["rollout/prompts"] == size and peak_memory(
            ranks
        )
        batch = build_batch(files.rollout(collected.infos, 1.0), PlanLimits(size, 4096), ranks)
        experience = Experience(batch, batch.rewards)
        experience.whiten(batch.rewards)
        ranks.phase = "returns"
        returns = Experience.returns.func(experience)  # in Python 3.11, all threads share its cache's lock
        assert returns.tolist() == [1] * size * GROUP_SIZE

    _, busiest = simulate(size, step)
    with (folder / "train_000001.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = [(int(row["episode_id"]), row["response"]) for row in csv.DictReader(file)]
    assert rows == [(episode, "1" * reply_tokens) for episode in range(size * GROUP_SIZE)]
    return SimpleNamespace(**busiest)


@pytest.mark.parametrize("many", [64, pytest.param(512, marks=pytest.mark.slow)])
def test_bytes_through_the_busiest_rank_are_flat_but_for_ids_and_lengths(tmp_path, monkeypatch, many):
    loops = defaultdict(asyncio.new_event_loop)  # one for each thread
    monkeypatch.setattr("megarl.concurrency.event_loop", lambda: loops[threading.current_thread()])
    few, wordy = busiest_bytes(8, 300, tmp_path / "few"), busiest_bytes(8, 3000, tmp_path / "wordy")
    large = busiest_bytes(many, 300, tmp_path / "many")
    for loop in loops.values():
        loop.close()
    assert wordy == few
    assert large.sums < 1.02 * few.sums
    episodes = many * GROUP_SIZE
    assert large.index < 1000 * episodes  # each one's ids, lengths, reward and place, passed on five times
    assert large.returns < 50 * episodes + 2000  # one number each
    assert large.trajectories < 20 * episodes + 2000  # an id and a size for each group
