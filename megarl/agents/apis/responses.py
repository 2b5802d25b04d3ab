"""OpenAI's Responses."""

import itertools
import time
from collections.abc import Iterator

from megarl.agents.apis import chat_completions, fields
from megarl.agents.apis.common import Answer, Ask, Refusal, ToolUse, arguments_text, named_event
from megarl.agents.apis.fields import objects, optional, required
from megarl.chat.message import Json, Message, Text

_KNOWN = {
    *chat_completions.BOOKKEEPING,
    *("input", "instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls"),
    *("max_output_tokens", "stream", "reasoning", "text", "include", "temperature", "top_p"),
}
_NEUTRAL: Json = {"background": [False], "truncation": ["disabled", "auto"], "top_logprobs": [0]}
_ROLES = ("system", "developer", "user", "assistant")
_ID_PREFIX = "resp_"

Events = Iterator[tuple[str, Json]]


def read(request: Json) -> Ask:
    fields.check_names(request, _KNOWN, _NEUTRAL)
    text, reasoning = (optional(request, name, dict) or {} for name in ("text", "reasoning"))
    if text.get("format") not in (None, {"type": "text"}):
        raise fields.unsupported("text.format", "sampling cannot be held to a schema")
    if "message.output_text.logprobs" in (optional(request, "include", list) or []):
        raise fields.unsupported("include", "logprobs are not returned")
    if isinstance(request.get("input"), str):
        messages = [Message.of("user", request["input"])]
    else:
        messages = fields.join_assistant_messages([_read_item(*each) for each in objects(request, "input")])
    instructions, previous = (
        optional(request, name, str) for name in ("instructions", "previous_response_id")
    )
    return Ask(
        messages=messages,
        instructions=[Message.of("system", instructions)] if instructions else [],
        previous=previous and previous.removeprefix(_ID_PREFIX),
        tool_use=_read_tool_use(request),
        max_tokens=fields.token_limit(request, "max_output_tokens"),
        variables=fields.effort_variables(optional(reasoning, "effort", str, "reasoning.")),
        overruled=fields.given(request, "temperature", "top_p") | fields.given(text, "verbosity"),
        stream=bool(optional(request, "stream", bool)),
    )


def write(request: Json, answer: Answer) -> Json:
    is_cut_off = answer.finish.is_cut_off
    usage = {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.sampled_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
    }
    return {
        "id": _ID_PREFIX + answer.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": str(request.get("model", "policy")),
        "status": "incomplete" if is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "error": None,
        "output": list(_output(answer)),
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "tool_choice": request.get("tool_choice") or "auto",
        "tools": request.get("tools") or [],
        "usage": usage,
        **fields.given(request, "instructions", "previous_response_id", "max_output_tokens", "metadata"),
    }


def stream(request: Json, answer: Answer) -> Iterator[str]:
    response = write(request, answer)
    begun: Json = response | {
        "status": "in_progress",
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    events = itertools.chain(
        [("created", {"response": begun}), ("in_progress", {"response": begun})],
        *itertools.starmap(_item_events, enumerate(response["output"])),
        [(response["status"], {"response": response})],
    )
    for number, (kind, content) in enumerate(events):
        yield named_event(f"response.{kind}", sequence_number=number, **content)


def error(refusal: Refusal) -> Json:
    return chat_completions.error(refusal)


def _read_item(item: Json, where: str) -> Message:
    match optional(item, "type", str, where) or "message":
        case "message":
            return Message.of(fields.role_of(item, where, _ROLES), fields.text_of(item, "content", where))
        case "reasoning":
            return Message.of("assistant", "", fields.text_of(item, "content", where), [])
        case "function_call":
            call = fields.tool_call(required(item, "call_id", str, where), item, where)
            return Message.of("assistant", "", "", [call])
        case "function_call_output":
            call_id = required(item, "call_id", str, where)
            return Message("tool", (Text(fields.text_of(item, "output", where)),), call_id=call_id)
        case other:
            raise fields.unsupported(f"{where}type", f"there are no items of the type {other[:100]}")


def _read_tool_use(request: Json) -> ToolUse:
    tools = []
    for tool, where in objects(request, "tools"):
        if tool.get("type") != "function":
            raise fields.unsupported(f"{where}type", "tools must be functions that the agent runs")
        tools.append(fields.tool_schema(tool, where))
    choice, name = request.get("tool_choice") or "auto", None
    if isinstance(choice, dict) and choice.get("type") == "function":
        name, choice = required(choice, "name", str, "tool_choice."), "required"
    return fields.tool_use(tools, choice, name, optional(request, "parallel_tool_calls", bool) is not False)


def _output(answer: Answer) -> Iterator[Json]:
    if answer.reasoning:
        thought = {"type": "reasoning_text", "text": answer.reasoning}
        yield {"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": [thought]}
    if answer.text or not answer.calls:
        yield {
            "type": "message",
            "id": f"msg_{answer.id}",
            "role": "assistant",
            "status": "incomplete" if answer.finish.is_cut_off else "completed",
            "content": [{"type": "output_text", "text": answer.text, "annotations": []}],
        }
    for call in answer.calls:
        yield {
            "type": "function_call",
            "id": f"fc_{call.id}",
            "call_id": call.id,
            "name": call.name,
            "arguments": arguments_text(call),
            "status": "completed",
        }


def _item_events(index: int, item: Json) -> Events:
    place, is_call = {"output_index": index, "item_id": item["id"]}, item["type"] == "function_call"
    empty: Json = {"arguments": ""} if is_call else {"content": []}
    yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
    if is_call:
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
    else:
        (part,), place = item["content"], place | {"content_index": 0}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
