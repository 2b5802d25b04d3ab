"""The dpo and reward_model recipes, against TRL's trainers and transformers."""

import json
import re
import shutil

import pytest
import torch
import transformers

import megarl
from megarl.cli.main import main
from megarl.lora.peft import read_adapter
from megarl.models.pretrained import Pretrained
from tests.support import oracle
from tests.support.adapters import as_peft
from tests.support.agents import assistant, user
from tests.support.forking import run_ranks
from tests.support.pictures import picture
from tests.support.running import ROOT, overrides, read_metrics, train_here, write_jsonl
from tests.support.stock_sglang import stock_server
from tests.support.tiny import make_tokenizer

slow = pytest.mark.slow


def pairs(count):
    return [
        {
            "prompt": [user(f"say {n} " * n)],
            "chosen": [assistant(f"{n}!")],
            "rejected": [assistant("x" * 3 * n)],
        }
        for n in range(1, count + 1)
    ]


def pair_job(model, folder, rows, **changes):
    folder.mkdir(exist_ok=True)
    settings = {"run.dir": folder / "run", "model.path": model, "data.shuffle": False, "train.steps": 2}
    settings |= {"data.train": write_jsonl(folder / "rows.jsonl", rows), "preference.pairs_per_step": 5}
    settings |= {"train.lr": 0.01, "train.eps": 0.001, "train.micro_batch_tokens": 40}
    return settings | {key.replace("__", "."): value for key, value in changes.items()}


def trl_trainer(kind, model, rows, folder, **more):
    import datasets
    import trl

    options = dict(
        output_dir=folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none"
    )
    options |= dict(router_aux_loss_coef=0.0) if kind == "DPO" else {}
    config, dataset = getattr(trl, f"{kind}Config")(**options), datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind}Trainer")
    return trainer(model=model, args=config, train_dataset=dataset, processing_class=make_tokenizer(), **more)


def loss_and_gradient(trainer):
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item(), oracle.as_checkpoint(trainer.model, [p.grad for p in trainer.model.parameters()])


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)


def conversations(rows):
    tokenizer = make_tokenizer()
    sides = [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]
    return [tokenizer.encode(tokenizer.apply_chat_template(each, tokenize=False)) for each in sides]


@torch.no_grad()
def scores(model, rows):
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in conversations(rows)])


LAYOUTS = [
    ("qwen3", 1, {}),
    pytest.param("qwen3", 4, dict(parallel__tp=2, parallel__pp=2), marks=slow),
    pytest.param("llama", 3, {}, marks=slow),
    pytest.param("llama", 4, dict(parallel__cp=2, train__micro_batch_tokens=4000), marks=slow),
    pytest.param("qwen3_moe", 4, dict(parallel__cp=2, parallel__ep=2), marks=slow),
]


@pytest.mark.parametrize(("kind", "ranks", "layout"), LAYOUTS)
def test_dpos_loss_and_gradient_are_trls(models, tmp_path, kind, ranks, layout):
    """In the second step, when the policy has left the reference."""
    rows = pairs(5)
    train_here(pair_job(models[kind], tmp_path / "first", rows, train__steps=1), "dpo")
    settings = pair_job(models[kind], tmp_path, rows, data__eval=tmp_path / "rows.jsonl", **layout)
    run_ranks(ranks, "tests.support.recording_recipe", "dpo", *overrides(settings))
    moved, reference = oracle.load_model(tmp_path / "first/run/hf"), oracle.load_model(models[kind])
    loss, gradient = loss_and_gradient(trl_trainer("DPO", moved, rows, tmp_path, ref_model=reference))
    before, first, second = read_metrics(tmp_path / "run")
    assert oracle.worst_error(torch.load(tmp_path / "run/gradients-0.pt")[1], gradient) < (1e-5, "")
    assert second["actor/loss"] == pytest.approx(loss, rel=1e-5) and second["actor/accuracy"] == 1
    assert before["eval/loss"] == pytest.approx(0.693147) and second["eval/loss"] < loss
    assert first["tokens/computed"] < first["tokens/total"]


@slow
@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (4, dict(parallel__tp=2, parallel__pp=2))])
def test_dpo_with_lora_has_the_gradient_of_trl_with_peft(models, tmp_path, ranks, layout):
    """In the second step, with the base model as the reference."""
    import peft

    rows, model = pairs(5), models["qwen3"]
    train_here(pair_job(model, tmp_path / "first", rows, train__steps=1, lora__rank=3), "dpo")
    settings = pair_job(model, tmp_path, rows, lora__rank=3, **layout)
    run_ranks(ranks, "tests.support.recording_recipe", "dpo", *overrides(settings))
    saved = tmp_path / "first/run/adapter"
    moved = peft.PeftModel.from_pretrained(oracle.load_model(model), saved, is_trainable=True)
    trainer = trl_trainer("DPO", moved, rows, tmp_path, ref_model=oracle.load_model(model))
    loss = trainer.compute_loss(moved, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    gradient = {
        name.replace(".default", ""): p.grad for name, p in moved.named_parameters() if p.requires_grad
    }
    adapter = read_adapter(saved, Pretrained(str(model)).architecture)
    found = as_peft(adapter, torch.load(tmp_path / "run/gradients-0.pt")[1], tmp_path / "first")
    assert oracle.worst_error(found, gradient) < (1e-5, "")
    assert read_metrics(tmp_path / "run")[1]["actor/loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(("kind", "ranks", "layout"), LAYOUTS)
def test_a_reward_model_that_trl_saved_trains_as_in_trl(models, tmp_path, kind, ranks, layout):
    rows = pairs(5)
    torch.manual_seed(0)
    start = transformers.AutoModelForSequenceClassification.from_pretrained(models[kind], num_labels=1)
    start.score.weight.data.normal_()
    trainer = trl_trainer("Reward", start, rows, tmp_path)
    trainer.save_model(str(tmp_path / "trl"))
    settings = pair_job(tmp_path / "trl", tmp_path, rows, data__eval=tmp_path / "rows.jsonl", **layout)
    run_ranks(ranks, "tests.support.recording_recipe", "reward_model", *overrides(settings))
    (loss, gradient), (before, first, last) = loss_and_gradient(trainer), read_metrics(tmp_path / "run")
    found = torch.load(tmp_path / "run/gradients-0.pt")[0]
    found.pop("value_head.weight", None)  # the recording's second name for `score.weight`
    assert oracle.worst_error(found, gradient) < (1e-5, "")
    assert (first["reward_model/loss"], before["eval/loss"]) == pytest.approx((loss, loss), rel=1e-5)
    chosen, rejected = scores(classifier(tmp_path / "run/hf"), rows).view(-1, 2).T
    assert last["eval/margin"] == pytest.approx((chosen - rejected).mean().item(), rel=1e-5)
    assert last["eval/accuracy"] == pytest.approx((chosen > rejected).float().mean().item())


@pytest.mark.parametrize(("kind", "lora"), [("llama", 2), pytest.param("qwen2", 0, marks=slow)])
def test_a_reward_model_from_a_language_model_resumes_and_exports(models, tmp_path, kind, lora):
    changes = dict(data__eval=write_jsonl(tmp_path / "eval.jsonl", pairs(7)[5:]), lora__rank=lora)
    whole, split = (pair_job(models[kind], tmp_path / n, pairs(5), train__steps=3, **changes) for n in "ab")
    for settings in (whole, split | {"train.steps": 1}, split):
        last = train_here(settings, "reward_model")[-1]
    torch.testing.assert_close(
        *(oracle.read_tensors(each["run.dir"] / "hf") for each in (whole, split)), rtol=0, atol=0
    )
    assert main(["export", str(split["run.dir"]), str(tmp_path / "again")]) == 0
    exported = [classifier(split["run.dir"] / "hf"), classifier(tmp_path / "again")]
    if lora:
        import peft

        base = transformers.AutoModelForSequenceClassification.from_pretrained(models[kind], num_labels=1)
        exported.append(peft.PeftModel.from_pretrained(base, split["run.dir"] / "adapter"))
    for model in exported:
        chosen, rejected = scores(model, pairs(7)[5:]).view(-1, 2).T
        assert 0 < last["eval/margin"] == pytest.approx((chosen - rejected).mean().item(), rel=1e-4)


@slow
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_sglang_gives_the_scores_of_transformers(models, tmp_path, kind):
    train_here(pair_job(models[kind], tmp_path, pairs(5)), "reward_model")
    with stock_server(tmp_path / "run/hf", tmp_path, "--is-embedding") as (server, _):
        served = [server.call("/classify", input_ids=ids)["embedding"][0] for ids in conversations(pairs(3))]
    assert served == pytest.approx(scores(classifier(tmp_path / "run/hf"), pairs(3)).tolist(), abs=1e-4)


def test_the_shapes_of_a_pair_agree(models, tmp_path):
    asked, good, bad = [user("a"), assistant("b"), user("q")], [assistant("12")], [assistant("three")]
    shapes = [
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"chosen": asked + good, "rejected": asked + bad},
        {"prompt": "a", "chosen": asked + good, "rejected": asked + bad},
        {"prompt": asked, "chosen": asked[2:] + good, "rejected": asked[2:] + bad},
        {
            side: f"\n\nHuman: a\n\nAssistant: b\n\nHuman: q\n\nAssistant: {text}"
            for side, text in (("chosen", 12), ("rejected", "three"))
        },
        {"Prompt": json.dumps(asked), "Chosen": 12, "Rejected": "three"},
    ]
    found = [
        train_here(pair_job(models["llama"], tmp_path / str(n), [row], train__steps=1), "dpo")[0]
        for n, row in enumerate(shapes)
    ]
    assert {each["preference/tokens"] for each in found} == {5 * (3 + 6)}
    assert len({each["actor/grad_norm"] for each in found}) == 1


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue", "rejected": " black"},
        {"chosen": "The sky is blue", "rejected": "The sky is black"},
    ],
)
def test_plain_texts_are_trained_after_the_words_that_they_share(models, tmp_path, row):
    (step,) = train_here(
        pair_job(models["llama"], tmp_path, [row], train__steps=1, data__chat_template="none"), "dpo"
    )
    assert (step["preference/tokens"], step["tokens/total"]) == (5 * (6 + 7), 5 * (15 + 16))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "chosen": "a"}, "needs 'rejected'"),
        ({"chosen": [user("a"), assistant("x")], "rejected": [user("b"), assistant("y")]}, "no one prompt"),
        (
            {"prompt": "q", "chosen": [assistant("x"), user("?")], "rejected": "y"},
            "must end with the assistant",
        ),
        ({"chosen": "yes", "rejected": "no"}, "has no prompt"),
        (
            {
                "prompt": "q",
                "chosen": [user("so q"), assistant("x")],
                "rejected": [user("so q"), assistant("y")],
            },
            "another prompt",
        ),
        ({"prompt": "q", "chosen": [assistant("x") | {"weight": 0}], "rejected": "y"}, "not masked"),
    ],
)
def test_a_row_that_is_no_pair_is_refused(models, tmp_path, row, message):
    with pytest.raises(megarl.UserError, match=message):
        train_here(pair_job(models["llama"], tmp_path, [row]), "dpo")


@pytest.mark.slow
def test_a_pair_may_call_tools(models, tmp_path):
    def calling(word):
        return {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "look", "arguments": {"word": word}}}],
        }

    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    chosen = [calling("cab"), {"role": "tool", "content": "a long result"}, assistant("ok")]
    row = {"prompt": "q", "chosen": chosen, "rejected": [calling("x")], "tools": tools}
    model = shutil.copytree(models["llama"], tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2000}))
    longer = row | {"chosen": [chosen[0], chosen[1] | {"content": "a much longer result"}, chosen[2]]}
    one, other = (
        train_here(pair_job(model, tmp_path / str(n), [each], train__steps=1), "dpo")[0]
        for n, each in enumerate((row, longer))
    )
    assert one["preference/tokens"] == other["preference/tokens"] > 5 * 60  # the calls, but not the result
    assert other["tokens/total"] - one["tokens/total"] == 5 * 7


@pytest.mark.slow
def test_the_tutorials_pair_loss_gives_the_same_weights_on_one_rank_and_on_three(models, tmp_path):
    (script,) = re.findall(
        r"```python\n(# simpo.py.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL
    )
    (tmp_path / "simpo.py").write_text(script)
    for ranks in (1, 3):
        settings = pair_job(models["llama"], tmp_path / str(ranks), pairs(7))
        run_ranks(ranks, "tests.support.script", tmp_path / "simpo.py", *overrides(settings))
    one, three = (oracle.read_tensors(tmp_path / ranks / "run/hf") for ranks in "13")
    assert oracle.worst_error(three, one) < (1e-5, "")
    assert oracle.worst_error(one, oracle.read_tensors(models["llama"]))[0] > 0.01


@pytest.mark.parametrize(("recipe", "shown"), [("dpo", "ejected"), ("reward_model", "last token is scored")])
def test_the_dry_run_shows_a_pair(models, tmp_path, capsys, recipe, shown):
    assert (
        main(["check", recipe, *overrides(pair_job(models["llama"], tmp_path, pairs(5))), "--gpus", "0"]) == 0
    )
    assert shown in capsys.readouterr().out


def test_a_reward_model_of_plain_texts_exports_a_template_that_joins_them(models, tmp_path):
    row = {"prompt": "q", "chosen": "x", "rejected": "y"}
    train_here(pair_job(models["llama"], tmp_path, [row], data__chat_template="none"), "reward_model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    assert tokenizer.apply_chat_template([user("q"), assistant("x")], tokenize=False) == "qx</s>"


@slow
def test_dpo_with_lora_computes_a_pairs_picture_once_and_sees_it(seeing_models, tmp_path):
    steps = []
    for number in (1, 2):
        picture(number).save(tmp_path / f"{number}.png")
        row = {
            "prompt": "what?",
            "images": [str(tmp_path / f"{number}.png")],
            "chosen": "x",
            "rejected": "yy",
        }
        settings = pair_job(
            seeing_models["qwen3_vl"],
            tmp_path / str(number),
            [row],
            lora__rank=2,
            train__micro_batch_tokens=400,
        )
        steps.append(train_here(settings, "dpo"))
    assert steps[0][0]["actor/loss"] == pytest.approx(0.693147) and steps[0][1]["actor/accuracy"] == 1
    assert steps[0][0]["actor/grad_norm"] != pytest.approx(steps[1][0]["actor/grad_norm"], rel=1e-4)
    assert steps[0][0]["tokens/computed"] < 0.6 * steps[0][0]["tokens/total"]
