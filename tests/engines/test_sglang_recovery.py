"""Real servers are killed and frozen in the middle of a rollout."""

import csv

import pytest

from tests.support.processes import left_in_shared_memory, shared_memory, started
from tests.support.running import overrides, read_metrics, small_job, torchrun

# The first episode of steps 2 and 3 on rank 1 waits, with the rollout under way, until the test has struck.
ENV = """
import os, pathlib, time
import megarl

HERE = pathlib.Path(__file__).parent

class Env:
    def reset(self, row, seed):
        self.step_number, self.turns = 1 + int(row["answer"]) // 4, 0
        return row["messages"]

    def step(self, reply):
        if os.environ["RANK"] == "1" and self.step_number in (2, 3):
            (HERE / f"waiting-{self.step_number}").touch()
            while not (HERE / f"struck-{self.step_number}").exists():
                time.sleep(0.05)
        self.turns += 1
        return megarl.Step("again", sum(map(ord, reply)) % 7 / 6, self.turns == 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("lora", [0, 4])
def test_the_run_outlives_a_killed_server_and_a_frozen_one(models, tmp_path, lora):
    (tmp_path / "env.py").write_text(ENV)
    changes = dict(env__cls=f"{tmp_path}/env.py:Env", reward__fn="null", data__shuffle=False, train__steps=4)
    settings = small_job(
        models["llama"],
        tmp_path,
        rollout__engine="sglang",
        rollout__stall_timeout=8,
        rollout__offload=True,
        lora__rank=lora,
        **changes,
    )
    before = shared_memory()
    with started([*torchrun(2), "-m", "megarl.recipes.stepwise", *overrides(settings)], tmp_path) as job:
        for step, strike in ((2, "kill"), (3, "suspend")):
            job.until((tmp_path / f"waiting-{step}").exists)
            (server,) = (
                p
                for p in job.worker(1).children()
                if "sglang_launcher" in str(p.cmdline()) or "sglang" in p.name()
            )
            for process in [server] if strike == "kill" else [*server.children(recursive=True), server]:
                getattr(process, strike)()
            (tmp_path / f"struck-{step}").touch()
        job.ends(0)
    assert job.output.count("restarting 1 of the replicas") == 2
    assert "is gone" in job.output and "has stalled" in job.output
    metrics = read_metrics(tmp_path / "run")
    assert [step["rollout/logprob_gap"] < 1e-4 for step in metrics] == [True] * 4
    for step in range(4):
        with (tmp_path / f"run/trajectories/train_{step + 1:06}.csv").open(
            newline="", encoding="utf-8-sig"
        ) as file:
            assert [int(row["episode_id"]) for row in csv.DictReader(file)] == list(
                range(16 * step, 16 * step + 16)
            )
    assert not left_in_shared_memory(before)
