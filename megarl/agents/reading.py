"""Takes a reply's text apart into reasoning, words and tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megarl.agents.apis.common import Json, Refusal
from megarl.agents.apis.fields import parse_body
from megarl.envs.calls import before_calls, find_calls, has_call_marker

# gpt-oss writes each part of a reply as a message in a channel.
_ANALYSIS = re.compile(
    r"<\|channel\|>analysis<\|message\|>(.*?)(?:<\|end\|>(?:<\|start\|>assistant)?|\Z)", re.DOTALL
)
_FINAL = "<|channel|>final<|message|>"


@dataclass(frozen=True)
class Reading:
    reasoning: str
    text: str
    calls: Sequence[tuple[str, Json]]  # names and arguments


def read_reply(text: str, starts_in_thinking: bool, tools: Sequence[Json]) -> Reading:
    """Without `tools`, or if any call is malformed, the calls stay in the text."""
    reasoning, spoken = _split_reasoning(text, starts_in_thinking)
    parsed = [_as_call(call) for call in find_calls(spoken, tools)] if tools else []
    calls = [call for call in parsed if call]
    offered = {tool["function"]["name"] for tool in tools}
    is_data = not has_call_marker(spoken) and any(name not in offered for name, _ in calls)
    if not calls or len(calls) < len(parsed) or is_data:
        return Reading(reasoning, spoken, [])
    return Reading(reasoning, before_calls(spoken).strip(), calls)


def _split_reasoning(text: str, starts_in_thinking: bool) -> tuple[str, str]:
    if analysis := _ANALYSIS.match(text):
        return analysis[1], text[analysis.end() :].removeprefix(_FINAL)
    if not (starts_in_thinking or text.lstrip().startswith("<think>")):
        return "", text.removeprefix(_FINAL)
    reasoning, _, spoken = text.partition("</think>")
    return reasoning.strip().removeprefix("<think>").strip(), spoken.lstrip()


def _as_call(call: Any) -> tuple[str, Json] | None:
    """Only what the agent could send back: a name, and arguments that are an object within the limits."""
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        with suppress(Refusal, ValueError, RecursionError):
            arguments = call.get("arguments", call.get("parameters", {}))
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, allow_nan=False)
            return call["name"].encode(errors="replace").decode(), parse_body(text.encode())
    return None
