import pytest

from megarl.chat.message import Message
from megarl.chat.template import Chat
from tests.support.tiny import BOS, TEMPLATE, make_tokenizer


def encode(tokenizer, content):
    chat = Chat(tokenizer)
    return chat.encode(chat.render([Message.of("user", content)]), opening=True)


@pytest.mark.parametrize("content", ["hi", "<s>hi"])
@pytest.mark.parametrize(
    "template", [None, "{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"]
)
def test_a_tokenizer_that_uses_bos_yields_exactly_one(template, content):
    ids = encode(make_tokenizer(template, adds_bos=True), content)
    assert ids[0] == BOS and ids.count(BOS) == 1


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_a_tokenizer_that_does_not_use_bos_gets_none(template):
    assert BOS not in encode(make_tokenizer(template), "hi")


def test_a_template_and_its_variables_can_be_replaced_or_switched_off(tmp_path):
    messages = [Message.of("system", "S"), Message.of("user", "U")]
    (file := tmp_path / "chat.jinja").write_text("{{ messages[1].content }}{{ '!' if loud }}")
    assert Chat(make_tokenizer()).render(messages) == "s:S</s>u:U</s>a:"
    assert Chat(make_tokenizer(), str(file), {"loud": True}).render(messages) == "U!"
    assert Chat(make_tokenizer(), file.read_text()).render(messages) == "U"
    assert (
        Chat(make_tokenizer(), "none").render(messages)
        == Chat(make_tokenizer(None)).render(messages)
        == "S\n\nU"
    )


def test_text_that_is_no_unicode_reaches_the_model_as_its_escape():
    tokenizer = make_tokenizer()
    assert tokenizer.decode(encode(tokenizer, "a\udcffb")) == "u:a\\udcffb</s>a:"
