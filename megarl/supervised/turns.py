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
from megarl.chat.reasoning import CLOSE, OPEN, between_tags
from megarl.chat.template import Chat
from megarl.data.rows import Example
from megarl.errors import UserError
from megarl.samples import IGNORED, Sample, Scoring


@dataclass
class _Sequence:
    first_turn: int
    text: str = ""
    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # for each of `ids`, itself if it is trained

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
        """`number` becomes the id of their group and episode. They end with the first that is too long."""
        try:
            sequences = self._sequences(example)
        except UserError as error:
            raise UserError(f"the row {example.id}: {error}") from error
        return [
            Sample(
                number,
                number,
                each.first_turn,
                np.array(each.ids[:-1], np.int32),
                np.array(each.labels[1:], np.int32),
                scoring=Scoring(example.source),
            )
            for each in sequences
        ]

    def _sequences(self, example: Example) -> list[_Sequence]:
        chat, messages = self.chat.with_variables(example.template_variables), _prepared(example.messages)
        sequences: list[_Sequence] = []
        for turn, place in enumerate(_taught_places(chat, messages, example.tools)):
            context = chat.render(messages[:place], example.tools)
            if not (sequences and context.startswith(sequences[-1].text) and context != sequences[-1].text):
                sequences.append(_Sequence(turn))
            sequence = sequences[-1]
            added = context[len(sequence.text) :]
            sequence.add(added, chat.encode(added, opening=not sequence.ids), is_trained=False)
            reply = _reply_text(chat, context, messages[: place + 1], example.tools)
            ids = self._until_stop(chat, reply, messages[place:])
            _check_nothing_is_lost(messages[place], chat.spell(ids), self.may_drop_reasoning)
            sequence.add(chat.spell(ids), ids, is_trained=True)
            if len(sequence.ids) > self.max_context:
                break
        if (highest := max(max(each.ids) for each in sequences)) >= self.vocab:
            raise UserError(f"it has the token {chat.decode([highest])!r}, which the model's embedding lacks")
        return sequences

    def _until_stop(self, chat: Chat, reply: str, onwards: Sequence[Message]) -> list[int]:
        """`onwards` begins with the reply's own message."""
        ids = chat.encode(reply, opening=False)
        stops = [place for place, token in enumerate(ids) if token in self.stop_ids]
        if stops and chat.spell([ids[stops[0]]]) in json.dumps(onwards[0].as_dict(), ensure_ascii=False):
            raise UserError(
                f"an assistant's message holds {chat.spell([ids[stops[0]]])!r}, which would end it"
            )
        if stops:
            return ids[: stops[0] + 1]
        # GLM's template ends no turn, and the model stops at the next one's role.
        role = "tool" if onwards[0].calls else "user"
        following = chat.encode(chat.after_reply(role).lstrip(), opening=False)[:1]
        stop = following if following and following[0] in self.stop_ids else [self.eos]
        return chat.encode(reply.rstrip(), opening=False) + stop


def _prepared(messages: Sequence[Message]) -> list[Message]:
    """The assistant's words that are not taught, right before some that are, begin that reply."""
    return [
        replace(message, is_prefix=True)
        if message.role == "assistant" and message.is_masked and following.is_taught and not message.calls
        else message
        for message, following in pairwise([*messages, Message("", ())])
    ]


def _taught_places(chat: Chat, messages: Sequence[Message], tools: Sequence[Any]) -> list[int]:
    """A greeting before the user's first message is context, if the template would never ask for one."""
    first_user = next((place for place, each in enumerate(messages) if each.role == "user"), 0)
    places = [place for place, each in enumerate(messages) if place and each.is_taught]
    return [
        place for place in places if place > first_user or chat.can_prompt(messages[:place], tools)
    ] or places


def _reply_text(chat: Chat, context: str, messages: Sequence[Message], tools: Sequence[Any]) -> str:
    """With its reasoning, also where the template would strip that from the last message."""
    message, is_thinking = messages[-1], context.rstrip().endswith(OPEN)
    if chat.is_raw:
        return chat.render([message])
    text = _after(context, chat.render_whole(messages, tools))
    if text is None:  # this message makes the template write the earlier ones differently
        question = Message.of("user", "?")
        text = _after(chat.render([question], tools), chat.render_whole([question, message], tools))
    if text is None:
        raise UserError(
            "the chat template does not write the assistant's message after its generation prompt; "
            "does the message reason although thinking is switched off?"
        )
    inline = message.text.rpartition(CLOSE)[0]
    reasoning = inline.lstrip().removeprefix(OPEN).lstrip("\n") or message.reasoning
    if is_thinking and text.startswith(
        CLOSE
    ):  # DeepSeek-V3.1's template writes every reply without reasoning
        return reasoning + text
    if CLOSE in text or not (inline or is_thinking):
        return text
    return (reasoning if is_thinking else inline) + CLOSE + text


def _after(prompt: str, whole: str) -> str | None:
    """DeepSeek-R1's prompt opens a `<think>` that its messages lack."""
    if not whole.startswith(prompt) and prompt.rstrip().endswith(OPEN):
        prompt = prompt.rpartition(OPEN)[0]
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
