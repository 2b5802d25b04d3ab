"""Rows in each dialect give the same tokens, and no field is dropped unread."""

import json
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl import UserError
from megarl.chat import dialects
from megarl.chat.message import as_dicts
from megarl.chat.template import Chat
from megarl.config import Config
from megarl.config.data import DataConfig
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.sources import find_files
from megarl.supervised.turns import Conversations
from megarl.trainer.row_checks import check_fields
from tests.support.agents import FUNCTION, TOOLS, assistant, byte_tokenizer, user
from tests.support.running import write_jsonl
from tests.support.templates import TEMPLATES

QWEN = byte_tokenizer(TEMPLATES["Qwen3"].text, "<|im_end|>")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(*rows, is_supervised=True, **keys):
        folder = tmp_path_factory.mktemp("rows")
        files = find_files(str(write_jsonl(folder / "rows.jsonl", rows)), "data.train")
        return Dataset(build_dataset([files], DataConfig(**keys), folder / "copy", True, (), is_supervised))

    return load


def tokens_and_labels(example, tokenizer=QWEN):
    conversations = Conversations(Chat(tokenizer), [tokenizer.eos_token_id], tokenizer.eos_token_id, 300)
    return [(each.input_ids.tolist(), each.labels.tolist()) for each in conversations.samples(example, 0)]


def trained_text(example, tokenizer=QWEN):
    samples = tokens_and_labels(example, tokenizer)
    return "".join(tokenizer.decode([label for label in labels if label >= 0]) for _, labels in samples)


@dataclass
class Exchange:
    question: str
    word: str | None  # that the assistant looks up first
    reasoning: str
    answer: str
    is_masked: bool


WORDS = st.text("abc é", min_size=1, max_size=5).map(lambda text: f"x{text}y")
EXCHANGES = st.builds(Exchange, WORDS, st.none() | WORDS, st.just("") | WORDS, WORDS, st.booleans())


def as_openai(system, exchanges, reasoning="reasoning_content", mask=("weight", 0), calls="tool_calls"):
    messages = [{"role": "system", "content": system}] if system else []
    for each in exchanges:
        messages.append(user(each.question))
        if each.word:
            function = {"name": "look", "arguments": json.dumps({"word": each.word})}
            written = {
                "tool_calls": [{"id": "1", "type": "function", "function": function}],
                "function_call": function,
                "function_calls": f"look(word={each.word!r})",
            }
            result = "found" if calls == "tool_calls" else "<tool_response>\nfound\n</tool_response>"
            messages += [assistant(None, **{calls: written[calls]}), {"role": "tool", "content": result}]
        messages.append(
            assistant(each.answer, **{reasoning: each.reasoning}, **dict([mask] * each.is_masked))
        )
    return {"messages": messages} | ({"tools": TOOLS} if calls == "tool_calls" else {"functions": [FUNCTION]})


def as_anthropic(system, exchanges):
    messages = []
    for each in exchanges:
        messages.append(
            user([{"type": "text", "text": each.question, "cache_control": {"type": "ephemeral"}}])
        )
        if each.word:
            use = {"type": "tool_use", "id": "1", "name": "look", "input": {"word": each.word}}
            result = {
                "type": "tool_result",
                "tool_use_id": "1",
                "content": [{"type": "text", "text": "found"}],
            }
            messages += [assistant([use]), user([result])]
        thought = {"type": "thinking", "thinking": each.reasoning, "signature": "s"}
        messages.append(
            assistant([thought, {"type": "text", "text": each.answer}], weight=int(not each.is_masked))
        )
    tool = {"name": "look", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
    return {"system": system and [{"type": "text", "text": system}], "messages": messages, "tools": [tool]}


def as_sharegpt(system, exchanges):
    turns = []
    for each in exchanges:
        turns.append({"from": "human", "value": each.question})
        if each.word:
            call = json.dumps({"name": "look", "arguments": {"word": each.word}})
            turns += [{"from": "function_call", "value": call}, {"from": "observation", "value": "found"}]
        turns.append(
            {"from": "gpt", "value": each.answer, "reasoning": each.reasoning, "loss": not each.is_masked}
        )
    return {"conversations": turns, "system": system, "tools": json.dumps([FUNCTION])}


@settings(max_examples=25)
@given(st.just("") | WORDS, st.lists(EXCHANGES, min_size=1, max_size=3))
def test_a_conversation_gives_the_same_tokens_and_mask_in_every_dialect(load, system, exchanges):
    exchanges[-1].is_masked = False
    expected = load(as_openai(system, exchanges))[0]
    for row in (
        as_openai(system, exchanges, "reasoning", ("loss", False), "function_call"),
        as_openai(system, exchanges, "thinking", ("step_loss_mask", 0), "function_calls"),
        as_anthropic(system, exchanges),
        as_sharegpt(system, exchanges),
    ):
        assert tokens_and_labels(load(row)[0]) == tokens_and_labels(expected)
    taught = [each for each in exchanges if not each.is_masked]
    trained = trained_text(expected)
    assert trained.count("<|im_end|>") == len(taught) + sum(bool(each.word) for each in exchanges)
    assert all(each.answer in trained and each.reasoning in trained for each in taught)


def test_alpacas_columns_are_a_conversation(load):
    row = {"instruction": "Translate.", "input": "Good night", "output": "Bonne nuit", "system": "Be brief."}
    earlier = [user("Hi"), assistant("Salut")]
    expected = [{"role": "system", "content": "Be brief."}, *earlier, user("Translate.\n\nGood night")]
    assert as_dicts(load(row | {"history": [["Hi", "Salut"]]})[0].messages) == [
        *expected,
        assistant("Bonne nuit"),
    ]
    for keys in ({}, {"prompt_key": "instruction"}):
        (example,) = load(row, is_supervised=False, **keys)
        assert (
            example.messages[-1].text == "Translate.\n\nGood night" and example.row["answer"] == "Bonne nuit"
        )
    (example,) = load(row, prompt_template="{input}: {prompt}")
    assert example.messages[1].text == "Good night: Translate."


def test_a_column_switches_thinking(load):
    rows = [{"prompt": "q", "enable_thinking": each} for each in (False, "TRUE", None)]
    variables = [each.template_variables for each in load(*rows, is_supervised=False)]
    assert variables == [{"enable_thinking": False}, {"enable_thinking": True}, {}]


def test_tools_that_a_system_message_holds_are_the_rows(load):
    holder = {"role": "system", "content": "Be brief.", "functions": json.dumps(TOOLS)}
    (example,) = load({"messages": [holder, user("q"), assistant("a")]})
    assert example.tools == TOOLS and not example.messages[0].template_fields


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user([{"type": "file", "file": {}}])]}, "the type 'file'"),
        ({"messages": [user([{"type": "text", "text": "q", "hidden": True}])]}, "the field 'hidden'"),
        (
            {"messages": [user("q"), assistant("", tool_calls=[{"name": "f", "args": {}}])]},
            "the field 'args'",
        ),
        ({"messages": [user("q"), assistant("a", loss=0.5)]}, "loss must be 0 or 1"),
        ({"messages": [user("q"), assistant("a", reasoning="x", thinking="y")]}, "different reasoning"),
        (
            {"messages": [user("q"), assistant("a")], "tools": [*TOOLS, {"type": "code_interpreter"}]},
            "code_interpreter",
        ),
        ({"messages": [{"role": "system", "content": "A"}, user("q")], "system": "B"}, "'system' differs"),
        (
            {"prompt": "<image>Click Save.", "screenshot": "s.png", "completion": "a"},
            "comes with 'screenshot'",
        ),
    ],
)
def test_what_is_not_understood_is_refused_by_name(load, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load(row)


def test_a_field_of_a_message_must_be_read_by_the_template_or_be_said_not_to_matter(load):
    rows, config = load({"messages": [user("q"), assistant("a", mood="calm")]}), Config()
    with pytest.raises(UserError, match=r"the field 'mood'.*data\.allow=unread_fields"):
        check_fields(rows, Chat(QWEN), config)
    moody = byte_tokenizer("{% for m in messages %}{{ m.mood }}{{ m.content }}</s>{% endfor %}")
    check_fields(rows, Chat(moody), config)
    assert trained_text(rows[0], moody) == "calma</s>"
    config.data.allow = ["unread_fields"]
    check_fields(rows, Chat(QWEN), config)


@dataclass(frozen=True)
class Dice:
    pips: int

    def as_dict(self):
        return {"type": "dice", "pips": self.pips}


def test_a_made_up_kind_of_part_travels_from_a_row_to_a_sample(load, monkeypatch):
    monkeypatch.setitem(dialects.PART_READERS, "dice", lambda part: Dice(part["pips"]))
    (example,) = load({"messages": [user([{"type": "dice", "pips": 3}, {"text": "Count."}]), assistant("3")]})
    tokenizer = byte_tokenizer(
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text or '*' * part.pips }}{% endfor %}{% endif %}</s>{% endfor %}"
    )
    ((ids, _),) = tokens_and_labels(example, tokenizer)
    assert example.messages[0].parts[0] == Dice(3) and tokenizer.decode(ids) == "***Count.</s>3"
