"""Whole runs on data and rewards as users bring them."""

import csv
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from megarl import UserError, load_config
from megarl.cli.main import main
from tests.support.forking import run_ranks
from tests.support.running import (
    GSM8K,
    ROOT,
    outcome,
    overrides,
    read_metrics,
    run,
    small_job,
    train_here,
    write_jsonl,
)
from tests.support.tiny import make_tokenizer


@pytest.mark.usefixtures("short_backoff")
def test_a_reward_that_hangs_crashes_and_raises_leaves_only_whole_groups_to_train_on(models, tmp_path):
    faults = [None, "loop", "crash", None, "raise", "nan", None, None]
    settings = small_job(
        models["llama"],
        tmp_path,
        reward__fn=f"{ROOT}/tests/support/rewards.py:unreliable",
        reward__timeout=1,
        rollout__group_size=8,
        rollout__save=True,
        data__shuffle=False,
        train__steps=1,
    )
    write_jsonl(
        settings["data.train"], [{"prompt": f"q{n}", "fault": fault} for n, fault in enumerate(faults)]
    )
    (metrics,) = train_here(settings)
    assert all(metrics[f"rollout/dropped/{reason}"] for reason in ("timeout", "reward_error", "unscorable"))
    assert metrics["rollout/dropped/incomplete_group"] == 4
    groups = pq.read_table(tmp_path / "run/rollouts/step_000001.parquet")["group_id"].to_pylist()
    assert groups == [0] * 8 + [3] * 8 + [6] * 8 + [7] * 8
    with (tmp_path / "run/trajectories/train_000001.csv").open(newline="", encoding="utf-8-sig") as file:
        rewards = [row["reward"] for row in csv.DictReader(file)]
    scored = [float(reward) for reward in rewards if reward]
    assert len(rewards) == 64 > len(scored) > 32
    assert metrics["reward/mean"] == pytest.approx(sum(scored) / len(scored))


@pytest.mark.usefixtures("short_backoff")
def test_a_reward_that_always_fails_ends_the_run_before_its_first_step(models, tmp_path):
    settings = small_job(models["llama"], tmp_path)
    (tmp_path / "reward.py").write_text("def reward(response, row):\n    return row['gold']\n")
    with pytest.raises(UserError, match=r"(?s)reward\.py\", line 2.*KeyError: 'gold'"):
        train_here(settings)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_trl_reward_that_sits_out_only_part_of_a_group_does_not_count_as_zero(models, tmp_path):
    settings = small_job(
        models["llama"], tmp_path, rollout__group_size=8, rollout__max_refill=1, data__shuffle=False
    )
    (tmp_path / "trl.py").write_text(
        "def never(completions, **_):\n    return [None] * len(completions)\n"
        "def sometimes(completions, **_):\n"
        "    return [1.0 if sum(map(ord, c)) % 2 else None for c in completions]\n"
    )
    metrics = train_here(settings | {"reward.fn": f"[{settings['reward.fn']},{tmp_path}/trl.py:never]"})
    assert metrics[0]["reward/reward"] == metrics[0]["reward/mean"]
    settings["run.dir"] = tmp_path / "other"
    with pytest.raises(UserError, match="unscorable"):
        train_here(settings | {"reward.fn": f"[{settings['reward.fn']},{tmp_path}/trl.py:sometimes]"})


def test_evaluation_has_its_own_schedule_sampling_and_figures_for_each_source(models, tmp_path):
    rows = [{"prompt": f"q{n}", "answer": n % 2, "data_source": ["even", "odd"][n % 2]} for n in range(6)]
    rows.append({"prompt": "long" * 100, "answer": 0})
    settings = small_job(
        models["llama"],
        tmp_path,
        data__eval=write_jsonl(tmp_path / "held_out.jsonl", rows),
        eval__every=2,
        eval__group_size=3,
        eval__max_new_tokens=1,
        train__steps=5,
    )
    (tmp_path / "reward.py").write_text("def reward(response, row):\n    return row['answer'] == 1\n")
    evaluated = [step for step in train_here(settings) if "eval/mean" in step]
    assert [step["step"] for step in evaluated] == [0, 2, 4, 5]
    expected = {"mean": 0.5, "pass@3": 3 / 7, "scored": 6 / 7, "length": 1, "dropped/prompt_too_long": 1}
    expected |= {
        "source/odd/mean": 1,
        "source/odd/pass@3": 1,
        "source/even/pass@3": 0,
        "source/even/length": 1,
    }
    assert {name: evaluated[0][f"eval/{name}"] for name in expected} == expected


SAMPLER = """
class Hardest:
    def __init__(self, rows, seed, start):
        self.means = [start] * len(rows)
        assert "prompt" in rows[-1]

    def pick(self):
        row = self.means.index(min(self.means))
        self.means[row] += 0.01
        return row

    def observe(self, row, scores):
        self.means[row] += sum(scores) / len(scores)

    def state_dict(self):
        return {"means": self.means}

    def load_state_dict(self, state):
        self.means = state["means"]
"""


@pytest.mark.parametrize(
    "sampler",
    [pytest.param(None, marks=pytest.mark.slow), "unsolved", pytest.param("own", marks=pytest.mark.slow)],
)
def test_a_weighted_mix_resumes_to_the_bit_with_any_sampler(models, tmp_path, sampler):
    settings = small_job(models["llama"], tmp_path, data__weights="[3,1]", rollout__filter_groups=True)
    small = write_jsonl(tmp_path / "small.jsonl", [{"prompt": f"s{n}"} for n in range(3)])
    settings |= {
        "data.train": f"[{small},{settings['data.train']}]",
        "rollout.group_size": 2,
        "train.steps": 4,
    }
    (tmp_path / "reward.py").write_text(
        "def reward(response, row):\n    return sum(map(ord, response)) % 2\n"
    )
    (tmp_path / "sampler.py").write_text(SAMPLER)
    if sampler == "own":
        settings |= {"data.sampler": f"{tmp_path}/sampler.py:Hardest", "data.sampler_args.start": 0}
    elif sampler:
        settings |= {"data.sampler": sampler}
    train_here(settings | {"train.steps": 2})
    metrics = train_here(settings)
    train_here(settings | {"run.dir": tmp_path / "whole"})
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
    assert {"reward/source/small", "reward/source/prompts"} <= metrics[-1].keys()
    if sampler == "own":
        settings |= {"run.dir": tmp_path / "two", "train.lr": 0, "train.steps": 2}
        run_ranks(2, "megarl.recipes.grpo", *overrides(settings))
        alone = train_here(settings | {"run.dir": tmp_path / "one"})
        assert [step["reward/mean"] for step in read_metrics(tmp_path / "two")] == [
            step["reward/mean"] for step in alone
        ]


def test_a_prompt_that_ends_in_the_assistants_words_is_continued_over_several_turns(models, tmp_path):
    settings = small_job(models["llama"], tmp_path, rollout__save=True, train__steps=1)
    prompt = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "It is"}]
    write_jsonl(settings["data.train"], [{"prompt": prompt}])
    (tmp_path / "env.py").write_text(
        "import megarl\nclass Env:\n    reset = lambda self, row, seed: row['messages']\n"
        "    step = lambda self, reply: megarl.Step('more')\n"
    )
    train_here(settings | {"env.cls": f"{tmp_path}/env.py:Env", "env.max_turns": 2})
    for ids in pq.read_table(tmp_path / "run/rollouts/step_000001.parquet")["input_ids"].to_pylist():
        text = make_tokenizer().decode(ids)
        assert text.startswith("u:q</s>a:It is") and not text.startswith("u:q</s>a:It is</s>a:")


def test_a_prompt_is_not_wrapped_in_its_template_twice_in_silence(models, tmp_path, capsys):
    settings = small_job(models["llama"], tmp_path, train__steps=1)
    write_jsonl(settings["data.train"], [{"prompt": "fine"}, {"prompt": "u:q</s>a:"}])
    with pytest.raises(UserError, match=r"row prompts\.jsonl:2 has been through .*data\.chat_template=none"):
        train_here(settings)
    write_jsonl(settings["data.train"], [{"prompt": "fine"}, {"prompt": "What is </s> for?"}])
    train_here(settings)
    assert "holds the chat template's '</s>'" in capsys.readouterr().out


def test_secrets_reach_no_file_and_may_change_on_resume_and_escape_codes_reach_no_terminal(
    models, tmp_path, monkeypatch, capsys
):
    (tmp_path / "env.py").write_text(
        "import megarl\nclass Env:\n    def __init__(self, api_key, db): assert 'sesame' in api_key\n"
        "    reset = lambda self, row, seed: 'go'\n"
        "    def step(self, reply):\n        assert len(reply) % 2, '\\x1b[2J'\n"
        "        return megarl.Step(None, 1, True)\n"
    )
    settings = small_job(
        models["llama"], tmp_path, env__cls=f"{tmp_path}/env.py:Env", algorithm__estimator="reinforce_pp"
    )
    for steps in (1, 2):
        monkeypatch.setenv("MY_KEY", f"sesame{steps}")
        secrets = {"env.args.api_key": "${oc.env:MY_KEY}", "env.args.db": f"{{password: sesame-{steps}}}"}
        train_here(settings | secrets | {"train.steps": steps})
    assert main(["report", str(tmp_path / "run")]) == 0
    assert [
        path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"sesame" in path.read_bytes()
    ] == []
    output = capsys.readouterr().out
    assert "Resuming" in output and "AssertionError: \\x1b[2J" in output and "\x1b" not in output
    resolved = str(tmp_path / "run/config.yaml")
    assert load_config([resolved, "env.args.db.password=again"]).env.args["api_key"] == "sesame2"
    with pytest.raises(UserError, match=r"env\.args holds a secret that was masked"):
        load_config([resolved])


@pytest.mark.slow
@pytest.mark.parametrize("kib", [40, 200, 1000])
def test_a_full_disk_is_one_message_that_names_the_folder(models, tmp_path, kib):
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f'mount -t tmpfs -o size={kib}k none {disk} || exit 77; exec "$@"'
    settings = small_job(models["llama"], tmp_path, run__dir=disk / "run")
    command = ["unshare", "-rm", "sh", "-c", script, "sh", sys.executable, "-m", "megarl.recipes.grpo"]
    if subprocess.run([*command[:6], "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace for a small file system")
    result = run([*command, *overrides(settings)], status=1)
    assert (
        f"error: the disk is full: cannot write {disk}/run" in result.stderr
        and "Traceback" not in result.stderr
    )


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.is_dir(), reason="needs OpenAI's GSM8K files")
def test_smollm_takes_two_steps_on_raw_gsm8k(tmp_path):
    settings = {
        "run.dir": tmp_path,
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train": GSM8K / "train.jsonl",
        "reward.fn": "math",
        "rollout.prompts_per_step": 2,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 48,
        "train.steps": 2,
    }
    metrics = train_here(settings)
    assert [step["rollout/prompts"] for step in metrics] == [2, 2]
    assert all(step["rollout/logprob_gap"] < 1e-3 for step in metrics)


ANSWERED = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "It is 2."}]
INSTRUCTED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]
ONLY_THE_LAST = "{{ messages[-1].content }}</s>{% if add_generation_prompt %}a:{% endif %}"


@pytest.mark.parametrize(
    ("row", "template", "meant"),
    [
        ({"prompt": "1+1?", "answer": ""}, None, "empty_answers"),
        ({"prompt": ANSWERED, "answer": "2"}, None, "prefills"),
        ({"prompt": INSTRUCTED, "answer": "2"}, ONLY_THE_LAST, "dropped_text"),
    ],
)
def test_a_row_that_would_be_trained_wrongly_is_refused_with_the_key_that_allows_it(
    models, tmp_path, row, template, meant
):
    settings = small_job(models["llama"], tmp_path, reward__fn="exact_match", train__steps=1)
    write_jsonl(settings["data.train"], [*[{"prompt": "2+2?", "answer": "4"}] * 9, row])
    if template:
        (path := tmp_path / "own.jinja").write_text(template)
        settings["data.chat_template"] = path
    with pytest.raises(UserError, match=f"data.allow={meant}"):
        train_here(settings)
    assert not (tmp_path / "run/status").exists()
    assert len(train_here(settings | {"data.allow": meant})) == 1


@pytest.mark.parametrize(
    ("reward", "row", "message"),
    [
        ("code", {"tests": "def verify():\n    assert f() == 1"}, "row .* nothing calls verify"),
        ("math", {"answer": "1", "ground_truth": "2"}, "choose with data.answer_key"),
    ],
)
def test_a_row_that_a_built_in_reward_would_grade_wrongly_is_refused_before_the_run(
    models, tmp_path, reward, row, message
):
    settings = small_job(models["llama"], tmp_path, reward__fn=reward)
    write_jsonl(settings["data.train"], [{"prompt": "q", **row}])
    with pytest.raises(UserError, match=message):
        train_here(settings)
    assert not (tmp_path / "run/status").exists()


def test_an_argument_that_is_misspelt_is_refused_although_kwargs_would_take_it(models, tmp_path):
    settings = small_job(models["llama"], tmp_path) | {"reward.args.penalti": 1}
    (tmp_path / "reward.py").write_text("def reward(response, row, penalty=0, **kwargs):\n    return 1\n")
    with pytest.raises(UserError, match="Did you mean penalty"):
        train_here(settings)


@pytest.mark.parametrize(
    ("recipe", "said"),
    [
        ("sft", "are not used: 'answer', 'hint'."),
        ("grpo", "reach only rewards, environments and agents: 'completion', 'hint'."),
    ],
)
def test_a_run_names_the_columns_that_it_does_not_read(models, tmp_path, capsys, recipe, said):
    settings = small_job(models["llama"], tmp_path, train__steps=1)
    row = {"Prompt": "q", "completion": "a", "answer": "1", "hint": "h", "system": "s"}
    write_jsonl(settings["data.train"], [row | {"id": number} for number in range(4)])
    if recipe == "sft":
        settings = {key: settings[key] for key in ("run.dir", "model.path", "data.train", "train.steps")}
    train_here(settings, recipe)
    assert f"data.train: these columns {said}" in " ".join(capsys.readouterr().out.split())
