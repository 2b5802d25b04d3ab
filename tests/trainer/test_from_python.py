"""Runs that are configured with dicts, objects and rows in memory."""

import asyncio
import threading
import time
from functools import partial

import datasets
import nbformat
import pytest
from nbclient import NotebookClient

import megarl
from megarl.plugins import source_file
from tests.support.pictures import picture
from tests.support.running import ROOT, outcome, read_metrics, small_job, train_here

ROWS = [{"prompt": f"say {'x' * (n % 5)}{n}", "answer": str(n)} for n in range(24)]


def settings_for(model, folder):
    return {
        key: value
        for key, value in small_job(model, folder).items()
        if key not in ("data.train", "reward.fn")
    }


def test_objects_and_rows_train_as_files_do_also_in_a_running_loop_and_across_a_resume(models, tmp_path):
    modulus, logged = 7, []

    def reward(response, row):
        return sum(map(ord, response)) % modulus / 6

    async def in_a_loop(rows, steps):
        own = {"data": {"train": rows}, "reward": {"fn": reward}, "train": {"steps": steps}}
        log = {"log": {"trackers": [lambda step, metrics: logged.append((step, metrics["reward/mean"]))]}}
        return megarl.train("grpo", settings_for(models["llama"], tmp_path / "objects"), own, log)

    asyncio.run(in_a_loop(ROWS, 1))
    folder = asyncio.run(in_a_loop(datasets.Dataset.from_list(ROWS), 2))
    train_here(files := small_job(models["llama"], tmp_path / "files"))
    weights = [
        {n: d for n, d in outcome(run)[1].items() if "safetensors" in n} for run in (folder, files["run.dir"])
    ]
    assert weights[0] == weights[1] != {}
    assert logged == [(step["step"], step["reward/mean"]) for step in read_metrics(folder)]


@pytest.mark.slow
def test_classes_tools_losses_and_agents_may_be_objects(models, tmp_path):
    class Echo:
        def reset(self, row, seed):
            return [{"role": "user", "content": "say"}]

        def step(self, reply):
            return megarl.Step([], len(reply) % 3, True, metrics={"size": len(reply)})

    def agent(row, endpoint):
        import openai

        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        reply = client.chat.completions.create(model="m", messages=row["messages"]).choices[0].message
        return len(reply.content) % 3

    lock = threading.Lock()  # which cannot be pickled, and need not be for a loss

    def loss(tokens, config):
        with lock:
            return -tokens.advantages * tokens.logprobs, {"own": 1}

    common = settings_for(models["llama"], tmp_path) | {"train.steps": 1, "rollout.prompts_per_step": 2}
    (step,) = read_metrics(megarl.train("stepwise", common, {"env.cls": Echo, "algorithm.loss": loss}))
    assert step["actor/own"] == 1 and step["env/size"] > 0
    own = {"agent.fn": agent, "data.train": ROWS, "run.dir": tmp_path / "agent"}
    assert read_metrics(megarl.train("agent", common, own))[0]["actor/grad_norm"] > 0
    with pytest.raises(megarl.UserError, match=r"reward\.fn: .* cannot be pickled"):
        megarl.train("grpo", common, {"data.train": ROWS, "reward.fn": lambda response: lock.locked()})


@pytest.mark.slow
def test_rows_in_memory_may_hold_pil_images(seeing_models, tmp_path):
    rows = [{"prompt": "what?", "images": [picture(n)]} for n in range(4)]
    own = {"data.train": rows, "reward.fn": lambda response: len(response) % 2, "train.steps": 1}
    folder = megarl.train("grpo", settings_for(seeing_models["qwen3_vl"], tmp_path), own)
    assert read_metrics(folder)[0]["speed/images_encoded"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": {"stepz": 1}}, "did you mean train.steps"),
        ({"reward": {"args": {"check": len}}}, "reward.args.check takes text"),
        ({"data": {"train": [{"prompt": "a"}, {"prompt": {1}}]}}, "row 2 must be a dict"),
    ],
)
def test_a_mistake_in_a_dict_is_named(settings, message):
    with pytest.raises(megarl.UserError, match=message):
        megarl.load_config(settings)


INTERRUPTED = """
import os, signal

def interrupt(step, metrics):
    os.kill(os.getpid(), signal.SIGINT)  # as the kernel's manager does

folder = megarl.train("grpo", settings, {"train.steps": 9, "log.trackers": [interrupt]})
"""


@pytest.mark.slow
def test_the_manuals_notebook_runs_in_a_jupyter_kernel_and_an_interrupt_saves(models, tmp_path):
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", 4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        cell.source = cell.source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(models["llama"]))
        cell.source = cell.source.replace('"steps": 5', '"steps": 1').replace(
            '"train.steps": 10', '"train.steps": 2'
        )
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    run = tmp_path / "runs/notebook"
    assert [step["step"] for step in read_metrics(run)] == [1, 2, 3]
    assert (run / "stop_reason").read_text() == "SIGINT\n" and (run / "checkpoints/step_000003").is_dir()


def test_a_partial_is_known_by_its_function_and_lists_of_rows_by_their_places():
    config = megarl.load_config(
        {"model.path": "m", "reward.fn": partial(settings_for, 1), "data.train": [ROWS, ROWS]}
    )
    assert (
        config.reward.fn[0].endswith(":settings_for")
        and "(1,)" in source_file(config.reward.fn[0]).read_text()
    )
    assert [path.rpartition("/")[2] for path in config.data.train] == ["rows1.jsonl", "rows2.jsonl"]


@pytest.mark.slow
def test_the_time_limit_counts_from_the_call_and_not_from_the_start_of_the_process(
    models, tmp_path, monkeypatch
):
    monkeypatch.setattr("psutil.Process.create_time", lambda process: time.time() - 7200)
    assert (
        len(read_metrics(megarl.train("grpo", small_job(models["llama"], tmp_path), {"run.max_hours": 1})))
        == 2
    )
