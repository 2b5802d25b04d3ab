"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from dataclasses import replace

from megarl.agents.apis import fields
from megarl.agents.apis.common import ApiError, ApiReply, ApiRequest, FinishReason, ToolUse, named_event
from megarl.agents.apis.fields import objects, optional, required
from megarl.chat.dialects import normalised, tool_result
from megarl.chat.message import Json, Message, Part, Reasoning, ToolCall

KEEP_ALIVE = named_event("ping")
_IGNORED = ("temperature", "top_p", "top_k", "context_management")
_KNOWN = {
    *_IGNORED,
    *("model", "metadata", "service_tier", "speed", "inference_geo", "cache_control"),
    *("messages", "system", "tools", "tool_choice", "max_tokens", "stop_sequences", "stream"),
    *("thinking", "output_config"),
}
_BILLING = "x-anthropic-billing-header:"
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


def read(body: Json) -> ApiRequest:
    fields.check_names(body, _KNOWN, {})
    thinking, output = (optional(body, name, dict) or {} for name in ("thinking", "output_config"))
    variables = fields.effort_variables(optional(output, "effort", str, "output_config."))
    if thinking:
        variables |= dict.fromkeys(("enable_thinking", "thinking"), thinking.get("type") != "disabled")
    system, use = Message("system", fields.content_of(_without_billing(body), "system")), _read_tool_use(body)
    messages = [message for item in objects(body, "messages") for message in _read_message(*item, use)]
    return ApiRequest(
        messages=fields.join_assistant_messages(messages),
        instructions=[] if system == Message.of("system", "") else [system],
        continues=bool(messages) and messages[-1].role == "assistant",
        tool_use=use,
        response_schema=fields.response_schema(output, "format", "output_config."),
        max_tokens=fields.token_limit(body, "max_tokens"),
        stop=fields.stop_strings(body, "stop_sequences"),
        variables=variables,
        overruled=fields.present(body, *_IGNORED) | fields.present(thinking, "budget_tokens"),
        stream=bool(optional(body, "stream", bool)),
    )


def write(body: Json, reply: ApiReply) -> Json:
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": reply.id})
    if reply.text or not reply.calls:
        blocks.append({"type": "text", "text": reply.text})
    for call in reply.calls:
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": str(body.get("model", "policy")),
        "content": blocks,
        "stop_reason": reply.finish.value,
        "stop_sequence": reply.stop_string if reply.finish is FinishReason.STOP_STRING else None,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens},
    }


def stream(body: Json, reply: ApiReply) -> Iterator[str]:
    message = write(body, reply)
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    unfilled: Json = {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield named_event("message_start", message=message | dict.fromkeys(ending) | unfilled)
    for index, block in enumerate(message["content"]):
        empty, deltas = _as_deltas(block)
        yield named_event("content_block_start", index=index, content_block=block | empty)
        for delta in deltas:
            yield named_event("content_block_delta", index=index, delta=delta)
        yield named_event("content_block_stop", index=index)
    yield named_event("message_delta", delta=ending, usage=message["usage"])
    yield named_event("message_stop")


def error(refusal: ApiError) -> Json:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def _without_billing(body: Json) -> Json:
    """Claude Code's first block is for Anthropic's accounts. It can vary, which would end all sharing."""
    if not isinstance(body.get("system"), list):
        return body
    blocks = [block for block, _ in objects(body, "system")]
    return {"system": [block for block in blocks if not str(block.get("text")).startswith(_BILLING)]}


def _with_references_expanded(result: Json, where: str, use: ToolUse) -> Json:
    """Replaces each `tool_reference` in a tool's result by the schema of the tool that it names."""
    if not isinstance(result.get("content"), list):
        return result
    schemas, blocks = {tool["function"]["name"]: tool for tool in (*use.tools, *use.deferred)}, []
    for block, path in objects(result, "content", where):
        if block.get("type") == "tool_reference":
            if (name := required(block, "tool_name", str, path)) not in schemas:
                raise ApiError(
                    f"{path}tool_name names a tool that is not among the tools", f"{path}tool_name"
                )
            block = {"type": "text", "text": json.dumps(schemas[name], ensure_ascii=False)}
        blocks.append(block)
    return {"content": blocks}


def _read_message(message: Json, where: str, use: ToolUse) -> list[Message]:
    """Each tool result becomes a message of its own."""
    role = fields.role_of(message, where, ("user", "assistant", "system"))
    fields.check_fields(message, where, "role", "content", "output_config")  # the request's applies
    if isinstance(message.get("content"), str):
        return [Message.of(role, message["content"])]
    parts, results = list[Part](), []
    for block, path in objects(message, "content", where):
        match role, block.get("type"):
            case "assistant", "thinking":
                fields.check_fields(block, path, "thinking")
                parts.append(Reasoning(required(block, "thinking", str, path)))
            case "assistant", "tool_use":
                fields.check_fields(block, path, "name", "input")
                call_id, name = (required(block, key, str, path) for key in ("id", "name"))
                parts.append(ToolCall(name, required(block, "input", dict, path), call_id))
            case "user", "tool_result":
                fields.check_fields(block, path, "tool_use_id", "content", "is_error")
                call_id = required(block, "tool_use_id", str, path)
                content = fields.content_of(_with_references_expanded(block, path, use), "content", path)
                results.append(tool_result(content, call_id, bool(block.get("is_error"))))
            case _:
                parts.append(fields.content_part(block, path))
    return results + ([Message(role, normalised(parts, "\n"))] if parts or not results else [])


def _read_tool_use(body: Json) -> ToolUse:
    tools, deferred = list[Json](), list[Json]()
    for tool, where in objects(body, "tools"):
        if tool.get("type") not in (None, "custom"):
            raise fields.unsupported(f"{where}type", "a tool needs its own input_schema")
        (deferred if tool.get("defer_loading") else tools).append(
            fields.tool_schema(tool, where, parameters="input_schema")
        )
    choice = optional(body, "tool_choice", dict) or {"type": "auto"}
    kind = required(choice, "type", str, "tool_choice.")
    name = required(choice, "name", str, "tool_choice.") if kind == "tool" else None
    is_parallel = not choice.get("disable_parallel_tool_use")
    use = fields.tool_use(
        [*tools, *deferred], "required" if kind in ("any", "tool") else kind, name, is_parallel
    )
    return replace(use, tools=tools, deferred=deferred, strict=fields.strict_names(objects(body, "tools")))


def _as_deltas(block: Json) -> tuple[Json, list[Json]]:
    """The empty fields with which a streamed block starts, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = ("thinking", "signature")
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
