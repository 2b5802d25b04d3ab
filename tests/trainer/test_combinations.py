"""Every feature of a run that samples, all at once, against PEFT on transformers."""

import os

import pytest

from tests.support.adapters import make_adapter
from tests.support.forking import run_ranks
from tests.support.running import FORKED_SGLANG, ROOT, overrides
from tests.support.stale import (
    assert_each_prompt_is_trained_once_and_in_time,
    assert_like_transformers,
    stale_job,
)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["three_turns", "with_schema"])
def test_an_agent_trains_an_adapter_with_a_critic_and_a_teacher_on_stale_rollouts_from_sglang(
    models, tmp_path, agent
):
    student, teacher = models["qwen3_moe"], models["llama"]
    start = make_adapter(student, tmp_path / "start")
    playing = dict(env__cls="null", agent__fn=f"{ROOT}/tests/support/agent_programs/on_sdks.py:{agent}")
    learning = dict(lora__path=start, teacher__path=teacher, algorithm__estimator="gae", critic__lr=0.01)
    placing = dict(rollout__engine="sglang", rollout__ranks=1, parallel__tp=2, parallel__pp=2)
    sizes = dict(rollout__max_new_tokens=12, algorithm__kl_coef=0.1, train__steps=4)
    settings = stale_job(student, tmp_path, **playing, **learning, **placing, **sizes)
    run_ranks(5, "megarl.recipes.agent", *overrides(settings), env=os.environ | FORKED_SGLANG)
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=4)
    assert_like_transformers(
        student, tmp_path / "run", adapter=start, teacher=teacher, estimator="gae", kl=0.1
    )
