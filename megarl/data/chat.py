"""Between messages, text and tokens."""

from collections.abc import Sequence
from typing import Any

import jinja2

from megarl.errors import UserError
from megarl.samples import Message


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._bos = tokenizer.bos_token_id
        self._uses_bos = tokenizer.encode("")[:1] == [self._bos]

    def render(self, messages: Sequence[Message]) -> str:
        """The text that the model continues. Without a template, the messages one after another."""
        if not self._tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages), tokenize=False, add_generation_prompt=True
                )
            )
        except jinja2.TemplateError as error:
            roles = [message["role"] for message in messages]
            raise UserError(f"the chat template refuses messages with the roles {roles}: {error}") from error

    def encode(self, text: str, opening: bool) -> list[int]:
        """The opening of a sequence gets one BOS, whether the template, the tokenizer or both supply it."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if opening and self._uses_bos and ids[:1] != [self._bos]:
            ids.insert(0, self._bos)
        while opening and ids[:2] == [self._bos] * 2:
            del ids[0]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens stay: graders and environments look for tags such as `<tool_call>`."""
        return str(
            self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )
