"""Published chat templates."""

import json

import pytest
from transformers.utils import get_json_schema

from megarl.chat.replies import find_calls
from megarl.chat.template import Chat
from megarl.config.data import DataConfig
from megarl.data.choosing import ColumnChoice, KnownColumns
from megarl.data.rows import RowReader
from megarl.rollout.runner import shape_opening
from megarl.rollout.task import FirstMessages
from tests.support.templates import TEMPLATES, each_of, typed
from tests.support.tiny import make_tokenizer

pytestmark = each_of(TEMPLATES)

ASK = {"role": "user", "content": "QUESTION"}
ARGUMENTS = {"code": 'print("007")\n  x', "zip": "007", "count": 3, "flags": [1, 2]}


def lookup(code: str, zip: str, count: int, flags: list[int]) -> str:
    """Looks something up.

    Args:
        code: Some text
        zip: Digits that are text
        count: A number
        flags: A list
    """


TOOLS = [get_json_schema(lookup)]


def render(template, **row):
    config = DataConfig()
    example = RowReader(config, KnownColumns(config), ColumnChoice("prompt", None), "").read(row, "")
    chat, opening = shape_opening(
        Chat(make_tokenizer(template.text)), example, FirstMessages(example.messages)
    )
    return chat.render(opening.messages, opening.tools)


def with_call(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "lookup", "arguments": arguments}}
    return [
        ASK,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "RESULT"},
    ]


def test_a_call_is_read_as_the_template_writes_it_whichever_form_its_arguments_came_in(template):
    text = render(template, prompt=with_call(json.dumps(ARGUMENTS)), tools=TOOLS)
    assert text == render(template, prompt=with_call(ARGUMENTS), tools=json.dumps(TOOLS))
    assert "Looks something up" in text and "RESULT" in text
    written = text.rpartition("QUESTION")[2].partition("RESULT")[0]
    if template.name == "Llama-3.1":  # its calls have no marker, so they must end the reply
        written = written.partition("<|end_header_id|>")[2].partition("<|eot_id|>")[0]
    (call,) = find_calls("Let me check. " + written, TOOLS)
    assert (call.name, call.arguments) == ("lookup", ARGUMENTS)


@pytest.mark.parametrize("words", ["It is", "It is ", "<think>\nHmm", "<think>\nHmm</think>So"])
def test_a_prompt_that_ends_in_the_assistants_words_is_continued(template, words):
    text = render(template, prompt=[ASK, {"role": "assistant", "content": words}])
    assert text.endswith(words) and text.count("QUESTION") == 1 and text.count("<think>") <= 1


@pytest.mark.parametrize("roles", ["su", "ssu", "usu", "uu", "suau", "uatu", "sau", "uaau"])
@pytest.mark.parametrize("reply", ["", "REPLY"])
def test_no_order_of_roles_ends_the_run_or_loses_a_message(template, roles, reply):
    names = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    messages = [{"role": names[r], "content": reply if r == "a" else f"TEXT{n}"} for n, r in enumerate(roles)]
    text = render(template, prompt=messages)
    assert [message for message in messages if message["content"] not in text] == []


def test_a_prompt_that_was_rendered_already_is_recognised(template):
    chat = Chat(make_tokenizer(template.text))
    assert chat.is_rendered(chat.render(typed(ASK))) and not chat.is_rendered("Put your reasoning in <think>")


def test_a_rows_own_variables_reach_the_template(template):
    plain, switched = (
        render(template, prompt="q", chat_template_kwargs=each) for each in ({}, {"enable_thinking": False})
    )
    assert (plain != switched) == ("enable_thinking" in template.text)
