"""Runs with LoRA: the engines, what they write, and resuming."""

import json
import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import megarl
from megarl.cli.main import main
from megarl.resharding.transfer import ShardedWeights
from tests.support import oracle
from tests.support.adapters import EXPERTS, logits_of, make_adapter
from tests.support.forking import run_ranks
from tests.support.running import FORKED_SGLANG, outcome, overrides, read_metrics, small_job, train_here
from tests.support.stale import assert_like_transformers, rollout_files, stale_job
from tests.support.tiny import make_model, with_vision

slow = pytest.mark.slow
SGLANG = dict(rollout__engine="sglang", rollout__verify_every=3)


def lora_job(model, folder, **changes):
    settings = dict(lora__rank=4, train__steps=3, rollout__stop_on_gap=True, rollout__max_logprob_gap=1e-4)
    return small_job(model, folder, **settings | changes)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", dict(lora__targets="[v_proj,mlp.up_proj]", rollout__offload=True)),
        ("mixtral", {}),
        *(pytest.param(kind, {}, marks=slow) for kind in ("qwen3_5_moe", "deepseek_v3", "gemma3")),
        *(
            pytest.param(kind, {}, marks=slow)
            for kind in (
                "qwen3_next",
                "minimax_m2",
                "nemotron_h",
                "nemotron_latent",
                "gpt_oss",
                "gemma4_moe",
                "gemma4_e",
            )
        ),
    ],
)
def test_peft_loads_our_adapter_and_the_merged_model_and_the_export_agree_with_it(
    models, tmp_path, kind, changes
):
    train_here(lora_job(models[kind], tmp_path, **changes))
    merged = logits_of(oracle.load_model(tmp_path / "run/hf"))
    assert (merged - logits_of(oracle.load_model(models[kind]))).abs().max() > 0.05
    adapted = oracle.load_model(models[kind], tmp_path / "run/adapter")
    torch.testing.assert_close(logits_of(adapted), merged, rtol=0, atol=1e-5)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    for ours, exported in (("run/hf", "out"), ("run/adapter", "out/adapter")):
        pair = (oracle.read_tensors(tmp_path / folder) for folder in (ours, exported))
        torch.testing.assert_close(*pair, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "ranks", "changes", "options"),
    [
        ("llama", 1, SGLANG, {}),
        pytest.param("qwen3_moe", 2, dict(rollout__ranks=1), {}, marks=slow),
        pytest.param(
            "qwen2",
            2,
            dict(rollout__tp=2, rollout__offload=True, **SGLANG),
            dict(target_modules=["k_proj", "down_proj"], lora_alpha=20),
            marks=slow,
        ),
        pytest.param("qwen3_moe", 3, dict(rollout__ranks=1, parallel__ep=2, **SGLANG), {}, marks=slow),
        pytest.param("qwen3_5_moe", 1, SGLANG, dict(target_parameters=EXPERTS), marks=slow),
        pytest.param("qwen3_5", 1, SGLANG, {}, marks=slow),
        pytest.param("gemma3", 1, SGLANG, {}, marks=slow),
        pytest.param("glm4_moe", 1, SGLANG, {}, marks=slow),
        pytest.param("deepseek_v3", 1, SGLANG, {}, marks=slow),
    ],
)
def test_the_engine_follows_large_updates_with_staleness(models, tmp_path, kind, ranks, changes, options):
    start = make_adapter(models[kind], tmp_path / "start", **options)
    settings = stale_job(models[kind], tmp_path, lora__path=start, **changes)
    result = run_ranks(ranks, "megarl.recipes.stepwise", *overrides(settings), env=os.environ | FORKED_SGLANG)
    assert ("sends those merged" in result.stdout) == (kind not in ("llama", "qwen2", "gemma3"))
    assert "lays out" not in result.stdout
    assert_like_transformers(models[kind], tmp_path / "run", adapter=start)


def test_only_the_adapter_is_synced_and_saved_and_the_reference_takes_no_memory(
    models, tmp_path, monkeypatch
):
    streamed, stream = [], ShardedWeights.stream

    def counting(weights, target, into):
        streamed.append(sum(shard.size for shard in target.shards(0)))
        return stream(weights, target, into)

    monkeypatch.setattr(ShardedWeights, "stream", counting)
    config = megarl.load_config(overrides(lora_job(models["llama"], tmp_path, algorithm__kl_coef=0.1)))
    algorithm = megarl.Algorithm(config)
    with megarl.Run(config) as run:
        actor = megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)
        reference = megarl.Policy(run.source, run.config.model, run.mesh)
        rollouts, size = megarl.open_rollouts(run, algorithm, actor, reference), run.source.adapter.size
        for step in run.steps(rollouts, actor=actor):
            streamed.clear()
            with rollouts.collect(step) as rollout:
                experience = algorithm.observe(actor.prepare(rollout), actor, reference)
                metrics = actor.learn(
                    experience.batch, algorithm.policy_objective(experience, algorithm.advantages(experience))
                )
            assert (metrics["actor/kl"] > 1e-9) == (step > 1) and (step == 1 or sum(streamed) == size)
        assert reference.stages is actor.stages and not reference.memories
        assert actor.optimizer.gradient_memory.resident_bytes < 1.1 * 4 * size
    saved = torch.distributed.checkpoint.FileSystemReader(tmp_path / "run/checkpoints/step_000003/tensors")
    assert sum(each.size.numel() for each in saved.read_metadata().state_dict_metadata.values()) == 3 * size


@pytest.mark.parametrize("recipe", ["grpo", pytest.param("ppo", marks=slow)])
def test_a_run_resumes_to_the_bit(models, tmp_path, recipe):
    changes = dict(algorithm__kl_coef=0.1, algorithm__estimator={"grpo": "grpo", "ppo": "gae"}[recipe])
    whole, split = (lora_job(models["qwen3_moe"], tmp_path / name, **changes) for name in ("whole", "split"))
    for settings in (whole, split | {"train.steps": 1}, split):
        train_here(settings, recipe)
    assert outcome(whole["run.dir"]) == outcome(split["run.dir"]) and (split["run.dir"] / "adapter").is_dir()


@pytest.mark.slow
def test_the_start_and_a_resume_do_not_depend_on_the_layout(models, tmp_path):
    rows = [oracle.random_rows(seed) for seed in (0, 1)]
    oracle.write_rollouts(tmp_path / "rollouts", *rows)
    common = dict(rollout__replay=tmp_path / "rollouts", train__steps=2)
    alone, spread = (lora_job(models["qwen3_moe"], tmp_path / name, **common) for name in ("alone", "spread"))
    train_here(alone)
    first = spread | {"train.steps": 1, "parallel.tp": 2, "parallel.ep": 2}
    run_ranks(4, "megarl.recipes.grpo", *overrides(first))
    train_here(spread)
    adapters = [oracle.read_tensors(each["run.dir"] / "adapter") for each in (spread, alone)]
    assert oracle.worst_error(*adapters) < (1e-5, "")


def test_a_changed_base_is_refused_and_a_moved_one_is_found(tmp_path, capsys):
    settings = lora_job(make_model(tmp_path / "base", "llama"), tmp_path, train__steps=1)
    train_here(settings)
    shutil.move(tmp_path / "base", tmp_path / "moved")
    make_model(tmp_path / "base", "llama", seed=1)
    with pytest.raises(megarl.UserError, match=r"the weights in model\.path"):
        train_here(settings | {"train.steps": 2})
    command = ["export", str(tmp_path / "run"), str(tmp_path / "out")]
    assert main(command) == 2 and "does not hold the weights" in capsys.readouterr().err
    assert main([*command, "--base", str(tmp_path / "moved")]) == 0


def test_a_changed_starting_adapter_is_refused_and_a_moved_one_is_not(models, tmp_path):
    settings = small_job(models["llama"], tmp_path, lora__path=make_adapter(models["llama"], tmp_path / "a"))
    train_here(settings | {"train.steps": 1})
    shutil.move(tmp_path / "a", tmp_path / "moved")
    make_adapter(models["llama"], tmp_path / "a", lora_alpha=50)
    with pytest.raises(megarl.UserError, match=r"the adapter in lora\.path"):
        train_here(settings)
    assert len(train_here(settings | {"lora.path": tmp_path / "moved"})) == 2


@pytest.mark.slow
def test_a_new_adapter_with_the_base_as_its_reference_trains_as_in_peft(models, tmp_path):
    train_here(lora_job(models["qwen3"], tmp_path / "start", train__lr=0, train__steps=1))
    train_here(lora_job(models["qwen3"], tmp_path, algorithm__kl_coef=0.5, rollout__save=True))
    options = dict(kl=0.5, adapter=tmp_path / "start/run/adapter")
    trace = oracle.train(models["qwen3"], rollout_files(tmp_path / "run"), 0.8, 0.01, 0.001, **options)
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "run/adapter"), trace.weights) < (1e-5, "")


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_the_adapter_of_a_model_that_sees_images_loads_both_ways(models, tmp_path, kind):
    base = with_vision(models[kind], tmp_path / "base", kind)
    train_here(lora_job(base, tmp_path))
    load = transformers.AutoModelForImageTextToText.from_pretrained
    adapted, merged = (
        peft.PeftModel.from_pretrained(load(base), tmp_path / "run/adapter"),
        load(tmp_path / "run/hf"),
    )
    torch.testing.assert_close(logits_of(adapted), logits_of(merged), rtol=0, atol=1e-5)
    assert (logits_of(merged) - logits_of(load(base))).abs().max() > 0.05
    train_here(small_job(base, tmp_path / "again", lora__path=tmp_path / "run/adapter", train__lr=0))
    torch.testing.assert_close(
        *(oracle.read_tensors(tmp_path / each / "hf") for each in ("run", "again/run"))
    )


def test_experts_adapters_from_before_transformers_5_load(models, tmp_path):
    weights, stored = oracle.read_tensors(models["qwen3_moe"]), {}
    for name in (name for name in weights if ".experts." in name):
        a, b = torch.randn(2, weights[name].shape[1]), torch.randn(len(weights[name]), 2) / 50
        stored |= {
            f"base_model.model.{name[:-6]}lora_{side}.weight": each for side, each in (("A", a), ("B", b))
        }
        weights[name] = weights[name] + 3 * b @ a
    save_file(stored, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 6}))
    train_here(small_job(models["qwen3_moe"], tmp_path, lora__path=tmp_path, train__lr=0, train__steps=1))
    torch.testing.assert_close(oracle.read_tensors(tmp_path / "run/hf"), weights)


def test_a_small_update_in_bf16_is_whole_in_every_merged_model(models, tmp_path):
    changes = dict(model__dtype="bfloat16", rollout__max_logprob_gap=0.1, train__optimizer_offload=True)
    train_here(lora_job(models["llama"], tmp_path, train__lr=1e-5, checkpoint__best="actor/loss", **changes))
    assert all(step["actor/grad_norm"] > 0 for step in read_metrics(tmp_path / "run"))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    base = {name: each.bfloat16().float() for name, each in oracle.read_tensors(models["llama"]).items()}
    for merged, adapter in {
        "run/hf": "run/adapter",
        "run/best": "run/best-adapter",
        "out": "out/adapter",
    }.items():
        weights, factors = (oracle.read_tensors(tmp_path / each) for each in (merged, adapter))
        name = "model.layers.0.mlp.down_proj"
        a, b = (factors[f"base_model.model.{name}.lora_{side}.weight"].float() for side in "AB")
        update, found = 32 / 4 * b @ a, weights[f"{name}.weight"].float() - base[f"{name}.weight"]
        assert (found - update).norm() < 0.02 * update.norm()
        assert json.loads((tmp_path / merged / "config.json").read_text())["dtype"] == "float32"
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "small"), "--dtype", "bfloat16"]) == 0
    assert {each.dtype for each in oracle.read_tensors(tmp_path / "small").values()} == {torch.bfloat16}


def test_an_adapter_whose_factors_are_both_zero_is_refused(models, tmp_path):
    start = make_adapter(models["llama"], tmp_path / "start")
    zeros = {name: torch.zeros_like(each) for name, each in oracle.read_tensors(start).items()}
    save_file(zeros, start / "adapter_model.safetensors")
    with pytest.raises(megarl.UserError, match=r"both factors of .* are zero"):
        train_here(small_job(models["llama"], tmp_path, lora__path=start))


@slow
def test_sglang_follows_an_adapter_at_an_awkward_width(tmp_path):
    model = make_model(tmp_path / "model", "llama", intermediate_size=48)
    settings = lora_job(model, tmp_path, rollout__max_restarts=0, **SGLANG)
    run_ranks(1, "megarl.recipes.grpo", *overrides(settings), env=os.environ | FORKED_SGLANG)
    assert [step["rollout/logprob_gap"] < 1e-4 for step in read_metrics(tmp_path / "run")] == [True] * 3


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (dict(lora__rank=4), {}, r"lora\.rank differs"),
        (dict(lora__alpha=32), {}, r"lora\.alpha differs"),
        (dict(lora__targets="q_proj"), {}, r"lora\.targets differs"),
        ({}, dict(lora_alpha=0), "lora_alpha=0, the adapter could learn nothing"),
        ({}, dict(target_modules=["q_proj"]), "which PEFT would ignore"),
        (dict(lora__path="null", lora__rank=10**9), {}, "is too high for this model"),
        ({}, dict(use_dora=True), "use_dora=True, which megarl does not implement"),
        ({}, dict(modules_to_save=["lm_head"]), "modules_to_save"),
        ({}, dict(init_lora_weights="pissa"), "pissa"),
        ({}, dict(alpha_pattern={"o_proj": 9}), "o_proj has a rank or alpha of its own"),
        (
            dict(lora__path="null", lora__rank=4, lora__targets="query"),
            {},
            "no module is named query; there are",
        ),
        (dict(lora__path="null", lora__targets="q_proj"), {}, r"do nothing without lora\.rank"),
        (dict(lora__path="/nowhere"), {}, "no such folder"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused(models, tmp_path, changes, options, message):
    start = make_adapter(models["llama"], tmp_path / "start")
    described = start / "adapter_config.json"
    described.write_text(json.dumps(json.loads(described.read_text()) | options))
    with pytest.raises(megarl.UserError, match=message):
        train_here(small_job(models["llama"], tmp_path, **dict(lora__path=start) | changes))


def test_another_models_adapter_is_refused(models, tmp_path):
    start = make_adapter(models["llama"], tmp_path / "start")
    with pytest.raises(megarl.UserError, match=r"fits no linear layer of model\.path"):
        train_here(small_job(models["qwen2"], tmp_path, lora__path=start))


def test_check_knows_the_footprint_and_warns_of_a_full_fine_tunings_rate(tmp_path, capsys):
    from tests.support.published import describe

    settings = small_job(
        describe("Qwen/Qwen3-8B", tmp_path / "model"), tmp_path, algorithm__kl_coef=0.1, train__lr=1e-6
    )
    command = ["check", "grpo", "--gpus", "1", *overrides(settings)]
    assert main(command) != 0
    assert main([*command, "lora.rank=16"]) == 0
    output = capsys.readouterr().out
    assert "Parameters that are trained: 43,646,976" in output and "train.lr=1e-06 suits full" in output
