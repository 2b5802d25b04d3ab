import re

import pytest
import yaml

from megarl.cli.main import main
from tests.support.published import describe
from tests.support.running import ROOT, overrides, small_job, write_jsonl

REAL = sorted(
    [
        *(path for path in ROOT.glob("recipes/*/qwen*.yaml") if "screenshots" not in path.name),
        *ROOT.glob("recipes/*/glm*.yaml"),
        *ROOT.glob("recipes/*/gpt_oss*.yaml"),
        *ROOT.glob("recipes/*/gemma*.yaml"),
        *ROOT.glob("recipes/*/nemotron*.yaml"),
        *ROOT.glob("recipes/*/deepseek*.yaml"),
    ]
)


def maths(folder):
    rows = write_jsonl(folder / "maths.jsonl", [{"prompt": "6 x 7?", "answer": "42"}])
    return [f"data.train={rows}", f"data.eval={rows}"]


def test_it_shows_the_steps_a_prompt_the_lengths_and_the_rewards_and_writes_nothing(models, tmp_path, capsys):
    settings = small_job(
        models["llama"],
        tmp_path,
        reward__fn="exact_match",
        train__prompts_per_update=2,
        train__epochs=3,
        data__max_prompt_tokens=14,
    )
    write_jsonl(
        settings["data.train"], [{"prompt": "x" * (5 if n else 50), "answer": "7"} for n in range(16)]
    )
    assert main(["check", "grpo", "--gpus", "8", *overrides(settings)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    for expected in (
        "A step 4 16 6 The run 8 32 12",
        "warning: 4 replicas would sit idle",
        "Rows in data.train: 16; the run is 0.50 epochs",
        "in 10 tokens: | u:xxxxx</s>a:",
        "50% 10, 90% 10, 99% 55, 100% 55",
        "Skipped for being over 14 tokens: 1 of those",
        "reference answer: 1 on average; 16 of 16",
        "an empty reply: 0 on average",
        "16 rows with the prompt in 'prompt' and the reference answer in 'answer'",
        "answer '7': exact_match 1",
    ):
        assert expected in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("grpo", dict(train__step=1), "did you mean train.steps"),
        ("grpo", dict(parallel__tp=3), "these layouts work"),
        ("grpo", dict(algorithm__estimator="gae"), "needs the ppo recipe"),
        ("grpo", dict(data__max_prompt_tokens=2), "every prompt is too long"),
        ("grpo", dict(reward__fn="json:load"), "reward.fn"),
        ("stepwise", {}, "env.cls is required"),
    ],
)
def test_a_mistake_gives_status_2_and_its_cause(models, tmp_path, capsys, recipe, changes, message):
    assert main(["check", recipe, *overrides(small_job(models["llama"], tmp_path, **changes))]) == 2
    assert message in capsys.readouterr().err


def test_a_reward_that_cannot_tell_the_answer_from_silence_is_warned_about(models, tmp_path, capsys):
    assert main(["check", "ppo", *overrides(small_job(models["llama"], tmp_path, reward__fn="format"))]) == 0
    assert "no more than silence" in capsys.readouterr().out


def test_a_layout_that_does_not_fit_comes_with_one_that_does(tmp_path, capsys):
    model = describe("Qwen/Qwen3-8B", tmp_path / "model")
    command = [
        "check",
        "grpo",
        f"model.path={model}",
        "reward.fn=exact_match",
        *maths(tmp_path),
        "--gpu-memory=40",
    ]
    assert main([*command, "--gpus=8"]) == 1
    assert main([*command, "--gpus=8", *capsys.readouterr().out.splitlines()[-1].split()]) == 0
    assert main([*command, "--gpus=1"]) == 1
    assert "at any layout" in capsys.readouterr().out


LARGEST = ("deepseek_v3", "qwen3_235b_a22b")  # whose weight syncs take seconds to plan


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.slow] * (path.stem in LARGEST)) for path in REAL],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_the_recipes_for_real_hardware_pass(path, tmp_path, capsys):
    ((gpus, memory),) = re.findall(r"for (\d+) GPUs? of (\d+) GiB\. Not yet run on GPUs", path.read_text())
    model = describe(yaml.safe_load(path.read_text())["model"]["path"], tmp_path / "model")
    assert (
        main(
            [
                "check",
                path.parent.name,
                str(path),
                f"model.path={model}",
                *maths(tmp_path),
                "--gpus",
                gpus,
                "--gpu-memory",
                memory,
            ]
        )
        == 0
    )
    output = capsys.readouterr().out
    assert (
        "warning" not in output
        and f"4.0 for CUDA and NCCL, and {int(memory) / 20} for fragmentation" in output
    )


@pytest.mark.parametrize(
    ("name", "gpus", "parameters"),
    [
        ("Qwen3.5-0.8B", 1, "752,393,024"),
        ("Qwen3.5-27B", 16, "26,895,998,464"),
        ("gemma-3-1b-it", 1, "999,885,952"),
        ("GLM-4.7-Flash", 16, "29,943,390,976"),
        pytest.param("DeepSeek-V3", 512, "671,026,404,352", marks=pytest.mark.slow),
        pytest.param("Kimi-K2.5", 768, "1,026,408,209,408", marks=pytest.mark.slow),
        pytest.param("MiniMax-M2.5", 256, "228,689,748,992", marks=pytest.mark.slow),
        pytest.param("Nemotron-H-56B-Base-8K", 32, "56,324,350,464", marks=pytest.mark.slow),
        pytest.param("NVIDIA-Nemotron-3-Super-120B-A12B-FP8", 128, "120,668,687,360", marks=pytest.mark.slow),
        pytest.param("Kimi-K2-Instruct", 768, "1,026,408,209,408", marks=pytest.mark.slow),
    ],
)
def test_a_published_model_is_counted_and_given_a_layout_that_fits(tmp_path, capsys, name, gpus, parameters):
    model = describe(f"any/{name}", tmp_path / "model")
    command = [
        "check",
        "grpo",
        f"model.path={model}",
        "reward.fn=exact_match",
        *maths(tmp_path),
        f"--gpus={gpus}",
    ]
    status, output = main(command), capsys.readouterr().out
    assert f"Parameters that are trained: {parameters}\n" in output
    assert status == 0 or main([*command, *output.splitlines()[-1].split()]) == 0


def test_llama_70b_fits_on_one_node_only_with_its_optimizer_on_the_host(tmp_path):
    model = describe("meta-llama/Llama-3.1-70B", tmp_path / "model")
    command = ["check", "grpo", f"model.path={model}", "reward.fn=exact_match", *maths(tmp_path), "--gpus=8"]
    command += ["parallel.tp=8", "rollout.tp=8", "train.recompute=true"]
    assert [main([*command, f"train.optimizer_offload={on}"]) for on in (False, True)] == [1, 0]


def test_an_environment_whose_step_always_raises_is_refused(models, tmp_path, capsys):
    (tmp_path / "env.py").write_text("class Env:\n    reset = lambda *a: 'go'\n    step = lambda *a: 1 / 0\n")
    settings = [f"model.path={models['llama']}", f"env.cls={tmp_path}/env.py:Env", "rollout.max_new_tokens=8"]
    assert main(["check", "stepwise", *settings]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_without_gpus_it_checks_the_run_that_a_laptop_would_make(models, tmp_path, capsys):
    command = ["check", "grpo", "--gpus=0", *overrides(small_job(models["llama"], tmp_path))]
    assert (main(command), main([*command, "rollout.tp=2"])) == (0, 2)
    output = capsys.readouterr().out
    assert "in float32 on CPU" in output and "Estimated GiB in the fullest trainer process" in output


@pytest.mark.slow
def test_one_long_row_among_many_decides_whether_it_fits(tmp_path):
    model, rows = describe("Qwen/Qwen3-8B", tmp_path / "model"), [{"prompt": "q", "answer": "1"}] * 50_000
    command = ["check", "grpo", f"model.path={model}", "reward.fn=exact_match", "parallel.tp=2", "--gpus=8"]
    for more, status in (([], 0), ([{"prompt": "x" * 29_000, "answer": "1"}], 1)):
        assert main([*command, f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows + more)}"]) == status


def test_ranks_that_only_generate_are_counted_apart(models, tmp_path, capsys):
    settings = small_job(models["llama"], tmp_path, rollout__ranks=6, rollout__tp=2, parallel__tp=2)
    assert main(["check", "grpo", *overrides(settings)]) == 0
    output = capsys.readouterr().out
    assert "8 x 80 GiB: TP 2 x PP 1 x CP 1 x DP 1" in output and "3, at TP 2, on ranks of their own" in output
    straddling = settings | {"parallel.tp": 1, "rollout.ranks": 12, "rollout.tp": 4}
    assert main(["check", "grpo", "--gpus", "14", *overrides(straddling)]) == 2
    assert "unevenly over nodes" in capsys.readouterr().err


def check_recipe(recipe, name, folder, capsys, *settings):
    """With prompts near the recipes' limit. Returns the status and the output."""
    rows = write_jsonl(folder / "long.jsonl", [{"prompt": "x" * 1019, "answer": "42"}])
    keys = [
        f"model.path={describe(f'Qwen/{name}', folder / 'model')}",
        f"data.train={rows}",
        f"data.eval={rows}",
    ]
    status = main(["check", "grpo", str(ROOT / f"recipes/grpo/{recipe}.yaml"), *keys, *settings])
    return status, capsys.readouterr().out


def test_it_counts_a_sync_the_routes_the_supports_and_the_disk(tmp_path, capsys):
    more = ["--gpus=32", "train.replay_routing=true", "rollout.top_k=512"]
    status, output = check_recipe("qwen3_30b_a3b", "Qwen3-30B-A3B", tmp_path, capsys, *more)
    episodes, parameters = 256 * 8, 30_532_122_624
    assert status == 0
    assert f"routes take up to {episodes * 9216 * 48 * 8 * 2 / 2**30:.1f} GiB" in output
    assert f"supports take up to {episodes * 8192 * 512 * 4 / 2**30:.1f} GiB" in output
    assert f"A checkpoint takes {12 * parameters / 2**30:.1f} GiB" in output
    handed, seconds = map(
        float, re.findall(r"rank (.*) GiB, 1.00 of its .* is (.*) s on the wire", output)[0]
    )
    assert handed == pytest.approx(2 * parameters / 4 / 2**30, rel=0.01)
    assert handed * 2**30 / 300e9 < seconds < 2 * handed * 2**30 / 45e9


def test_it_says_what_lora_must_merge(tmp_path, capsys):
    _, output = check_recipe("qwen3_30b_a3b", "Qwen3-30B-A3B", tmp_path, capsys, "--gpus=32", "lora.rank=8")
    assert f"sends those merged: {48 * 128 * 3 * 768 * 2048:,} parameters" in output


def test_a_plan_that_fits_but_starves_its_replicas_is_not_sound_and_comes_with_one_that_is(tmp_path, capsys):
    def check(*more):
        settings = ["--gpus=32", "rollout.tp=2", "rollout.memory_fraction=0.5", *more]
        return check_recipe(
            "qwen3_30b_a3b", "Qwen3-30B-A3B", tmp_path, capsys, *settings, "rollout.group_size=16"
        )

    status, output = check()
    assert status == 1 and "should fit" not in output
    assert re.search(r"not sound: a replica has cache for only 2\d of its 256 episodes", output)
    assert check(*output.splitlines()[-1].split())[0] == 0


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", dict(rollout__ep=2), "rollout.ep needs a model with experts"),
        ("qwen3_moe", dict(rollout__ep=4), "rollout.ep=4 does not divide rollout.tp=2"),
        (
            "deepseek_v3",
            dict(rollout__tp=8, rollout__ep=8),
            "rollout.ep=8 does not divide the model's 12 experts",
        ),
        (
            "qwen3_moe",
            dict(rollout__tp=16, rollout__attention_dp=2),
            "/ rollout.attention_dp=2 does not divide",
        ),
        ("mixtral", dict(rollout__attention_dp=2), "no data-parallel attention for this model"),
        ("qwen3_moe", dict(rollout__quantization="fp8"), "a rank would have 32 of the experts' width of 64"),
        ("llama", dict(rollout__quantization="fp8", rollout__tp=1), "a hidden size that 128 divides"),
        ("llama", dict(rollout__quantization="fp8", rollout__tp=1, rollout__engine="local"), "has no FP8"),
        ("llama", dict(rollout__quantization="int4"), "one of none, fp8"),
        ("llama", dict(rollout__memory_fraction="70%"), "must be auto, or above 0 and at most 1"),
        ("llama", dict(rollout__memory_fraction=1.5), "must be auto, or above 0 and at most 1"),
    ],
)
def test_an_engine_that_cannot_be_built_is_refused_by_its_key(
    models, tmp_path, capsys, kind, changes, message
):
    settings = small_job(models[kind], tmp_path, **dict(rollout__tp=2) | changes)
    assert main(["check", "grpo", "--gpus=16", *overrides(settings)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([], "cannot work, as DeepEP needs parallel.ep above 1"),
        (["parallel.ep=3"], "parallel.ep x etp is 3, and DeepEP takes 2, 4, 8"),
        (["parallel.ep=2", "model.dtype=float32"], "needs model.dtype=bfloat16, not float32"),
    ],
)
def test_deepep_is_refused_where_the_keys_alone_rule_it_out(models, tmp_path, capsys, changes, message):
    settings = small_job(models["qwen3_moe"], tmp_path, parallel__dispatcher="deepep")
    assert main(["check", "grpo", *overrides(settings), *changes]) == 2
    assert message in capsys.readouterr().err
