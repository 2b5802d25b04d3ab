"""Matches each request's messages against the episode's tree of messages.

- An assistant message that equals an earlier reply is that reply, with its sampled text and ids. The client
  may have dropped its reasoning, trimmed it, or serialised its arguments differently.
- At another position in the tree, equal text alone does not restore a reply's reasoning.
- Any other message is context. Where it differs from the tree, a branch begins.
- A request with other tools or template variables has a tree of its own, as all its tokens differ.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.agents.apis.common import ToolUse
from megarl.chat.message import Json, Message, Text, ToolCall
from megarl.chat.template import Chat
from megarl.engines.protocol import Completion
from megarl.rollout.record import EpisodeRecord, Node, path_to
from megarl.samples import MessageDict


@dataclass(frozen=True)
class HistoryPosition:
    """A node in one of the episode's trees."""

    record: EpisodeRecord
    node: Node


@dataclass(frozen=True)
class _Delivered:
    """A reply in a form in which the agent may send it back."""

    message: Message
    nodes: Sequence[Node]  # the node of the prefix that it continues, if any, and its own


class History:
    """The trees of messages of an agent's episode, built up from its requests."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.first = EpisodeRecord(chat)  # all trees share its turns
        self._records: dict[str, EpisodeRecord] = {}
        self._delivered: dict[str, list[_Delivered]] = defaultdict(list)  # by `_lookup_key`
        self._followed: dict[Node, tuple[Message, Node]] = {}  # the last match below each node
        self._last: Node | None = None  # the last reply
        self.last_tools: Sequence[Json] = ()  # the tools that the last reply was offered

    def find(self, messages: Sequence[Message], use: ToolUse, variables: Json) -> HistoryPosition:
        """Returns the position after `messages`, adding new ones. A required call adds its prefix."""
        key, chat = json.dumps([use.tools, variables]), self._chat.with_variables(variables)
        if key not in self._records:
            self._records[key] = self.first.sibling(chat, use.tools)
        if use.is_required:
            opening = chat.call_opening(use.name)
            prefix = Message("assistant", (Text(opening),), is_prefix=True, call_opening=opening)
            messages = [*messages, prefix]
        record = self._records[key]
        node = record.root
        for message in messages:
            if message.role == "assistant":
                node = self._follow(record, node, message)
            else:
                node = record.append(node, [message])
        return HistoryPosition(record, node)

    def add_reply(self, position: HistoryPosition, completion: Completion, parsed: Message) -> None:
        self._last = node = position.record.add_reply(position.node, completion)
        self.last_tools = position.record.tools
        nodes = [position.node, node] if position.node.message.is_prefix else [node]
        self._followed.pop(nodes[0].parent or node, None)
        as_sampled = Message.of("assistant", "".join(_as_text(part)["content"] for part in nodes))
        with_stop_string = parsed.with_text(parsed.text + (completion.stop_string or ""))
        for message in (as_sampled, *([with_stop_string] if completion.stop_string else []), parsed):
            self._delivered[_lookup_key(message)].append(_Delivered(message, nodes))
        if self._chat.needs_parts:
            node.message = parsed if parsed.calls else with_stop_string
            for prefix in nodes[:-1]:
                prefix.as_sent, prefix.message = _as_sent(prefix), prefix.message.with_text("")

    def prune(self, position: HistoryPosition, in_use: Sequence[HistoryPosition]) -> None:
        """Removes the nodes that only an unanswered request has added."""
        node, record, used = position.node, position.record, [other.node for other in in_use]
        while node.parent and node in node.parent.children:
            if node.children or node.turn or node in used:
                break
            node.parent.children.remove(node)
            node = node.parent
            self._followed.pop(node, None)
        if not (record.root.children or any(other.record is record for other in in_use)):
            self._records = {key: other for key, other in self._records.items() if other is not record}

    def last_conversation(self) -> tuple[list[Message], list[MessageDict]]:
        """The conversation that ends in the last reply, split before its first sampled message."""
        path = path_to(self._last) if self._last else []
        path = [node for node in path if not node.message.call_opening]
        first = next((number for number, node in enumerate(path) if node.turn), 0)
        return list(map(_as_sent, path[:first])), [_with_opening(node) for node in path[first:]]

    @property
    def last_opening(self) -> str:
        """The prefix that forced the last reply to be a tool call, or ""."""
        return _opening_of(self._last) if self._last else ""

    def as_logged(self) -> list[MessageDict]:
        """The messages that led to a reply, depth first, for the trajectory log.

        A sampled message has its `turn`. A message that does not follow the previous entry has a `parent`:
        the index of the message that it follows, or None if it starts another conversation.
        """
        turns = {id(turn): number for number, turn in enumerate(self.first.turns, 1)}
        roots = {node: record.tools for record in self._records.values() for node in record.root.children}
        logged: list[MessageDict] = []
        pending: list[tuple[Node, int | None]] = [(root, None) for root in reversed(roots)]
        while pending:
            node, parent = pending.pop()
            pending += [(child, len(logged)) for child in reversed(node.children)]
            message = _as_text(node) | ({"turn": turns[id(node.turn)]} if node.turn else {})
            if tools := roots.get(node):
                message = message | {"tools": list(tools)}
            follows_last = parent == len(logged) - 1 if logged else True
            logged.append(message if follows_last else message | {"parent": parent})
        return logged

    def _follow(self, record: EpisodeRecord, after: Node, message: Message) -> Node:
        """The node for an assistant message. Matches are cached, as each request resends the history."""
        last_message, node = self._followed.get(after, (None, after))
        if message == last_message:
            return node
        reply = self._recognise(message, after)
        if reply is None:
            return record.append(after, [message])
        if reply.nodes[0].parent is after:
            node = reply.nodes[-1]
        else:
            node = record.append(after, [part.message for part in reply.nodes])
        self._followed[after] = message, node
        return node

    def _recognise(self, message: Message, after: Node) -> _Delivered | None:
        """The reply that `message` repeats. Prefers equal call ids, then this position, then the latest."""
        if message.is_prefix:
            return None
        candidates = self._delivered.get(_lookup_key(message), [])
        if candidates and candidates[-1].nodes[0].parent is after and candidates[-1].message == message:
            return candidates[-1]  # the common case: the latest reply, unchanged
        is_agents_text = any(child.message == message and not child.turn for child in after.children)
        reasoning = message.reasoning.strip()
        matches = [
            reply
            for reply in candidates
            if _functions(reply.message) == _functions(message)
            and reasoning in ("", reply.message.reasoning.strip())
            and (reply.nodes[0].parent is after or not (is_agents_text or _is_ambiguous(message, reply)))
        ]
        ids = _ids(message)
        return max(
            reversed(matches),
            key=lambda reply: (_ids(reply.message) == ids, reply.nodes[0].parent is after),
            default=None,
        )


def _opening_of(node: Node) -> str:
    return node.parent.message.call_opening if node.parent else ""


def _with_opening(node: Node) -> MessageDict:
    message, opening = _as_text(node), _opening_of(node)
    return message | {"content": opening + message["content"]} if opening else message


def _is_ambiguous(message: Message, reply: _Delivered) -> bool:
    """Whether the agent may have written this text itself. Text equal to a reply's keeps its ids anyway."""
    if message.calls or message.reasoning:
        return False
    return bool(reply.message.reasoning) or not message.text.strip()


def _lookup_key(message: Message) -> str:
    """A key that is equal for forms of one reply. It leaves out numbers, since 1 may come back as 1.0."""
    return repr([message.text.strip(), *map(_outline, message.calls)])


def _outline(call: ToolCall) -> tuple[str, list[str]]:
    return call.name, sorted(value for value in call.arguments.values() if isinstance(value, str))


def _functions(message: Message) -> list[tuple[str, Json]]:
    return [(call.name, call.arguments) for call in message.calls]


def _ids(message: Message) -> list[str]:
    return [call.id for call in message.calls]


def _as_sent(node: Node) -> Message:
    return node.as_sent or node.message


def _as_text(node: Node) -> MessageDict:
    return {"role": "assistant", "content": node.turn.reply.text} if node.turn else _as_sent(node).as_dict()
