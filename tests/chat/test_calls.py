"""A call that a template writes is read back as it was, and an export renders what was trained."""

from pathlib import Path

import pytest
import transformers
import trl

from megarl.chat.message import Message, ToolCall, as_dicts
from megarl.chat.reasoning import after_thinking
from megarl.chat.replies import find_calls, read_reply
from megarl.chat.template import Chat
from tests.support.agents import TOOLS, assistant, byte_tokenizer, user
from tests.support.running import train_here, write_jsonl
from tests.support.templates import NEWER, TEMPLATES, each_of

SCHEMA = {
    "type": "object",
    "$defs": {"Place": {"type": "object", "properties": {"x": {"type": "integer"}}}},
    "properties": {
        "text": {"type": "string", "description": "Any text"},
        "place": {"$ref": "#/$defs/Place", "description": "Where"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "How many"},
        "exact": {"type": "boolean", "description": "Whether"},
    },
}
WRITE = [{"type": "function", "function": {"name": "write", "description": "Writes.", "parameters": SCHEMA}}]
SHORT = [{"type": "function", "function": {"name": "f"}}]
TAGS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "</parameter>", "<parameter=x>", "</function>"),
    *("</arg_value>", "<arg_key>", "[TOOL_CALLS]", "<|python_tag|>", "```", '"}', "<tool_call|>", "007"),
    *('<|"|>', "<|tool_call>", "<|end|>", "<|call|>", "<|tool_call_end|>", "<tool_response>", "<function=g>"),
]


@each_of(TEMPLATES, NEWER)
def test_a_call_whose_arguments_hold_any_tag_survives_rendering_and_parsing(template):
    chat, question = Chat(byte_tokenizer(template.text)), Message.of("user", "QUESTION")
    for tag in TAGS:
        arguments = {"text": f"a {tag} b", "place": {"x": 1}, "limit": 3, "exact": True}
        call = Message.of("assistant", "", calls=[ToolCall("write", arguments, "abcdefghi")])
        written = chat.render_whole([question, call], WRITE).rpartition("QUESTION")[2]
        written = written.removesuffix(
            "<|eot_id|>"
        )  # Llama's calls have no marker, so they must end the reply
        assert find_calls(written, WRITE) == [ToolCall("write", arguments)], written


def test_minimaxs_calls_are_typed_by_the_schema_and_may_hold_any_tag():
    def invoke(text):
        values = {"text": text, "place": '{"x": 1}', "limit": "3"}
        lines = [f'<parameter name="{name}">{value}</parameter>' for name, value in values.items()]
        return "\n".join(['<invoke name="write">', *lines, "</invoke>"])

    for tag in [*TAGS, "</invoke>", "</minimax:tool_call>"]:
        written = f"<minimax:tool_call>\n{invoke(f'a {tag} b')}\n{invoke('c')}\n</minimax:tool_call>"
        reply = read_reply(f"Hm.\n</think>\n\nSo:\n{written}", True, WRITE)
        calls = [
            ToolCall("write", {"text": text, "place": {"x": 1}, "limit": 3}) for text in (f"a {tag} b", "c")
        ]
        assert (reply.reasoning, reply.text, reply.calls) == ("Hm.", "So:", calls)
    assert find_calls('<minimax:tool_call><invoke name="write"><parameter name="text">a', WRITE) == [None]


def test_reasoning_ends_at_its_own_tag_and_not_at_one_in_a_call():
    call = '<tool_call>{"name": "look", "arguments": {"word": "%s"}}</tool_call>'
    reply = read_reply(f"Perhaps {call % 'this'}</think>So: {call % '</think>'}", True, TOOLS)
    assert (reply.text, reply.calls) == ("So:", [ToolCall("look", {"word": "</think>"})])
    assert after_thinking(f"<think>Perhaps {call % '</think>'}") == ""


def test_an_effort_that_the_template_lacks_becomes_the_nearest_that_it_has():
    chat, question = Chat(byte_tokenizer(NEWER["Qwen3.8"].text)), [Message.of("user", "q")]
    high, xhigh, minimal, low = (
        chat.with_variables({"reasoning_effort": each}).render(question)
        for each in ("high", "xhigh", "minimal", "low")
    )
    assert high == xhigh != low == minimal


@each_of(TEMPLATES, NEWER)
@pytest.mark.parametrize("system", [[], [Message.of("system", "Be brief.")]])
def test_an_exported_template_renders_what_was_trained(template, system):
    calls = [ToolCall("look", {"word": "é"}, "abcdefghi")]
    result = Message("tool", Message.of("tool", "found").parts, call_id="abcdefghi")
    messages = [*system, Message.of("user", "q"), Message.of("assistant", "", calls=calls), result]
    chat = Chat(byte_tokenizer(template.text), variables={"enable_thinking": False})
    exported = byte_tokenizer(chat.export_preamble(uses_tools=True) + template.text)
    # A server gives a call's arguments and id in the form that its template takes.
    for length in (-2,) if template.name.startswith(("DeepSeek", "Kimi")) else (-2, None):
        rendered = exported.apply_chat_template(
            as_dicts(messages[:length]), tools=TOOLS, tokenize=False, add_generation_prompt=True
        )
        assert rendered == chat.render(messages[:length], TOOLS)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "gemma3"])
@pytest.mark.parametrize(
    "roles", ["developer user", "user assistant system", "system user assistant developer"]
)
def test_an_exported_template_converts_the_roles_that_the_original_loses(name, roles):
    text = (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()
    messages = [Message.of(role, f"text {number}") for number, role in enumerate(roles.split())]
    chat = Chat(byte_tokenizer(text))
    exported = byte_tokenizer(chat.export_preamble(False, roles.split()) + text)
    rendered = exported.apply_chat_template(as_dicts(messages), tokenize=False, add_generation_prompt=True)
    assert rendered == chat.render(messages) and all(message.text in rendered for message in messages)
    assert chat.export_preamble(False, ["user", "assistant"]) == ""


def test_a_model_and_its_adapter_carry_the_template_and_lora_path_uses_it(models, tmp_path):
    (tmp_path / "own.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": [user("q"), assistant("a")], "tools": SHORT}])
    settings = {"model.path": models["llama"], "data.train": rows, "train.steps": 1, "sft.rows_per_step": 1}
    first = {"run.dir": tmp_path / "1", "lora.rank": 2, "data.chat_template": tmp_path / "own.jinja"}
    train_here(settings | first, "sft")
    train_here(settings | {"run.dir": tmp_path / "2", "lora.path": tmp_path / "1/adapter"}, "sft")
    for run in "12":
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / run / "hf")
        text = tokenizer.apply_chat_template([user("q")], tools=SHORT, tokenize=False)
        assert text.startswith("[You may call these tools") and text.endswith("][q]")
        assert (tmp_path / run / "adapter/chat_template.jinja").read_text() == tokenizer.chat_template
