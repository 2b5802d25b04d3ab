"""Between messages, text and tokens."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from megarl.errors import UserError
from megarl.samples import Message


class Chat:
    def __init__(
        self, tokenizer: Any, template: str | None = None, variables: Mapping[str, Any] | None = None
    ) -> None:
        """`template` replaces the tokenizer's own, so that the exported model carries it too."""
        self._tokenizer, self._variables = tokenizer, dict(variables or {})
        if template not in (None, "none"):
            tokenizer.chat_template = _read_template(str(template))
        self._raw = template == "none" or not tokenizer.chat_template
        self._bos = tokenizer.bos_token_id
        self._uses_bos = tokenizer.encode("")[:1] == [self._bos]

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """The text that the model continues. Without a template, the messages one after another."""
        if tools and (self._raw or "tools" not in str(self._tokenizer.chat_template)):
            messages, tools = _with_tools_described(messages, tools), ()
        if self._raw:
            return "\n\n".join(message["content"] for message in messages)
        options = {"tools": list(tools) or None, **self._variables}
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages), tokenize=False, add_generation_prompt=True, **options
                )
            )
        except (jinja2.TemplateError, TypeError) as error:
            roles = [message["role"] for message in messages]
            raise UserError(f"the chat template fails on messages with the roles {roles}: {error}") from error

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


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"data.chat_template is neither Jinja text nor a readable file: {error}") from error


def _with_tools_described(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """For a template that knows nothing of tools."""
    call = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
    text = "\n".join([f"You may call these tools by writing {call}", *map(json.dumps, tools)])
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
