"""Loops as new users write them, with the lines that they leave out or add."""

import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import megarl
from megarl.cli.main import main
from megarl.engines.local.engine import LocalEngine
from megarl.errors import RunError
from megarl.plugins import load_plugin
from tests.support import oracle
from tests.support.batches import make_batch
from tests.support.running import outcome, overrides, read_metrics, small_job, train_here

CROSS_ENTROPY = megarl.Objective([lambda tokens: -tokens.logprobs])


@pytest.fixture
def settings(models, tmp_path):
    return small_job(models["llama"], tmp_path)


@contextmanager
def opened(settings, *changes):
    config = megarl.load_config([*overrides(settings), *changes])
    algorithm = megarl.Algorithm(config)
    with megarl.Run(config) as run:
        actor = megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)
        rollouts = megarl.open_rollouts(run, algorithm, actor)

        def step(number):
            with rollouts.collect(number) as rollout:
                experience = algorithm.observe(actor.prepare(rollout, algorithm), actor, None)
                return actor.learn(
                    experience.batch, algorithm.policy_objective(experience, algorithm.advantages(experience))
                )

        yield SimpleNamespace(run=run, actor=actor, algorithm=algorithm, rollouts=rollouts, step=step)


def test_plain_cross_entropy_trains_through_learn_as_it_does_in_transformers(models, settings):
    rows, model = oracle.random_rows(0), oracle.load_model(models["llama"])
    adam = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.001, weight_decay=0)
    with opened(settings, "train.max_grad_norm=0", "train.micro_batch_tokens=40") as loop:
        batch = make_batch(rows, loop.run.mesh)
        for _ in range(2):
            expected = -torch.cat([oracle.token_scores(model, row, 1.0)[0] for row in rows]).mean()
            assert loop.actor.learn(batch, CROSS_ENTROPY)["actor/loss"] == pytest.approx(expected.item())
            adam.zero_grad()
            expected.backward()
            adam.step()
        loop.run.finish(loop.actor)
    found = oracle.read_tensors(settings["run.dir"] / "hf")
    assert oracle.worst_error(found, oracle.as_checkpoint(model, model.parameters())) < (1e-5, "")


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (megarl.Objective([]), "at least one term"),
        (megarl.Objective(CROSS_ENTROPY.terms, denominator="sum"), "must be token_mean"),
        (
            megarl.Objective(CROSS_ENTROPY.terms, {"bonus": torch.ones(3)}),
            "bonus must be a tensor with an entry",
        ),
        (megarl.Objective([lambda tokens: tokens.logprobs.mean()]), "one loss for each token"),
        (megarl.Objective([lambda tokens: tokens.turn_mean(tokens.logprobs)]), "whole_turns=True"),
        (megarl.Objective([lambda tokens: (tokens.logprobs, {"lr": 1})]), "logs itself"),
        (megarl.Objective([lambda tokens: (tokens.logprobs, {"n": 1})] * 2), "two terms .* named n"),
    ],
)
def test_an_objective_that_cannot_work_is_refused(settings, objective, message):
    with pytest.raises(megarl.UserError, match=message), opened(settings) as loop:
        loop.actor.learn(make_batch(oracle.random_rows(0), loop.run.mesh), objective)


def test_a_kl_term_without_a_reference_is_an_error(settings):
    with (
        pytest.raises(megarl.UserError, match=r"kl_coef=0\.05 needs a reference"),
        opened(settings, "algorithm.kl_coef=0.05") as loop,
    ):
        loop.step(1)


@pytest.mark.parametrize("prepares_again", [False, True])
def test_two_updates_on_one_rollout_are_two_epochs_and_raise_no_gap_warning(
    settings, tmp_path, capsys, prepares_again
):
    train_here(settings | {"run.dir": tmp_path / "epochs", "train.epochs": 2})
    with opened(settings) as loop:
        actor, algorithm = loop.actor, loop.algorithm
        for step in loop.run.steps(loop.rollouts, actor=actor):
            with loop.rollouts.collect(step) as rollout:
                for epoch in range(2):
                    if epoch == 0 or prepares_again:
                        experience = algorithm.observe(actor.prepare(rollout, algorithm), actor, None)
                    loop.run.log(
                        actor.learn(
                            experience.batch,
                            algorithm.policy_objective(experience, algorithm.advantages(experience)),
                        )
                    )
        loop.run.finish(actor)
    assert "warning" not in capsys.readouterr().out
    assert all(step["actor/clip_fraction"] > 0 for step in read_metrics(tmp_path / "run"))
    assert outcome(tmp_path / "run")[1] == outcome(tmp_path / "epochs")[1]


@pytest.mark.parametrize("breaks_before_the_work", [False, True])
def test_a_loop_that_breaks_keeps_its_last_step_and_can_be_resumed(
    settings, tmp_path, breaks_before_the_work
):
    settings |= {"train.steps": 4}
    with opened(settings) as loop:
        for step in loop.run.steps(loop.rollouts, actor=loop.actor):
            if step == 3:
                break
            loop.run.log(loop.step(step))
            if step == 2 and not breaks_before_the_work:
                break
        loop.run.finish(loop.actor)
    assert [step["step"] for step in read_metrics(tmp_path / "run")] == [1, 2]
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_000002"]
    train_here(settings)
    train_here(settings | {"run.dir": tmp_path / "whole"})
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_loop_that_breaks_before_a_step_has_its_last_one_evaluated(settings, tmp_path):
    with opened(settings, f"data.eval={settings['data.train']}", "eval.max_prompts=2") as loop:
        for step in loop.run.steps(loop.rollouts):
            if step == 2:
                break
            loop.step(step)
        loop.run.finish(loop.actor)
    assert [step["step"] for step in read_metrics(tmp_path / "run") if "eval/mean" in step] == [0, 1]


def test_a_stop_holds_for_a_second_loop_over_the_steps(settings, tmp_path):
    with opened(settings) as loop:
        (tmp_path / "run/stop").touch()
        assert [*loop.run.steps(loop.rollouts), *loop.run.steps(loop.rollouts)] == []


def test_a_second_batch_with_other_episodes_is_refused_as_their_old_policy_is_gone(settings):
    with opened(settings) as loop, loop.rollouts.collect(1) as rollout:
        loop.actor.learn(loop.actor.prepare(rollout), CROSS_ENTROPY)
        skipped = np.arange(16) == 3
        batch = loop.actor.prepare(rollout, SimpleNamespace(skippable=lambda index: skipped))
        with pytest.raises(megarl.UserError, match=r"Use one batch from actor\.prepare"):
            loop.actor.learn(batch, megarl.Objective(CROSS_ENTROPY.terms, skippable=skipped))


def test_a_loop_that_never_finishes_is_told_so_and_loses_nothing(settings, tmp_path, capsys):
    with opened(settings) as loop:
        for step in loop.run.steps(loop.rollouts):
            loop.step(step)
            break
    assert "did not call run.finish" in capsys.readouterr().out
    assert (tmp_path / "run/status").read_text() == "stopped\n" and len(read_metrics(tmp_path / "run")) == 1
    assert (tmp_path / "run/checkpoints/step_000001").is_dir()


def test_a_loop_that_names_no_part_still_has_its_actor_scheduled_and_saved(settings, tmp_path):
    settings |= {"train.warmup_steps": 4}
    for steps in (1, 2):
        with opened(settings, f"train.steps={steps}") as loop:
            for step in loop.run.steps(loop.rollouts):
                loop.run.log(loop.step(step))
            loop.run.finish(loop.actor)
    train_here(settings | {"run.dir": tmp_path / "recipe"})
    assert outcome(tmp_path / "run") == outcome(tmp_path / "recipe")


def test_the_gap_guard_holds_in_a_loop_that_logs_nothing(settings, monkeypatch):
    load = LocalEngine.load
    monkeypatch.setattr(LocalEngine, "load", lambda self, weights, version: version or load(self, weights, 0))
    with (
        pytest.raises(RunError, match="at step 2 the engine's logprobs differ"),
        opened(settings, "rollout.stop_on_gap=true") as loop,
    ):
        for step in (1, 2):
            loop.step(step)


@pytest.mark.parametrize("offload", [False, True])
def test_each_version_of_the_weights_is_sent_once_however_often_it_is_evaluated(
    settings, monkeypatch, offload
):
    sent, load = [], LocalEngine.load
    monkeypatch.setattr(LocalEngine, "load", lambda *arguments: sent.append(arguments[2]) or load(*arguments))
    changes = [
        f"data.eval={settings['data.train']}",
        "eval.every=1",
        "checkpoint.every=1",
        "eval.max_prompts=2",
    ]
    with opened(settings, *changes, f"rollout.offload={offload}") as loop:
        for step in loop.run.steps(loop.rollouts):
            loop.step(step)
        assert loop.rollouts.evaluate(2) == loop.rollouts.evaluate(2)
        loop.run.finish(loop.actor)
    assert sent == [0, 1, 2]


class Buffer(list):
    def state_dict(self):
        return {"items": list(self)} if self else {}

    def load_state_dict(self, state):
        self[:] = state.get("items", [])


def test_a_part_that_is_empty_at_the_start_and_at_a_save_still_resumes(settings):
    for steps in (1, 2, 3):
        buffer = Buffer()
        with opened(settings, f"train.steps={steps}") as loop:
            for step in loop.run.steps(loop.rollouts, buffer=buffer):
                loop.step(step)
                buffer += [step] if step > 1 else []
            loop.run.finish(loop.actor)
    assert buffer == [2, 3]


@pytest.mark.parametrize(
    ("part", "message"), [(object(), "needs state_dict"), (Buffer([torch.ones(1)]), "must be JSON")]
)
def test_a_part_that_cannot_be_saved_is_refused_before_the_first_step(settings, part, message):
    with pytest.raises(megarl.UserError, match=f"cannot save mine: it.* {message}"), opened(settings) as loop:
        next(loop.run.steps(loop.rollouts, mine=part))


def test_an_actor_saved_under_another_name_exports(settings, tmp_path):
    with opened(settings) as loop:
        for step in loop.run.steps(loop.rollouts, policy=loop.actor):
            loop.step(step)
        loop.run.finish(loop.actor)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(
        *map(oracle.read_tensors, (tmp_path / "out", tmp_path / "run/hf")), rtol=0, atol=0
    )


def test_the_actors_warm_up_begins_after_the_critics_also_across_a_resume(settings, capsys):
    settings |= {
        "algorithm.estimator": "gae",
        "critic.warmup_steps": 3,
        "train.warmup_steps": 4,
        "train.lr": 1e-3,
    }
    train_here(settings | {"train.steps": 3}, "ppo")
    assert "the actor will not learn" in capsys.readouterr().out
    train_here(settings | {"train.steps": 4}, "ppo")
    rates = [step.get("actor/lr") for step in train_here(settings | {"train.steps": 5}, "ppo")]
    assert rates == [None, None, None, 2.5e-4, 5e-4]


def test_a_file_runs_once_however_it_is_reached_and_from_however_many_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("shared_by_plugins", "not-importable"):
        source = "import time\nseen = []\ntime.sleep(0.2)\ndef f(): return seen\ndef g(): return seen\n"
        (tmp_path / f"{name}.py").write_text(source)
        with ThreadPoolExecutor(8) as threads:
            specs = [f"{tmp_path}/{name}.py:{function}" for function in "fg" * 4]
            lists = list(threads.map(lambda spec: load_plugin(spec, "reward.fn", {})(), specs))
        assert len(set(map(id, lists))) == 1
    import shared_by_plugins

    assert shared_by_plugins.f is load_plugin(f"{tmp_path}/shared_by_plugins.py:f", "reward.fn", {})


SEEING = """
import json, pathlib

def estimator(experience, config):
    seen = {name: scores.tolist() for name, scores in experience.function_rewards.items()}
    seen |= {"sources": experience.sources, "returns": experience.returns.tolist()}
    pathlib.Path(config.args["file"]).write_text(json.dumps(seen))
    return experience.centre()

def loss(tokens, config):
    return -tokens.advantages * tokens.logprobs, {"surprise": -tokens.logprobs, "scale": config.args["scale"]}
"""


@pytest.mark.parametrize("replays", [False, True])
def test_estimators_see_each_reward_and_the_source_and_losses_log_metrics(settings, tmp_path, replays):
    (tmp_path / "seeing.py").write_text(SEEING)
    settings |= {
        "algorithm.estimator": f"{tmp_path}/seeing.py:estimator",
        "algorithm.loss": f"{tmp_path}/seeing.py:loss",
        "algorithm.args": f"{{file: {tmp_path}/seen.json, scale: 3}}",
        "reward.fn": f"[{settings['reward.fn']},overlong]",
        "reward.weights": "[2,0.5]",
        "rollout.save": True,
    }
    metrics = train_here(settings)[-1]
    if replays:
        (tmp_path / "seen.json").unlink()
        metrics = train_here(
            settings | {"run.dir": tmp_path / "2", "rollout.replay": tmp_path / "run/rollouts"}
        )[-1]
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["sources"] == ["prompts"] * 16 and min(seen["overlong"]) == -1
    summed = [
        2 * own + 0.5 * overlong for own, overlong in zip(seen["reward"], seen["overlong"], strict=True)
    ]
    assert seen["returns"] == pytest.approx(summed)
    assert metrics["actor/scale"] == 3 and 1 < metrics["actor/surprise"] < 6


SCRIPT = """
import megarl

def train(config):
    with megarl.Run(config):
        raise SystemExit("it trained")

if __name__ == "__main__":
    megarl.launch(train, ["rollout.prompts_per_step=5"])
"""


def test_check_takes_a_script_with_its_defaults_and_does_not_train(settings, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    del settings["rollout.prompts_per_step"]
    (tmp_path / "loop.py").write_text(SCRIPT)
    assert main(["check", str(tmp_path / "loop.py"), *overrides(settings)]) == 0
    assert "A step 5 20" in " ".join(capsys.readouterr().out.split()) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("program", "text", "message"),
    [
        (
            "gpro",
            None,
            "neither a recipe (agent, distill, dpo, grpo, ppo, reward_model, sft, stepwise) nor a script",
        ),
        ("absent.py", None, "no such script"),
        ("idle.py", "import megarl", "ended without making a megarl.Run"),
        ("broken.py", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_check_names_what_is_wrong_with_a_program(tmp_path, capsys, monkeypatch, program, text, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    if text:
        (tmp_path / program).write_text(text)
    assert main(["check", program]) == 2
    assert message in capsys.readouterr().err


def test_a_parts_state_comes_back_with_the_types_that_it_had(settings):
    state, restored = {"seen": {3: (1, "a"), (0, 1): None, "4": [2]}}, []
    part = SimpleNamespace(state_dict=lambda: state, load_state_dict=restored.append)
    for steps in (1, 2):
        with opened(settings, f"train.steps={steps}") as loop:
            for step in loop.run.steps(loop.rollouts, part=part):
                loop.step(step)
    assert restored == [state]


def test_a_finished_run_keeps_no_process_groups_alive(models, tmp_path):
    threads = []
    for name in "abc":
        train_here(small_job(models["llama"], tmp_path / name, train__steps=1))
        gc.collect()
        threads.append(sum("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm")))
    assert threads[2] <= threads[1]
