"""Holds a request's reply to its response schema and its `strict` tools."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from megarl.agents.apis.common import ApiError, ApiRequest
from megarl.agents.grammars.lark import Rules
from megarl.agents.grammars.replies import ReplyShape, Thinking
from megarl.agents.grammars.schemas import simplified
from megarl.chat.formats import llama
from megarl.chat.message import Json, Message
from megarl.chat.reasoning import after_thinking
from megarl.chat.template import Chat
from megarl.config.rollout import TOP_K_WITH_TOP_P
from megarl.engines.grammar import Grammar, GrammarCompiler
from megarl.engines.protocol import Request, Sampling
from megarl.samples import Integers

_ANY_ARGUMENTS = {"type": "object"}


@dataclass(frozen=True)
class Constraint:
    """What a reply may be, and the grammar that enforces it."""

    shape: ReplyShape
    grammar: Grammar
    is_call: Callable[[str], bool]  # for Llama, whose calls are JSON like an answer

    def read_answer(self, text: str) -> Message | None:
        return None if self.is_call(text) else self.shape.read_answer(text)

    def on(self, turn: Request) -> Request:
        """The engine's request with this grammar. A JSON answer gets no stop strings, which could cut it."""
        return replace(turn, grammar=self.grammar, stop=turn.stop if self.shape.answer is None else None)


def with_support(sampling: Sampling) -> Sampling:
    """The sampling of a trained turn under a grammar, whose allowed tokens the trainer needs."""
    if sampling.returns_support:
        return sampling
    return replace(
        sampling,
        top_k=TOP_K_WITH_TOP_P,
        returns_support=True,
        returns_support_logprobs=bool(sampling.top_logprobs),
    )


def constraint_of(
    request: ApiRequest, chat: Chat, compiler: GrammarCompiler, prompt: Integers, last: Message
) -> Constraint | None:
    """The constraint on the request's reply, or None if it has no response schema and no strict tool.

    `last` is the conversation's last message, which may hold the opening of a required call.
    """
    use, answer = request.tool_use, request.response_schema
    functions = [tool["function"] for tool in (*use.tools, *use.deferred) if use.is_allowed]
    callable_names = [use.name] if use.name else use.allowed
    functions = [tool for tool in functions if callable_names is None or tool["name"] in callable_names]
    strict = {
        tool["name"]: simplified(tool["parameters"]) for tool in functions if tool["name"] in use.strict
    }
    if answer is None and not strict:
        return None
    if answer is not None and request.continues:
        raise ApiError("a message cannot be continued under a response schema", "messages")
    if answer is not None:
        answer = simplified(answer)
        _check(compiler, answer, "the response schema", "response_format")
    for name, schema in strict.items():
        _check(compiler, schema, f"the schema of the strict tool {name[:100]}", "tools")
    shape = ReplyShape(
        chat.call_format,
        chat.tags,
        _thinking(chat, prompt),
        None if use.is_required else answer,
        [(tool["name"], strict.get(tool["name"], _ANY_ARGUMENTS)) for tool in functions],
        use.is_parallel,
    )
    try:
        grammar = compiler.compile(shape.lark())
        calls = compiler.compile(replace(shape, answer=None).lark()) if shape.syntax is llama else None
    except (ValueError, RecursionError) as error:
        raise ApiError(
            f"the strict tools cannot be enforced: {error}", "tools", code="invalid_schema"
        ) from error
    opening = chat.encode(after_thinking(last.call_opening).lstrip("\n"), opening=False)
    grammar = replace(grammar, opening=tuple(opening))
    if grammar.matcher_after(()).is_error():
        raise ApiError("this model's chat template cannot open a call of a strict tool", "tool_choice")

    def is_call(text: str) -> bool:
        text = text.strip()
        return bool(calls and text.startswith("{") and calls.is_complete(chat.encode(text, opening=False)))

    return Constraint(shape, grammar, is_call)


def _thinking(chat: Chat, prompt: Integers) -> Thinking:
    if chat.opens_thinking(prompt):
        return Thinking.OPENED
    return Thinking.OPTIONAL if chat.may_start_thinking(prompt) else Thinking.NONE


def _check(compiler: GrammarCompiler, schema: Json, what: str, parameter: str) -> None:
    rules = Rules()
    try:
        compiler.check(rules.grammar(rules.json(schema)))
    except ValueError as error:
        raise ApiError(f"{what} cannot be enforced: {error}", parameter, code="invalid_schema") from error
