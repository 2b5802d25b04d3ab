"""The episode record, as any driver would use it."""

import pytest

from megarl.chat.message import Message
from megarl.chat.template import Chat
from megarl.engines.protocol import Completion
from megarl.rollout.record import EpisodeRecord
from megarl.samples import Scoring
from tests.support.templates import TEMPLATES, each_of
from tests.support.tiny import EOS, TEMPLATE, make_tokenizer

STRIPPING = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
NUMBERING = TEMPLATE.replace("{{ m.content }}", "{{ loop.index }}{{ m.content }}")


def user(text):
    return Message.of("user", text)


def say(tokenizer, text):
    ids = [*tokenizer.encode(text), EOS]
    return Completion(ids, [-1.0] * len(ids), True)


def converse(template, turns, observer=lambda turn: "user", check=True):
    """Returns the number of messages that the template was given."""
    tokenizer, rendered = make_tokenizer(template), []
    chat, plain = Chat(tokenizer), Chat(tokenizer)
    chat.render = lambda messages, tools: rendered.append(len(messages)) or plain.render(messages, tools)
    record, messages = EpisodeRecord(chat), [user("Count.")]
    node = record.append(record.root, messages)
    for turn in range(turns):
        prompt = record.prompt(node)
        assert not check or prompt.tolist() == plain.encode(plain.render(messages), opening=True), turn
        node = record.add_reply(node, say(tokenizer, f"<think>\nhm\n</think>\n\nIt is {turn}."))
        messages += [node.message, Message.of(observer(turn), f"Go on from {turn}.")]
        node = record.append(node, messages[-1:])
    return sum(rendered)


@pytest.mark.parametrize("template", [TEMPLATE, STRIPPING])
def test_a_long_conversation_is_not_rendered_whole_at_each_turn(template):
    converse(template, 40)
    assert converse(template, 200, check=False) < 12 * converse(template, 20, check=False)


def test_a_template_that_looks_far_back_is_rendered_whole():
    assert converse(NUMBERING, 40) > 40**2


@pytest.mark.parametrize("observer", [lambda turn: "user", lambda turn: "tool" if turn % 7 < 5 else "user"])
@each_of(TEMPLATES)
def test_each_prompt_of_a_long_conversation_is_what_a_published_template_gives(template, observer):
    assert converse(template.text, 24, observer)


def test_a_driver_may_branch_and_each_reply_is_trained_once_on_what_it_saw():
    tokenizer = make_tokenizer()
    record = EpisodeRecord(Chat(tokenizer))
    question = record.append(record.root, [user("q")])
    first, second = (record.add_reply(question, say(tokenizer, text)) for text in "xy")
    follow_up = record.append(record.root, [user("q"), Message.of("assistant", "x"), user("more")])
    assert follow_up.parent is first and question.children == [first, second]
    record.add_reply(follow_up, say(tokenizer, "z"))
    samples = list(record.samples(0, 0, Scoring()))
    assert [(tokenizer.decode(s.input_ids), tokenizer.decode(s.labels[s.trained])) for s in samples] == [
        ("u:q</s>a:x", "x</s>"),
        ("u:q</s>a:y", "y</s>"),
        ("u:q</s>a:x</s>u:more</s>a:z", "z</s>"),
    ]
