"""`reward.model` in real runs, against the scores of transformers."""

import json
import os
import re

import pytest
import torch
import transformers

import megarl
from megarl.cli.main import main
from megarl.config import Config
from megarl.config.model import ModelConfig
from megarl.models.pretrained import Pretrained
from megarl.rewards.model import ModelReward
from megarl.tracking.reading import logged_messages, read_rows
from tests.support.agents import byte_tokenizer
from tests.support.forking import run_ranks
from tests.support.running import FORKED_SGLANG, overrides, read_metrics, small_job, train_here
from tests.support.tiny import make_model

slow = pytest.mark.slow
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }};{% endfor %}"
TEMPLATE += "{{ '[assistant] ' if add_generation_prompt }}"


def make_reward_model(folder, kind="qwen3", **changes):
    """Its tokenizer and template differ from the policy's."""
    base = make_model(folder / "base", kind, vocab_size=300, **changes)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    model.score.weight.data.normal_()
    model.config.pad_token_id = None
    model.save_pretrained(folder / "reward")
    byte_tokenizer(TEMPLATE).save_pretrained(folder / "reward")
    return folder / "reward"


@torch.no_grad()
def assert_scored_as_in_transformers(run, path, reward_of, pattern="*"):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path)
    tokenizer, seen = transformers.AutoTokenizer.from_pretrained(path), 0
    for row in (row for file in (run / "trajectories").glob(f"{pattern}.jsonl") for row in read_rows(file)):
        messages = logged_messages(row)
        messages[-1]["content"] = row["response"] = re.sub(
            r"(<\w+>)+$", "", row["response"]
        )  # special tokens
        ids = tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False))
        score = model(torch.tensor([ids])).logits.item()
        assert row["reward"] == pytest.approx(reward_of(score, row), abs=1e-4)
        seen += 1
    assert seen >= 16


def scored_job(model, folder, reward_model, **changes):
    return small_job(model, folder, **dict(reward__model=reward_model, log__trajectories="jsonl") | changes)


def test_its_score_is_added_to_a_functions_in_training_and_evaluation(models, tmp_path):
    path = make_reward_model(tmp_path)
    changes = dict(reward__model_weight=0.5, data__eval=tmp_path / "prompts.jsonl", rollout__offload=True)
    last = train_here(scored_job(models["llama"], tmp_path, path, algorithm__estimator="gdpo", **changes))[-1]
    assert_scored_as_in_transformers(
        tmp_path / "run", path, lambda score, row: 0.5 * score + sum(map(ord, row["response"])) % 7 / 6
    )
    assert last["reward/mean"] == pytest.approx(last["reward/reward"] + 0.5 * last["reward/reward_model"])


@slow
@pytest.mark.parametrize(
    ("kind", "ranks", "changes"),
    [
        ("qwen3_moe", 2, dict(rollout__max_staleness=2, rollout__offload=True, parallel__tp=2)),
        ("llama", 3, dict(rollout__max_staleness=1, rollout__ranks=1)),
        ("qwen3_5", 1, dict(rollout__engine="sglang", rollout__offload=False)),
        ("gemma3", 2, dict(rollout__max_new_tokens=4)),
    ],
)
def test_it_is_the_only_reward_on_several_ranks_and_with_staleness(models, tmp_path, kind, ranks, changes):
    path = make_reward_model(tmp_path, kind)
    settings = scored_job(models["llama"], tmp_path, path, reward__fn="null", train__steps=4, **changes)
    run_ranks(ranks, "megarl.recipes.grpo", *overrides(settings), env=os.environ | FORKED_SGLANG)
    assert_scored_as_in_transformers(tmp_path / "run", path, lambda score, row: score)
    assert read_metrics(tmp_path / "run")[-1]["actor/grad_norm"] > 0


def test_an_episode_that_is_too_long_for_it_gets_the_floor(models, tmp_path, capsys):
    path = make_reward_model(tmp_path, "qwen2", max_position_embeddings=52)
    changes = dict(reward__fn="null", rollout__max_new_tokens=30, train__steps=1, rollout__temperature=1)
    (step,) = train_here(scored_job(models["llama"], tmp_path, path, rollout__group_size=8, **changes))
    rows = list(read_rows(tmp_path / "run/trajectories/train_000001.jsonl"))
    too_long = [row for row in rows if "over the model's 52 tokens" in json.dumps(row)]
    assert 0 < len(too_long) < len(rows) and "such episodes get the floor" in capsys.readouterr().out
    for row in too_long:
        assert row["reward"] == min(0, *(each["reward"] for each in rows if each["prompt"] == row["prompt"]))
    assert 0 < next(value for name, value in step.items() if name.endswith("reward_model/too_long")) < 1


def test_a_language_model_is_no_reward_model_and_the_reverse(models, tmp_path):
    with pytest.raises(megarl.UserError, match=r"reward\.model: .* is a language model"):
        train_here(scored_job(models["llama"], tmp_path, models["qwen3"]))
    with pytest.raises(megarl.UserError, match=r"name it in reward\.model"):
        train_here(small_job(make_reward_model(tmp_path), tmp_path))


def test_the_dry_run_counts_it(models, tmp_path, capsys):
    path = make_reward_model(tmp_path)
    size = transformers.AutoModelForSequenceClassification.from_pretrained(path).num_parameters()
    assert (
        main(["check", "grpo", *overrides(scored_job(models["llama"], tmp_path, path)), "--gpus", "1"]) == 0
    )
    assert f"The reward model has {size:,} parameters" in capsys.readouterr().out


def test_it_leaves_the_pass_to_an_environment(models, tmp_path):
    class Generous:
        def reset(self, row, seed):
            return row["messages"]

        def step(self, reply):
            return megarl.Step([], 1, True)

    settings = scored_job(
        models["llama"], tmp_path, make_reward_model(tmp_path), train__steps=0, eval__max_prompts=3
    )
    own = {"env.cls": Generous, "reward.fn": None, "data.eval": settings["data.train"]}
    assert read_metrics(megarl.train("stepwise", settings, own))[0]["eval/pass@1"] == 1


@pytest.mark.parametrize(
    "reply",
    [
        "<think>why</think>four",
        "why</think>four",
        "<|channel|>analysis<|message|>why<|channel|>final<|message|>four",
    ],
)
def test_it_reads_reasoning_as_it_stands_in_a_row(tmp_path, reply):
    reward = ModelReward(
        Pretrained(str(make_reward_model(tmp_path))),
        Config(model=ModelConfig(dtype="float32")),
        torch.device("cpu"),
    )
    assert reward._as_in_a_row(reply, ()).as_dict() == {
        "role": "assistant",
        "content": "<think>why</think>four",
    }
