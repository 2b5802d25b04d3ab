"""A teacher's term, from a model on the trainers' ranks or from a server."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import megarl
from megarl.cli.main import main
from megarl.errors import Outage
from tests.support import oracle
from tests.support.agents import byte_tokenizer
from tests.support.forking import run_ranks
from tests.support.running import ROOT, overrides, read_metrics, small_job, train_here
from tests.support.stale import assert_like_transformers, rollout_files, saved_rows, stale_job
from tests.support.stock_sglang import KEY, stock_server
from tests.support.tiny import END, EOS, make_model, make_tokenizer

slow = pytest.mark.slow


def taught_job(model, folder, **changes):
    return small_job(model, folder, **dict(reward__fn="null", rollout__save=True) | changes)


@pytest.mark.parametrize(
    ("student", "teacher", "ranks", "layout"),
    [
        ("llama", "qwen3_5", 4, dict(parallel__tp=2, parallel__pp=2)),
        pytest.param("qwen3_moe", "qwen2", 2, dict(parallel__ep=2, parallel__cp=2), marks=slow),
        pytest.param("qwen3", "deepseek_v3", 2, dict(parallel__tp=2, rollout__offload=True), marks=slow),
    ],
)
def test_the_gradient_is_the_oracles(models, tmp_path, student, teacher, ranks, layout):
    settings = taught_job(
        models[student], tmp_path, teacher__path=models[teacher], teacher__coef=0.5, **layout
    )
    run_ranks(ranks, "tests.support.recording_recipe", "distill", *overrides(settings))
    options = dict(estimator="none", teacher=models[teacher], teacher_coef=0.5)
    trace = oracle.train(models[student], rollout_files(tmp_path / "run"), 0.8, 0.01, 0.001, **options)
    for found, expected in zip(torch.load(tmp_path / "run/gradients-0.pt"), trace.gradients, strict=True):
        assert oracle.worst_error(found, expected) < (1e-5, "")
    assert read_metrics(tmp_path / "run")[0]["teacher/kl"] > 0.1


@pytest.mark.parametrize(("recipe", "estimator"), [("stepwise", "grpo"), ("ppo", "gae")])
@pytest.mark.slow
def test_other_recipes_add_the_term_to_their_rewards_with_staleness(models, tmp_path, recipe, estimator):
    changes = dict(
        teacher__path=models["qwen3"], algorithm__estimator=estimator, critic__lr=0.01, train__steps=4
    )
    train_here(stale_job(models["llama"], tmp_path, **changes), recipe)
    assert_like_transformers(models["llama"], tmp_path / "run", estimator=estimator, teacher=models["qwen3"])


@pytest.mark.parametrize("changes", [{}, dict(rollout__top_k=20, lora__rank=2)])
def test_a_teacher_that_equals_the_student_teaches_nothing(models, tmp_path, changes):
    settings = taught_job(models["llama"], tmp_path, teacher__path=models["llama"], train__steps=1, **changes)
    (metrics,) = train_here(settings, "distill")
    assert metrics["actor/grad_norm"] < 1e-5 and abs(metrics["teacher/kl"]) < 1e-5


def test_a_teacher_may_have_other_padding_and_more_tokens_but_may_lack_none(models, tmp_path):
    student = make_model(tmp_path / "padded", "llama", vocab_size=140)
    settings = taught_job(student, tmp_path, teacher__path=models["qwen3"])
    assert 0 < train_here(settings | {"rollout.top_k": 50}, "distill")[0]["teacher/kl"] < 5
    assert any(max(row["labels"]) > 127 for row in saved_rows(tmp_path / "run")[1])
    with pytest.raises(megarl.UserError, match="the teacher"):
        train_here(
            settings | {"rollout.top_k": 50, "teacher.path": models["qwen2"], "train.steps": 3}, "distill"
        )
    other, tokenizer = make_model(tmp_path / "other", "qwen3"), make_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(other)
    settings |= {"run.dir": tmp_path / "second", "model.path": models["llama"], "train.steps": 1}
    assert train_here(settings | {"teacher.path": other}, "distill")[0]["teacher/kl"] > 0
    with pytest.raises(megarl.UserError, match=r"another vocabulary than model\.path: '<extra>'"):
        train_here(settings | {"model.path": other}, "distill")


def stopping_on(model, folder, stop):
    shutil.copytree(model, folder)
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text(
            json.dumps(json.loads((model / name).read_text()) | {"eos_token_id": stop})
        )
    tokenizer = make_tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("ranks", "top_k"), [(1, None), (1, 90), pytest.param(2, None, marks=slow)])
def test_the_students_stop_gets_the_teachers_probability_of_stopping(models, tmp_path, ranks, top_k):
    """The two are one model, whose stop tokens have changed places."""
    student, teacher = (stopping_on(models["llama"], tmp_path / str(stop), stop) for stop in (EOS, END))
    changes = dict(rollout__max_new_tokens=60, rollout__top_k=top_k or "null", parallel__tp=ranks)
    settings = taught_job(student, tmp_path, teacher__path=teacher, train__steps=1, **changes)
    run_ranks(ranks, "megarl.recipes.distill", *overrides(settings))
    model, total, tokens, stops = oracle.load_model(student), 0, 0, 0
    for row in saved_rows(tmp_path / "run")[1]:
        tokens += sum(label != -100 for label in row["labels"])
        if row["labels"][-1] == EOS:
            logits = model(torch.tensor([row["input_ids"]])).logits[0, -1].detach() / 0.8
            support = logits.topk(top_k or len(logits)).indices.tolist()
            taught = logits[[EOS, END]].logsumexp(0) - logits[sorted({*support, END})].logsumexp(0)
            total += logits[EOS] - logits[support].logsumexp(0) - taught
            stops += 1
    assert stops > 1 and read_metrics(tmp_path / "run")[0]["teacher/kl"] == pytest.approx(
        float(total) / tokens, abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(("stops_alike", "top_k"), [(True, 0), (False, 0), (True, 12), (False, 12)])
def test_a_real_server_gives_the_same_update_as_a_local_teacher(
    models, tmp_path, monkeypatch, stops_alike, top_k
):
    student, teacher = models["llama"], models["qwen3"]
    if not stops_alike:
        student, teacher = (
            stopping_on(student, tmp_path / "a", EOS),
            stopping_on(teacher, tmp_path / "b", END),
        )
    common = dict(
        rollout__temperature=1, teacher__top_k=top_k, env__cls=f"{ROOT}/tests/support/envs.py:Uneven"
    )
    with real_server(teacher, tmp_path, monkeypatch) as address:
        remote = taught_job(student, tmp_path / "remote", **common, **address)
        theirs = train_here(remote, "distill")
    local = taught_job(student, tmp_path / "local", teacher__path=teacher, **common)
    for step, other in zip(train_here(local, "distill"), theirs, strict=True):
        assert (
            step["teacher/kl"] == pytest.approx(other["teacher/kl"], rel=1e-5) and step["rollout/turns"] > 1
        )
    weights = [oracle.read_tensors(each["run.dir"] / "hf") for each in (remote, local)]
    assert oracle.worst_error(*weights) < (1e-5, "")


@pytest.mark.slow
def test_a_real_server_scores_images_and_is_spared_a_sampled_placeholder(
    seeing_models, tmp_path, monkeypatch
):
    changes = dict(rollout__temperature=1, rollout__max_new_tokens=2, rollout__prompts_per_step=1)
    changes |= dict(
        env__cls="tests.support.screens:Screens", env__args__folder=tmp_path, env__args__text="next"
    )
    with real_server(teacher := seeing_models["qwen3_vl"], tmp_path, monkeypatch) as address:
        metrics = train_here(taught_job(seeing_models["qwen3_5"], tmp_path, **changes, **address), "distill")
    assert sum(step["rollout/dropped/unscorable"] for step in metrics) > 0
    rows, model = oracle.read_rows(tmp_path / "run/rollouts/step_000001.parquet"), oracle.load_model(teacher)
    assert len(rows[-1]["images"]) == 3
    for row in rows:
        served = torch.tensor(row["teacher_logprobs"])[torch.tensor(row["labels"]) != -100]
        assert (served - oracle.token_scores(model, row, 1)[0]).abs().max() < 1e-5


@contextmanager
def real_server(teacher, folder, monkeypatch):
    """Stock SGLang on the teacher's own files. Yields the settings that name it."""
    monkeypatch.setenv("TEACHER_KEY", KEY)
    with stock_server(teacher, folder) as (_, port):
        yield dict(teacher__url=f"http://127.0.0.1:{port}/v1", teacher__api_key_env="TEACHER_KEY")


class Faulty(BaseHTTPRequestHandler):
    """Each call to score takes the next of the server's `faults`, and then the last for ever."""

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        body, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), 200
        if self.path == "/detokenize":
            reply = {"text": [self.server.tokenizer.decode(each) for each in body["tokens"]]}
        else:
            fault = self.server.faults.pop(0) if len(self.server.faults) > 1 else self.server.faults[0]
            scores = [[-1.0, token, None] for token in body["input_ids"][body["logprob_start_len"] :]]
            reply = {"meta_info": {"input_token_logprobs": scores[:-1] if fault == "short" else scores}}
            status = fault if isinstance(fault, int) else 200
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *unused):
        pass


@contextmanager
def faulty_job(model, folder, faults, tokenizer=None, **changes):
    with ThreadingHTTPServer(("127.0.0.1", 0), Faulty) as server:
        server.faults, server.tokenizer = faults, tokenizer or make_tokenizer()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield taught_job(model, folder, teacher__url=url, **dict(rollout__temperature=1) | changes)
        finally:
            server.shutdown()


@pytest.mark.parametrize(("retries", "dropped"), [(0, 2), (2, 0)])
def test_a_failed_call_is_retried_or_costs_its_episode_and_a_busy_server_is_waited_for(
    models, tmp_path, retries, dropped
):
    with faulty_job(
        models["llama"], tmp_path, [429, 500, "short", None], reward__retries=retries
    ) as settings:
        assert [step["rollout/dropped/reward_error"] for step in train_here(settings, "distill")] == [
            dropped,
            0,
        ]


@pytest.mark.usefixtures("short_backoff")
def test_a_teacher_that_stays_down_is_a_saved_stop(models, tmp_path):
    with (
        faulty_job(models["llama"], tmp_path, [*[None] * 16, 500]) as settings,
        pytest.raises(Outage, match=r"teacher\.url has failed on .* status 500"),
    ):
        train_here(settings, "distill")
    assert (tmp_path / "run/checkpoints/step_000001").is_dir()


def test_a_remote_teacher_that_cannot_agree_is_refused_by_check(models, tmp_path, capsys):
    with faulty_job(models["llama"], tmp_path, [None], byte_tokenizer()) as settings:
        assert main(["check", "distill", *overrides(settings)]) == 2
        assert "teacher.url has another vocabulary" in capsys.readouterr().err
        for change in ("rollout.temperature=0.8", "rollout.top_k=9"):
            assert main(["check", "distill", *overrides(settings), change]) == 2
            assert "scores only at rollout.temperature=1" in capsys.readouterr().err
