"""A message of a conversation, made of typed parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from megarl.images import Image
from megarl.samples import MessageDict

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Text:
    """The visible text of a message, as opposed to its reasoning and tool calls."""

    text: str

    def as_dict(self) -> Json:
        return {"type": "text", "text": self.text}


@dataclass(frozen=True, slots=True)
class Reasoning:
    """What the assistant thought before it answered."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """An assistant's call of a tool."""

    name: str
    arguments: Any  # an object, unless a data set gave text that is not JSON
    id: str = ""

    def as_dict(self) -> Json:
        """The call in the shape of OpenAI's Chat Completions, but with the arguments parsed."""
        function = {"name": self.name, "arguments": self.arguments}
        return ({"id": self.id} if self.id else {}) | {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class ImageSource:
    """An image as it was given, before it is read and checked. `with_images` turns it into an `Image`."""

    value: Any  # a path, a data URL, bytes or a PIL image. None leaves a place for an image of the row.

    def as_dict(self) -> Json:
        return {"type": "image", "image": self.value}


class Content(Protocol):
    """A part that a chat template finds in a message's `content`, such as `Text` or `Image`."""

    def as_dict(self) -> Json: ...


Part = Content | Reasoning | ToolCall


@dataclass(frozen=True, slots=True)
class Message:
    """One message. A tool's result is a message in the role `tool`.

    Data sets, environments and the agents' APIs are read into this type, and chat templates render from it.
    """

    role: str
    parts: tuple[Part, ...]
    name: str | None = None  # of the speaker, or of the tool that gave this result
    call_id: str | None = None  # of the call that this result answers
    is_masked: bool = False  # supervised training uses the message as context only
    is_prefix: bool = False  # an assistant prefill, which the model's reply continues
    call_opening: str = ""  # the prefix's text, if it starts a tool call that the request requires
    template_fields: Mapping[str, Any] = field(default_factory=dict)  # read only by the chat template

    @classmethod
    def of(cls, role: str, text: str, reasoning: str = "", calls: Sequence[ToolCall] = ()) -> "Message":
        return cls(role, (Reasoning(reasoning), Text(text), *calls) if reasoning else (Text(text), *calls))

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Reasoning])

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if type(part) is ToolCall]

    @property
    def content(self) -> list[Content]:
        return [part for part in self.parts if not isinstance(part, Reasoning | ToolCall)]

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if type(part) is Image]

    @property
    def is_taught(self) -> bool:
        """Whether supervised training computes a loss on this message."""
        return self.role == "assistant" and not self.is_masked

    def with_text(self, text: str) -> "Message":
        """A copy whose text is replaced by `text`."""
        before = [part for part in self.parts if not isinstance(part, Text | ToolCall)]
        return replace(self, parts=(*before, Text(text), *self.calls))

    def as_dict(self) -> MessageDict:
        """The form that users' code, the logs and chat templates get. `read_messages` reads it back."""
        if len(self.parts) == 1 and type(only := self.parts[0]) is Text:  # the common case
            fields: MessageDict = {"role": self.role, "content": only.text}
        else:
            fields = {"role": self.role, "content": self.text}
            if any(type(part) is not Text for part in self.content):
                fields["content"] = [part.as_dict() for part in self.content]
            if reasoning := self.reasoning:
                fields["reasoning_content"] = reasoning
            if calls := self.calls:
                fields["tool_calls"] = [call.as_dict() for call in calls]
        if self.name is not None:
            fields["name"] = self.name
        if self.call_id is not None:
            fields["tool_call_id"] = self.call_id
        if self.is_masked:
            fields["weight"] = 0
        if self.is_prefix:
            fields["prefix"] = True
        if self.call_opening:
            fields["opens_call"] = self.call_opening
        fields.update(self.template_fields)
        return fields


def as_dicts(messages: Sequence[Message]) -> list[MessageDict]:
    return [message.as_dict() for message in messages]


def image_sources(messages: Sequence[Message]) -> list[ImageSource]:
    return [part for message in messages for part in message.parts if type(part) is ImageSource]


def with_images(messages: Sequence[Message], load: Callable[[Any], Content]) -> list[Message]:
    """Replaces each `ImageSource`, in order, by what `load` makes of its value."""

    def loaded(message: Message) -> Message:
        parts = (load(part.value) if isinstance(part, ImageSource) else part for part in message.parts)
        return replace(message, parts=tuple(parts))

    return [loaded(message) if image_sources([message]) else message for message in messages]
