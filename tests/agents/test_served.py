"""What `megarl serve` remembers of its conversations."""

import pytest

from megarl.agents import served
from megarl.agents.apis.common import ApiError, ApiRequest
from megarl.chat.message import Message
from megarl.chat.template import Chat
from megarl.concurrency import run_to_end
from megarl.config.data import DataConfig
from tests.support.agents import Script, byte_tokenizer, settings_with


def test_the_conversation_that_was_idle_longest_is_forgotten(monkeypatch):
    monkeypatch.setattr(served, "_REMEMBERED_CALLS", 4)
    engine = Script(["ab"], byte_tokenizer())

    async def talk():
        model = served.ServedModel(
            engine, Chat(engine.tokenizer), settings_with(is_trained=False), DataConfig(), ()
        )

        async def ask(text, after=None):
            request = ApiRequest([Message.of("user", text)], previous=after and after.id)
            return await model.answer(request, text.encode(), False)

        first, second = await ask("first"), await ask("second")
        first = await ask("on", first)
        await ask("third")
        await ask("fourth")
        await ask("on and on", first)
        with pytest.raises(ApiError, match="names no response"):
            await ask("on", second)

    run_to_end(talk())
    assert engine.tokenizer.decode(engine.requests[-1].prompt).count("a:ab") == 2
