"""Unmodified Claude Code and Codex CLI, which `make test-all` installs. Neither has a network."""

import json
import os
import string
from functools import partial
from pathlib import Path

import anthropic
import pytest

import megarl
from megarl.config.agent import AgentConfig
from megarl.config.loading import load_config
from tests.support.agents import play, serving, user
from tests.support.offline import call_offline
from tests.support.running import ROOT, read_metrics, small_job
from tests.support.tiny import TEMPLATE, make_model

MODULES = ROOT / ".venv-npm/node_modules"
PROGRAMS = {"claude_code": "@anthropic-ai/claude-code-linux-*/claude", "codex": ".bin/codex"}
CALLS = {
    "claude_code": [("Bash", {"command": "echo $((6 * 7))"}), ("ToolSearch", {"query": "select:WebFetch"})],
    "codex": [("exec", {"input": "text(6 * 7)"}), ("clock.sleep", {"duration_ms": 1})],
}
# Claude Code answers a search with a `tool_reference`, which the model sees as the tool's schema.
RESULTS = {"claude_code": ["42", '"function": {"name": "WebFetch"'], "codex": ["42", "Sleep completed"]}


def arguments_of(name):
    if not (found := sorted(MODULES.glob(PROGRAMS[name]))):
        pytest.skip("needs `make .venv-npm/.installed`")
    permitted = ["--allowedTools", "Bash(echo:*)"] if name == "claude_code" else []
    return {"program": str(found[0]), "arguments": permitted}


def ten_calls(name, arguments, home):
    os.environ["HOME"] = home
    calls = [json.dumps({"name": tool, "arguments": given}) for tool, given in CALLS[name] * 5]
    replies = [*(f"<tool_call>{call}</tool_call>" for call in calls[:9]), "done"]
    limits = dict(max_context=100_000, max_prompt_tokens=90_000)
    (episode,) = play(
        AgentConfig(name, args=json.loads(arguments)), [{"messages": [user("go")]}], replies, True, **limits
    )
    assert not (episode.failure or episode.refusals), episode.notes
    assert len(episode.turns) == 10 and len(list(episode.samples())) == 1
    results = [message["content"] for message in episode.tree if message["role"] == "tool"]
    assert len(results) == 9, results
    assert all(part in result for part, result in zip(RESULTS[name] * 5, results, strict=False)), results
    assert not [entry for entry in os.listdir(home) if entry.startswith((".claude", ".codex"))]


def a_step(name, arguments, folder):
    model = make_model(Path(folder, "model"), "qwen2", max_position_embeddings=40_000, num_hidden_layers=1)
    own = {
        "agent": {"fn": name, "args": json.loads(arguments)},
        "rollout.stop": list(string.digits),
        "rollout.max_new_tokens": 200,
    }
    own |= {"rollout.prompts_per_step": 1, "rollout.group_size": 3, "train.steps": 1}
    own["data.chat_template"] = (
        "{{ tools | length if tools }}" + TEMPLATE
    )  # the schemas would double the prompt
    (step,) = read_metrics(megarl.train("agent", small_job(model, Path(folder)), own))
    assert (
        step["actor/grad_norm"] > 0
        and step["rollout/logprob_gap"] < 1e-4
        and not step.get("rollout/refusals")
    )


@pytest.mark.slow
@pytest.mark.parametrize("check", [ten_calls, a_step])
@pytest.mark.parametrize("name", PROGRAMS)
def test_ten_calls_are_one_sample_and_a_step_trains(name, check, tmp_path):
    call_offline("tests.agents.test_coding_agents", check, name, json.dumps(arguments_of(name)), tmp_path)


def test_a_billing_block_that_changes_splits_no_sample():
    with serving("fine") as served:
        history = [user("q")]
        for number in range(2):
            system = [
                {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {number}", "Help.")
            ]
            reply = served.anthropic().messages.create(
                model="m", system=system, messages=history, max_tokens=9
            )
            history += [{"role": "assistant", "content": reply.content}, user("more")]
    assert (
        len(served.samples()) == 1 and "billing" not in served.prompts()[0] and "Help." in served.prompts()[0]
    )


def test_a_deferred_tool_reaches_the_prompt_only_when_a_result_refers_to_it():
    schema = {"type": "object"}
    tools = [
        {"name": "search", "input_schema": schema},
        {"name": "fetch", "description": "Fetches a page.", "input_schema": schema, "defer_loading": True},
    ]
    replies = [
        f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>' for name in ("search", "fetch")
    ]
    with serving(*replies) as served:
        ask = partial(served.anthropic().messages.create, model="m", max_tokens=99, tools=tools)
        (search,) = ask(messages=[user("q")]).content

        def answered_with(name):
            found = [{"type": "tool_reference", "tool_name": name}]
            result = {"type": "tool_result", "tool_use_id": search.id, "content": found}
            return [user("q"), {"role": "assistant", "content": [search]}, user([result])]

        assert ask(messages=answered_with("fetch")).content[0].name == "fetch"
        with pytest.raises(anthropic.BadRequestError, match="not among the tools"):
            ask(messages=answered_with("other"))
    assert ["Fetches a page." in prompt for prompt in served.prompts()] == [False, True]
    assert len(served.samples()) == 1


def test_a_custom_tool_in_a_namespace_is_called_in_its_own_form():
    tools = [
        {
            "type": "namespace",
            "name": "files",
            "description": "",
            "tools": [{"type": "custom", "name": "patch"}],
        }
    ]
    with serving('<tool_call>{"name": "files.patch", "arguments": {"input": "+a"}}</tool_call>') as served:
        with served.openai().responses.stream(model="m", input="q", tools=tools) as stream:
            (call,) = stream.get_final_response().output
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
        served.openai().responses.create(model="m", input=[user("q"), call, result], tools=tools)
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "+a")
    assert len(served.samples()) == 1


def test_codex_as_a_command_is_refused():
    with pytest.raises(megarl.UserError, match="would send the prompts to OpenAI"):
        load_config(["model.path=m", "agent.command=codex exec"])
