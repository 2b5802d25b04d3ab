"""Renders messages with a model's chat template, and turns the text into tokens and back."""

import copy
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from megarl.chat import adapting, image_tokens
from megarl.chat.adapting import CallForm
from megarl.chat.calls import format_of
from megarl.chat.exporting import messages_preamble, variables_preamble
from megarl.chat.formats import CallFormat, gemma, hermes
from megarl.chat.message import Json, Message, Text, ToolCall
from megarl.chat.reasoning import THOUGHT_CHANNEL, closes_reasoning, ends_inside_reasoning, has_tags, tags_in
from megarl.chat.replies import is_in_channels, read_reply
from megarl.errors import UserError
from megarl.images import Image, ImageLayout
from megarl.samples import Integers

_warn_once = cache(logging.getLogger(__name__).warning)

# Test messages, which are rendered to find out what a template supports.
_USER, _REPLY = Message.of("user", "ask?"), Message.of("assistant", "said!")
_CALL_NAME, _MARK = "probe", "<text>"
_CALL = Message.of("assistant", "", calls=[ToolCall(_CALL_NAME, {"k": "v#"}, "abcdefghi")])
_CALL_FORMS = (
    *(CallForm(), CallForm(without_content=True)),
    *(CallForm(arguments_as_text=True), CallForm(arguments_as_text=True, without_content=True)),
    CallForm(name_in_id=True),
)
# Special tokens that graders read, and that are therefore left in a reply.
_GRADED_TOKENS = re.compile(r"^</(?!s>)|tool|think|call|answer", re.IGNORECASE)
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_STRICT_TEMPLATE = (
    "the chat template refuses some conversations (%s), so in those the system's and the tools' "
    "messages count as the user's, neighbours are joined, and an empty message is one space"
)


class Chat:
    """A tokenizer with its chat template.

    Templates differ in the roles, tool calls and orders of messages that they accept. `Chat` finds these by
    rendering test conversations, and adapts real ones to the template, so that no message is lost.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        image_layout: ImageLayout | None = None,
    ) -> None:
        """`template` replaces the tokenizer's own, so that the exported model carries it too."""
        self._tokenizer, self._variables = tokenizer, dict(variables or {})
        self.image_layout = image_layout  # None if the model takes no images
        if template not in (None, "none"):
            tokenizer.chat_template = _read_template(str(template))
        self.is_raw = template == "none" or not tokenizer.chat_template
        self._source = "" if self.is_raw else str(tokenizer.chat_template)
        self.tags = tags_in(self._source)  # around reasoning
        self._shows_tools = bool(re.search(r"\btools\b", self._source))
        self._wraps_results = "<tool_response>" in self._source
        self.has_response_template = bool(getattr(tokenizer, "response_template", None))
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._bos = tokenizer.bos_token_id
        self._uses_bos = tokenizer.encode("")[:1] == [self._bos]
        self._efforts: dict[str, str] = {}  # each `reasoning_effort`, and the nearest supported one
        # SmolVLM's template reads only lists of parts, and would silently drop a string.
        self._text_as_part = False
        if not self._shows_text():
            self._text_as_part = True
            self._text_as_part = self._shows_text()
        self._call_form = self._find_call_form()
        self.markers, self._endings = self._find_markers()
        self._unsupported_roles = self._find_unsupported_roles()
        self._takes_results = _MARK in self._try([_USER, _CALL, Message.of("tool", _MARK)], CallForm())
        raw = _REPLY.with_text("<|channel|>analysis<|message|>")  # which gpt-oss's template rejects
        self._rejects_raw = bool(self._try([_USER, _REPLY, _USER])) and not self._try([_USER, raw, _USER])
        # Whether the template needs a reply parsed into reasoning, text and calls.
        self.needs_parts = self._rejects_raw or self._misplaces_inline_reasoning()

    def with_variables(self, variables: Mapping[str, Any]) -> "Chat":
        """A `Chat` with these template variables added."""
        if not variables:
            return self
        other = copy.copy(self)
        other._variables = self._variables | dict(variables)
        if variables.get("reasoning_effort") in _EFFORTS:
            other._variables["reasoning_effort"] = self._nearest_effort(variables["reasoning_effort"])
        return other

    def render(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> str:
        """The prompt text that the model continues. Without a template, the messages are concatenated."""
        messages, tools = self._adapted(messages, tools)
        if self.is_raw:
            return "\n\n".join(map(self._raw_text, messages))
        if not (messages and messages[-1].is_prefix):
            return self._apply_leniently(messages, tools, add_generation_prompt=True)
        prefix = messages[-1].text
        if not (has_tags(prefix) or messages[-1].call_opening):
            text = self._apply_leniently(messages, tools, continue_final_message=True)
            return text.rstrip() + prefix[len(prefix.rstrip()) :]  # many templates trim a message
        # Templates rewrite the reasoning in a message, so this one goes after the generation prompt.
        text = self._apply_leniently(messages[:-1], tools, add_generation_prompt=True)
        if not text.rstrip().endswith(self.tags.open):
            return text + prefix
        if prefix.lstrip().startswith(self.tags.open):
            return text + prefix.lstrip().removeprefix(self.tags.open).lstrip("\n")
        if messages[-1].call_opening and self.tags.close not in prefix:
            text = text.rpartition(self.tags.open)[0]  # Gemma 4 opens a thought only after a tool's result
        return text + prefix

    def render_whole(self, messages: Sequence[Message], tools: Sequence[Json]) -> str:
        """Renders without a generation prompt. The last message's calls keep the template's own format."""
        messages, tools = self._adapted(messages, tools)
        last = messages[-1]
        if self.tags is THOUGHT_CHANNEL and last.calls:  # the template would put the text after the calls
            whole = self._apply([*messages[:-1], last.with_text("")], tools, add_generation_prompt=False)
            before = whole.rsplit(gemma.CALL_TOKEN, len(last.calls))[0]
            return before + last.text + whole[len(before) :]
        apply = self._apply if last.calls else self._apply_leniently
        return apply(messages, tools, add_generation_prompt=False)

    def in_parts(self, message: Message, tools: Sequence[Json] = ()) -> Message:
        """Parses an assistant's raw text, if the template needs that. Without `tools`, calls stay text."""
        is_raw = message.role == "assistant" and not (
            message.is_prefix or message.reasoning or message.images
        )
        if not (self.needs_parts and is_raw):
            return message
        parsed = read_reply(message.text, closes_reasoning(message.text), () if message.calls else tools)
        return replace(message, parts=(*parsed.parts, *message.calls))

    def can_prompt(self, messages: Sequence[Message], tools: Sequence[Json]) -> bool:
        """Whether the template renders a prompt for these messages, without forced alternation."""
        with suppress(UserError):
            messages, tools = self._adapted(messages, tools)
            return self.is_raw or bool(self._apply(messages, tools, add_generation_prompt=True))
        return False

    def reads_field(self, name: str) -> bool:
        """Whether the template looks a field of that name up in a message."""
        return bool(re.search(rf"""(?<!loop)\.{re.escape(name)}\b|["']{re.escape(name)}["']""", self._source))

    def export_preamble(self, uses_tools: bool, roles: Collection[str] = ()) -> str:
        """Jinja to prepend to the exported template, so that it renders elsewhere as it does here.

        `roles` are those that the run's messages may have, apart from a leading system message.
        """
        preamble = "" if self.is_raw else variables_preamble(self._variables)
        describes_tools = uses_tools and not self._shows_tools
        in_content = describes_tools and self._call_form.in_content
        lost = self._unsupported_roles - ({"tool"} if self._takes_results and not in_content else set())
        if self.is_raw or not (describes_tools or lost.intersection(roles)):
            return preamble
        takes_system = bool(self._try([Message.of("system", _MARK), _USER]))
        return preamble + messages_preamble(lost, describes_tools, in_content, takes_system)

    def after_reply(self, role: str) -> str:
        """What the template writes after an assistant's text, when a message in `role` follows."""
        return self._try([_USER, _REPLY, replace(_USER, role=role)]).partition(_REPLY.text)[2]

    def without_ending(self, reply: str) -> str:
        """Strips trailing end-of-turn tokens such as `<|im_end|>`, which need not be stop tokens."""
        while (stripped := reply.rstrip()).endswith(self._endings):
            reply = stripped.removesuffix(max(filter(stripped.endswith, self._endings), key=len))
        return reply

    def opens_thinking(self, prompt: Integers, last_message: Message | None = None) -> bool:
        """Whether the reply starts inside reasoning, opened by the template or by an assistant prefix."""
        if self.decode(prompt[-32:].tolist()).rstrip().endswith(self.tags.open):
            return True
        if last_message is None or last_message.role != "assistant":
            return False
        return ends_inside_reasoning(last_message.text)

    def call_opening(self, name: str | None) -> str:
        """The prefix that forces a tool call. It includes `name`, or without one ends before the name."""
        asked, text = self.render([_USER]), self.render([_USER, _CALL])
        head = asked if text.startswith(asked) else asked.rpartition(self.tags.open)[0]
        opening, _, following = text.removeprefix(head).partition(_CALL_NAME)
        if asked.rstrip().endswith(self.tags.open) and self.tags.close not in opening:
            opening = self.tags.close + opening
        return opening if name is None else opening + name + re.split(r"(?<=\n)|[ {<]", following)[0]

    @cached_property
    def call_format(self) -> CallFormat:
        """The format in which the template writes tool calls."""
        if self._call_form.in_content:
            return hermes
        return format_of(self.render([_USER, _CALL]).partition(_USER.text)[2])

    def may_start_thinking(self, prompt: Integers) -> bool:
        """Whether the template knows reasoning, and the prompt does not end with a finished block of it."""
        is_known = self.tags.open in self._source or self.tags.close in self._source
        return is_known and not self.decode(prompt[-32:].tolist()).rstrip().endswith(self.tags.close)

    def is_rendered(self, text: str) -> bool:
        """Whether `text` has been through this template already."""
        before, _, after = self._try([_USER]).partition(_USER.text)
        opening, closing = before.strip()[-6:], after.strip()[:10]  # what stands around a user's message
        head, found, tail = text.rpartition(closing or "\0")
        return bool(opening and found) and opening in head and len(tail) < 80

    def encode(self, text: str, opening: bool) -> list[int]:
        """With `opening`, the text starts a sequence, and gets one BOS if template or tokenizer adds any.

        The tokens of an image that `render` has put into the text are the image's negative id.
        """
        if (layout := self.image_layout) and image_tokens.has_markers(text):
            expanded, placeholders = image_tokens.expand_markers(text, layout)
            in_order, plain = iter(placeholders), self.encode(expanded, opening)
            return [next(in_order) if token == layout.placeholder_id else token for token in plain]
        if not text.isascii():  # a tokenizer refuses lone surrogates, so the model sees their escapes
            text = text.encode(errors="backslashreplace").decode()
        # SentencePiece would put a space before text that it takes for the start of a sequence.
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
        verbatim = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
        if self.image_layout:
            ids = [self.image_layout.placeholder_id if token < 0 else token for token in ids]
        return str(self._tokenizer.decode(list(ids), **verbatim))

    def spell(self, ids: Sequence[int]) -> str:
        """The text that `ids` add to a sequence, with the leading space that SentencePiece would drop."""
        return self.decode([*self._anchor, *ids])[len(self.decode(self._anchor)) :]

    def _raw_text(self, message: Message) -> str:
        if not (self.image_layout and message.images):
            return message.text
        before, after = self.image_layout.mark.split(self.image_layout.placeholder)
        return "".join(
            before + image_tokens.marker(part) + after if isinstance(part, Image) else part.text
            for part in message.parts
            if isinstance(part, Image | Text)
        )

    def _adapted(
        self, messages: Sequence[Message], tools: Sequence[Json]
    ) -> tuple[list[Message], Sequence[Json]]:
        if tools and not self._shows_tools:
            messages, tools = adapting.with_tools_described(messages, tools), ()
        messages = adapting.with_prefixes_joined(messages)
        if self.needs_parts:
            messages = [self._with_tags_parsed(message, tools) for message in messages]
        if self._wraps_results:
            messages = adapting.with_results_unwrapped(messages)
        if self._call_form.name_in_id or self.tags is THOUGHT_CHANNEL:  # Gemma 4 names a result by its id
            messages = adapting.with_names_in_ids(messages)
        if self.tags is THOUGHT_CHANNEL:  # it would put the text after the results, and end the turn there
            messages = [*map(adapting.with_text_as_reasoning, messages[:-1]), *messages[-1:]]
        messages = [self._with_calls_adapted(m) if len(m.parts) > 1 else m for m in messages]
        return adapting.with_roles_as_user(messages, self._unsupported_roles, self._takes_results), tools

    def _with_tags_parsed(self, message: Message, tools: Sequence[Json]) -> Message:
        if is_in_channels(message.text) or (self._rejects_raw and "<|channel|>" in message.text):
            return self.in_parts(message, tools)
        return self.in_parts(message) if has_tags(message.text) else message

    def _with_calls_adapted(self, message: Message) -> Message:
        if not message.calls:
            return message
        if message.images:
            raise UserError("a message has both images and tool calls, which no chat template shows")
        if self._call_form.in_content:
            return adapting.with_calls_as_text(message)
        if self._call_form.without_content and message.calls and message.text:
            # The template would drop the text, so the calls are rendered alone and appended to it.
            alone = self._apply([_USER, message.with_text("")], (), add_generation_prompt=False)
            prompt = self._try([_USER]).partition(self.tags.open)[0]
            return Message.of(message.role, message.text + self.without_ending(alone.removeprefix(prompt)))
        return (
            adapting.with_text_as_reasoning(message) if self._rejects_raw and message.reasoning else message
        )

    def _apply_leniently(self, messages: Sequence[Message], tools: Sequence[Json], **ending: bool) -> str:
        try:
            return self._apply(messages, tools, None, **ending)
        except UserError as refusal:
            with suppress(UserError):
                text = self._apply(adapting.strictly_alternating(messages), tools, None, **ending)
                _warn_once(_STRICT_TEMPLATE, str(refusal.__cause__))
                return text
            raise

    def _apply(
        self, messages: Sequence[Message], tools: Sequence[Json], form: CallForm | None = None, **ending: bool
    ) -> str:
        dicts = [(form or self._call_form).as_dict(message, self._text_as_part) for message in messages]
        options = {"tools": list(tools) or None, **self._variables, **ending}
        layout = self.image_layout
        images = [image for message in messages for image in message.images] if layout else []
        if layout and images:
            dicts, options = image_tokens.hide_placeholders([dicts, options], layout)
        try:
            text = str(self._tokenizer.apply_chat_template(dicts, tokenize=False, **options))
        except Exception as error:  # a template is a program, and can raise anything
            roles = [message.role for message in messages[-12:]]
            problem = f"the chat template fails on messages with the roles {roles}"
            raise UserError(f"{problem}: {error!s:.500}") from error
        return image_tokens.mark_images(text, images, layout) if layout and images else text

    def _try(self, messages: Sequence[Message], form: CallForm | None = None) -> str:
        """The prompt for a test conversation, or "" if the template rejects it."""
        with suppress(UserError):
            return "" if self.is_raw else self._apply(messages, (), form, add_generation_prompt=True)
        return ""

    def _shows_text(self) -> bool:
        text = self._try([_USER, _REPLY, _USER], CallForm())
        return _USER.text in text and _REPLY.text in text

    def _misplaces_inline_reasoning(self) -> bool:
        """Qwen3.8's, Nemotron's, Kimi's and Gemma 4's templates look for reasoning only in its own field."""

        def shows_as_reasoning(text: str, reasoning: str) -> bool:
            reply = Message.of("assistant", text, reasoning, _CALL.calls)
            rendered = self._try([_USER, reply, Message.of("tool", "result")], self._call_form)
            return rendered.partition(_MARK)[0].rstrip().endswith(self.tags.open) and _MARK in rendered

        return shows_as_reasoning("", _MARK) and not shows_as_reasoning(_MARK + self.tags.close, "")

    def _find_markers(self) -> tuple[list[str], tuple[str, ...]]:
        """The markers that the template puts around messages, and the tokens that may end a reply."""
        added = self._tokenizer.added_tokens_decoder.values()
        asked, answered = self._try([_USER]), self._try([_USER, _REPLY, _USER])
        closing = answered.partition(_REPLY.text)[2].lstrip()
        endings = [token.content for token in added if token.special or closing.startswith(token.content)]
        markers = [token.content for token in added if token.content in answered and token.content.strip()]
        markers = [
            text for text in markers if text not in (self.tags.open, self.tags.close)
        ]  # prompts may ask for these
        if len(after_user := asked.rpartition(_USER.text)[2].strip()) > 4:
            markers.append(after_user)
        return markers, tuple(text for text in endings if text.strip() and not _GRADED_TOKENS.search(text))

    def _find_unsupported_roles(self) -> set[str]:
        """The roles whose messages the template drops or rejects, other than as the first message.

        Mistral's template needs an id on a tool result, which a call in plain text does not have.
        """
        unsupported = set()
        for role in () if self.is_raw else ("system", "developer", "tool", "function", "ipython"):
            turn = [_REPLY, Message.of(role, _MARK)]
            if self._try([_USER, *turn, *turn]).count(_MARK) != 2:
                unsupported.add(role)
        return unsupported

    def _find_call_form(self) -> CallForm:
        """The first form that renders a call's name and argument, neither escaped nor as a Python repr."""
        for form in _CALL_FORMS:
            messages = adapting.with_names_in_ids([_USER, _CALL]) if form.name_in_id else [_USER, _CALL]
            text = self._try(messages, form)
            if _CALL_NAME in text and "v#" in text and not re.search(r"""v#(\\"|')""", text):
                return form
        return CallForm(in_content=True)

    def _nearest_effort(self, effort: str) -> str:
        """The nearest supported effort, the higher on a tie. Qwen3.8 rejects `high`, and takes `xhigh`."""
        if effort not in self._efforts:
            other, wanted = copy.copy(self), _EFFORTS.index(effort)
            self._efforts[effort] = effort
            for level in sorted(range(len(_EFFORTS)), key=lambda level: (abs(level - wanted), -level)):
                other._variables = self._variables | {"reasoning_effort": _EFFORTS[level]}
                if other._try([_USER]):
                    self._efforts[effort] = _EFFORTS[level]
                    break
        return self._efforts[effort]


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"data.chat_template is neither Jinja text nor a readable file: {error}") from error
