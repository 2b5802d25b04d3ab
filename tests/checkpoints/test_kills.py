"""However often and wherever a run is killed, it ends as if it never had been."""

import json
import random

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.forking import run_ranks
from tests.support.running import ROOT, outcome, overrides, read_metrics, small_job, write_jsonl

# About how often each place is passed in a step.
CALLS = {"rollout": 12, "update": 2, "sync": 80, "save": 100, "commit": 13, "log": 2}
RECIPES = {
    "grpo": dict(
        algorithm__kl_coef=0.1, train__schedule="cosine", train__warmup_steps=2, model__dtype="bfloat16"
    ),
    "ppo": dict(
        algorithm__estimator="gae",
        algorithm__kl_coef=0.1,
        algorithm__kl_in="reward",
        algorithm__kl_target=1e-3,
        algorithm__kl_horizon=16,
        critic__lr=0.01,
    ),
    "stepwise": dict(
        env__cls=f"{ROOT}/tests/support/envs.py:Counting",
        reward__fn="null",
        algorithm__estimator="turn_returns",
    ),
}


@pytest.mark.parametrize(
    ("recipe", "kills", "steps"),
    [
        ("ppo", 6, 8),
        pytest.param("grpo", 20, 24, marks=pytest.mark.slow),
        pytest.param("ppo", 20, 24, marks=pytest.mark.slow),
        pytest.param("stepwise", 20, 24, marks=pytest.mark.slow),
    ],
)
def test_a_run_killed_at_seeded_points_ends_bit_identical(models, tmp_path, recipe, kills, steps):
    changes = dict(
        checkpoint__every=1,
        checkpoint__keep=1,
        rollout__save=True,
        train__micro_batch_tokens=150,
        eval__every=3,
    )
    settings = small_job(models["llama"], tmp_path, train__steps=steps, **changes, **RECIPES[recipe])
    settings["data.eval"] = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "say"}])
    draw = random.Random(0)
    # A checkpoint is written behind the next step, so the first is sure to stand only from step 3 on.
    points = [
        (place, step, draw.randint(1, CALLS[place]))
        for step, place in zip([1, *range(3, kills + 2)], list(CALLS) * kills, strict=False)
    ]
    jobs = [
        (recipe, deaths, overrides(settings | {"run.dir": tmp_path / name}))
        for name, deaths in (("whole", []), ("killed", points))
    ]
    output = run_ranks(1, "tests.support.kills", json.dumps(jobs)).stdout
    assert output.count("Resuming after step") >= kills - 1
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")
    assert [step["step"] for step in read_metrics(tmp_path / "killed")] == list(range(steps + 1))
    assert [path.name for path in (tmp_path / "killed/checkpoints").iterdir()] == [f"step_{steps:06}"]
    events = EventAccumulator(str(tmp_path / "killed/tensorboard")).Reload().Scalars("reward/mean")
    assert [event.step for event in events] == list(range(1, steps + 1))
