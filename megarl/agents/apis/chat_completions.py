"""OpenAI's Chat Completions."""

import json
import time
from collections.abc import Iterator

from megarl.agents.apis import fields
from megarl.agents.apis.common import Answer, Ask, ContextFull, Finish, Refusal, ToolUse, arguments_text
from megarl.agents.apis.fields import objects, optional, required
from megarl.chat.message import Json, Message, Text, ToolCall

BOOKKEEPING = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_OVERRULED = ("temperature", "top_p", "top_k", "seed", "verbosity")
_KNOWN = {
    *BOOKKEEPING,
    *_OVERRULED,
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
    "response_format": [{"type": "text"}],
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_FIELDS = {
    *("role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content", "reasoning"),
    # Client libraries add these, and they change nothing that a model reads.
    *("id", "type", "status", "annotations", "parsed", "cache_control", "provider_specific_fields"),
}
_TEMPLATE_SWITCHES = {"enable_thinking": bool, "thinking": bool, "reasoning_effort": str}


def read(request: Json) -> Ask:
    fields.check_names(request, _KNOWN, _NEUTRAL)
    optional(request, "stream_options", dict)
    return Ask(
        messages=[_read_message(*each) for each in objects(request, "messages")],
        continues=bool(optional(request, "continue_final_message", bool)),
        tool_use=_read_tool_use(request),
        max_tokens=fields.token_limit(request, "max_tokens", "max_completion_tokens"),
        stop=fields.stop_strings(request, "stop"),
        variables=fields.effort_variables(optional(request, "reasoning_effort", str))
        | _read_switches(request),
        overruled=fields.given(request, *_OVERRULED),
        stream=bool(optional(request, "stream", bool)),
    )


def write(request: Json, answer: Answer) -> Json:
    message = {"role": "assistant", "content": answer.text or (None if answer.calls else "")}
    calls = {"tool_calls": list(map(_write_call, answer.calls))} if answer.calls else {}
    reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
    choice = {
        "index": 0,
        "message": {**message, **reasoning, **calls},
        "finish_reason": _finish_reason(answer),
    }
    return _header(request, answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def stream(request: Json, answer: Answer) -> Iterator[str]:
    header = _header(request, answer, "chat.completion.chunk")

    def chunk(delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return f"data: {json.dumps(header | {'choices': [choice]})}\n\n"

    yield chunk({"role": "assistant", "content": ""})
    if answer.reasoning:
        yield chunk({"reasoning_content": answer.reasoning})
    if answer.text:
        yield chunk({"content": answer.text})
    for index, call in enumerate(answer.calls):
        yield chunk({"tool_calls": [{"index": index, **_write_call(call)}]})
    yield chunk({}, _finish_reason(answer))
    if (request.get("stream_options") or {}).get("include_usage"):
        yield f"data: {json.dumps(header | {'choices': [], 'usage': _usage(answer)})}\n\n"
    yield "data: [DONE]\n\n"


def error(refusal: Refusal) -> Json:
    message = str(refusal)
    if isinstance(refusal, ContextFull):
        message = (
            f"This model's maximum context length is {refusal.limit} tokens. "
            f"However, your messages resulted in {refusal.tokens} tokens."
        )
    details = {
        "message": message,
        "type": "invalid_request_error",
        "param": refusal.parameter,
        "code": refusal.code,
    }
    return {"error": details}


def _read_message(message: Json, where: str) -> Message:
    role, text = fields.role_of(message, where, _ROLES), fields.text_of(message, "content", where)
    if message.keys() == {"role", "content"}:  # as most are, and each request brings them all
        return Message.of(role, text)
    for name in sorted(message.keys() - _MESSAGE_FIELDS):
        if message[name]:
            raise fields.unsupported(where + name[:100])
    if role != "assistant":
        speaker, call_id = (optional(message, name, str, where) for name in ("name", "tool_call_id"))
        return Message(role, (Text(text),), speaker, call_id)
    calls = [
        fields.tool_call(
            optional(call, "id", str, path) or "", required(call, "function", dict, path), f"{path}function."
        )
        for call, path in objects(message, "tool_calls", where)
    ]
    reasoning = optional(message, "reasoning_content", str, where) or optional(
        message, "reasoning", str, where
    )
    return Message.of("assistant", text, reasoning or "", calls)


def _read_tool_use(request: Json) -> ToolUse:
    tools = []
    for tool, where in objects(request, "tools"):
        if tool.get("type") != "function":
            raise fields.unsupported(f"{where}type", "tools must be functions")
        tools.append(fields.tool_schema(required(tool, "function", dict, where), f"{where}function."))
    choice, name = request.get("tool_choice") or "auto", None
    if isinstance(choice, dict) and choice.get("type") == "function":
        function = required(choice, "function", dict, "tool_choice.")
        choice, name = "required", required(function, "name", str, "tool_choice.function.")
    return fields.tool_use(tools, choice, name, optional(request, "parallel_tool_calls", bool) is not False)


def _read_switches(request: Json) -> Json:
    """Only these, as other variables could replace the template itself."""
    where, switches = "chat_template_kwargs.", optional(request, "chat_template_kwargs", dict) or {}
    for name in switches.keys() - _TEMPLATE_SWITCHES.keys():
        raise fields.unsupported(where + name[:100], "set it in the run's data.chat_template_kwargs")
    return {name: required(switches, name, _TEMPLATE_SWITCHES[name], where) for name in switches}


def _header(request: Json, answer: Answer, kind: str) -> Json:
    model = str(request.get("model", "policy"))
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": int(time.time()), "model": model}


def _write_call(call: ToolCall) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments_text(call)},
    }


def _finish_reason(answer: Answer) -> str:
    if answer.finish.is_cut_off:
        return "length"
    return "tool_calls" if answer.finish is Finish.TOOL_CALLS else "stop"


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.sampled_tokens,
        "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }
