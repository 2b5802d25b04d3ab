"""Jobs with staleness, and what must hold of any that has saved its rollouts."""

from itertools import pairwise

import pyarrow.parquet as pq
import pytest
import torch

from tests.support import oracle
from tests.support.running import ROOT, read_metrics, small_job

GROUP_SIZE = 4


def stale_job(model, folder, **changes):
    settings = dict(
        env__cls=f"{ROOT}/tests/support/envs.py:Uneven",
        reward__fn="null",
        rollout__max_staleness=2,
        rollout__prompts_per_step=2,
        rollout__max_new_tokens=40,
        rollout__save=True,
        rollout__stop_on_gap=True,
        rollout__max_logprob_gap=1e-4,
        train__steps=6,
    )
    return small_job(model, folder, **settings | changes)


def rollout_files(run_dir):
    return sorted((run_dir / "rollouts").glob("*.parquet"))


def saved_rows(run_dir):
    """By step, from 1."""
    return dict(enumerate((pq.read_table(path).to_pylist() for path in rollout_files(run_dir)), 1))


def versions_of(row):
    return [v for v, label in zip(row["weight_versions"], row["labels"], strict=True) if label != -100]


def continued_turns(run_dir):
    """How many times the version changes inside a turn."""
    return sum(
        before[0] != after[0] and -100 not in (before[1], after[1])
        for rows in saved_rows(run_dir).values()
        for row in rows
        for before, after in pairwise(zip(row["weight_versions"], row["labels"], strict=True))
    )


def assert_each_prompt_is_trained_once_and_in_time(run_dir, staleness, per_step, steps):
    trained, metrics = [], {step["step"]: step for step in read_metrics(run_dir)}
    for step, rows in saved_rows(run_dir).items():
        groups = sorted({row["group_id"] for row in rows})
        episodes = [group * GROUP_SIZE + attempt for group in groups for attempt in range(GROUP_SIZE)]
        assert len(groups) == per_step and sorted({row["episode_id"] for row in rows}) == episodes
        lags = [step - 1 - version for row in rows for version in versions_of(row)]
        assert min(lags) >= 0 and max(lags) <= staleness
        assert metrics[step]["rollout/staleness_max"] == max(lags)
        assert metrics[step]["rollout/staleness_mean"] == pytest.approx(sum(lags) / len(lags))
        trained += groups
    assert sorted(trained) == list(range(steps * per_step))


def assert_like_transformers(model, run_dir, **options):
    """The final weights, and each saved logprob under the version that is recorded beside it."""
    trace = oracle.train(model, rollout_files(run_dir), temperature=0.8, lr=0.01, eps=0.001, cap=2, **options)
    trained = oracle.read_trained(run_dir / ("adapter" if "adapter" in options else "hf"))
    assert oracle.worst_error(trained, trace.weights) < (1e-5, "")
    drift = 0
    for step, rows in saved_rows(run_dir).items():
        for row in rows:
            versions = torch.tensor(versions_of(row))
            saved = torch.tensor(row["rollout_logprobs"])[torch.tensor(row["labels"]) != -100]
            with torch.no_grad():
                under = {
                    v: oracle.token_scores(trace.versions[v], row, 0.8)[0]
                    for v in {step - 1, *versions.tolist()}
                }
            for version in versions.unique().tolist():
                assert (under[version] - saved)[versions == version].abs().max() < 1e-4
            drift = max(drift, (under[step - 1] - saved).abs().max())
    assert drift > 0.1  # so a wrong version would have shown
