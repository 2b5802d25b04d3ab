"""`megarl serve` as a real process, through the real clients."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from subprocess import PIPE, Popen

import anthropic
import openai
import pytest

from megarl.tracking.reading import logged_messages, read_rows
from tests.support.running import FORKED_SGLANG, ROOT, small_job, train_here, write_jsonl
from tests.support.stock_sglang import KEY, stock_server
from tests.support.tiny import TEMPLATE, make_model


@contextmanager
def served(target, *settings, **variables):
    command = [sys.executable, "-m", "megarl.cli", "serve", str(target), "--port", "0", *settings]
    with Popen(command, stdout=PIPE, text=True, env=os.environ | variables, cwd=ROOT) as server:
        try:
            line = next(line for line in server.stdout if line.startswith("Serving"))
            url, key = re.search(r"at (\S+) with the key (\S+)", line).groups()
            key = variables.get("MEGARL_API_KEY", key)
            yield (
                openai.OpenAI(base_url=url, api_key=key),
                anthropic.Anthropic(base_url=url, api_key=key),
                line,
            )
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def look(word: str) -> str:
    """Looks a word up.

    Args:
        word: The word.
    """
    return "found"


CALL = '<tool_call>{"name": "look", "arguments": {"word": "a"}}</tool_call>'


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", "sglang"])
def test_greedy_replies_and_calls_are_the_last_evaluations(tmp_path, engine):
    """A short supervised run teaches the model to call its tool, and a step of GRPO with LoRA follows."""
    model, template = (
        make_model(tmp_path / "base", "qwen2", max_position_embeddings=900, num_hidden_layers=2),
        tmp_path / "template.jinja",
    )
    template.write_text(
        "{{ tools | length if tools }}{% for m in messages %}{{ m.role[0] }}={{ m.content }}</s>"
        "{% endfor %}{{ 'a=' if add_generation_prompt }}"
    )
    shared = {"data.chat_template": template, "data.system_prompt": "hi", "data.prompt_template": "{prompt}!"}
    turns = [{"role": "user", "content": "go"}, {"role": "assistant", "content": CALL}]
    turns += [{"role": "tool", "content": "found"}, {"role": "assistant", "content": "done"}]
    row = {"messages": turns, "tools": [{"name": "look", "parameters": {}}]}
    warm = {
        "run.dir": tmp_path / "warm",
        "model.path": model,
        "data.train": write_jsonl(tmp_path / "sft.jsonl", [row]),
    }
    train_here(
        warm | shared | {"sft.rows_per_step": 1, "train.steps": 60, "train.lr": 0.01, "checkpoint.every": 0},
        "sft",
    )
    rows = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "go"}])
    changes = dict(
        env__cls="tools", env__args__tools=f"{__file__}:look", lora__rank=2, train__steps=1, train__lr=1e-4
    )
    changes |= dict(
        data__train=rows, data__eval=rows, rollout__max_new_tokens=80, rollout__prompts_per_step=1
    )
    train_here(small_job(tmp_path / "warm/hf", tmp_path, **changes) | shared)
    (episode,) = read_rows(tmp_path / "run/trajectories/eval_000001.csv")
    assert [message["content"] for message in logged_messages(episode)] == [
        "hi",
        "go!",
        CALL,
        "found",
        "done",
    ]

    with served(tmp_path / "run", f"rollout.engine={engine}", **FORKED_SGLANG) as (client, claude, _):
        ask = dict(model="any", temperature=0)
        first = client.chat.completions.create(messages=turns[:1], **ask)
        (call,) = first.choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("look", '{"word": "a"}')
        assert first.usage.prompt_tokens == int(episode["prompt_tokens"])
        history = [
            turns[0],
            first.choices[0].message,
            {"role": "tool", "tool_call_id": call.id, "content": "found"},
        ]
        assert client.chat.completions.create(messages=history, **ask).choices[0].message.content == "done"
        greedy = dict(model="any", max_tokens=200, extra_body={"temperature": 0})
        (block,) = claude.messages.create(messages=turns[:1], **greedy).content
        assert (block.name, block.input) == ("look", {"word": "a"})
        result = {"type": "tool_result", "tool_use_id": block.id, "content": "found"}
        history = [turns[0], {"role": "assistant", "content": [block]}, {"role": "user", "content": [result]}]
        assert claude.messages.create(messages=history, **greedy).content[0].text == "done"
        response = client.responses.create(input="go", **ask)
        result = {"type": "function_call_output", "call_id": response.output[0].call_id, "output": "found"}
        assert (
            client.responses.create(input=[result], previous_response_id=response.id, **ask).output_text
            == "done"
        )

        def sample(seed):
            return client.chat.completions.create(
                model="m", messages=turns[:1], temperature=9, seed=seed, max_tokens=9
            )

        assert sample(1).choices == sample(1).choices != sample(2).choices and sample(1).id != sample(1).id
        with pytest.raises(openai.BadRequestError, match="temperature must be a number"):
            client.chat.completions.create(model="m", messages=turns[:1], temperature=-1)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "part"), [("sglang", ""), ("local", "checkpoints/step_000002")])
def test_sglang_and_a_checkpoint_answer_as_the_evaluation_did(models, tmp_path, engine, part):
    train_here(
        small_job(
            models["llama"],
            tmp_path,
            data__eval=tmp_path / "prompts.jsonl",
            eval__max_prompts=4,
            log__trajectories="jsonl",
        )
    )
    variables = {"MEGARL_API_KEY": "made-up-key", **FORKED_SGLANG}
    with served(tmp_path / "run" / part, f"rollout.engine={engine}", **variables) as (client, _, line):
        assert "made-up-key" not in line
        for row in read_rows(tmp_path / "run/trajectories/eval_000002.jsonl"):
            reply = client.chat.completions.create(model="m", messages=row["messages"][:1], temperature=0)
            assert reply.choices[0].message.content == row["response"]


@pytest.mark.slow
def test_requests_at_once_each_get_their_own_sampling_and_schema(models):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["yes", "no"]}}}
    kinds = [
        dict(temperature=0),
        dict(temperature=2, seed=1),
        dict(top_p=0.5, seed=2),
        dict(response_format=schema, seed=3),
    ]
    with served(models["llama"]) as (client, _, _), ThreadPoolExecutor(8) as pool:

        def ask(options):
            asked = dict(model="m", messages=[{"role": "user", "content": str(options)[:30]}], max_tokens=100)
            return client.chat.completions.create(**asked, **options).choices[0].message.content

        alone = list(map(ask, kinds))
        assert list(pool.map(ask, kinds * 2)) == alone * 2 and alone[-1] in ('"yes"', '"no"')


@pytest.mark.slow
def test_the_manuals_command_serves_an_export_with_the_runs_template(models, tmp_path):
    """On a CPU, the command's module runs through our launcher, which supplies SGLang's missing kernels."""
    command = re.search(r"-m sglang.launch_server (.*)", (ROOT / "docs/serving.md").read_text())[1]
    arguments = (
        command.replace("runs/mine", str(tmp_path / "run")).replace("--tp-size 8", "--tp-size 1").split()
    )
    (tmp_path / "template.jinja").write_text(TEMPLATE.replace("a:", "{{ mark }}:"))
    shaping = dict(data__chat_template=tmp_path / "template.jinja", data__chat_template_kwargs__mark="m")
    evaluating = dict(data__eval=tmp_path / "prompts.jsonl", eval__max_prompts=4, log__trajectories="jsonl")
    train_here(small_job(models["llama"], tmp_path, **shaping, **evaluating))
    with stock_server(tmp_path / "run/hf", tmp_path, *arguments) as (_, port):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY)
        for row in read_rows(tmp_path / "run/trajectories/eval_000002.jsonl"):
            asked = dict(model="m", messages=row["messages"][:1], temperature=0, max_tokens=12)
            reply = client.chat.completions.create(**asked, extra_body={"skip_special_tokens": False})
            assert reply.choices[0].message.content == row["response"]
            assert reply.usage.prompt_tokens == row["prompt_tokens"]
