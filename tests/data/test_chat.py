import pytest

from megarl.data.chat import Chat
from tests.support.tiny import BOS, TEMPLATE, make_tokenizer


def encode(tokenizer, content):
    chat = Chat(tokenizer)
    return chat.encode(chat.render([{"role": "user", "content": content}]), opening=True)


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
