"""Between messages, text and tokens."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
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
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._bos = tokenizer.bos_token_id
        self._uses_bos = tokenizer.encode("")[:1] == [self._bos]

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """The text that the model continues. Without a template, the messages one after another."""
        if tools and (self._raw or "tools" not in str(self._tokenizer.chat_template)):
            messages, tools = _with_tools_described(messages, tools), ()
        if self._raw:
            return "\n\n".join(message["content"] for message in messages)
        if any(message["role"] == "tool" for message in messages) and not self._takes_tool_results:
            messages = _with_results_from_the_user(messages)
        return self._apply(messages, tools)

    @cached_property
    def _takes_tool_results(self) -> bool:
        """Some templates drop them, and Mistral's wants ids that the model's plain text does not have."""
        turn = [{"role": "assistant", "content": "call"}, {"role": "tool", "content": "<result>"}]
        try:
            return self._apply([{"role": "user", "content": "ask"}, *turn, *turn], ()).count("<result>") == 2
        except UserError:
            return False

    def _apply(self, messages: Sequence[Message], tools: Sequence[Any]) -> str:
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
        # SentencePiece would put a space before text that it takes for an opening.
        anchor = "" if opening else self._tokenizer.eos_token or ""
        ids: list[int] = self._tokenizer.encode(anchor + text, add_special_tokens=False, verbose=False)
        if anchor:
            return ids[1:]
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

    def spell(self, ids: Sequence[int]) -> str:
        """The text that `ids` add to a sequence, with the leading space that SentencePiece would drop."""
        return self.decode([*self._anchor, *ids])[len(self.decode(self._anchor)) :]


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


def _with_results_from_the_user(messages: Sequence[Message]) -> list[Message]:
    converted: list[Message] = []
    for from_tools, neighbours in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(neighbours)
        converted += (
            [{"role": "user", "content": "\n".join(m["content"] for m in run)}] if from_tools else run
        )
    return converted
