"""SIGTERM or SIGKILL reaches one, some or all of a job's processes, at seeded points."""

import json
import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest
import torch

from megarl.checkpoints.ownership import RECORD
from tests.support import oracle
from tests.support.adapters import logits_of
from tests.support.agent_programs.patient import score
from tests.support.forking import forked_ranks
from tests.support.processes import wait_for
from tests.support.running import overrides, read_metrics, small_job, write_jsonl
from tests.support.stale import assert_each_prompt_is_trained_once_and_in_time

PATIENT = "tests.support.agent_programs.patient"


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Strikes:
    """Starts the job again whenever it has ended, as Slurm would."""

    def __init__(self, settings, ranks, points):
        self.settings, self.ranks, self.left = settings, ranks, points
        self.draw, self.seen, self.log = random.Random(ranks), set(), []
        self.scratch = settings["run.dir"].with_name("tmp")
        self.scratch.mkdir()

    @property
    def lines(self):
        with suppress(FileNotFoundError):
            return (self.settings["run.dir"] / "metrics.jsonl").read_text().count("\n")
        return 0

    def start(self, steps):
        arguments = overrides(self.settings | {"train.steps": steps})
        environment = os.environ | {"TMPDIR": str(self.scratch)}
        return forked_ranks(self.ranks, "megarl.recipes.agent", *arguments, env=environment)

    def run_until_it_ends(self):
        with self.start(10_000) as job:
            ranks = [psutil.Process(each.pid) for each in job.processes]
            while self.left:
                if not (is_early := self.draw.random() < 0.15):
                    self.wait_for_two_steps(job)
                time.sleep(self.draw.uniform(0, 2 if is_early else 0.8))
                victims, number = self.strike(ranks)
                if set(victims) & set(ranks):
                    status, must_be_clean = job.wait(300), number == signal.SIGTERM and not is_early
                    assert status == 0 if must_be_clean else status != "timeout", (self.log, job.output)
                    return
                if is_early and job.wait(3) != "timeout":
                    return
            ranks[0].terminate()
            assert job.wait(300) != "timeout"

    def wait_for_two_steps(self, job):
        enough = job.output.count("\nstep ") + 2
        wait_for(lambda: job.output.count("\nstep ") >= enough or job.wait(0) != "timeout", 300)
        assert job.output.count("\nstep ") >= enough, (self.log, job.output)

    def strike(self, ranks):
        everyone = [each for rank in ranks for each in (rank, *rank.children(recursive=True))]
        number = self.draw.choice([signal.SIGTERM, signal.SIGKILL])
        share = ["all", "one", "some"][len(self.log) % 3]
        size = {"one": 1, "some": (len(everyone) + 1) // 2, "all": len(everyone)}[share]
        victims = self.draw.sample(everyone, size)
        for victim in victims:
            with suppress(psutil.Error):
                victim.send_signal(number)
        self.seen |= set(everyone)
        self.left -= 1
        self.log.append((self.lines, share, number.name, sum(each in ranks for each in victims)))
        return victims, number


@pytest.mark.parametrize(("ranks", "points"), [(1, 4), pytest.param(2, 50, marks=pytest.mark.slow)])
def test_no_score_is_false_no_prompt_is_lost_or_repeated_and_nothing_is_left(models, tmp_path, ranks, points):
    settings = small_job(
        models["llama"],
        tmp_path,
        agent__fn=f"{PATIENT}:agent",
        reward__fn=f"{PATIENT}:reward",
        reward__on_failure=0,
        data__eval=write_jsonl(tmp_path / "eval.jsonl", [{"prompt": f"q{n}"} for n in range(3)]),
        eval__every=2,
        lora__rank=2,
        checkpoint__every=2,
        checkpoint__best="eval/mean",
        rollout__max_staleness=2,
        rollout__prompts_per_step=2,
        rollout__save=True,
        log__trajectories="jsonl",
    )
    strikes, run = Strikes(settings, ranks, points), tmp_path / "run"
    while strikes.left:
        strikes.run_until_it_ends()
    with strikes.start(steps := strikes.lines + 3) as job:
        assert job.wait(300) == 0, job.output

    episodes = [
        json.loads(line) for path in run.glob("trajectories/*") for line in path.read_text().splitlines()
    ]
    false = [each for each in episodes if each["dropped"] or each["reward"] != score(each["response"])]
    assert len(episodes) > 8 * steps and false == [], strikes.log
    assert_each_prompt_is_trained_once_and_in_time(run, staleness=2, per_step=2, steps=steps)
    metrics = read_metrics(run)
    assert [each["step"] for each in metrics] == list(range(steps + 1))

    best = [json.loads((run / name / "best.json").read_text()) for name in ("best", "best-adapter")]
    assert best[0] == best[1] and best[0]["value"] >= max(each.get("eval/mean", 0) for each in metrics)
    adapted = oracle.load_model(models["llama"], run / "best-adapter")
    torch.testing.assert_close(
        logits_of(adapted), logits_of(oracle.load_model(run / "best")), rtol=0, atol=1e-4
    )

    assert wait_for(lambda: not any(map(is_alive, strikes.seen)), 30)
    assert wait_for(lambda: not list(strikes.scratch.glob("megarl*")), 15), list(strikes.scratch.iterdir())
    assert {path.name for path in run.rglob(".*")} == {RECORD, ".lock", ".data", ".metadata"}
    assert not [path for path in run.glob("checkpoints/*") if path.suffix]
