"""A conversation as samples, in which only the assistant's turns are trained.

- A turn's context is the prompt that the engine would get at that point.
- Its tokens are what the template writes for it as the last message, up to the token that stops the engine.
- Turns share a sample for as long as the template leaves the history as it was.
"""

import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from megarl.chat.message import Message
from megarl.chat.reasoning import ReasoningTags, between_tags
from megarl.chat.template import Chat
from megarl.data.rows import Example
from megarl.errors import UserError
from megarl.images import PromptImages, token_array
from megarl.samples import IGNORED, Sample, Scoring


@dataclass
class _Sequence:
    first_turn: int
    text: str = ""
    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # each id if it is trained, else IGNORED

    def add(self, text: str, ids: list[int], is_trained: bool) -> None:
        self.text += text
        self.ids += ids
        self.labels += ids if is_trained else [IGNORED] * len(ids)


@dataclass(frozen=True)
class Conversations:
    """Makes the samples of supervised training from rows."""

    chat: Chat
    stop_ids: Collection[int]
    eos: int  # for a template that writes no stop token
    vocab: int
    may_drop_reasoning: bool = False
    max_context: int = sys.maxsize

    def samples(self, example: Example, number: int) -> list[Sample]:
        """`number` is their group and episode id. No turns are added after a sample exceeds the context."""
        try:
            sequences = self._sequences(example)
        except UserError as error:
            raise UserError(f"the row {example.id}: {error}") from error
        samples, scoring = [], Scoring(example.source)
        images, layout = [i for message in example.messages for i in message.images], self.chat.image_layout
        for sequence in sequences:
            ids, labels = token_array(sequence.ids[:-1]), np.array(sequence.labels[1:], np.int32)
            ids, placed = PromptImages.of(layout, images).placed(ids) if layout and images else (ids, ())
            samples.append(Sample(number, number, sequence.first_turn, ids, labels, {}, scoring, placed))
        return samples

    def _sequences(self, example: Example) -> list[_Sequence]:
        chat = self.chat.with_variables(example.template_variables)
        messages = [chat.in_parts(message, example.tools) for message in _prefixed(example.messages)]
        sequences: list[_Sequence] = []
        for turn, index in enumerate(_trained_indices(chat, messages, example.tools)):
            if messages[index].images:
                raise UserError("an assistant's message holds an image, which the model cannot write")
            context = chat.render(messages[:index], example.tools)
            if not (sequences and context.startswith(sequences[-1].text) and context != sequences[-1].text):
                sequences.append(_Sequence(turn))
            sequence = sequences[-1]
            added = context[len(sequence.text) :]
            sequence.add(added, chat.encode(added, opening=not sequence.ids), is_trained=False)
            reply = _reply_text(chat, context, messages[: index + 1], example.tools)
            ids = self._until_stop(chat, reply, messages[index])
            _check_nothing_is_lost(messages[index], chat.spell(ids), self.may_drop_reasoning)
            sequence.add(chat.spell(ids), ids, is_trained=True)
            if len(sequence.ids) > self.max_context:
                break
        if (highest := max(max(sequence.ids) for sequence in sequences)) >= self.vocab:
            raise UserError(f"it has the token {chat.decode([highest])!r}, which the model's embedding lacks")
        return sequences

    def _until_stop(self, chat: Chat, reply: str, message: Message) -> list[int]:
        """The ids of `reply`, which is the rendered `message`, up to and including a stop token."""
        ids = chat.encode(reply, opening=False)
        if stops := [index for index, token in enumerate(ids) if token in self.stop_ids]:
            if (text := chat.spell([ids[stops[0]]])) in json.dumps(message.as_dict(), ensure_ascii=False):
                raise UserError(f"an assistant's message holds {text!r}, which would end it")
            return ids[: stops[0] + 1]
        # GLM's template writes no end-of-turn token, and the model stops at the next turn's role token.
        role = "tool" if message.calls else "user"
        following = chat.encode(chat.after_reply(role).lstrip(), opening=False)[:1]
        stop = following if following and following[0] in self.stop_ids else [self.eos]
        return chat.encode(reply.rstrip(), opening=False) + stop


def _prefixed(messages: Sequence[Message]) -> list[Message]:
    """Marks a masked assistant message as a prefix, if a trained one follows it directly."""
    return [
        replace(message, is_prefix=True)
        if message.role == "assistant" and message.is_masked and following.is_taught and not message.calls
        else message
        for message, following in pairwise([*messages, Message("", ())])
    ]


def _trained_indices(chat: Chat, messages: Sequence[Message], tools: Sequence[Any]) -> list[int]:
    """A greeting before the first user message is only context, if the template cannot prompt for it."""
    first_user = next((index for index, message in enumerate(messages) if message.role == "user"), 0)
    taught = [index for index, message in enumerate(messages) if index and message.is_taught]
    promptable = [index for index in taught if index > first_user or chat.can_prompt(messages[:index], tools)]
    return promptable or taught


def _reply_text(chat: Chat, context: str, messages: Sequence[Message], tools: Sequence[Any]) -> str:
    """The last message as rendered after `context`, with its reasoning even if the template strips it."""
    message, tags = messages[-1], chat.tags
    is_thinking = context.rstrip().endswith(tags.open)
    if chat.is_raw:
        return chat.render([message])
    text = _after(context, chat.render_whole(messages, tools), tags)
    if text is None:  # this message makes the template write the earlier ones differently
        question = Message.of("user", "?")
        text = _after(chat.render([question], tools), chat.render_whole([question, message], tools), tags)
    if text is None:
        raise UserError(
            "the chat template does not write the assistant's message after its generation prompt; "
            "does the message reason although thinking is switched off?"
        )
    inline = message.text.rpartition(tags.close)[0]
    reasoning = inline.lstrip().removeprefix(tags.open).lstrip("\n") or message.reasoning
    if is_thinking and text.startswith(tags.close):  # DeepSeek-V3.1's template renders no reasoning
        return reasoning + text
    if tags.close in text or not (inline or is_thinking):
        return text
    return (reasoning if is_thinking else inline) + tags.close + text


def _after(prompt: str, whole: str, tags: ReasoningTags) -> str | None:
    """The text of `whole` after `prompt`.

    DeepSeek-R1's prompt opens a `<think>` that its messages lack, and Gemma 4's has an empty thought.
    """
    before, opened, thought = prompt.rpartition(tags.open)
    is_empty = thought.strip() == tags.close and not whole.startswith(before + opened)
    if not whole.startswith(prompt) and opened and (is_empty or not thought.strip()):
        prompt = before
    return whole[len(prompt) :] if whole.startswith(prompt) else None


def _check_nothing_is_lost(message: Message, trained: str, may_drop_reasoning: bool) -> None:
    names = [call.name for call in message.calls]
    lost = [part for part in map(str.strip, between_tags(message.text)) if part not in trained]
    lost += [f"a call of {name}" for name in names if trained.count(name) < names.count(name)]
    if lost:
        raise UserError(f"the chat template leaves {lost[0][:60]!r} out of the assistant's turn")
    if message.reasoning.strip() not in trained and not may_drop_reasoning:
        raise UserError(
            "the chat template has no place for a message's reasoning. Give another in data.chat_template, "
            "or to train without the reasoning, set data.allow=dropped_text"
        )
