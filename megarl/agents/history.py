"""Finds each request's place in its episode's tree of messages.

- An assistant message that says what a reply said is that reply, with its sampled text and ids. The client
  may have dropped its reasoning, trimmed it, or written its arguments differently.
- Away from where it was given, plain words are not enough to bring a reply's reasoning back.
- Any other message is context. Where it differs from the tree, a branch begins.
- A request with other tools or template variables has a tree of its own, as all its tokens differ.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.agents.apis.common import ToolUse
from megarl.chat.message import Json, Message, Text, ToolCall
from megarl.chat.template import Chat
from megarl.engines.protocol import Completion
from megarl.rollout.record import EpisodeRecord, Node, path_to
from megarl.samples import MessageDict


@dataclass(frozen=True)
class HistoryPosition:
    record: EpisodeRecord
    node: Node


@dataclass(frozen=True)
class _Given:
    """A reply as the agent got it."""

    message: Message
    nodes: Sequence[Node]  # its own, after that of any words that it continues


class History:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.first = EpisodeRecord(chat)  # all trees share its turns
        self._records: dict[str, EpisodeRecord] = {}
        self._given: dict[str, list[_Given]] = defaultdict(list)  # by `_gist`
        self._followed: dict[Node, tuple[Message, Node]] = {}  # the last reply that came back after each
        self._last: Node | None = None  # the last reply
        self.last_tools: Sequence[Json] = ()  # that it was offered

    def find(
        self, messages: Sequence[Message], use: ToolUse, variables: Mapping[str, Any]
    ) -> HistoryPosition:
        """If a call is required, its start becomes part of the prompt."""
        key, chat = json.dumps([use.tools, variables]), self._chat.with_variables(variables)
        if key not in self._records:
            self._records[key] = self.first.beside(chat, use.tools)
        if use.is_required:
            opening = chat.call_opening(use.name)
            messages = [
                *messages,
                Message("assistant", (Text(opening),), is_prefix=True, call_opening=opening),
            ]
        record = self._records[key]
        node = record.root
        for message in messages:
            node = (
                self._follow(record, node, message)
                if message.role == "assistant"
                else record.append(node, [message])
            )
        return HistoryPosition(record, node)

    def add_reply(self, place: HistoryPosition, completion: Completion, as_given: Message) -> None:
        self._last = node = place.record.add_reply(place.node, completion)
        self.last_tools = place.record.tools
        nodes = [place.node, node] if place.node.message.is_prefix else [node]
        self._followed.pop(nodes[0].parent or node, None)
        as_sampled = Message.of("assistant", "".join(each.message.text for each in nodes))
        with_stop_string = as_given.with_text(as_given.text + (completion.stop_string or ""))
        for message in (as_sampled, *([with_stop_string] if completion.stop_string else []), as_given):
            self._given[_gist(message)].append(_Given(message, nodes))
        if self._chat.needs_parts:
            nodes[0].message, node.message = nodes[0].message.with_text(""), _for_gpt_oss(as_given)

    def prune(self, place: HistoryPosition, in_use: Sequence[HistoryPosition]) -> None:
        """Removes what only a request that got no reply has added."""
        node, kept = place.node, [each.node for each in in_use]
        while (
            node.parent and node in node.parent.children and not (node.children or node.turn or node in kept)
        ):
            node.parent.children.remove(node)
            node = node.parent
            self._followed.pop(node, None)
        if not (place.record.root.children or any(each.record is place.record for each in in_use)):
            self._records = {
                key: record for key, record in self._records.items() if record is not place.record
            }

    def last_conversation(self) -> tuple[list[Message], list[MessageDict]]:
        """That of the last reply: up to its first sampled message, and from there on."""
        path = path_to(self._last) if self._last else []
        path = [node for node in path if not node.message.call_opening]
        first = next((number for number, node in enumerate(path) if node.turn), 0)
        said = [(_opening_of(node), _as_text(node)) for node in path[first:]]
        continuation = [message | {"content": opening + message["content"]} for opening, message in said]
        return [node.message for node in path[:first]], continuation

    @property
    def last_opening(self) -> str:
        """What came before the last reply's own text, if a call was required."""
        return _opening_of(self._last) if self._last else ""

    def as_logged(self) -> list[MessageDict]:
        """Each message that led to a reply, depth first.

        A sampled one has its `turn`. One that does not follow the message before it has a `parent`: the
        index of the one that it does follow, or None if it opens another conversation.
        """
        turns = {id(turn): number for number, turn in enumerate(self.first.turns, 1)}
        roots = {node: record.tools for record in self._records.values() for node in record.root.children}
        logged: list[MessageDict] = []
        for node, parent in self._depth_first():
            message = _as_text(node) | ({"turn": turns[id(node.turn)]} if node.turn else {})
            if tools := roots.get(node):
                message = message | {"tools": list(tools)}
            follows_last = parent == len(logged) - 1 if logged else True
            logged.append(message if follows_last else message | {"parent": parent})
        return logged

    def _depth_first(self) -> Iterator[tuple[Node, int | None]]:
        roots = [child for record in self._records.values() for child in record.root.children]
        pending: list[tuple[Node, int | None]] = [(root, None) for root in reversed(roots)]
        count = 0
        while pending:
            node, parent = pending.pop()
            yield node, parent
            pending += [(child, count) for child in reversed(node.children)]
            count += 1

    def _follow(self, record: EpisodeRecord, after: Node, message: Message) -> Node:
        """An assistant's message is looked up once, as each request brings all the earlier ones again."""
        last_message, node = self._followed.get(after, (None, after))
        if message == last_message:
            return node
        given = self._recognise(message, after)
        if given is None:
            return record.append(after, [message])
        if given.nodes[0].parent is after:
            node = given.nodes[-1]
        else:
            node = record.append(after, [each.message for each in given.nodes])
        self._followed[after] = message, node
        return node

    def _recognise(self, message: Message, after: Node) -> _Given | None:
        """Of equal replies, the one with these call ids, then one that was given here, then the latest."""
        if message.is_prefix:
            return None
        alike = self._given.get(_gist(message), [])
        if alike and alike[-1].nodes[0].parent is after and alike[-1].message == message:
            return alike[-1]  # as most are: the latest reply, as it was given
        is_written = any(child.message == message and not child.turn for child in after.children)
        reasoning = message.reasoning.strip()
        fitting = [
            given
            for given in alike
            if _functions(given.message) == _functions(message)
            and reasoning in ("", given.message.reasoning.strip())
            and (given.nodes[0].parent is after or not (is_written or _is_too_plain(message, given)))
        ]
        ids = _ids(message)
        return max(
            reversed(fitting),
            key=lambda given: (_ids(given.message) == ids, given.nodes[0].parent is after),
            default=None,
        )


def _opening_of(node: Node) -> str:
    return node.parent.message.call_opening if node.parent else ""


def _is_too_plain(message: Message, given: _Given) -> bool:
    """The agent may have written the same words itself. If they are a reply's, they keep its ids anyway."""
    if message.calls or message.reasoning:
        return False
    return bool(given.message.reasoning) or not message.text.strip()


def _gist(message: Message) -> str:
    """Equal for messages that may be one reply. Arguments are compared as values, where 1 equals 1.0."""
    return repr([message.text.strip(), *map(_outline, message.calls)])


def _outline(call: ToolCall) -> tuple[str, list[str]]:
    return call.name, sorted(value for value in call.arguments.values() if isinstance(value, str))


def _functions(message: Message) -> list[tuple[str, Json]]:
    return [(call.name, call.arguments) for call in message.calls]


def _ids(message: Message) -> list[str]:
    return [call.id for call in message.calls]


def _as_text(node: Node) -> MessageDict:
    return {"role": "assistant", "content": node.turn.reply.text} if node.turn else node.message.as_dict()


def _for_gpt_oss(message: Message) -> Message:
    """Its template refuses a reply as it was sampled, and words beside both reasoning and a call."""
    return message.with_text("") if message.calls and message.reasoning else message
