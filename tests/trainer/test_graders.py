"""Whole runs with a remote judge, and with environments that hang."""

import json
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from megarl.errors import Outage
from tests.support.forking import run_ranks
from tests.support.judges import mock_judge
from tests.support.processes import left_in_shared_memory, shared_memory, started
from tests.support.running import outcome, overrides, read_metrics, small_job, train_here, write_jsonl


def judged(models, folder, judge, **changes):
    return small_job(
        models["llama"], folder, reward__fn="judge", reward__args=json.dumps(judge.args), **changes
    )


def grading_bytes(earlier):
    total = 0
    for process in set(psutil.Process().children(recursive=True)) - earlier:
        with suppress(psutil.Error):
            if "megarl.processes" in " ".join(process.cmdline()):
                total += process.memory_info().rss
    return total


def test_two_ranks_keep_to_a_judges_limit_and_lose_nothing_to_its_failures(models, tmp_path):
    memory, done = [], threading.Event()
    earlier = set(psutil.Process().children(recursive=True))  # such as the sandbox of `math_answer`

    def measure():
        while not done.wait(0.3):
            memory.append(grading_bytes(earlier))

    threading.Thread(target=measure).start()
    with mock_judge(
        at_once=4, seconds=0.03, fault=lambda number: (500, {}) if number % 10 == 0 else None
    ) as judge:
        settings = judged(
            models, tmp_path, judge, reward__retries=6, reward__max_concurrency=4, train__steps=1
        )
        settings |= {"rollout.group_size": 16, "rollout.prompts_per_step": 12}
        try:
            run_ranks(2, "megarl.recipes.grpo", *overrides(settings))
        finally:
            done.set()
    (metrics,) = read_metrics(tmp_path / "run")
    assert (judge.refused, judge.most_inside, metrics["rollout/prompts"]) == (0, 4, 12)
    assert len(judge.calls) > 192 * 1.1 and metrics["reward/failed"] == 0
    assert 0 < max(memory) < 300 * 2**20


@pytest.mark.parametrize("on_failure", ["drop", 0])
@pytest.mark.usefixtures("short_backoff")
@pytest.mark.slow
def test_a_judge_that_stays_down_ends_in_a_stop_that_resumes_to_the_bit(models, tmp_path, on_failure):
    with mock_judge(fault=lambda number: (500, {}) if number > 32 else None) as judge:
        settings = judged(models, tmp_path, judge, reward__on_failure=on_failure, rollout__prompts_per_step=8)
        with pytest.raises(
            Outage, match=r"(?s)judge in reward\.fn has failed on 8 prompts in a row.*status 500"
        ):
            train_here(settings)
        assert (tmp_path / "run/status").read_text() == "stopped\n"
        assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_000001"]
        judge.fault = lambda number: None
        train_here(settings)
        train_here(settings | {"run.dir": tmp_path / "whole"})
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_two_ranks_stop_together_when_the_judge_goes_down(models, tmp_path):
    with mock_judge(fault=lambda number: (500, {}) if number > 16 else None) as judge:
        result = run_ranks(2, "megarl.recipes.grpo", *overrides(judged(models, tmp_path, judge)), status=1)
    assert "resumes after step 1" in result.stdout and "prompts in a row" in result.stderr
    assert (tmp_path / "run/status").read_text() == "stopped\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "fault", "status", "message"),
    [
        ("Neighbour", "hold the GIL", 1, "env.processes"),
        ("AsyncNeighbour", "block", 1, "env.processes"),
        ("Neighbour", "stuck pool", 0, "without the stuck threads"),
    ],
)
def test_an_environment_that_hangs_the_trainer_ends_the_run_and_leaves_nothing(
    models, tmp_path, cls, fault, status, message
):
    settings = small_job(models["llama"], tmp_path, env__cls=f"tests.support.envs:{cls}", env__timeout=1)
    write_jsonl(settings["data.train"], [{"fault": fault}])
    before = shared_memory()
    with started([sys.executable, "-m", "megarl.recipes.stepwise", *overrides(settings)], tmp_path) as job:
        job.ends(status, seconds=150)
        assert message in job.output
    assert not left_in_shared_memory(before)
