"""The sft recipe, and conversations from a run's best episodes."""

import io
import json
from contextlib import redirect_stdout

import pytest
import torch

import megarl
from megarl.cli.main import main
from megarl.samples import Trajectory
from megarl.tracking.files import write_trajectories
from tests.support import oracle
from tests.support.agents import TOOLS, assistant, user
from tests.support.forking import run_ranks
from tests.support.running import overrides, read_metrics, small_job, train_here, write_jsonl
from tests.support.simulated import SimulatedRank
from tests.support.tiny import make_tokenizer

SYSTEM = {"role": "system", "content": "You repeat what you are told, word for word."}


def chats(count):
    turns = [
        [user(f"say {n}"), assistant("x" * n), user("more"), assistant(f"{n}!")] for n in range(1, count + 1)
    ]
    return [{"messages": [SYSTEM, *each[: 2 + 2 * (number % 2)]]} for number, each in enumerate(turns)]


def sft_job(model, folder, rows, **changes):
    folder.mkdir(exist_ok=True)
    settings = {"run.dir": folder / "run", "model.path": model, "data.shuffle": False, "sft.rows_per_step": 4}
    settings |= {"data.train": write_jsonl(folder / "rows.jsonl", rows), "train.steps": 2, "train.lr": 0.01}
    return settings | {key.replace("__", "."): value for key, value in changes.items()}


def loss_in_transformers(model, rows):
    """By its own loss function, on the tiny template written out by hand."""
    tokenizer, total, count = make_tokenizer(), 0, 0
    for row in rows:
        ids, labels = [], []
        for message in row["messages"]:
            opening, said = map(tokenizer.encode, (f"{message['role'][0]}:", f"{message['content']}</s>"))
            ids += opening + said
            labels += [-100] * len(opening) + (said if message["role"] == "assistant" else [-100] * len(said))
        trained = sum(label != -100 for label in labels)
        total, count = (
            total + trained * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss,
            count + trained,
        )
    return total / count


@pytest.mark.parametrize(
    ("kind", "ranks", "layout"),
    [
        ("qwen3", 4, dict(parallel__tp=2, parallel__pp=2)),
        pytest.param("qwen3_5_moe", 4, dict(parallel__cp=2, parallel__ep=2), marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_the_gradient_are_those_of_transformers(models, tmp_path, kind, ranks, layout):
    rows = chats(7)
    settings = sft_job(models[kind], tmp_path, rows, data__eval=tmp_path / "rows.jsonl", **layout)
    run_ranks(ranks, "tests.support.recording_recipe", "sft", *overrides(settings))
    model, (before, first, last) = oracle.load_model(models[kind]), read_metrics(tmp_path / "run")
    (loss := loss_in_transformers(model, rows[:4])).backward()
    expected = oracle.as_checkpoint(model, [parameter.grad for parameter in model.parameters()])
    assert oracle.worst_error(torch.load(tmp_path / "run/gradients-0.pt")[0], expected) < (1e-5, "")
    assert first["actor/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert first["tokens/computed"] < first["tokens/total"]
    for metrics, weights in ((before, model), (last, oracle.load_model(tmp_path / "run/hf"))):
        assert metrics["eval/loss"] == pytest.approx(loss_in_transformers(weights, rows).item(), rel=1e-5)


@pytest.mark.parametrize("lora", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_a_run_resumes_to_the_bit_and_keeps_its_best_model(models, tmp_path, lora):
    best = dict(data__eval=write_jsonl(tmp_path / "eval.jsonl", chats(2)), checkpoint__best="eval/loss")
    changes = dict(data__shuffle=True, train__steps=4, lora__rank=lora, checkpoint__best_mode="min", **best)
    whole, split = (
        sft_job(models["llama"], tmp_path / name, chats(7), **changes) for name in ("whole", "split")
    )
    for settings in (whole, split | {"train.steps": 1}, split):
        train_here(settings, "sft")
    pair = (oracle.read_tensors(folder) for folder in (whole["run.dir"] / "hf", split["run.dir"] / "best"))
    torch.testing.assert_close(*pair, rtol=0, atol=0)


def test_the_forms_of_a_row_agree_and_only_a_completion_is_trained(models, tmp_path):
    history = [user("a"), assistant("long ago"), user("q")]
    forms = [
        {"messages": [history[0], history[1] | {"weight": 0}, history[2], assistant("12")], "prompt": "a"},
        {"prompt": history, "completion": [assistant("12")]},
        {"Prompt": json.dumps(history), "Completion": 12},
    ]
    found = [
        train_here(sft_job(models["llama"], tmp_path / str(n), [row]), "sft")[0]
        for n, row in enumerate(forms)
    ]
    assert {each["sft/tokens"] for each in found} == {4 * 3} and len(
        {each["actor/loss"] for each in found}
    ) == 1


def test_another_column_may_hold_the_completion_and_it_may_look_like_messages(models, tmp_path):
    text = '[{"role": "chef"}]'
    settings = sft_job(
        models["llama"], tmp_path, [{"instruction": "q", "output": text}], data__answer_key="output"
    )
    assert train_here(settings, "sft")[0]["sft/tokens"] == 4 * (len(text) + 1)


def test_a_row_that_is_too_long_is_counted_and_never_cut(models, tmp_path, capsys):
    rows = [{"prompt": "q", "completion": "x" * length} for length in (1, 90, 1, 1, 90, 1)]
    settings = sft_job(
        models["llama"], tmp_path, rows, rollout__max_context=50, data__eval=tmp_path / "rows.jsonl"
    )
    before, first, _ = train_here(settings, "sft")
    assert (first["sft/too_long"], first["sft/tokens"], before["eval/scored"]) == (2, 8, 4 / 6)
    assert "the row rows.jsonl:2 has over rollout.max_context=50" in capsys.readouterr().out
    with pytest.raises(megarl.UserError, match="only 0 of 64 rows fit"):
        train_here(settings | {"rollout.max_context": 3, "run.dir": tmp_path / "short"}, "sft")


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ({"prompt": "q"}, {}, "nothing to learn from"),
        (
            {"prompt": [user("a"), assistant("history"), user("q")], "completion": ""},
            {},
            "nothing to learn from",
        ),
        ({"prompt": "q", "completion": "a", "label": False}, {}, "its label is false"),
        (
            {"prompt": "q", "completion": "a"},
            dict(data__prompt_template="'{prompt}{completion}'"),
            "would show",
        ),
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, {}, "weight must be 0 or 1"),
        (chats(1)[0], dict(reward__fn="math"), r"no use for reward\.fn"),
        (chats(1)[0], dict(rollout__prompts_per_step=3), r"sft\.rows_per_step"),
    ],
)
def test_what_cannot_be_learnt_from_is_refused(models, tmp_path, row, changes, message):
    with pytest.raises(megarl.UserError, match=message):
        train_here(sft_job(models["llama"], tmp_path, [row], **changes), "sft")


def test_check_shows_what_is_trained(models, tmp_path, capsys):
    assert main(["check", "sft", *overrides(sft_job(models["llama"], tmp_path, chats(2)[1:]))]) == 0
    assert "u:say 2</s>a:[[xx</s>]]u:more</s>a:[[2!</s>]]" in capsys.readouterr().out


def test_check_escapes_what_the_terminal_cannot_encode(models, tmp_path):
    (model := tmp_path / "café").symlink_to(models["llama"])
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    with redirect_stdout(terminal):
        assert main(["check", "sft", *overrides(sft_job(model, tmp_path, chats(2)))]) == 0
    assert rb"caf\xe9" in terminal.buffer.getvalue()


@pytest.mark.parametrize("logger", ["csv", "jsonl"])
def test_the_best_distinct_finished_episodes_are_exported(tmp_path, logger):
    def episode(prompt, reward, *messages, ending="finished"):
        reply = messages[-1]["content"]
        return Trajectory(0, 0, "s", prompt, reply, reward, None, ending=ending, messages=list(messages))

    def single(prompt, text, reward, **more):
        return episode(prompt, reward, user(prompt), assistant(text, turn=1), **more)

    tree = [user("t") | {"tools": TOOLS}, assistant("plan", turn=1), user("l"), assistant("left", turn=2)]
    tree += [user("r") | {"parent": 1}, assistant("right", turn=3)]
    steps = [
        [single("q", "=best", 3), single("q", "early", 2), single("q", "cut", 9, ending="token_limit")],
        [single("q", "=best", 3), single("q", "late", 2), single("r", "poor", 0.5), episode("t", 1, *tree)],
    ]
    for step, episodes in enumerate(steps, 1):
        write_trajectories(
            tmp_path / f"trajectories/train_{step:06}.{logger}", step, episodes, SimulatedRank(0, 1, [])
        )
    assert main(["export-sft", str(tmp_path), str(tmp_path / "out.jsonl"), "--per-prompt", "2"]) == 0
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == [
        {"messages": [user("q"), assistant("=best")]},
        {"messages": [user("q"), assistant("late")]},
        {"messages": [user("t"), assistant("plan"), user("l"), assistant("left")], "tools": TOOLS},
        {"messages": [user("t"), assistant("plan", weight=0), user("r"), assistant("right")], "tools": TOOLS},
    ]


def test_a_real_runs_episodes_can_be_learnt_from(models, tmp_path):
    train_here(small_job(models["llama"], tmp_path, rollout__max_new_tokens=60))
    assert (
        main(["export-sft", str(tmp_path / "run"), str(tmp_path / "best.jsonl"), "--min-reward", "0.1"]) == 0
    )
    settings = sft_job(models["llama"], tmp_path / "sft", [], data__train=tmp_path / "best.jsonl")
    assert train_here(settings, "sft")[0]["actor/grad_norm"] > 0
