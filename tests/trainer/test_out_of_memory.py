"""The trial of the worst micro-batch, and runs that end for lack of memory and are started again."""

import json
import random
from itertools import count

import numpy as np
import pytest
import torch

import megarl
from megarl.errors import OutOfMemory
from megarl.trainer.steps import worst_lengths
from megarl.workers.adam import DeviceAdamW
from megarl.workers.optimizer import Optimizer
from megarl.workers.trial import try_worst_micro_batch
from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.processes import left_in_shared_memory, shared_memory, started
from tests.support.running import (
    outcome,
    overrides,
    read_metrics,
    small_job,
    torchrun,
    train_here,
    write_jsonl,
)
from tests.support.short_of_memory import Fault
from tests.test_devices import Devices

MODULE = "tests.support.short_of_memory"


def recorded(settings):
    return json.loads((settings["run.dir"] / "token_budget.json").read_text())["micro_batch_tokens"]


def error_between(*runs):
    return oracle.worst_error(*(oracle.read_tensors(each["run.dir"] / "hf") for each in runs))


@pytest.fixture(scope="module")
def undisturbed(models, tmp_path_factory):
    settings = small_job(models["llama"], tmp_path_factory.mktemp("whole"), train__steps=3)
    train_here(settings := settings | {"train.micro_batch_tokens": 64})
    return settings


@pytest.fixture
def job(undisturbed, tmp_path):
    return undisturbed | {"run.dir": tmp_path / "run"}


@pytest.mark.parametrize(
    ("recipe", "kind", "changes"),
    [
        ("ppo", "llama", {"algorithm.estimator": "gae", "train.overlap_grad_reduce": True}),
        pytest.param(
            "grpo", "qwen3_moe", {"lora.rank": 4, "train.replay_routing": True}, marks=pytest.mark.slow
        ),
        pytest.param(
            "grpo", "qwen3_5", {"model.dtype": "bfloat16", "checkpoint.every": 0}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_with_the_trial_equals_one_without_to_the_bit(models, tmp_path, recipe, kind, changes):
    changes = changes | {"train.micro_batch_tokens": 60}
    plain, tried = (small_job(models[kind], tmp_path / name) | changes for name in ("plain", "tried"))
    train_here(plain, recipe)
    with Fault(trial=True) as fault:
        train_here(tried, recipe)
    learners = 1 + (recipe == "ppo")
    assert fault.seen[:learners] == [(60, True)] * learners
    assert outcome(tried["run.dir"]) == outcome(plain["run.dir"])


def test_the_trial_changes_no_weight_moment_or_random_state(job):
    def state():
        tensors = [
            *actor.parameters.values(),
            *(t for _, _, own in actor.optimizer.owned() for t in own.values()),
        ]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return (
            torch.cat([each.detach().flatten() for each in tensors]).tolist(),
            generators,
            actor.state_dict(),
        )

    with megarl.Run(megarl.load_config(overrides(job))) as run:
        actor = megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)
        before = state()
        assert try_worst_micro_batch(actor, [actor], longest=100, most=None) == 100
        assert try_worst_micro_batch(actor, [actor], longest=10, most=30) == 30
        assert state() == before and actor.revision == 0


def test_a_trial_that_runs_out_finds_a_budget_before_the_first_rollout(undisturbed, job):
    with Fault(over=20, trial=True, backward=True) as fault:
        train_here(job | {"train.steps": 1, "rollout.max_new_tokens": 4})
    assert [tokens for tokens, _ in fault.seen if tokens > 20] == [64, 32] and recorded(job) == 16


def test_a_trial_of_a_sample_that_cannot_fit_ends_the_run_before_the_first_rollout(job):
    message = r"(?s)trial of the worst micro-batch, on a single sample of 89 tokens.*rollout.max_new_tokens"
    with Fault(over=80, trial=True), pytest.raises(OutOfMemory, match=message):
        train_here(job | {"rollout.max_new_tokens": 60, "data.max_prompt_tokens": 30})
    assert not list(job["run.dir"].glob("trajectories/*")) and not list(job["run.dir"].glob("token_budget*"))


def test_the_trial_covers_the_longest_prompt_that_is_not_skipped(job, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "x" * length} for length in (3, 95, 400, 7)])
    with Fault(over=80, trial=True), pytest.raises(OutOfMemory, match="a single sample of 103 tokens"):
        train_here(job | {"data.train": rows, "rollout.max_new_tokens": 4})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["rollout.max_context=4096"], (129, 8 * 4096)),
        (["rollout.max_context=4096", "data.max_prompt_tokens=50"], (149, 8 * 150)),
        (["rollout.max_context=4096", "env.cls=e"], (100, None)),
        (["rollout.max_context=1000", "env.cls=e"], (999, None)),
    ],
)
def test_only_the_prompts_and_the_limits_that_the_user_has_set_lengthen_the_trial(settings, expected):
    common = ["model.path=m", "data.train=t", "reward.fn=r", "rollout.max_new_tokens=100"]
    config = megarl.load_config([*common, "rollout.prompts_per_step=2", "rollout.group_size=4", *settings])
    assert worst_lengths(config, positions=4096, longest_prompt=30) == expected


def test_a_sample_that_cannot_fit_ends_the_run_with_its_finished_steps_saved(undisturbed, job, capsys):
    message = r"(?s)a single sample.*would not help.*rollout.max_new_tokens.*train.recompute"
    with Fault(over=3, from_step=3), pytest.raises(OutOfMemory, match=message):
        train_here(job)
    assert "a restart resumes after step 2" in capsys.readouterr().out
    train_here(job)
    assert outcome(job["run.dir"]) == outcome(undisturbed["run.dir"])


def test_weights_that_the_failing_step_has_changed_are_not_saved_as_the_step_before(job, monkeypatch, capsys):
    fault, step = Fault(), Optimizer.step

    def stepping(optimizer):
        fault.over = 3 if fault.step == 2 else None
        return step(optimizer)

    monkeypatch.setattr(Optimizer, "step", stepping)
    with fault, pytest.raises(OutOfMemory):
        train_here(job | {"train.epochs": 2})
    assert not list(job["run.dir"].glob("checkpoints/*")) and "starts over" in capsys.readouterr().out


@pytest.mark.parametrize(("stepping", "saved"), [(Optimizer, ["step_000001"]), (DeviceAdamW, [])])
def test_running_out_in_the_optimizer_names_the_place_and_saves_only_weights_that_are_intact(
    job, monkeypatch, stepping, saved
):
    step, calls = stepping.step, count(1)

    def second_fails(optimizer):
        if next(calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(optimizer)

    monkeypatch.setattr(stepping, "step", second_fails)
    with pytest.raises(OutOfMemory, match=r"(?s)outside any micro-batch, in second_fails.*optimizer_offload"):
        train_here(job)
    assert [path.name for path in job["run.dir"].glob("checkpoints/*")] == saved


def test_a_recorded_budget_holds_until_the_user_changes_a_setting_that_it_depends_on(job, capsys):
    def largest(**changes):
        with Fault() as fault:
            train_here(job | {key.replace("__", "."): value for key, value in changes.items()})
        return max(tokens for tokens, _ in fault.seen)

    with Fault(over=32):
        train_here(job | {"train.steps": 1})
    assert largest(train__steps=2) <= 32 and recorded(job) <= 32
    assert "has run out of memory before" in capsys.readouterr().out
    assert largest(train__steps=3, train__micro_batch_tokens=200) > 64
    assert "As train.micro_batch_tokens has changed" in capsys.readouterr().out
    assert not (job["run.dir"] / "token_budget.json").exists()
    (job["run.dir"] / "token_budget.json").write_text("[1")
    assert largest(train__steps=4) > 34 and "cannot be read" in capsys.readouterr().out


@pytest.mark.layout
@pytest.mark.parametrize(
    ("ranks", "kind", "changes", "fault"),
    [
        (2, "llama", {"parallel.tp": 2}, dict(rank=1, backward=True)),
        (2, "llama", {"parallel.pp": 2}, dict(rank=0)),
        (2, "llama", {"parallel.cp": 2, "checkpoint.every": 2}, dict(rank=1)),
        (2, "qwen3_moe", {"parallel.ep": 2}, dict(rank=1)),
        (3, "llama", {"parallel.tp": 2, "rollout.ranks": 1}, dict(rank=1)),
    ],
)
@pytest.mark.slow
def test_where_ranks_wait_inside_the_pass_all_end_with_one_message_and_the_same_command_goes_on(
    models, tmp_path, ranks, kind, changes, fault
):
    common = {"train.steps": 3, "train.micro_batch_tokens": 64}
    whole, job = (small_job(models[kind], tmp_path / name) | common | changes for name in ("whole", "job"))
    run_ranks(ranks, MODULE, "grpo", '{"trial": true}', *overrides(whole))
    command = [MODULE, "grpo", json.dumps(fault | dict(over=34, from_step=3)), *overrides(job)]
    ended = run_ranks(ranks, *command, status=1, seconds=120)
    (setting,) = (f"{key}=2" for key in changes if key.startswith("parallel"))
    assert ended.stderr.count("error:") == 1 and "Traceback" not in ended.stderr
    for words in (
        f"rank {fault['rank']} ran out",
        setting,
        "train.micro_batch_tokens",
        f"of {recorded(job)} tokens",
    ):
        assert words in ended.stderr
    assert "Resuming after step 2" in run_ranks(ranks, *command).stdout
    assert [step["step"] for step in read_metrics(job["run.dir"])] == [1, 2, 3]
    assert error_between(job, whole) < (1e-5, "")


@pytest.mark.slow
def test_a_sample_that_cannot_fit_on_one_of_two_dp_ranks_ends_both(job):
    ended = run_ranks(2, MODULE, "grpo", '{"over": 3, "from_step": 2, "rank": 1}', *overrides(job), status=1)
    assert ended.stderr.count("error:") == ended.stderr.count("a single sample") == 1
    assert (job["run.dir"] / "checkpoints/step_000001").is_dir()


@pytest.mark.slow
def test_torchrun_restarts_with_smaller_budgets_until_the_trial_passes(job, tmp_path):
    before, fault = shared_memory(), json.dumps(dict(over=34, rank=1, trial=True))
    command = [
        *torchrun(2),
        "--max-restarts=1",
        "-m",
        MODULE,
        "grpo",
        fault,
        *overrides(job),
        "parallel.pp=2",
    ]
    with started(command, tmp_path) as running:
        running.ends(0)
    assert running.output.count("ran out of memory") == 1 and "was killed" not in running.output
    assert (
        recorded(job) <= 32 and len(read_metrics(job["run.dir"])) == 3 and not left_in_shared_memory(before)
    )


def test_the_trial_and_the_repacking_keep_host_and_device_tensors_apart(models, tmp_path):
    changes = dict(train__steps=1, train__replay_routing=True, rollout__top_k=20, rollout__max_new_tokens=4)
    settings = small_job(models["mixed_moe"], tmp_path, train__micro_batch_tokens=64, **changes)
    with Devices() as devices, Fault((1,), trial=True) as fault:
        train_here(settings)
    assert fault.raised == 1 and recorded(settings) <= 32 and not devices.faults


@pytest.mark.slow
@pytest.mark.layout
def test_the_trial_fills_an_interleaved_pipeline(models, tmp_path):
    changes = dict(parallel__pp=2, parallel__vpp=2, parallel__ep=2, train__micro_batch_tokens=60)
    plain, tried = (small_job(models["qwen3_moe"], tmp_path / name, **changes) for name in ("plain", "tried"))
    run_ranks(4, MODULE, "grpo", "{}", *overrides(plain))
    assert "of 60 tokens fits" in run_ranks(4, MODULE, "grpo", '{"trial": true}', *overrides(tried)).stdout
    assert outcome(tried["run.dir"]) == outcome(plain["run.dir"])
