"""Keys, and requests that no SDK would send."""

import gzip
import http.client
import json
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from megarl import UserError
from megarl.agents.server import MOST_BYTES, EndpointServer
from tests.support.agents import FUNCTION, PARAMETERS, TOOLS, byte_tokenizer, serving, user


def send(served, path, body, method="POST", **headers):
    connection = http.client.HTTPConnection(urlsplit(served.endpoint.base_url).netloc, timeout=20)
    connection.request(method, path, body, {"Authorization": f"Bearer {served.endpoint.api_key}", **headers})
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_a_wrong_or_expired_key_gets_401():
    with serving("fine") as served:
        assert urlsplit(served.endpoint.base_url).hostname == "127.0.0.1"
        with pytest.raises(openai.AuthenticationError):
            served.openai(api_key="sk-wrong").models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            served.anthropic(api_key="wrong").messages.create(model="m", messages=[user("q")], max_tokens=9)
        assert send(served, "/v1/models", None, "GET", Authorization="")[0] == 401
        served.say(user("q"))
        served.end_episode()
        with pytest.raises(openai.AuthenticationError, match="its episode has ended"):
            served.say(user("q"))
    assert len(served.engine.requests) == 1


def test_a_key_reaches_no_route_of_the_engine():
    with serving("fine") as served:
        for path in ("/generate", "/update_weights_from_tensor", "/v1/../flush_cache", "/v1/completions"):
            assert send(served, path, "{}")[0] == 404


def test_malformed_and_oversized_bodies_are_refused_and_the_episode_goes_on():
    with serving("fine") as served:
        for body, headers, status, words in [
            (b"", {}, 400, "not JSON"),
            (b"\xff{}", {}, 400, "not JSON"),
            (b"[]", {}, 400, "JSON object"),
            (b"{}", {}, 400, "no messages"),
            (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", {}, 400, "nested"),
            (b"[" * 1_000_000, {}, 400, "nested"),
            (b"{", {"Content-Length": str(1 << 40)}, 413, "16 MiB"),
            (gzip.compress(b" " * 2 * MOST_BYTES), {"Content-Encoding": "gzip"}, 413, "16 MiB"),
            (b"not gzip", {"Content-Encoding": "gzip"}, 400, ""),
        ]:
            found, text = send(served, "/v1/chat/completions", body, **headers)
            assert found == status and words in text, body[:20]
        assert send(served, "/v1/chat/completions", json.dumps({"messages": [user("\ud800")]}))[0] == 200
    assert served.prompts() == ["u:\\ud800</s>a:"]


CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
VALID = {
    "chat/completions": {
        "messages": [
            user([{"type": "text", "text": "q"}]),
            {"role": "assistant", "content": "", "reasoning_content": "r", "tool_calls": [CALL]},
            {"role": "tool", "content": "r", "tool_call_id": "c", "name": "look"},
        ],
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "look"}},
        "stop": ["x"],
        "stream": True,
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"thinking": True},
        "temperature": 1,
        "n": 1,
    },
    "responses": {
        "input": [
            user("q"),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "r"}]},
            {"type": "function_call", "call_id": "c", **CALL["function"]},
            {"type": "function_call_output", "call_id": "c", "output": "r"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": "auto",
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "text"}},
        "include": [],
        "max_output_tokens": 9,
    },
    "messages": {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            user("q"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            user([{"type": "tool_result", "tool_use_id": "c", "content": "r"}]),
        ],
        "tools": [{"name": "look", "input_schema": PARAMETERS}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "stop_sequences": ["x"],
        "max_tokens": 9,
    },
}
WRONG = [None, True, -1, 1.5, "", "x", [], [None], [[]], {}, {"type": []}]


def spoiled(value):
    """With each of its parts replaced by each wrong value."""
    yield from WRONG
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for part in spoiled(value[key]):
            changed = value.copy()
            changed[key] = part
            yield changed


@pytest.mark.parametrize("path", VALID)
def test_no_value_in_any_field_fails_the_episode(path):
    with serving("fine", max_turns=10_000) as served:
        assert send(served, f"/v1/{path}", json.dumps(VALID[path]))[0] == 200
        for body in spoiled(VALID[path]):
            assert send(served, f"/v1/{path}", json.dumps(body))[0] in (200, 400), body


def test_an_empty_prompt_is_refused_and_a_huge_one_is_estimated():
    with serving("fine", tokenizer=byte_tokenizer(None)) as served:
        assert send(served, "/v1/chat/completions", json.dumps({"messages": [user("")]}))[0] == 400
        huge = [user("q"), {"role": "assistant", "content": "x" * 10_000_000}, user("q")]
        counted = served.anthropic().messages.count_tokens(model="m", messages=huge).input_tokens
        assert counted == pytest.approx(10_000_000, rel=0.01)


def test_an_address_that_is_not_this_machines_is_refused():
    with pytest.raises(UserError, match=r"agent\.host=.* is no address"):
        EndpointServer("not an address..", 100)


def test_a_request_with_too_many_messages_or_values_is_refused_before_it_is_read():
    with serving("fine", max_context=10**6, max_prompt_tokens=10**6) as served:
        status, text = send(served, "/v1/chat/completions", json.dumps({"messages": [user("")] * 100_001}))
        assert status == 400 and "more than 10,000 items" in text
        status, text = send(served, "/v1/chat/completions", json.dumps({"metadata": {"a": [[]] * 600_000}}))
        assert status == 413 and "500,000 values" in text
        commas = {"messages": [user("q")], "user": '",' * 600_000}
        assert send(served, "/v1/chat/completions", json.dumps(commas))[0] == 200
