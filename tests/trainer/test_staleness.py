"""Runs in which episodes outlive a step, on one rank with the local engine."""

import json

import pytest
import torch

import megarl
from megarl.engines.local.engine import LocalEngine
from megarl.errors import RunError
from tests.support import oracle
from tests.support.processes import wait_for
from tests.support.running import overrides, read_metrics, small_job, train_here, write_jsonl
from tests.support.stale import (
    assert_each_prompt_is_trained_once_and_in_time,
    assert_like_transformers,
    continued_turns,
    saved_rows,
    stale_job,
    versions_of,
)


@pytest.fixture(scope="module")
def job(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stale")
    settings = stale_job(models["llama"], folder, train__steps=8, eval__every=3)
    settings["data.eval"] = write_jsonl(folder / "eval.jsonl", [{"prompt": "q", "answer": n} for n in "123"])
    train_here(settings, "stepwise")
    return settings


def test_each_prompt_is_trained_once_and_within_the_bound(job):
    assert_each_prompt_is_trained_once_and_in_time(job["run.dir"], staleness=2, per_step=2, steps=8)
    assert continued_turns(job["run.dir"]) > 0


def test_each_logprob_is_its_versions_and_the_loss_is_the_off_policy_one(job):
    assert_like_transformers(job["model.path"], job["run.dir"])
    assert max(abs(step["actor/importance_weight"] - 1) for step in read_metrics(job["run.dir"])[1:]) > 1e-3


@pytest.mark.parametrize("staleness", [2, 0])
def test_a_replay_gives_the_live_weights_to_the_bit_even_without_the_key(job, tmp_path, staleness):
    replay = {"rollout.replay": job["run.dir"] / "rollouts", "rollout.max_staleness": staleness}
    metrics = train_here(job | replay | {"run.dir": tmp_path, "data.eval": "null"}, "stepwise")
    live, replayed = (oracle.read_tensors(folder / "hf") for folder in (job["run.dir"], tmp_path))
    torch.testing.assert_close(replayed, live, rtol=0, atol=0)
    assert all(step.get("rollout/logprob_gap", 0) < 1e-4 for step in metrics)
    assert "importance: truncate" in (tmp_path / "config.yaml").read_text()


def test_an_evaluation_is_that_of_its_steps_weights_alone(job, tmp_path):
    alone = {"model.path": job["run.dir"] / "hf", "train.steps": 0, "rollout.max_staleness": 0}
    train_here(job | alone | {"run.dir": tmp_path}, "stepwise")
    during, after = job["run.dir"] / "trajectories/eval_000008.csv", tmp_path / "trajectories/eval_000000.csv"
    assert during.read_text().replace("\n8,", "\n0,") == after.read_text()


@pytest.mark.parametrize(
    ("kind", "recipe", "settings", "options"),
    [
        ("qwen3_5", "stepwise", {}, {}),
        ("llama", "ppo", dict(algorithm__estimator="gae", critic__lr=0.01), dict(estimator="gae")),
        ("qwen3_moe", "grpo", dict(rollout__offload=True, algorithm__kl_coef=0.1), dict(kl=0.1)),
    ],
)
@pytest.mark.slow
def test_recurrent_states_critics_and_offloading_combine_with_it(
    models, tmp_path, kind, recipe, settings, options
):
    train_here(stale_job(models[kind], tmp_path, **settings), recipe)
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=6)
    assert_like_transformers(models[kind], tmp_path / "run", **options)


def test_routes_sampling_supports_and_stop_strings_are_carried_across_versions(models, tmp_path):
    changes = dict(train__replay_routing=True, rollout__top_k=20, rollout__stop="[AB,Z]")
    metrics = train_here(stale_job(models["qwen3_moe"], tmp_path, **changes), "stepwise")
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=6)
    assert all(step["rollout/logprob_gap"] < 1e-4 for step in metrics)


def all_at_once(model, folder, **changes):
    """Its three steps' groups all end together, under version 0."""
    settings = dict(rollout__max_staleness=2, rollout__max_new_tokens=1, rollout__save=True, train__steps=3)
    return small_job(model, folder, **settings | changes)


def test_a_step_without_fresh_tokens_measures_its_gap_on_a_probe(models, tmp_path):
    metrics = train_here(all_at_once(models["llama"], tmp_path))
    assert {version for row in saved_rows(tmp_path / "run")[3] for version in versions_of(row)} == {0}
    assert all(0 < step["rollout/logprob_gap"] < 1e-5 for step in metrics)


def test_the_probe_catches_a_sync_that_did_nothing(models, tmp_path, monkeypatch):
    real = LocalEngine.load
    monkeypatch.setattr(LocalEngine, "load", lambda self, weights, version: version or real(self, weights, 0))
    with pytest.raises(RunError, match="at step 2 the engine's logprobs differ"):
        train_here(all_at_once(models["llama"], tmp_path, rollout__stop_on_gap=True))


def test_a_replay_reports_no_gap_for_a_step_without_fresh_tokens(models, tmp_path):
    settings = all_at_once(models["llama"], tmp_path)
    train_here(settings)
    metrics = train_here(
        settings | {"rollout.replay": tmp_path / "run/rollouts", "run.dir": tmp_path / "again"}
    )
    assert "rollout/logprob_gap" in metrics[0] and "rollout/logprob_gap" not in metrics[2]


def test_turning_the_correction_off_warns(models, tmp_path, capsys):
    metrics = train_here(all_at_once(models["llama"], tmp_path, algorithm__importance="none"))
    assert "algorithm.importance=none with rollout.max_staleness" in capsys.readouterr().out
    assert "actor/importance_weight" not in metrics[0]


def test_a_synchronous_run_has_no_versions_and_no_importance_weights(models, tmp_path):
    metrics = train_here(small_job(models["llama"], tmp_path, rollout__save=True))
    assert "weight_versions" not in saved_rows(tmp_path / "run")[1][0]
    assert "actor/importance_weight" not in metrics[0] and metrics[1]["rollout/staleness_max"] == 0


WAITING = """
import asyncio, pathlib
import megarl

HERE = pathlib.Path(__file__).parent

class Env:
    async def reset(self, row, seed):
        self.waits = row["answer"] == "0"
        return "go"

    async def step(self, reply):
        while self.waits and not (HERE / "training").exists():
            await asyncio.sleep(0.01)
        return megarl.Step(reward=len(set(reply)), done=True)

    async def close(self):
        with (HERE / "closed").open("a") as file:
            file.write(f"{int(self.waits)}")
"""


def waiting_job(model, folder, **changes):
    """The first prompt's tool returns only once a file is there."""
    (folder / "env.py").write_text(WAITING)
    return stale_job(model, folder, env__cls=f"{folder}/env.py:Env", data__shuffle=False, **changes)


def own_loop(settings, body):
    config = megarl.load_config(overrides(settings))
    algorithm = megarl.Algorithm(config)
    with megarl.Run(config) as run:
        actor = megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)
        rollouts = megarl.open_rollouts(run, algorithm, actor)
        for step in run.steps(rollouts, actor=actor):
            with rollouts.collect(step) as rollout:
                experience = algorithm.observe(actor.prepare(rollout), actor, None)
                actor.learn(
                    experience.batch, algorithm.policy_objective(experience, algorithm.advantages(experience))
                )
                if body(step, rollouts) == "break":
                    break


def test_tools_go_on_while_the_trainer_works(models, tmp_path):
    def body(step, rollouts):
        if step == 1:
            assert "1" not in (tmp_path / "closed").read_text()
            (tmp_path / "training").touch()
            assert wait_for(lambda: (tmp_path / "closed").read_text().count("1") == 4, 20)

    own_loop(waiting_job(models["llama"], tmp_path, rollout__max_new_tokens=1, train__steps=3), body)
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=3)


@pytest.mark.parametrize("staleness_after", [2, 0])
def test_a_resume_plays_the_prompts_that_were_in_flight(models, tmp_path, staleness_after):
    def body(step, rollouts):
        (tmp_path / "training").touch()
        return "break"

    settings = waiting_job(models["llama"], tmp_path, train__steps=4, algorithm__importance="truncate")
    own_loop(settings, body)
    state = json.loads((tmp_path / "run/checkpoints/step_000001/state.json").read_text())["parts"]["rollouts"]
    assert 0 in state["in_flight"]
    assert len((tmp_path / "closed").read_text()) == 6 * 4  # every environment that was opened
    changed = {"rollout.max_staleness": staleness_after, "run.allow_changes": "[rollout.max_staleness]"}
    train_here(settings | changed, "stepwise")
    trained = [{row["group_id"] for row in rows} for rows in saved_rows(tmp_path / "run").values()]
    assert sorted(group for step in trained for group in step) == list(range(8))


def test_a_loop_that_takes_two_rollouts_in_a_step_is_told_the_key(models, tmp_path):
    def body(step, rollouts):
        with rollouts.collect(step):
            pass

    with pytest.raises(megarl.UserError, match=r"rollout\.max_staleness needs one rollout in each step"):
        own_loop(all_at_once(models["llama"], tmp_path), body)


def test_filtered_groups_are_replaced_and_counted_and_a_sampler_hears_of_each(models, tmp_path):
    changes = dict(rollout__filter_groups=True, data__sampler="unsolved", data__sampler_args="{score: 5}")
    settings = all_at_once(models["llama"], tmp_path, train__steps=4, **changes)
    (tmp_path / "reward.py").write_text(
        "def reward(response, row):\n"
        "    return 9 if int(row['answer']) % 2 else sum(map(ord, response)) / 999\n"
    )
    metrics = train_here(settings)
    dropped = sum(step["rollout/dropped/equal_scores"] for step in metrics)
    state = json.loads((tmp_path / "run/checkpoints/step_000004/state.json").read_text())["parts"]
    assert dropped > 4 and state["rollouts"] == {"next_prompt": 16 + dropped}
    assert state["data_sampler"]["picked"] == [] and len(state["data_sampler"]["samplers"][0]["solved"]) == 12


def test_a_run_whose_groups_are_all_dropped_stops_with_the_reasons(models, tmp_path):
    settings = all_at_once(models["llama"], tmp_path, rollout__filter_groups=True, rollout__max_refill=2)
    (tmp_path / "reward.py").write_text("def reward(response, row):\n    return 1\n")
    with pytest.raises(megarl.UserError, match=r"only 0 of 24 prompts .* 24 equal_scores"):
        train_here(settings)
