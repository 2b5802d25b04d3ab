"""OpenAI's Responses API."""

import time
from collections.abc import Iterator

from megarl.agents.apis import chat_completions, fields
from megarl.agents.apis.common import ApiReply, ApiRequest, named_event
from megarl.agents.apis.fields import objects, optional, required
from megarl.agents.apis.response_tools import CUSTOM_ARGUMENT, as_functions, call_item, full_name
from megarl.chat.message import Json, Message, Text, ToolCall

KEEP_ALIVE = chat_completions.KEEP_ALIVE
_KNOWN = {
    "client_metadata",
    "max_tool_calls",  # which limits only hosted tools, and there are none
    *chat_completions.BOOKKEEPING,
    *("input", "instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls"),
    *("max_output_tokens", "stream", "reasoning", "text", "include", "temperature", "top_p"),
}
_NEUTRAL: Json = {"background": [False], "truncation": ["disabled", "auto"], "top_logprobs": [0]}
_ROLES = ("system", "developer", "user", "assistant")
_ID_PREFIX = "resp_"


def read(body: Json) -> ApiRequest:
    fields.check_names(body, _KNOWN, _NEUTRAL)
    text, reasoning = (optional(body, name, dict) or {} for name in ("text", "reasoning"))
    if "message.output_text.logprobs" in (optional(body, "include", list) or []):
        raise fields.unsupported("include", "logprobs are not returned")
    if isinstance(body.get("input"), str):
        messages = [Message.of("user", body["input"])]
    else:
        items = [item for item in objects(body, "input") if item[0].get("type") != "additional_tools"]
        messages = fields.join_assistant_messages([_read_item(*item) for item in items])
    instructions, previous = optional(body, "instructions", str), optional(body, "previous_response_id", str)
    return ApiRequest(
        messages=messages,
        instructions=[Message.of("system", instructions)] if instructions else [],
        previous=previous.removeprefix(_ID_PREFIX) if previous else None,
        tool_use=chat_completions.read_tool_use(body | {"tools": as_functions(body)}, is_nested=False),
        response_schema=fields.response_schema(text, "format", "text."),
        max_tokens=fields.token_limit(body, "max_output_tokens"),
        variables=fields.effort_variables(optional(reasoning, "effort", str, "reasoning.")),
        overruled=fields.present(body, "temperature", "top_p") | fields.present(text, "verbosity"),
        stream=bool(optional(body, "stream", bool)),
    )


def write(body: Json, reply: ApiReply) -> Json:
    status = "incomplete" if reply.finish.is_cut_off else "completed"
    usage = {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.sampled_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
    }
    return {
        "id": _ID_PREFIX + reply.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": str(body.get("model", "policy")),
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if reply.finish.is_cut_off else None,
        "error": None,
        "output": list(_output(body, reply, status)),
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": usage,
        **fields.present(body, "instructions", "previous_response_id", "max_output_tokens", "metadata"),
    }


def stream(body: Json, reply: ApiReply) -> Iterator[str]:
    response = write(body, reply)
    begun: Json = dict(response, status="in_progress", incomplete_details=None, output=[], usage=None)
    events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(response["output"]):
        events += _item_events(index, item)
    events.append((response["status"], {"response": response}))
    for number, (kind, content) in enumerate(events):
        yield named_event(f"response.{kind}", sequence_number=number, **content)


def _read_item(item: Json, where: str) -> Message:
    match optional(item, "type", str, where) or "message":
        case "message":
            fields.check_fields(item, where, "role", "content")
            return Message(fields.role_of(item, where, _ROLES), fields.content_of(item, "content", where))
        case "reasoning":
            fields.check_fields(item, where, "content", "summary", "encrypted_content")
            reasoning = _reasoning(item, "content", where) or _reasoning(item, "summary", where)
            return Message.of("assistant", "", reasoning)
        case "function_call":
            fields.check_fields(item, where, "call_id", "name", "namespace", "arguments")
            function = item | {"name": full_name(item, where)}
            call = fields.tool_call(required(item, "call_id", str, where), function, where)
            return Message.of("assistant", "", "", [call])
        case "custom_tool_call":
            fields.check_fields(item, where, "call_id", "name", "namespace", "input")
            text, call_id = (required(item, name, str, where) for name in ("input", "call_id"))
            return Message.of(
                "assistant", "", "", [ToolCall(full_name(item, where), {CUSTOM_ARGUMENT: text}, call_id)]
            )
        case "function_call_output" | "custom_tool_call_output":
            fields.check_fields(item, where, "call_id", "name", "namespace", "output")
            name, call_id = optional(item, "name", str, where), required(item, "call_id", str, where)
            return Message("tool", fields.content_of(item, "output", where), name, call_id)
        case other:
            raise fields.unsupported(f"{where}type", f"there are no items of the type {other[:100]}")


def _reasoning(item: Json, name: str, where: str) -> str:
    first, *others = fields.content_of(item, name, where)
    if others or not isinstance(first, Text):
        raise fields.unsupported(where + name, "reasoning must be text")
    return first.text


def _output(body: Json, reply: ApiReply, status: str) -> Iterator[Json]:
    if reply.reasoning:
        thought = {"type": "reasoning_text", "text": reply.reasoning}
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": [thought]}
    if reply.text or not reply.calls:
        item = {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "status": status}
        yield item | {"content": [{"type": "output_text", "text": reply.text, "annotations": []}]}
    for call in reply.calls:
        yield call_item(body, call)


def _item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    address = {"output_index": index, "item_id": item["id"]}
    filled = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"])  # a call's field
    empty: Json = {filled: ""} if filled else {"content": []}
    yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
    if filled:
        yield f"{item['type']}_{filled}.delta", address | {"delta": item[filled]}
        yield f"{item['type']}_{filled}.done", address | {filled: item[filled], "name": item["name"]}
    else:
        (part,), address = item["content"], address | {"content_index": 0}
        yield "content_part.added", address | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", address | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", address | {"text": part["text"], "logprobs": []}
        yield "content_part.done", address | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
