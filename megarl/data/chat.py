"""Between messages, text and tokens."""

import copy
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from megarl.data.conversation import (
    OPENS_CALL,
    PREFIX,
    CallForm,
    strictly_alternating,
    with_prefixes_joined,
    with_roles_as_the_user,
    with_tools_described,
)
from megarl.errors import UserError
from megarl.samples import Integers, Message

logger = logging.getLogger(__name__)

_ASK, _SAY = {"role": "user", "content": "ask?"}, {"role": "assistant", "content": "said!"}
_CALL_NAME = "probe"
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "abcdefghi", "type": "function", "function": {"name": _CALL_NAME, "arguments": {"k": "v#"}}}
    ],
}
_MEANINGFUL = re.compile(
    r"^</(?!s>)|tool|think|call|answer", re.IGNORECASE
)  # special tokens that graders read


class Chat:
    def __init__(
        self, tokenizer: Any, template: str | None = None, variables: Mapping[str, Any] | None = None
    ) -> None:
        """`template` replaces the tokenizer's own, so that the exported model carries it too."""
        self._tokenizer, self._variables = tokenizer, dict(variables or {})
        if template not in (None, "none"):
            tokenizer.chat_template = _read_template(str(template))
        self.is_raw = template == "none" or not tokenizer.chat_template
        self.has_response_template = bool(getattr(tokenizer, "response_template", None))
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._bos = tokenizer.bos_token_id
        self._uses_bos = tokenizer.encode("")[:1] == [self._bos]
        self.markers, self._endings = self._find_markers()
        self._as_the_user, self._call_form = self._probe_roles(), self._probe_call_form()
        self._takes_results = "<text>" in self._probe([_ASK, _CALL, {"role": "tool", "content": "<text>"}])
        # gpt-oss's template refuses a reply as it was sampled, and must be given its parts.
        as_sampled = _SAY | {"content": "<|channel|>analysis<|message|>"}
        self.needs_parts = bool(self._probe([_ASK, _SAY, _ASK])) and not self._probe([_ASK, as_sampled, _ASK])

    def with_variables(self, variables: Mapping[str, Any]) -> "Chat":
        if not variables:
            return self
        other = copy.copy(self)
        other._variables = self._variables | dict(variables)
        return other

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """The text that the model continues. Without a template, the messages one after another."""
        messages, tools = self._adapted(messages, tools)
        if self.is_raw:
            return "\n\n".join(message["content"] for message in messages)
        prefix = messages[-1]["content"] if messages and messages[-1].get(PREFIX) else None
        if prefix is None:
            return self._apply_leniently(messages, tools, continues=False)
        if "think>" not in prefix and not messages[-1].get(OPENS_CALL):
            text = self._apply_leniently(messages, tools, continues=True)
            return text.rstrip() + prefix[len(prefix.rstrip()) :]  # many templates trim a message
        # Templates rewrite the reasoning in a message, so this one goes after the generation prompt.
        text = self._apply_leniently(messages[:-1], tools, continues=False)
        is_opened = text.rstrip().endswith("<think>") and prefix.lstrip().startswith("<think>")
        return str(text + (prefix.lstrip().removeprefix("<think>").lstrip("\n") if is_opened else prefix))

    def render_whole(self, messages: Sequence[Message], tools: Sequence[Any]) -> str:
        """With nothing after the last message. It needs a template."""
        return self._apply(*self._adapted(messages, tools), prompts=False)

    def after_reply(self, role: str) -> str:
        """What the template writes after the assistant's words, if a message in that role follows."""
        return self._probe([_ASK, _SAY, _ASK | {"role": role}]).partition(_SAY["content"])[2]

    def _adapted(
        self, messages: Sequence[Message], tools: Sequence[Any]
    ) -> tuple[list[Message], Sequence[Any]]:
        if tools and (self.is_raw or not re.search(r"\btools\b", str(self._tokenizer.chat_template))):
            messages, tools = with_tools_described(messages, tools), ()
        messages = list(map(self._call_form.apply, with_prefixes_joined(messages)))
        if not self.is_raw:
            messages = with_roles_as_the_user(messages, self._as_the_user, self._takes_results)
        return messages, tools

    def _apply_leniently(self, messages: Sequence[Message], tools: Sequence[Any], continues: bool) -> str:
        try:
            return self._apply(messages, tools, continues)
        except UserError as refusal:
            with suppress(UserError):
                text = self._apply(strictly_alternating(messages), tools, continues)
                _warn_of_strict_template(str(refusal.__cause__))
                return text
            raise

    def without_ending(self, reply: str) -> str:
        """A model may end its turn with a special token that is no stop token, such as `<|im_end|>`."""
        while (stripped := reply.rstrip()).endswith(self._endings):
            reply = stripped.removesuffix(max(filter(stripped.endswith, self._endings), key=len))
        return reply

    def opens_thinking(self, prompt: Integers, last_message: Message | None = None) -> bool:
        """Whether the reply begins inside `<think>`, by the template or by the words that it continues."""
        if self.decode(prompt[-16:].tolist()).rstrip().endswith("<think>"):
            return True
        said = last_message["content"] if last_message and last_message["role"] == "assistant" else ""
        return "<think>" in said.rpartition("</think>")[2]

    def call_opening(self, name: str | None) -> str:
        """How a reply begins that calls a tool at once: up to the tool's name, or with the one given."""
        asked, text = self.render([_ASK]), self.render([_ASK, _CALL])
        head = asked if text.startswith(asked) else asked.rpartition("<think>")[0]
        opening, _, following = text.removeprefix(head).partition(_CALL_NAME)
        if asked.rstrip().endswith("<think>") and "</think>" not in opening:
            opening = "</think>" + opening
        return opening if name is None else opening + name + re.split(r"(?<=\n)|[ {<]", following)[0]

    def is_rendered(self, text: str) -> bool:
        """Whether `text` has been through this template already."""
        before, _, after = self._probe([_ASK]).partition(_ASK["content"])
        opening, closing = before.strip()[-6:], after.strip()[:10]  # what stands around a user's message
        head, found, tail = text.rpartition(closing or "\0")
        return bool(opening and found) and opening in head and len(tail) < 80

    def _find_markers(self) -> tuple[list[str], tuple[str, ...]]:
        """What the template puts around messages, and the tokens that may end a reply."""
        added = self._tokenizer.added_tokens_decoder.values()
        asked, answered = self._probe([_ASK]), self._probe([_ASK, _SAY, _ASK])
        closing = answered.partition(_SAY["content"])[2].lstrip()
        endings = [token.content for token in added if token.special or closing.startswith(token.content)]
        markers = [token.content for token in added if token.content in answered and token.content.strip()]
        markers = [
            each for each in markers if each not in ("<think>", "</think>")
        ]  # prompts may ask for these
        if len(after_user := asked.rpartition(_ASK["content"])[2].strip()) > 4:
            markers.append(after_user)
        return markers, tuple(each for each in endings if each.strip() and not _MEANINGFUL.search(each))

    def _probe_roles(self) -> set[str]:
        """Those whose messages it drops or refuses after the first.

        Mistral's wants a tool's result to have an id, which the model's plain text does not give.
        """
        lost = set()
        for role in ("system", "developer", "tool", "function", "ipython"):
            turn = [_SAY, {"role": role, "content": "<text>"}]
            if self._probe([_ASK, *turn, *turn]).count("<text>") != 2:
                lost.add(role)
        return lost

    def _probe_call_form(self) -> CallForm:
        """The first in which the template writes a call's name and argument, and not as Python or escaped."""
        for as_text, without_content in product((False, True), repeat=2):
            form = CallForm(as_text, without_content)
            text = self._probe([_ASK, form.apply(_CALL)])
            if _CALL_NAME in text and "v#" in text and not re.search(r"""v#(\\"|')""", text):
                return form
        return CallForm(in_content=True)

    def _probe(self, messages: Sequence[Message]) -> str:
        with suppress(UserError):
            return "" if self.is_raw else self._apply(messages, ())
        return ""

    def _apply(
        self, messages: Sequence[Message], tools: Sequence[Any], continues: bool = False, prompts: bool = True
    ) -> str:
        options = {"tools": list(tools) or None, **self._variables}
        ending = {"continue_final_message": True} if continues else {"add_generation_prompt": prompts}
        try:
            return str(
                self._tokenizer.apply_chat_template(list(messages), tokenize=False, **ending, **options)
            )
        except Exception as error:  # a template is a program, and can raise anything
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


@cache
def _warn_of_strict_template(problem: str) -> None:
    logger.warning(
        f"the chat template refuses some conversations ({problem}), so in those the system's and the tools' "
        "messages count as the user's, neighbours are joined, and an empty message is one space"
    )
