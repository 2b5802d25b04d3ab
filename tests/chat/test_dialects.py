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
from megarl.engines.protocol import Completion
from megarl.rollout.record import EpisodeRecord
from megarl.samples import Scoring
from megarl.supervised.export_sft import export_best
from megarl.supervised.turns import Conversations
from megarl.trainer.row_checks import check_fields
from tests.support.agents import FUNCTION, TOOLS, assistant, byte_tokenizer, call_text, user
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


@settings(max_examples=15)
@given(st.just("") | WORDS, st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3), WORDS)
def test_alpacas_rows_give_the_same_tokens_and_mask(load, system, pairs, given_input):
    *history, (instruction, output) = pairs
    row = dict(system=system, history=history, instruction=instruction, input=given_input, output=output)
    turns = [*history, (f"{instruction}\n\n{given_input}", output)]
    expected = as_openai(system, [Exchange(question, None, "", answer, False) for question, answer in turns])
    assert tokens_and_labels(load(row | {"tools": TOOLS})[0]) == tokens_and_labels(load(expected)[0])


def objects_in(messages):
    for each in messages:
        yield each
        for name in ("content", "tool_calls", "function"):
            if isinstance(inner := each.get(name), list | dict):
                yield from objects_in(inner if isinstance(inner, list) else [inner])


@settings(max_examples=40)
@given(st.sampled_from([as_openai, as_anthropic, as_sharegpt]), EXCHANGES, st.data())
def test_an_unknown_field_is_refused_anywhere_in_every_dialect(load, dialect, exchange, data):
    exchange.is_masked = False
    row = dialect("", [exchange])
    data.draw(st.sampled_from(list(objects_in(row.get("messages") or row["conversations"]))))["mood"] = "calm"
    with pytest.raises(UserError, match="the field 'mood'"):
        check_fields(load(row), Chat(QWEN), Config())


def test_a_made_up_kind_of_part_reaches_a_sampled_episode(load, monkeypatch):
    monkeypatch.setitem(dialects.PART_READERS, "dice", lambda part: Dice(part["pips"]))
    (example,) = load({"prompt": [user([{"type": "dice", "pips": 3}])]}, is_supervised=False)
    tokenizer = byte_tokenizer("{% for m in messages %}{{ '*' * (m.content[0].pips or 0) }}{% endfor %}")
    record = EpisodeRecord(Chat(tokenizer))
    record.add_reply(record.append(record.root, example.messages), Completion([5], [0.0], True))
    (sample,) = record.samples(0, 0, Scoring())
    assert tokenizer.decode(sample.input_ids) == "***"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tools": json.dumps(TOOLS)[:-3]}, "'tools' looks like JSON"),
        ({"messages": [user("q") | {"reasoning": "x"}, assistant("a")]}, "'user' has reasoning"),
        (
            {"messages": [user([{"type": "tool_result", "content": [{"type": "tool_result"}]}])]},
            "holds another",
        ),
    ],
)
def test_tools_and_reasoning_do_not_vanish(load, row, message):
    with pytest.raises(UserError, match=message):
        load({"messages": [user("q"), assistant("a")]} | row)


def test_a_tool_needs_only_a_name_and_other_data_under_its_field_is_not_dropped(load):
    (example,) = load({"messages": [user("q"), assistant("a")], "tools": [{"type": "function", "name": "f"}]})
    assert example.tools == [{"type": "function", "function": {"name": "f"}}]
    assert not load({"messages": [user("q") | {"functions": "[]"}, assistant("a")]}).template_fields
    rows = load({"messages": [user("q") | {"functions": "def f(x): ..."}, assistant("a")]})
    with pytest.raises(UserError, match="the field 'functions'"):
        check_fields(rows, Chat(QWEN), Config())


def test_what_the_vendors_clients_add_to_a_reply_is_accepted():
    function = {"name": "f", "arguments": "{}", "parsed_arguments": {}}
    use = {"type": "tool_use", "id": "0", "name": "f", "input": {}, "caller": {"type": "direct"}}
    text = {"type": "output_text", "text": "a", "annotations": [], "logprobs": []}
    replies = [assistant("a", tool_calls=[{"id": 0, "function": function}]), assistant([text, use])]
    first, second, result = dialects.read_messages(
        [*replies, {"role": "tool", "content": "r", "tool_call_id": 0}]
    )
    assert first == second and first.calls[0].id == result.call_id == "0"


def test_a_field_beside_tool_results_adds_no_empty_message():
    messages = dialects.read_messages([user([{"type": "tool_result", "content": "r"}]) | {"weight": 0}])
    assert as_dicts(messages) == [{"role": "tool", "content": "r"}]


def test_an_observations_field_that_nothing_reads_is_named(caplog):
    record = EpisodeRecord(Chat(QWEN))
    record.append(record.root, dialects.read_messages([user("") | {"board": "X|O"}] * 2))
    assert caplog.text.count("the field 'board'") == 1


def test_an_exported_episode_gains_no_reasoning_from_a_tag_in_a_call(tmp_path):
    logged = [user("q"), assistant(call_text("</think>"), turn=1)]
    (tmp_path / "trajectories").mkdir()
    row = {"prompt": "q", "reward": 1, "dropped": None, "messages": logged}
    write_jsonl(tmp_path / "trajectories/train_1.jsonl", [row])
    export_best(tmp_path, tmp_path / "best.jsonl", 1, 1)
    assert json.loads((tmp_path / "best.jsonl").read_text())["messages"][1] == assistant(logged[1]["content"])
