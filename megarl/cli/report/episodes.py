"""Reads a trajectory file into the episodes that the report shows."""

import csv
import itertools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.cli.report.runs import finite
from megarl.images import IMAGE_NAME
from megarl.tracking.reading import logged_messages, parse_rows, parsed

_HEADER = re.compile(
    r"(?:^|\n\n)\[(system|developer|user|assistant|tool|function|ipython|environment|observation|"
    r"history replaced by)\]\n"
)
_FACTS = {
    "row_id": "row",
    "answer": "answer",
    "extracted": "extracted",
    "prompt_tokens": "prompt tokens",
    "response_tokens": "sampled tokens",
    "ending": "ending",
}


@dataclass(frozen=True)
class LoggedEpisode:
    """One episode, as the report's JavaScript receives it."""

    group: int
    id: int
    source: str
    reward: float | None
    dropped: str
    # Each has `role` and `text`. A sampled message also has `turn`, and the first of a branch has `parent`.
    # The first message of a conversation with tools has `tools`: a line of text for each.
    # A message with images also has `pieces`: its texts, and `{"image": name}` for each image.
    messages: list[dict[str, Any]]
    prompt_messages: int  # how many of the messages are the prompt
    facts: dict[str, str]  # label -> text, for the row id, answer, token counts, notes and so on
    scores: dict[str, float | None]
    metrics: dict[str, float | None]  # the other numbers from its rewards, environment or agent


@dataclass(frozen=True)
class LoggedStep:
    """The episodes of one trajectory file."""

    episodes: list[LoggedEpisode]
    note: str  # what is missing and why, if anything is


def read_step(path: Path, limit: int) -> LoggedStep:
    """Reads the complete episodes in the first `limit` bytes. Damage skips only the rest of this file."""
    try:
        with path.open("rb") as file:
            content, too_large = file.read(limit), bool(file.read(1))
    except OSError as error:
        return LoggedStep([], f"{path.name} could not be read: {error.strerror}.")
    end = content.rfind(b"\n") + 1
    text = content[:end].decode("utf-8-sig", errors="replace")
    episodes, is_complete = [], 0 < end == len(content)
    try:
        for row in parse_rows(text, path.suffix):
            episodes.append(_episode(row))
    except (csv.Error, ValueError, KeyError, TypeError, AttributeError):
        is_complete = False
    if too_large:
        # Part of a group would show a misleading mean, unless it is all there is.
        episodes = [episode for episode in episodes if episode.group != episodes[-1].group] or episodes
        shown = f"the first {len(episodes):,} episodes of {path.name}"
        return LoggedStep(episodes, f"To bound the report's size, only {shown} are here.")
    note = f"{path.name} was still being written, or is damaged. These are the episodes before the break."
    return LoggedStep(episodes, "" if is_complete else note)


def _episode(row: Mapping[str, Any]) -> LoggedEpisode:
    messages = _messages(row)
    return LoggedEpisode(
        group=int(row["group_id"]),
        id=int(row["episode_id"]),
        source=str(row["source"]),
        reward=None if row["reward"] in ("", None) else finite(float(row["reward"])),
        dropped=str(row["dropped"] or ""),
        messages=messages,
        prompt_messages=next((i for i, message in enumerate(messages) if "turn" in message), len(messages)),
        facts=_facts(row),
        scores={str(name): finite(score) for name, score in parsed(row.get("scores") or {}).items()},
        metrics={str(name): finite(value) for name, value in parsed(row.get("metrics") or {}).items()},
    )


def _facts(row: Mapping[str, Any]) -> dict[str, str]:
    facts = {label: row.get(field) for field, label in _FACTS.items()} | parsed(row.get("notes") or {})
    return {label: _as_text(value) for label, value in facts.items() if value not in (None, "")}


def _messages(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "messages" in row:
        return [_message(message) for message in logged_messages(row)]
    prompt, response = str(row["prompt"]), str(row["response"])
    turns = itertools.count(1)
    replies = [
        message | {"turn": next(turns)} if message["role"] == "assistant" else message
        for message in _split_at_headers(response, "assistant")
    ]
    return [*_split_at_headers(prompt, "prompt"), *replies]


def _message(logged: Mapping[str, Any]) -> dict[str, Any]:
    content = logged.get("content") or ""
    pieces = list(map(_piece, content)) if isinstance(content, list) else [str(content)]
    parts = ["".join(piece if isinstance(piece, str) else "<image>" for piece in pieces)]
    parts += map(_call_as_text, logged.get("tool_calls") or [])
    tools = {"tools": list(map(_tool_as_text, logged["tools"]))} if logged.get("tools") else {}
    turn = {"turn": logged["turn"]} if isinstance(logged.get("turn"), int) else {}
    parent = {"parent": logged["parent"]} if isinstance(logged.get("parent", ""), int | None) else {}
    images = {"pieces": pieces} if any(isinstance(piece, dict) for piece in pieces) else {}
    return {
        "role": str(logged["role"]),
        "text": "\n".join(filter(None, parts)),
        **turn,
        **parent,
        **images,
        **tools,
    }


def _call_as_text(call: Mapping[str, Any]) -> str:
    """The function's name, and below it each argument, with text as it is."""
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    with suppress(ValueError):
        arguments = parsed(arguments)
    named = arguments if isinstance(arguments, dict) else {"arguments": arguments}
    return "\n".join(
        [f"→ {function.get('name')}", *(f"  {name}: {_as_text(value)}" for name, value in named.items())]
    )


def _tool_as_text(tool: Mapping[str, Any]) -> str:
    function = tool.get("function", tool)
    parameters = ", ".join((function.get("parameters") or {}).get("properties") or ())
    return f"{function.get('name')}({parameters})  {function.get('description') or ''}".rstrip()


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _piece(part: Mapping[str, Any]) -> str | dict[str, str]:
    """A part's text, or its image's name in the run's folder of images."""
    if part.get("type") == "image" and (name := IMAGE_NAME.search(str(part.get("image")))):
        return {"image": name[0]}
    return str(part.get("text", part))


def _split_at_headers(text: str, role: str) -> list[dict[str, Any]]:
    """Splits text at `[role]` headers, for release 0.1.0's files. A single message has no header."""
    before, *parts = _HEADER.split(text)
    if before or len(parts) < 4:
        return [{"role": role, "text": text}]
    return [{"role": name, "text": content} for name, content in zip(parts[::2], parts[1::2], strict=True)]
