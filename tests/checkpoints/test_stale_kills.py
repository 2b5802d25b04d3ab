"""Whatever dies in a run with staleness, each prompt is trained on once, and in time."""

import json
import random
import signal
import time

import pytest

from tests.support.forking import run_ranks
from tests.support.processes import started
from tests.support.running import overrides, read_metrics, torchrun
from tests.support.stale import (
    assert_each_prompt_is_trained_once_and_in_time,
    assert_like_transformers,
    stale_job,
)

CALLS = {"rollout": 4, "update": 2, "sync": 80, "save": 100, "commit": 13}  # about how many in a step


@pytest.mark.slow
def test_a_run_that_is_killed_ten_times_loses_no_prompt_and_repeats_none(models, tmp_path):
    settings = stale_job(models["llama"], tmp_path, train__steps=16, checkpoint__every=1)
    draw = random.Random(0)
    points = [(place, step, draw.randint(1, CALLS[place])) for step, place in enumerate(list(CALLS) * 2, 3)]
    output = run_ranks(
        1, "tests.support.kills", json.dumps([("stepwise", points, overrides(settings))])
    ).stdout
    assert output.count("Resuming after step") == 10
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=16)
    assert_like_transformers(models["llama"], tmp_path / "run")


def split_job(model, folder, *launcher_options, **changes):
    """Rank 0 trains, and rank 1 generates."""
    settings = stale_job(model, folder, rollout__ranks=1, checkpoint__every=1, **changes)
    return started(
        [*torchrun(2), *launcher_options, "-m", "megarl.recipes.stepwise", *overrides(settings)], folder
    )


@pytest.mark.slow
def test_torchrun_restarts_both_sides_when_either_is_killed(models, tmp_path):
    draw = random.Random(0)
    with split_job(models["llama"], tmp_path, "--max-restarts=10", train__steps=80) as job:
        for kill in range(10):
            job.until(lambda: job.output.count("Resuming after") == kill)  # noqa: B023
            enough = job.steps + 3
            job.until(lambda: job.steps >= enough)  # noqa: B023
            time.sleep(0.2 * draw.random())
            job.worker(kill % 2).kill()
        job.ends(0)
    assert "rank 1 (process" in job.output and "Traceback" not in job.output
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=80)


@pytest.mark.slow
def test_a_server_that_is_killed_beside_the_trainers_costs_no_prompt(models, tmp_path):
    with split_job(models["llama"], tmp_path, rollout__engine="sglang", train__steps=12) as job:
        job.until(lambda: job.steps >= 2)
        (server,) = (each for each in job.worker(1).children() if "sglang_launcher" in str(each.cmdline()))
        server.kill()
        job.ends(0)
    assert job.output.count("restarting 1 of the replicas") == 1
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=12)
    assert_like_transformers(models["llama"], tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_side_ends_both_within_the_heartbeats_deadline(models, tmp_path, frozen):
    with split_job(models["llama"], tmp_path, run__heartbeat_timeout=5, train__steps=10_000) as job:
        job.until(lambda: job.steps >= 2)
        job.worker(frozen).suspend()
        job.ends(1, seconds=60)
    assert f"rank {frozen} has been silent for 5 s" in job.output


@pytest.mark.slow
def test_a_signal_to_the_generating_rank_alone_stops_the_run_with_its_prompts_saved(models, tmp_path):
    with split_job(models["llama"], tmp_path, train__steps=10_000) as job:
        job.until(lambda: job.steps >= 2)
        job.worker(1).send_signal(signal.SIGTERM)
        job.ends(0, seconds=60)
    assert (tmp_path / "run/stop_reason").read_text() == "SIGTERM\n"
    steps = len(read_metrics(tmp_path / "run")) + 3
    with split_job(models["llama"], tmp_path, train__steps=steps) as job:
        job.ends(0)
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=steps)
