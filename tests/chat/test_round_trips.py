"""Three calls with reasoning on the newest published templates: played, logged, exported and taught."""

import json
from contextlib import closing
from dataclasses import dataclass

import pytest

from megarl.chat.calls import call_spans
from megarl.chat.message import Message
from megarl.chat.reasoning import after_thinking, ends_inside_reasoning, split_reasoning
from megarl.chat.replies import read_reply
from megarl.chat.template import Chat
from megarl.cli.main import main
from megarl.concurrency import run_to_end
from megarl.config.env import EnvConfig
from megarl.config.reward import RewardConfig
from megarl.data.order import Prompt
from megarl.data.rows import Example
from megarl.envs.hosted import Environments
from megarl.rewards.builtin import follows_format
from megarl.rollout.runner import EpisodeRunner
from megarl.supervised.export_sft import _conversations
from megarl.supervised.turns import Conversations
from tests.support.agents import TOOLS, Script, byte_tokenizer, serving, settings_with, user
from tests.support.templates import NEWER, TEMPLATES, typed

ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
XML_CALL = "<tool_call>\n<function=look>\n<parameter=word>\ncab\n</parameter>\n</function>\n</tool_call>"
KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.look:0<|tool_call_argument_begin|>"
    '{"word": "cab"}<|tool_call_end|><|tool_calls_section_end|>'
)


@dataclass(frozen=True)
class Notation:
    stops: tuple  # after an answer, and after a call
    thought: str
    call: str
    answer: str = "Done."
    opening: str = ""  # of the first thought, if the template leaves that to the model


GEMMA = Notation(
    ("<turn|>", "<|tool_response>"),
    "why ab\n<channel|>",
    '<|tool_call>call:look{word:<|"|>cab<|"|>}<tool_call|>',
    opening="<|channel>thought\n",
)
NOTATIONS = {
    "gpt-oss": Notation(
        ("<|return|>", "<|call|>"),
        f"{ANALYSIS}why ab{NEXT}",
        '<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"word":"cab"}',
        f"{FINAL}Done.",
    ),
    "Gemma-4-31B": GEMMA,
    "Gemma-4-E2B": GEMMA,
    "Nemotron-3-Nano": Notation(("<|im_end|>",) * 2, "why ab\n</think>\n", XML_CALL + "\n"),
    "Qwen3.6": Notation(("<|im_end|>",) * 2, "why ab\n</think>\n\n", XML_CALL),
    "Qwen3.8": Notation(("<|im_end|>",) * 2, "why ab\n</think>\n\n", XML_CALL),
    "Kimi-K2.5": Notation(("<|im_end|>",) * 2, "why ab</think>", KIMI_CALL),
}
THINKING = {"enable_thinking": True}


def look(word: str) -> str:
    """Looks a word up.

    Args:
        word: The word.
    """
    return f"found {word}"


def script_for(name):
    """The tokenizer, whose end of sequence is the stop after a call, and the four replies."""
    notation = NOTATIONS[name]
    tokenizer = byte_tokenizer((TEMPLATES | NEWER)[name].text, notation.stops[1])
    tokenizer.add_special_tokens({"additional_special_tokens": list(notation.stops)})
    calls = [notation.thought + notation.call.replace("look:0", f"look:{n}") for n in range(3)]
    return tokenizer, [notation.opening + calls[0], *calls[1:], notation.thought + notation.answer]


def played_with_tools(tokenizer, replies):
    tasks = Environments(EnvConfig("tools", {"tools": [f"{__name__}:look"]}, processes=0), True)
    engine, chat = Script(replies, tokenizer), Chat(tokenizer, variables=THINKING)
    prompt = Prompt(0, Example({}, [Message.of("user", "q")], "test"), 0)
    with closing(tasks):
        episode = run_to_end(EpisodeRunner(engine, chat, settings_with(), tasks).run(prompt, 0))
    assert after_thinking(episode.attempt.response).strip() == "Done."
    return engine, list(episode.samples()), [user("q") | {"tools": list(episode.tools)}, *episode.logged]


def played_by_an_agent(tokenizer, replies):
    with serving(*replies, tokenizer=tokenizer) as served:
        messages, options = [user("q")], dict(tools=TOOLS, extra_body={"chat_template_kwargs": THINKING})
        while (reply := served.say(*messages, **options)).get("tool_calls"):
            assert reply["reasoning_content"] == "why ab" and "content" not in reply
            (call,) = reply["tool_calls"]
            messages += [{"role": "assistant", "tool_calls": [call]}]
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": "found cab"}]
    assert (reply["reasoning_content"], reply["content"]) == ("why ab", "Done.")
    return served.engine, served.samples(), served.session.history.as_logged()


@pytest.mark.parametrize("play", [played_with_tools, played_by_an_agent])
@pytest.mark.parametrize("name", NOTATIONS)
def test_three_calls_keep_their_sampled_ids_and_their_export_trains(name, play, tmp_path):
    tokenizer, replies = script_for(name)
    engine, (sample,), logged = play(tokenizer, replies)
    assert sample.labels[sample.trained].tolist() == [token for ids in engine.sampled for token in ids]

    call = {"type": "function", "id": "c", "function": {"name": "look", "arguments": {"word": "cab"}}}
    result = {"role": "tool", "tool_call_id": "c", "content": "found cab"}
    by_hand = [user("q"), {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    own = tokenizer.apply_chat_template(by_hand, tokenize=False, add_generation_prompt=True, **THINKING)
    own = own[own.index("found cab") - 24 :].replace(" c\n", " functions.look:2\n")
    assert tokenizer.decode(engine.requests[-1].prompt).endswith(own)

    (tmp_path / "trajectories").mkdir()
    episode = {"prompt": "q", "reward": 1, "dropped": None, "messages": logged}
    (tmp_path / "trajectories/train_000001.jsonl").write_text(json.dumps(episode))
    assert main(["export-sft", str(tmp_path), str(tmp_path / "rows.jsonl")]) == 0
    row = json.loads((tmp_path / "rows.jsonl").read_text())
    stops = tokenizer.convert_tokens_to_ids(list(NOTATIONS[name].stops))
    teaching = Conversations(Chat(tokenizer, variables=THINKING), stops, stops[0], 300)
    samples = teaching.samples(Example({}, typed(*row["messages"]), "test", tools=row["tools"]), 0)
    taught = "".join(tokenizer.decode(each.labels[each.trained]) for each in samples)
    assert [taught.count(text) for text in ("why ab", "cab", "Done.", "found")] == [4, 3, 1, 0]
    assert taught.endswith("Done." + NOTATIONS[name].stops[0])


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        (f"{ANALYSIS}1{NEXT}{ANALYSIS}2{NEXT}{FINAL}3", "1\n\n2", "3"),
        (f"{ANALYSIS}1{NEXT}<|channel|>final <|constrain|>JSON<|message|>[3]", "1", "[3]"),
        (f"{ANALYSIS}1{FINAL}3", "1", "3"),
        (f"{ANALYSIS}it is 3", "it is 3", ""),
        (f"{ANALYSIS}it is 3{NEXT}<|channel|>fi", "it is 3", ""),
        (f"{FINAL}3", "", "3"),
        (f"{ANALYSIS}1{NEXT}<|channel|>commentary<|message|>so{NEXT}{ANALYSIS}it is 3", "1\n\nit is 3", "so"),
        (f"{ANALYSIS}1{NEXT}<|channel|>analysis to=python code<|message|>print(3)", "1\n\nprint(3)", ""),
        (f"{ANALYSIS}1{NEXT} to=python{ANALYSIS}print(3)", "1\n\nprint(3)", ""),
        ("<|channel>thought\n1\n<channel|>3", "1", "3"),
        ("<|channel>thought\nit is 3", "it is 3", ""),
    ],
)
def test_a_reward_reads_only_the_answer_of_a_reply_in_channels(reply, reasoning, answer):
    assert split_reasoning(reply, starts_inside=False) == (reasoning, answer)
    assert after_thinking(reply) == answer
    assert follows_format(reply, RewardConfig().format_pattern) == bool(reasoning and answer)


@pytest.mark.parametrize(
    "reply",
    [f"a{FINAL}b", f"{FINAL}a{ANALYSIS}b", f"{ANALYSIS}a{ANALYSIS}b", f"{FINAL}to=functions.{FINAL}b"],
)
def test_no_reply_makes_gpt_osss_template_raise(reply):
    chat = Chat(byte_tokenizer(TEMPLATES["gpt-oss"].text))
    question = Message.of("user", "q")
    assert "<|start|>user" in chat.render([question, read_reply(reply, False, TOOLS), question], TOOLS)


@pytest.mark.parametrize("name", ["Gemma-4-31B", "Gemma-4-E2B"])
def test_gemma_4_without_thinking_is_taught_plain_replies_and_keeps_words_before_a_call(name):
    tokenizer, _ = script_for(name)
    stops, chat = tokenizer.convert_tokens_to_ids(list(GEMMA.stops)), Chat(tokenizer)
    example = Example({}, typed(user("q"), {"role": "assistant", "content": "Done."}), "test")
    (sample,) = Conversations(chat, stops, stops[0], 300).samples(example, 0)
    assert tokenizer.decode(sample.labels[sample.trained]) == "Done.<turn|>"
    with serving("I will look." + GEMMA.call, tokenizer=tokenizer) as served:
        reply = served.say(user("q"), tools=TOOLS)
        served.say(user("q"), reply, {"role": "tool", "content": "found"}, tools=TOOLS)
    assert "I will look." in served.prompts()[1] and served.prompts()[1].endswith("<tool_response|>")


def taught_from(logged, name, tokenizer):
    (row,) = _conversations(logged)
    stops = tokenizer.convert_tokens_to_ids(list(NOTATIONS[name].stops))
    teaching = Conversations(Chat(tokenizer, variables=THINKING), stops, stops[0], 300)
    samples = teaching.samples(Example({}, typed(*row["messages"]), "test", tools=row["tools"]), 0)
    return "".join(tokenizer.decode([*each.input_ids, each.labels[-1]]) for each in samples)


@pytest.mark.parametrize("name", [name for name in NOTATIONS if name != "Kimi-K2.5"])
def test_forced_calls_are_sampled_outside_the_reasoning_and_exported_whole(name):
    (tokenizer, replies), notation = script_for(name), NOTATIONS[name]
    rest = notation.call.partition("look")[2].removeprefix(">\n")
    options = dict(tools=TOOLS, extra_body={"chat_template_kwargs": THINKING})
    with serving(rest, rest, replies[-1], tokenizer=tokenizer) as served:
        messages, forced = [user("q")], {"type": "function", "function": {"name": "look"}}
        for _ in range(2):
            messages.append(served.say(*messages, tool_choice=forced, **options))
            call_id = messages[-1]["tool_calls"][0]["id"]
            messages.append({"role": "tool", "tool_call_id": call_id, "content": "found it"})
        served.say(*messages, **options)
    assert not any(map(ends_inside_reasoning, served.prompts()[:2]))
    taught = taught_from(served.session.history.as_logged(), name, tokenizer)
    calls = [call for span in call_spans(taught.rpartition("found it")[0], TOOLS) for call in span.calls]
    assert [(call.name, call.arguments) for call in calls][-2:] == [("look", {"word": "cab"})] * 2


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_prefix_stays_in_the_log_and_a_stop_string_in_the_next_prompt(name):
    tokenizer, plain = (
        script_for(name)[0],
        {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    )
    with serving(" is 4.", tokenizer=tokenizer) as served:
        prefix = {"role": "assistant", "content": "The answer"}
        served.say(user("q"), prefix, extra_body=plain | {"continue_final_message": True})
    assert [each["content"] for each in served.session.history.as_logged()] == ["q", "The answer", " is 4."]
    assert served.session.history.last_conversation()[0][-1].text == "The answer"
    with serving(FINAL * (name == "gpt-oss") + "<a>x</a> more", "ok", tokenizer=tokenizer) as served:
        reply = served.say(user("q"), stop=["</a>"], extra_body=plain)
        served.say(user("q"), reply | {"content": "<a>x</a>"}, user("next"), extra_body=plain)
    assert "<a>x</a>" in served.prompts()[1]


def test_gpt_oss_takes_raw_replies_in_a_context_and_shows_a_malformed_call_without_its_header():
    chat, question = Chat(byte_tokenizer(TEMPLATES["gpt-oss"].text)), Message.of("user", "q")
    raw = Message.of("assistant", f"{ANALYSIS}why{NEXT}{FINAL}Done.")
    assert f"{FINAL}Done.<|end|>" in chat.render([question, raw, question])
    cut = Message.of("assistant", NOTATIONS["gpt-oss"].call[:-3])
    assert f'{FINAL}to=functions.look {{"word":"ca<|end|>' in chat.render([question, cut, question], TOOLS)


def test_gemma_4_is_taught_the_words_before_a_call_in_that_order():
    tokenizer, _ = script_for("Gemma-4-31B")
    call = {"type": "function", "id": "c", "function": {"name": "look", "arguments": {"word": "cab"}}}
    reply = {"role": "assistant", "content": "I look.", "tool_calls": [call], "turn": 1}
    taught = taught_from([user("q") | {"tools": TOOLS}, reply], "Gemma-4-31B", tokenizer)
    assert "I look." + GEMMA.call in taught
