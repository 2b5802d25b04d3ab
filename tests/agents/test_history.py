"""Which tokens an agent's calls are trained on."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.agents import TEMPLATE, TOOLS, assistant, byte_tokenizer, call_text, serving, user
from tests.support.templates import TEMPLATES, each_of

JSON_CALL = '<tool_call>\n{"name":"look",  "arguments":{"word":"cab"}}\n</tool_call>'
BAR = "\N{FULLWIDTH VERTICAL LINE}"
DEEPSEEK_CALL = (
    '<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>look\n```json\n{"word":"cab"}\n```'
    "<|tool▁call▁end|><|tool▁calls▁end|>"
).replace("|", BAR)
DEEPSEEK_STOP = f"<{BAR}end▁of▁sentence{BAR}>"
# The stop token after a call, the reasoning and the call, as each model writes them.
NATIVE = {
    "DeepSeek-R1": (DEEPSEEK_STOP, "ab\n</think>", DEEPSEEK_CALL),
    "DeepSeek-V3": (DEEPSEEK_STOP, "", DEEPSEEK_CALL),
    "GLM-4.5": (
        "<|observation|>",
        "\n<think>ab</think>\n",
        "<tool_call>look\n<arg_key>word</arg_key>\n<arg_value>cab</arg_value>\n</tool_call>",
    ),
    "Gemma-3": ("<end_of_turn>", "", JSON_CALL),
    "Llama-3.1": ("<|eot_id|>", "", '{"name":"look",  "parameters":{"word":"cab"}}'),
    "Mistral-7B-Instruct-v0.2": ("</s>", "", " " + JSON_CALL),
    "Qwen2.5": ("<|im_end|>", "", JSON_CALL),
    "Qwen3": ("<|im_end|>", "<think>\nab\n</think>\n\n", JSON_CALL),
    "Qwen3-Instruct-2507": ("<|im_end|>", "", JSON_CALL),
    "Qwen3.5-thinking": (
        "<|im_end|>",
        "ab\n</think>\n\n",
        "<tool_call>\n<function=look>\n<parameter=word>\ncab\n</parameter>\n</function>\n</tool_call>",
    ),
    "gpt-oss": (
        "<|call|>",
        "<|channel|>analysis<|message|>ab<|end|><|start|>assistant",
        '<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"word":"cab"}',
    ),
}
PUBLISHED = each_of(TEMPLATES)


def count_in(part, whole):
    return sum(list(whole[start : start + len(part)]) == part for start in range(len(whole)))


@PUBLISHED
def test_three_calls_keep_their_sampled_ids_on_a_published_template(template):
    stop, reasoning, call = NATIVE[template.name]
    tokenizer = byte_tokenizer(template.text, stop)
    strips = template.name == "DeepSeek-R1"  # all earlier reasoning, and it opens none after a tool's result
    replies = [reasoning + call, *[call if strips else reasoning + call] * 2]
    with serving(*replies, tokenizer=tokenizer) as served:
        messages = [user("q")]
        for number in range(3):
            (made,) = served.say(*messages, tools=TOOLS)["tool_calls"]
            assert (made["function"]["name"], json.loads(made["function"]["arguments"])) == (
                "look",
                {"word": "cab"},
            )
            made["function"]["arguments"] = '{\n"word"\n:\n"\\u0063ab"}'
            messages.append({"role": "assistant", "content": None, "tool_calls": [made]})  # without reasoning
            messages.append({"role": "tool", "tool_call_id": made["id"], "content": f"result {number}"})
    sampled, last = served.engine.sampled[0], served.engine.requests[-1].prompt
    assert "result 0" in served.prompts()[-1] and "result 1" in served.prompts()[-1]
    assert "".join(served.trained()) == stop.join([*replies, ""])
    assert count_in(sampled[len(reasoning) :] if strips else sampled, last) == 2
    # Mistral's writes a space before each reply, which only a SentencePiece tokenizer would take off ours.
    assert len(served.samples()) == {"DeepSeek-R1": 2, "Mistral-7B-Instruct-v0.2": 3}.get(template.name, 1)


@PUBLISHED
@pytest.mark.parametrize("effort", [None, "none"])
def test_a_required_call_follows_a_published_templates_generation_prompt(template, effort):
    stop, _, call = NATIVE[template.name]
    rest = '{"word":"cab"}' if template.name == "gpt-oss" else None
    rest = f"look<|channel|>commentary json<|message|>{rest}" if rest else call[call.index("look") :]
    tokenizer = byte_tokenizer(template.text, stop)
    with serving(rest, tokenizer=tokenizer) as served:
        messages, options = [user("q")], dict(tools=TOOLS, reasoning_effort=effort)
        for _ in range(2):
            reply = served.say(*messages, tool_choice="required", **options)
            (made,) = reply["tool_calls"]
            assert (
                made["function"] == {"name": "look", "arguments": '{"word": "cab"}'}
                and "content" not in reply
            )
            messages += [reply, {"role": "tool", "tool_call_id": made["id"], "content": "result"}]
        served.say(user("q"), **options)
    first, _, free = served.prompts()
    assert first.startswith(free) and first[-120:].count("</think>") <= 1
    assert count_in(served.engine.sampled[0], served.engine.requests[1].prompt) == 1


@PUBLISHED
def test_a_tools_result_is_written_as_the_template_writes_it(template):
    stop, reasoning, call = NATIVE[template.name]
    tokenizer = byte_tokenizer(template.text, stop)
    with serving(reasoning + call, tokenizer=tokenizer) as served:
        reply = served.say(user("q"), tools=TOOLS)
        served.say(user("q"), reply, result := {"role": "tool", "content": "RESULT"}, tools=TOOLS)
    if template.name in ("Gemma-3", "Mistral-7B-Instruct-v0.2"):  # which have no such role
        reply, result = assistant("a call"), user("RESULT")
    elif "DeepSeek" not in template.name:  # whose templates take the arguments as text
        reply["tool_calls"][0]["function"]["arguments"] = {"word": "cab"}
    own = tokenizer.apply_chat_template(
        [user("q"), {"content": ""} | reply, result], tokenize=False, add_generation_prompt=True
    )
    assert served.prompts()[1].endswith(own[own.index("RESULT") - 12 :])


def test_words_that_the_agent_wrote_do_not_gain_a_replys_reasoning():
    with serving("<think>hm</think>Yes") as served:
        opening = [user("an example"), assistant("Yes"), user("q")]
        served.say(*opening)
        served.say(*opening, assistant("Yes"), user("on"))
        served.say(user("another"), assistant("Yes"), user("on"))
    assert [prompt.count("hm") for prompt in served.prompts()] == [0, 1, 0] and len(served.samples()) == 2


def test_a_reply_is_known_with_its_stop_string_put_back():
    with serving("<think>hm</think>cab END") as served:
        served.say(user("q"), stop="END")
        served.say(user("q"), assistant("cab END"), user("on"))
    assert len(served.samples()) == 1


def test_a_template_that_strips_reasoning_is_followed():
    tokenizer = byte_tokenizer(TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    with serving("<think>hm</think>cab", tokenizer=tokenizer) as served:
        served.say(user("q"), served.say(user("q")), user("on"))
    assert served.prompts()[1] == "u:q</s>a:cab</s>u:on</s>a:"
    assert count_in(served.engine.sampled[0][-4:], served.engine.requests[1].prompt) == 1
    assert served.trained() == ["<think>hm</think>cab</s>"] * 2


def test_what_the_agent_wrote_or_edited_is_context():
    with serving("cab", call_text("x"), "end") as served:
        served.say(user("q"), assistant("an example"), user("r"))
        called = served.say(
            user("q"), assistant("an example"), user("r"), assistant("cab!"), user("s"), tools=TOOLS
        )
        called["tool_calls"][0]["function"]["arguments"] = '{"word": "y"}'
        served.say(user("s"), called, user("t"), tools=TOOLS)
    assert served.trained() == ["cab</s>", call_text("x") + "</s>", "end</s>"]
    assert '"y"' in served.prompts()[2] and '"x"' not in served.prompts()[2]


def test_sub_agents_and_rewritten_history_are_branches_and_replies_keep_their_ids_there():
    with serving("ab 1", "ab 2", "ab 3", "ab 4") as served:
        first = served.say(user("q"))
        served.say(user("a sub-agent"))
        served.say(user("q"), first, user("on"))
        served.say(user("a summary"), first, user("on"), tools=TOOLS)
    assert served.trained() == [f"ab {number}</s>" for number in (1, 2, 3, 4)]
    for request, sample in zip(served.engine.requests, served.samples(), strict=True):
        assert sample.input_ids[: len(request.prompt)].tolist() == request.prompt.tolist()
    assert [count_in(served.engine.sampled[0], each.prompt) for each in served.engine.requests] == [
        0,
        0,
        1,
        1,
    ]
    logged = served.session.history.as_logged()
    assert [each.get("turn") for each in logged] == [None, 1, None, 3, None, 2, None, None, None, 4]
    assert [index for index, each in enumerate(logged) if "parent" in each] == [4, 6]


def test_a_repeat_is_a_new_branch_also_in_parallel():
    with serving("x", "y", "z", delay=0.2) as served, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: served.say(user("q"))["content"], range(3)))
    assert sorted(replies) == ["x", "y", "z"] and sorted(served.trained()) == ["x</s>", "y</s>", "z</s>"]
    assert len({request.seed for request in served.engine.requests}) == 3


def test_a_retry_that_the_sdk_marks_gets_the_same_reply_and_is_trained_once():
    with serving("x", "y") as served:
        served.say(user("q"))
        assert served.say(user("q"), extra_headers={"X-Stainless-Retry-Count": "1"})["content"] == "x"
    assert served.trained() == ["x</s>"]


def test_an_sdk_that_times_out_and_retries_costs_one_turn():
    with serving("x", "y", delay=1) as served:
        client = served.openai(timeout=0.4, max_retries=5)
        completion = client.chat.completions.create(model="m", messages=[user("q")])
    assert completion.choices[0].message.content == "x"
    assert len(served.engine.requests) == 1 and served.trained() == ["x</s>"]


def test_a_reply_that_was_never_delivered_is_trained_only_if_it_is_asked_for_again():
    with serving("x", "y", "z", delay=0.5) as served:
        client = served.openai(timeout=0.2, max_retries=0).chat.completions
        for text in "qr":
            with pytest.raises(openai.APITimeoutError):
                client.create(model="m", messages=[user(text)])
        time.sleep(0.6)
        assert served.say(user("q"))["content"] == "x"
    assert served.trained() == ["x</s>"]
    assert [each["content"] for each in served.session.history.as_logged()] == ["q", "x"]


def test_a_long_conversation_stays_one_sample():
    with serving(call_text("ab"), max_turns=40) as served:
        client, messages = served.openai().chat.completions, [user("q")]
        for _ in range(40):
            reply = client.create(model="m", messages=messages, tools=TOOLS).choices[0].message
            messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "r"}]
        with pytest.raises(openai.BadRequestError, match=r"agent\.max_calls"):
            client.create(model="m", messages=messages, tools=TOOLS)
    assert served.prompts()[-1] == "tools:look</s>u:q</s>a:" + f"{call_text('ab')}</s>t:r</s>a:" * 39
    assert len(served.samples()) == 1


def test_gpt_osss_words_before_a_call_reach_the_agent_plain_and_survive_a_rewritten_history():
    stop, reasoning, call = NATIVE["gpt-oss"]
    preamble = "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant"
    tokenizer, result = byte_tokenizer(TEMPLATES["gpt-oss"].text, stop), {"role": "tool", "content": "r"}
    with serving(reasoning + preamble + call, tokenizer=tokenizer) as served:
        reply = served.say(user("q"), tools=TOOLS)
        served.say(user("q"), reply, result, tools=TOOLS)
        served.say(user("other"), reply, result, tools=TOOLS)
    _, continued, rewritten = served.prompts()
    assert "ab\nI will look.<|end|>" in rewritten and reasoning + preamble + call in continued
    assert reply["content"] == "I will look."
