"""Records an episode as a tree of messages with their tokens, and makes its samples.

- A sampled reply keeps its token ids in later prompts, also after the history is rewritten. That includes a
  token that runs past a stop string, although the message's text ends with the string.
- Each turn is trained once, on the tokens that it saw.
- In a long conversation, a turn renders only a window: the first messages and the last two exchanges.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import filterfalse
from typing import Any

import numpy as np

from megarl.chat.message import Message
from megarl.chat.replies import read_reply
from megarl.chat.template import Chat
from megarl.columns import REWARDS, ROLLOUT_LOGPROBS, Columns, join_requests
from megarl.engines.protocol import Completion
from megarl.images import Image, PromptImages, token_array
from megarl.rollout.tokenising import tokenise
from megarl.samples import IGNORED, Integers, Reply, Sample, Scoring, common_prefix

_warn_once = cache(logging.getLogger(__name__).warning)

# With fewer replies a window saves little, so the whole conversation is rendered. The window's tokens are
# checked against the whole's at this count, and again whenever the count has doubled.
_WINDOW_AFTER = 8
_UNREAD_FIELD = "the model does not see the field %r of a message, as the chat template ignores it"
_DISTANT_HISTORY = (
    "the chat template's output depends on messages far back in the conversation, so some prompts of a "
    "long episode differed from it. Each turn is still trained on the tokens that it saw"
)


@dataclass
class Turn:
    """One call of the engine: its prompt, what it sampled, and the reward for that."""

    prompt: Integers
    completion: Completion
    reply: Reply
    reward: float = 0.0

    @property
    def tokens(self) -> Integers:
        return token_array(self.prompt, self.completion.token_ids)

    @property
    def columns(self) -> Columns:
        rewards = REWARDS.zeros(len(self.completion.token_ids))
        rewards[-1] = self.reward
        logprobs = np.array(self.completion.logprobs, ROLLOUT_LOGPROBS.dtype)
        return {ROLLOUT_LOGPROBS: logprobs, REWARDS: rewards, **self.completion.columns}


@dataclass(frozen=True)
class _PromptTokens:
    ids: Integers
    last_reply_end: int | None = None  # an index into `ids`, set if the template rewrote that reply


@dataclass(eq=False)
class Node:
    """A message in the tree. The path from the root is the conversation that leads to it."""

    parent: "Node | None"
    message: Message
    turn: Turn | None = None  # if the model sampled the message
    children: list["Node"] = field(default_factory=list)
    prompt: _PromptTokens | None = None  # once the model has been asked to reply to it
    as_sent: Message | None = None  # of a prefix whose text has been moved into the parsed reply


class EpisodeRecord:
    """The messages and tokens of one episode, from which its samples are made. For example:

    question = record.append(record.root, [Message.of("user", "Hello")])
    answer = record.add_reply(question, await generate(record.prompt(question)))
    """

    def __init__(self, chat: Chat, tools: Sequence[Any] = ()) -> None:
        self._chat, self.tools = chat, tools
        self.root = Node(None, Message("", ()))  # before any message
        self.turns: list[Turn] = []  # in the order in which they ended
        self._images: dict[int, Image] = {}  # of all messages, by id
        self._windows_agree = True
        self._last_rendered: tuple[list[Message], str] = ([], "")

    def sibling(self, chat: Chat, tools: Sequence[Any]) -> "EpisodeRecord":
        """A new tree for the same episode. It shares this record's turns and images."""
        other = EpisodeRecord(chat, tools)
        other.turns, other._images = self.turns, self._images
        return other

    @property
    def images(self) -> PromptImages | None:
        """The images that the negative ids in the prompts stand for, or None if the episode has none."""
        layout = self._chat.image_layout
        return PromptImages(layout, self._images) if layout and self._images else None

    def append(self, after: Node, messages: Sequence[Message]) -> Node:
        """Adds messages below `after`, reusing the nodes of equal ones, and returns the last node."""
        for message in messages:
            for name in filterfalse(self._chat.reads_field, map(str, message.template_fields)):
                _warn_once(_UNREAD_FIELD, name[:60])
            existing = next((child for child in reversed(after.children) if child.message == message), None)
            if not existing:
                self._images |= {image.id: image for image in message.images}
            after = existing or _add_child(after, message)
        return after

    def prompt(self, node: Node) -> Integers:
        """The tokens from which the model replies to the conversation that ends in `node`."""
        if node.prompt is None:
            node.prompt = self._tokenise(path_to(node))
        return node.prompt.ids

    def add_reply(self, after: Node, completion: Completion) -> Node:
        reply = read_completion(self._chat, completion)
        self.turns.append(Turn(self.prompt(after), completion, reply))
        message, chat = Message.of("assistant", reply.text), self._chat
        if chat.needs_parts and not after.message.is_prefix:
            is_thinking = chat.opens_thinking(self.turns[-1].prompt)
            message = read_reply(reply.text, is_thinking, self.tools if reply.finished else ())
        return _add_child(after, message, self.turns[-1])

    def runs(self) -> Iterator[range]:
        """Ranges of turns that merge into one sample, because each prompt extends the turn before it."""
        first = 0
        for following in range(1, len(self.turns) + 1):
            tokens = self.turns[following - 1].tokens
            if following == len(self.turns) or not _extends(self.turns[following].prompt, tokens):
                yield range(first, following)
                first = following

    def samples(self, group_id: int, episode_id: int, scoring: Scoring) -> Iterator[Sample]:
        for span in self.runs():
            first, merged = span.start, self.turns[span.start : span.stop]
            tokens = merged[-1].tokens
            labels = np.full(len(tokens) - 1, IGNORED, np.int32)
            for turn in merged:
                start, sampled = len(turn.prompt) - 1, turn.completion.token_ids
                labels[start : start + len(sampled)] = sampled
            columns = join_requests([turn.columns for turn in merged])
            input_ids, images = self.images.placed(tokens[:-1]) if self.images else (tokens[:-1], ())
            yield Sample(group_id, episode_id, first, input_ids, labels, columns, scoring, images)

    def _tokenise(self, path: list[Node]) -> _PromptTokens:
        replies = [number for number, node in enumerate(path) if node.turn]
        windowed = None
        if len(replies) >= _WINDOW_AFTER and self._windows_agree and _repeats_roles(path, replies):
            windowed = self._from_window(path[: replies[0]], path[replies[-2] :])
        is_compared = len(replies).bit_count() == 1  # a power of two
        if windowed and not is_compared:
            return windowed
        whole = self._from_whole(path)
        if windowed and not np.array_equal(windowed.ids, whole.ids):
            self._windows_agree = False
            if len(replies) > _WINDOW_AFTER:
                _warn_once(_DISTANT_HISTORY)
        return whole

    def _from_whole(self, path: list[Node]) -> _PromptTokens:
        messages, last = [node.message for node in path], _last_reply(path)
        before = "" if last is None else self._render(messages[:last])
        text = self._render(messages)
        if last is not None and (extended := self._extend(path[last], before, text)):
            return extended
        ids, ends = tokenise(self._chat, self.tools, messages, text, [turn.reply for turn in self.turns])
        end = None if last is None else ends.get(last)
        return _PromptTokens(token_array(ids), end.tokens if end else None)

    def _from_window(self, opening: list[Node], recent: list[Node]) -> _PromptTokens | None:
        """`recent` starts at the last reply but one. Returns None if the template rewrote earlier text."""
        window = [*opening, *recent]
        messages, previous, last = [node.message for node in window], len(opening), _last_reply(window)
        assert last is not None
        before, text = self._render(messages[:last]), self._render(messages)
        if extended := self._extend(window[last], before, text):
            return extended
        earlier = window[last - 1].prompt
        if earlier is None or earlier.last_reply_end is None:
            return None
        replies = [node.turn.reply for node in recent if node.turn]
        window_ids, ends = tokenise(self._chat, self.tools, messages, text, replies)
        cut, end = ends.get(previous), ends.get(last)
        if cut is None or end is None or text[: cut.characters] != before[: cut.characters]:
            return None
        if before[cut.characters :] != self._chat.spell(earlier.ids[earlier.last_reply_end :].tolist()):
            return None  # DeepSeek's templates, for one, write a conversation's first tool result differently
        ids = token_array(earlier.ids[: earlier.last_reply_end], window_ids[cut.tokens :])
        return _PromptTokens(ids, earlier.last_reply_end + end.tokens - cut.tokens)

    def _extend(self, node: Node, before: str, text: str) -> _PromptTokens | None:
        """The tokens of the node's turn plus the text after it, or None if the template rewrote them."""
        assert node.turn
        reply = node.turn.reply
        known = before + self._chat.spell(reply.token_ids).removesuffix(reply.overrun)
        following = text[len(known) :] if text.startswith(known) else self._after_call(node, before, text)
        if following is None:
            return None
        added = self._chat.encode(following, opening=False)
        return _PromptTokens(token_array(node.turn.tokens, added))

    def _after_call(self, node: Node, before: str, text: str) -> str | None:
        """The text after a reply with tool calls, which the template re-renders from its parsed parts."""
        assert node.turn
        if not node.message.calls or not text.startswith(before):
            return None
        stop = self._chat.spell(node.turn.reply.token_ids[-1:])
        written, has_stop, following = text[len(before) :].partition(stop)
        is_kept = has_stop and not node.turn.reply.stop_string and node.message.reasoning in written
        return following if is_kept else None

    def _render(self, messages: list[Message]) -> str:
        """Caches the last result, since each turn starts by rendering the previous turn's prompt again."""
        if messages != self._last_rendered[0] or not messages:
            self._last_rendered = messages, self._chat.render(messages, self.tools)
        return self._last_rendered[1]


def read_completion(chat: Chat, completion: Completion) -> Reply:
    reply = Reply("", completion.token_ids, completion.finished, completion.stop_string)
    text = chat.decode(reply.spoken_ids)
    if not reply.stop_string:
        return replace(reply, text=text)
    before, string, overrun = text.partition(reply.stop_string)
    return replace(reply, text=before + string, overrun=overrun)


def _add_child(parent: Node, message: Message, turn: Turn | None = None) -> Node:
    parent.children.append(Node(parent, message, turn))
    return parent.children[-1]


def path_to(node: Node) -> list[Node]:
    path = []
    while node.parent is not None:
        path.append(node)
        node = node.parent
    return path[::-1]


def _last_reply(path: Sequence[Node]) -> int | None:
    return next((number for number in reversed(range(len(path))) if path[number].turn), None)


def _repeats_roles(path: Sequence[Node], replies: Sequence[int]) -> bool:
    """Whether the last two exchanges have the same roles, which a window needs.

    Qwen3's template, for example, rewrites a whole run of tool calls when a user message follows it.
    """
    previous, last = path[replies[-2] : replies[-1]], path[replies[-1] :]
    return {node.message.role for node in previous} == {node.message.role for node in last}


def _extends(prompt: Integers, tokens: Integers) -> bool:
    return len(prompt) > len(tokens) == common_prefix(tokens, prompt)
