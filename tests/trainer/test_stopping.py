"""Stopping on request, and ending promptly when a rank is lost."""

import os
import signal
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

import megarl
from megarl.config.run import RunConfig
from megarl.engines.local import decoding
from megarl.errors import RunError
from megarl.trainer.watchdog import Watchdog
from tests.support.processes import (
    assert_on_loopback,
    left_in_shared_memory,
    listening,
    shared_memory,
    started,
)
from tests.support.running import (
    megarl_torchrun,
    outcome,
    overrides,
    read_metrics,
    small_job,
    torchrun,
    train_here,
)

RECIPE = ["-m", "megarl.recipes.grpo"]


@pytest.fixture(scope="module")
def uninterrupted(models, tmp_path_factory):
    settings = small_job(models["llama"], tmp_path_factory.mktemp("whole"), train__steps=3)
    train_here(settings)
    return settings


def during_step_2(monkeypatch, action):
    log = megarl.Run.log

    def logging(run, metrics):
        if "actor/loss" in metrics and (run.dir / "metrics.jsonl").exists():
            action(run)
        log(run, metrics)

    monkeypatch.setattr(megarl.Run, "log", logging)


@pytest.mark.parametrize(
    ("reason", "action"),
    [
        ("SIGTERM", lambda run: [signal.raise_signal(signal.SIGTERM) for _ in range(2)]),
        ("SIGINT", lambda run: signal.raise_signal(signal.SIGINT)),
        ("the stop file", lambda run: (run.dir / "stop").touch()),
    ],
)
def test_a_request_saves_at_the_step_boundary_and_the_same_command_goes_on(
    uninterrupted, tmp_path, monkeypatch, capsys, reason, action
):
    settings = uninterrupted | {"run.dir": tmp_path}
    with monkeypatch.context() as patch:
        during_step_2(patch, action)
        assert len(train_here(settings)) == 2
    assert f"Stopped by {reason}. The same command resumes after step 2." in capsys.readouterr().out
    assert (tmp_path / "status").read_text() == "stopped\n" and not (tmp_path / "hf").exists()
    train_here(settings)
    assert outcome(tmp_path) == outcome(uninterrupted["run.dir"])


def test_a_second_ctrl_c_does_not_wait(uninterrupted, tmp_path, monkeypatch):
    during_step_2(monkeypatch, lambda run: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train_here(uninterrupted | {"run.dir": tmp_path})
    assert len(read_metrics(tmp_path)) == 1 and (tmp_path / "status").read_text() == "stopped\n"


def test_the_time_budget_stops_before_a_step_that_would_overrun_it(uninterrupted, tmp_path, monkeypatch):
    late, clock = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(late))
    during_step_2(monkeypatch, lambda run: late.append(60 * 3600))
    assert len(train_here(uninterrupted | {"run.dir": tmp_path, "run.max_hours": 100})) == 2
    assert (tmp_path / "checkpoints/step_000002").is_dir() and (
        tmp_path / "status"
    ).read_text() == "stopped\n"


def endless(models, folder, **changes):
    return overrides(small_job(models["llama"], folder, train__steps=10_000, checkpoint__every=2, **changes))


@pytest.mark.slow
def test_torchrun_restarts_after_a_killed_rank_which_is_named_and_a_signal_then_stops_it_cleanly(
    models, tmp_path
):
    before = shared_memory()
    with started([*torchrun(2), "--max-restarts=1", *RECIPE, *endless(models, tmp_path)], tmp_path) as job:
        job.until(lambda: job.steps >= 3)
        job.worker(1).kill()
        job.until(lambda: "Resuming after step" in job.output)
        reached = job.steps
        job.until(lambda: job.steps > reached + 1)
        job.worker(1).terminate()
        job.ends(0)
    assert (
        job.output.count("was killed") == 1
        and "rank 1 (process" in job.output
        and "megarl/" not in job.output
    )
    steps = [step["step"] for step in read_metrics(tmp_path / "run")]
    assert (
        steps == list(range(1, len(steps) + 1))
        and (tmp_path / f"run/checkpoints/step_{steps[-1]:06}").is_dir()
    )
    assert (tmp_path / "run/status").read_text() == "stopped\n"
    assert not left_in_shared_memory(before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strike", "message"), [("kill", "rank 0 (process"), ("suspend", "rank 0 has been silent")]
)
def test_a_lost_rank_ends_the_job_within_a_minute_and_leaves_nothing(models, tmp_path, strike, message):
    before = shared_memory()
    with started(
        [*torchrun(2), *RECIPE, *endless(models, tmp_path, run__heartbeat_timeout=8)], tmp_path
    ) as job:
        job.until(lambda: job.steps >= 1)
        getattr(job.worker(0), strike)()
        job.ends(1, seconds=60)
    assert message in job.output and (tmp_path / "run/status").read_text() == "running\n"
    assert not left_in_shared_memory(before)


def test_a_store_that_went_with_rank_0_is_put_down_to_that_rank_but_no_other_missing_file_is(tmp_path):
    def missing(name):
        return watchdog.__exit__(FileNotFoundError, FileNotFoundError(2, "gone", str(tmp_path / name)), None)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as leader:
        job = SimpleNamespace(rank=1, size=2, nodes=[0, 0], gather=lambda own: [leader.pid, own])
        watchdog = Watchdog(job, RunConfig(), abort=print)
        assert not missing("megarl-store-a/train-3")
    assert not missing("prompts.jsonl")
    with pytest.raises(RunError, match=rf"rank 0 \(process {leader.pid}\) was killed"):
        missing("megarl-store-a/train-3")


def test_ctrl_c_under_megarl_torchrun_saves_and_exits_with_0(models, tmp_path):
    with started([*megarl_torchrun(2), *RECIPE, *endless(models, tmp_path)], tmp_path) as job:
        job.until(lambda: job.steps >= 1)
        assert_on_loopback(listening(psutil.Process(job.process.pid)))
        # The ranks have sessions of their own, so no terminal signals them.
        job.process.send_signal(signal.SIGINT)
        job.ends(0)
    assert f"Stopped by SIGINT. The same command resumes after step {job.steps}." in job.output
    assert "Traceback" not in job.output


def test_a_long_rollout_is_given_up_after_sigterm_so_that_the_steps_before_are_saved_in_time(
    uninterrupted, tmp_path, monkeypatch
):
    settings, draw = uninterrupted | {"run.dir": tmp_path}, decoding.draw

    def signalled(*arguments):
        if (tmp_path / "metrics.jsonl").exists():
            os.kill(os.getpid(), signal.SIGTERM)
        return draw(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(decoding, "draw", signalled)
        patch.setattr("megarl.processes.stop_signals._ROLLOUT_SECONDS", 0)
        assert len(train_here(settings)) == 1
    assert (tmp_path / "checkpoints/step_000001").is_dir()
    train_here(settings)
    assert outcome(tmp_path) == outcome(uninterrupted["run.dir"])
