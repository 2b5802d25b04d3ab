"""OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace

from megarl.agents.apis import fields
from megarl.agents.apis.common import ApiError, ApiReply, ApiRequest, ContextTooLong, FinishReason, ToolUse
from megarl.agents.apis.fields import arguments_text, objects, optional, required
from megarl.chat.message import Json, Message, Reasoning, ToolCall

BOOKKEEPING = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
KEEP_ALIVE = ": keep-alive\n\n"
_IGNORED = ("temperature", "top_p", "top_k", "seed", "verbosity")
_KNOWN = {
    *BOOKKEEPING,
    *_IGNORED,
    "response_format",
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "max_tokens", "max_completion_tokens"),
    *("stop", "stream", "prediction", "reasoning_effort", "chat_template_kwargs", "continue_final_message"),
}
_NEUTRAL: Json = {
    "n": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_TEMPLATE_SWITCHES = {"enable_thinking": bool, "thinking": bool, "reasoning_effort": str}


def read(body: Json) -> ApiRequest:
    fields.check_names(body, _KNOWN, _NEUTRAL)
    optional(body, "stream_options", dict)  # only checks its type
    return ApiRequest(
        messages=[_read_message(message, where) for message, where in objects(body, "messages")],
        continues=bool(optional(body, "continue_final_message", bool)),
        tool_use=read_tool_use(body),
        response_schema=fields.response_schema(body, "response_format", nested="json_schema"),
        max_tokens=fields.token_limit(body, "max_tokens", "max_completion_tokens"),
        stop=fields.stop_strings(body, "stop"),
        variables=fields.effort_variables(optional(body, "reasoning_effort", str)) | _read_switches(body),
        overruled=fields.present(body, *_IGNORED),
        stream=bool(optional(body, "stream", bool)),
    )


def write(body: Json, reply: ApiReply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = list(map(_write_call, reply.calls))
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return _header(body, reply, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}


def stream(body: Json, reply: ApiReply) -> Iterator[str]:
    header = _header(body, reply, "chat.completion.chunk")

    def chunk(delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return f"data: {json.dumps(header | {'choices': [choice]})}\n\n"

    yield chunk({"role": "assistant", "content": ""})
    if reply.reasoning:
        yield chunk({"reasoning_content": reply.reasoning})
    if reply.text:
        yield chunk({"content": reply.text})
    for index, call in enumerate(reply.calls):
        yield chunk({"tool_calls": [{"index": index, **_write_call(call)}]})
    yield chunk({}, _finish_reason(reply))
    if (body.get("stream_options") or {}).get("include_usage"):
        yield f"data: {json.dumps(header | {'choices': [], 'usage': _usage(reply)})}\n\n"
    yield "data: [DONE]\n\n"


def error(refusal: ApiError) -> Json:
    message = str(refusal)
    if isinstance(refusal, ContextTooLong):
        limit = f"This model's maximum context length is {refusal.limit} tokens"
        message = f"{limit}. However, your messages resulted in {refusal.tokens} tokens."
    details = {"type": "invalid_request_error", "param": refusal.parameter, "code": refusal.code}
    return {"error": {"message": message, **details}}


def _read_message(message: Json, where: str) -> Message:
    role, content = fields.role_of(message, where, _ROLES), fields.content_of(message, "content", where)
    if message.keys() == {"role", "content"}:  # the common case, and each request resends all messages
        return Message(role, content)
    speaker = optional(message, "name", str, where)
    if role != "assistant":
        fields.check_fields(message, where, "role", "content", "name", "tool_call_id")
        return Message(role, content, speaker, optional(message, "tool_call_id", str, where))
    fields.check_fields(message, where, "role", "content", "name", "tool_calls", *_REASONING_FIELDS)
    calls = []
    for call, path in objects(message, "tool_calls", where):
        call_id, function = optional(call, "id", str, path) or "", required(call, "function", dict, path)
        fields.check_fields(function, f"{path}function.", "name", "arguments")
        calls.append(fields.tool_call(call_id, function, f"{path}function."))
    reasoning = next(filter(None, (optional(message, name, str, where) for name in _REASONING_FIELDS)), "")
    return Message(role, (*([Reasoning(reasoning)] if reasoning else []), *content, *calls), speaker)


def read_tool_use(body: Json, is_nested: bool = True) -> ToolUse:
    """With `is_nested`, a function's fields are under `function`. The Responses API has them flat."""

    def function_in(holder: Json, where: str) -> tuple[Json, str]:
        if not is_nested:
            return holder, where
        return required(holder, "function", dict, where), f"{where}function."

    offered = []
    for tool, where in objects(body, "tools"):
        if tool.get("type") != "function":
            raise fields.unsupported(f"{where}type", "tools must be functions that the agent runs")
        offered.append(function_in(tool, where))
    tools = [fields.tool_schema(*function) for function in offered]
    choice, name = body.get("tool_choice") or "auto", None
    allowed = None
    if isinstance(choice, dict) and choice.get("type") == "function":
        function, where = function_in(choice, "tool_choice.")
        choice, name = "required", required(function, "name", str, where)
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        limit = required(choice, "allowed_tools", dict, "tool_choice.") if is_nested else choice
        functions = [function_in(*tool) for tool in objects(limit, "tools", "tool_choice.")]
        allowed = [required(function, "name", str, where) for function, where in functions]
        choice, name = limit.get("mode", "auto"), allowed[0] if len(allowed) == 1 else None
    use = fields.tool_use(tools, choice, name, optional(body, "parallel_tool_calls", bool) is not False)
    return replace(use, allowed=allowed, strict=fields.strict_names(offered))


def _read_switches(body: Json) -> Json:
    """Accepts only the thinking switches, as other variables could replace the template itself."""
    where, switches = "chat_template_kwargs.", optional(body, "chat_template_kwargs", dict) or {}
    for name in switches.keys() - _TEMPLATE_SWITCHES.keys():
        raise fields.unsupported(where + name[:100], "set it in the run's data.chat_template_kwargs")
    return {name: required(switches, name, _TEMPLATE_SWITCHES[name], where) for name in switches}


def _header(body: Json, reply: ApiReply, kind: str) -> Json:
    model = str(body.get("model", "policy"))
    return {"id": f"chatcmpl-{reply.id}", "object": kind, "created": int(time.time()), "model": model}


def _write_call(call: ToolCall) -> Json:
    return call.as_dict() | {"function": {"name": call.name, "arguments": arguments_text(call)}}


def _finish_reason(reply: ApiReply) -> str:
    if reply.finish.is_cut_off:
        return "length"
    return "tool_calls" if reply.finish is FinishReason.TOOL_CALLS else "stop"


def _usage(reply: ApiReply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.sampled_tokens,
        "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
