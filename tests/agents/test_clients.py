"""The real OpenAI and Anthropic clients against the endpoint."""

import json

import anthropic
import openai
import pytest

from megarl.agents.apis.common import ApiError
from tests.support.agents import FUNCTION, PARAMETERS, TOOLS, byte_tokenizer, call_text, serving, user

STREAMING = pytest.mark.parametrize("streams", [False, True])
REPLIES = [
    f"<think>\nab first\n</think>\n\nI will look.\n{call_text('ab')}\n{call_text('é')}",
    call_text("cab"),
    "It is ab. ",
]
FLAT_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "look", "input_schema": PARAMETERS}]


def assert_one_sample_of_the_sampled_ids(served):
    (sample,) = served.samples()
    assert sample.labels[sample.trained].tolist() == [token for ids in served.engine.sampled for token in ids]
    assert served.prompts()[-1] == (
        f"tools:look</s>s:Be brief.</s>u:q</s>a:{REPLIES[0]}</s>t:found ab</s>t:found é</s>"
        f"a:{REPLIES[1]}</s>t:found cab</s>a:"
    )


@STREAMING
def test_chat_completions(streams):
    with serving(*REPLIES) as served:
        client, choices = served.openai().chat.completions, []
        messages = [{"role": "system", "content": "Be brief."}, user([{"type": "text", "text": "q"}])]
        for _ in REPLIES:
            options = dict(model="any", messages=messages, tools=TOOLS)
            if streams:
                with client.stream(**options, stream_options={"include_usage": True}) as stream:
                    completion = stream.get_final_completion()
            else:
                completion = client.create(**options)
            choices.append(choice := completion.choices[0])
            assert completion.usage.prompt_tokens == len(served.engine.requests[-1].prompt)
            assert completion.usage.completion_tokens == len(served.engine.sampled[-1])
            messages.append(choice.message)
            for call in choice.message.tool_calls or ():
                word = json.loads(call.function.arguments)["word"]
                messages.append({"role": "tool", "tool_call_id": call.id, "content": f"found {word}"})
    assert [choice.finish_reason for choice in choices] == ["tool_calls", "tool_calls", "stop"]
    assert (choices[0].message.reasoning_content, choices[0].message.content) == ("ab first", "I will look.")
    assert choices[2].message.content == "It is ab. "
    assert_one_sample_of_the_sampled_ids(served)


@STREAMING
@pytest.mark.parametrize("keeps_history", [False, True])
def test_responses(streams, keeps_history):
    with serving(*REPLIES) as served:
        client, items, responses = served.openai().responses, [user("q")], []
        for _ in REPLIES:
            options = dict(model="any", input=items, instructions="Be brief.", tools=FLAT_TOOLS)
            if responses and not keeps_history:
                options["previous_response_id"] = responses[-1].id
            if streams:
                with client.stream(**options) as stream:
                    responses.append(stream.get_final_response())
            else:
                responses.append(client.create(**options))
            items = [*items, *responses[-1].output] if keeps_history else []
            for call in [item for item in responses[-1].output if item.type == "function_call"]:
                found = f"found {json.loads(call.arguments)['word']}"
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": found})
    assert [item.type for item in responses[0].output] == ["reasoning", "message", *["function_call"] * 2]
    assert responses[0].output[0].content[0].text == "ab first"
    assert responses[2].output_text == "It is ab. " and responses[2].status == "completed"
    assert responses[2].usage.output_tokens == len(served.engine.sampled[-1])
    assert_one_sample_of_the_sampled_ids(served)


@STREAMING
def test_messages(streams):
    with serving(*REPLIES) as served:
        client, messages, replies = served.anthropic().messages, [user("q")], []
        for _ in REPLIES:
            options = dict(model="any", messages=messages, system="Be brief.", tools=ANTHROPIC_TOOLS)
            counted = client.count_tokens(**options).input_tokens
            if streams:
                with client.stream(**options, max_tokens=999) as stream:
                    replies.append(stream.get_final_message())
            else:
                replies.append(client.create(**options, max_tokens=999))
            assert counted == replies[-1].usage.input_tokens == len(served.engine.requests[-1].prompt)
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": f"found {block.input['word']}"}
                for block in replies[-1].content
                if block.type == "tool_use"
            ]
            messages += [{"role": "assistant", "content": replies[-1].content}, user(results)]
    assert [reply.stop_reason for reply in replies] == ["tool_use", "tool_use", "end_turn"]
    assert [block.type for block in replies[0].content] == ["thinking", "text", "tool_use", "tool_use"]
    assert_one_sample_of_the_sampled_ids(served)


def test_a_stop_string_is_trained_but_not_shown():
    with serving("cab END more") as served:
        assert served.say(user("q"), stop=["END"])["content"] == "cab "
        served.say(user("q"), {"role": "assistant", "content": "cab"}, user("on"), max_tokens=1)
        reply = served.anthropic().messages.create(
            model="m", messages=[user("r")], max_tokens=99, stop_sequences=["END"]
        )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("cab ", "stop_sequence", "END")
    assert served.trained() == ["cab ENDc", "cab END"]


def test_the_smaller_token_limit_applies_and_the_runs_sampling_wins():
    with serving("0123456789", max_new_tokens=6) as served:
        client = served.openai()
        for limit, expected in ((3, "012"), (99, "012345")):
            options = dict(model="m", messages=[user("q")], max_completion_tokens=limit, temperature=0)
            (choice,) = client.chat.completions.create(**options).choices
            assert (choice.message.content, choice.finish_reason) == (expected, "length")
        response = client.responses.create(model="m", input="q", max_output_tokens=2)
        reply = served.anthropic().messages.create(model="m", messages=[user("q")], max_tokens=2)
    assert (response.output_text, response.incomplete_details.reason) == ("01", "max_output_tokens")
    assert reply.stop_reason == "max_tokens"
    assert {request.sampling.temperature for request in served.engine.requests} == {1}
    assert served.session.overruled == {"temperature"}


def test_a_full_context_is_the_error_that_agents_look_for_and_the_episode_goes_on():
    with serving("fine", max_prompt_tokens=50, max_context=100) as served:
        served.say(user("q"))
        for text in ("x" * 200, "x" * 2_000_000):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 99") as caught:
                served.say(user(text))
            assert caught.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 205 tokens > 99"):
            served.anthropic().messages.create(model="m", messages=[user("x" * 200)], max_tokens=9)
        served.say(user("a summary"))
    assert served.trained() == ["fine</s>"] * 2 and served.session.limit_reached is None
    assert [each["content"] for each in served.session.history.as_logged()] == [
        "q",
        "fine",
        "a summary",
        "fine",
    ]


def test_the_model_list_and_token_counts():
    with serving("fine") as served:
        for client in (served.openai(), served.anthropic()):
            assert [model.id for model in client.models.list()] == ["policy"]
            assert client.models.retrieve("org/name").id == "org/name"
        assert served.openai().responses.input_tokens.count(model="m", input="q").input_tokens == 6
    assert not served.engine.requests and served.session.history.as_logged() == []


def test_a_required_call_begins_in_the_prompt():
    with serving('look", "arguments": {"word": "x"}}</tool_call>', ' "arguments": {}}</tool_call>') as served:
        any_tool = served.say(user("q"), tools=TOOLS, tool_choice="required")
        named = served.say(
            user("r"), tools=TOOLS, tool_choice={"type": "function", "function": {"name": "look"}}
        )
        result = {"role": "tool", "content": "found", "tool_call_id": named["tool_calls"][0]["id"]}
        served.say(user("r"), named, result, tools=TOOLS)
    assert any_tool["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"word": "x"}'}
    assert served.prompts()[1].endswith('a:<tool_call>{"name": "look",')
    assert len(served.samples()) == 2 and "look" not in served.trained()[1]


def test_the_assistants_last_words_are_continued_and_not_trained():
    with serving("ab.") as served:
        client, begun = served.anthropic().messages, {"role": "assistant", "content": "It is c"}
        assert client.create(model="m", messages=[user("q"), begun], max_tokens=9).content[0].text == "ab."
        whole = {"role": "assistant", "content": "It is cab."}
        client.create(model="m", messages=[user("q"), whole, user("on")], max_tokens=9)
    assert served.prompts()[0] == "u:q</s>a:It is c" and served.trained() == ["ab.</s>" * 2]


def test_json_without_a_marker_is_a_call_only_of_a_tool_on_offer():
    texts = [f'It is {{"name": "{name}", "parameters": {{}}}}' for name in ("job", "look")]
    with serving(*texts) as served:
        assert served.say(user("q"), tools=TOOLS) == {"role": "assistant", "content": texts[0]}
        assert served.say(user("q"), tools=TOOLS)["tool_calls"][0]["function"]["name"] == "look"


def test_a_faulty_schema_does_not_fail_the_episode():
    function = FUNCTION | {"parameters": {"properties": {"word": {"anyOf": 3}}}}
    text = "<tool_call><function=look><parameter=word>1</parameter></function></tool_call>"
    with serving(text) as served:
        (call,) = served.say(user("q"), tools=[{"type": "function", "function": function}])["tool_calls"]
    assert call["function"]["arguments"] == '{"word": "1"}'


def test_calls_that_are_malformed_unwanted_or_too_many():
    broken = '<tool_call>{"name": "look", "arguments": </tool_call>'
    with serving(broken, call_text("x"), call_text("x") + call_text("y")) as served:
        assert served.say(user("q"), tools=TOOLS) == {"role": "assistant", "content": broken}
        assert served.say(user("q"), tools=TOOLS, tool_choice="none")["content"] == call_text("x")
        assert len(served.say(user("q"), tools=TOOLS, parallel_tool_calls=False)["tool_calls"]) == 1


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"response_format": {"type": "regex"}}, "response_format.type"),
        ({"extra_body": {"lora_path": "x"}}, "lora_path"),
        (
            {"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}},
            "chat_template_kwargs.chat_template",
        ),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"messages": [user([{"type": "image_url"}])]}, "messages"),
        ({"messages": [user([{"type": "input_audio"}])]}, "messages[0].content[0].type"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, parameter):
    with serving("fine") as served, pytest.raises(openai.BadRequestError) as caught:
        served.openai().chat.completions.create(**{"model": "m", "messages": [user("q")]} | options)
    assert caught.value.param == parameter and parameter in caught.value.message
    assert not served.engine.requests


def test_reasoning_under_either_name_reaches_the_template_and_an_unknown_field_is_refused():
    tokenizer = byte_tokenizer(
        "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }};{% endfor %}"
    )
    with serving("x", tokenizer=tokenizer) as served:
        served.say(user("q"), {"role": "assistant", "content": "a", "reasoning": "WHY"}, user("r"))
        with pytest.raises(openai.BadRequestError, match=r"messages\[0\]\.screenshot"):
            served.say(user("q") | {"screenshot": "s.png"})
    assert served.prompts() == ["|q;WHY|a;|r;"]


@pytest.mark.parametrize(
    ("api", "message", "field"),
    [
        ("chat", user("q") | {"reasoning": "x"}, "reasoning"),
        ("chat", user([{"type": "text", "text": "q", "mood": "calm"}]), "content[0].mood"),
        ("messages", {"role": "assistant", "content": "a", "reasoning_content": "x"}, "reasoning_content"),
        ("messages", user([{"type": "tool_result", "tool_use_id": "1", "output": "r"}]), "content[0].output"),
        ("responses", {"role": "assistant", "content": "a", "tool_calls": [{}]}, "tool_calls"),
        ("responses", {"type": "function_call", "call_id": "1", "name": "f", "args": {"x": 1}}, "args"),
    ],
)
def test_each_api_refuses_an_unknown_field_by_name(api, message, field):
    with serving("x") as served, pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as caught:
        if api == "chat":
            served.say(message)
        elif api == "messages":
            served.anthropic().messages.create(model="m", max_tokens=9, messages=[message])
        else:
            served.openai().responses.create(model="m", input=[message])
    assert f"[0].{field} is not supported" in caught.value.message


def test_a_summary_of_reasoning_an_assistants_name_and_text_parts_reach_the_template():
    template = "{% for m in messages %}{{ m.name }}|{{ m.reasoning_content }}|{{ m.content }};{% endfor %}"
    thought = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "WHY"}]}
    with serving("x", tokenizer=byte_tokenizer(template)) as served:
        said = {"role": "assistant", "content": "a"}
        served.openai().responses.create(model="m", input=[user("q"), thought, said, user("r")])
        served.say(said | {"name": "Ann"}, user([{"type": "text", "text": text} for text in "qr"]))
    assert served.prompts() == ["||q;|WHY|a;||r;", "Ann||a;||q\nr;"]


def test_a_stream_that_waits_outlasts_the_clients_read_time_out(monkeypatch):
    monkeypatch.setattr("megarl.agents.server.PING_SECONDS", 0.1)
    with serving("fine", delay=2.5) as served:
        options, asked = dict(timeout=1.5, max_retries=0), [user("q")]
        chunks = served.openai(**options).chat.completions.create(model="m", messages=asked, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "fine"
        with served.openai(**options).responses.stream(model="m", input="q") as stream:
            assert stream.get_final_response().output_text == "fine"
        with served.anthropic(**options).messages.stream(model="m", messages=asked, max_tokens=9) as stream:
            assert stream.get_final_text() == "fine"
    assert len(served.samples()) == 3


@pytest.mark.parametrize(("allowed", "is_call"), [("look", True), ("other", False)])
def test_a_call_outside_allowed_tools_stays_text(allowed, is_call):
    call = '<tool_call>{"name": "look", "arguments": {"word": "a"}}</tool_call>'
    tools = [*TOOLS, {"type": "function", "function": {"name": "other"}}]
    limit = {"mode": "auto", "tools": [{"type": "function", "function": {"name": allowed}}]}
    with serving(call) as served:
        reply = served.say(
            user("q"), tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": limit}
        )
        flat = [{"type": "function", **tool["function"]} for tool in tools]
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": allowed}]}
        response = served.openai().responses.create(
            model="m", input="q", tools=flat, tool_choice=choice, max_tool_calls=2
        )
    assert ("tool_calls" in reply, response.output[0].type == "function_call") == (is_call, is_call)


def test_a_failure_after_a_stream_has_begun_reaches_the_client_as_an_error(monkeypatch):
    monkeypatch.setattr("megarl.agents.server.PING_SECONDS", 0.05)
    with serving("fine", delay=0.3) as served:
        answer = served.session.answer

        async def refused_late(*arguments):
            await answer(*arguments)
            raise ApiError("too late")

        served.session.answer = refused_late
        with pytest.raises(openai.APIError, match="too late"):
            list(served.openai().chat.completions.create(model="m", messages=[user("q")], stream=True))
        with pytest.raises(anthropic.APIStatusError, match="too late"):
            list(
                served.anthropic().messages.create(model="m", messages=[user("q")], max_tokens=9, stream=True)
            )
