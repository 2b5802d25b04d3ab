"""The grammar of a whole reply: its reasoning, then text or JSON, or tool calls in the model's own format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from megarl.agents.grammars.arguments import QuotedValues, xml_rule
from megarl.agents.grammars.lark import Rules, either, embedded, filled, literal, regex, without
from megarl.chat.calls import ANY_OPENING
from megarl.chat.formats import CallFormat, harmony, llama
from megarl.chat.formats.patterns import GAP, CallPattern, QuotedArguments
from megarl.chat.formats.values import json_at
from megarl.chat.message import Json, Message
from megarl.chat.reasoning import THINK, THOUGHT_CHANNEL, ReasoningTags, split_reasoning

_BARE_CALL = r'"(?:arguments|parameters)"\s*:'  # the parser takes JSON with such a key for a call
_ENDS_REASONING = rf"{THINK.close}|{re.escape(THOUGHT_CHANNEL.close)}|<\|(?:end|start|channel)\|>"
_SOME_GAP = r"/[ \n]{1,2}/"


class Thinking(Enum):
    """Whether a reply starts with reasoning."""

    OPENED = auto()  # by the prompt
    OPTIONAL = auto()
    NONE = auto()


@dataclass(frozen=True)
class ReplyShape:
    """What a reply may be. Any call in it has one of `tools` and fits that tool's schema."""

    syntax: CallFormat
    tags: ReasoningTags
    thinking: Thinking
    answer: Json | None  # the schema of a reply without calls, or None for free text
    tools: Sequence[tuple[str, Json]]  # names, with the schemas of their arguments
    is_parallel: bool = True

    def lark(self) -> str:
        rules = Rules()
        if self.answer is None:
            return rules.grammar(f"{self._reasoning(rules)} {self._text_or_calls(rules)}")
        header = regex(harmony.ANSWER_HEADER if self.syntax is harmony else "")
        if self.syntax is llama:
            body = rules.json(self._bare_calls(self.answer))
        else:
            calls = [self._calls(rules, "")] if self.tools else []
            body = either([f"{header} {rules.json(self.answer)}", *calls])
        return rules.grammar(f"{self._reasoning(rules)} {_SOME_GAP}? {body}")

    def may_call(self, text: str, is_thinking: bool) -> bool:
        """False if only JSON without a marker could pass for a call, which the grammar takes for text."""
        return self.syntax is llama or bool(ANY_OPENING.search(split_reasoning(text, is_thinking)[1]))

    def read_answer(self, text: str) -> Message | None:
        """The reply's reasoning and JSON answer, if it has one. Any tag in the JSON is data."""
        if self.answer is None:
            return None
        tags, header = self._tags, harmony.ANSWER_HEADER if self.syntax is harmony else ""
        opening = "" if self.thinking is Thinking.OPENED else r"\s*" + re.escape(tags.open)
        parts = re.fullmatch(rf"(?:{opening}(.*?){re.escape(tags.close)})?\s*{header}(.*)", text, re.DOTALL)
        if parts and (value := json_at(parts[2], 0)) and not parts[2][value[1] :].strip():
            return Message.of("assistant", parts[2].strip(), (parts[1] or "").strip())
        return None

    @property
    def _tags(self) -> ReasoningTags:
        is_harmony = self.syntax is harmony
        return ReasoningTags(harmony.REASONING_OPEN, harmony.REASONING_CLOSE) if is_harmony else self.tags

    def _reasoning(self, rules: Rules) -> str:
        if self.thinking is Thinking.NONE and self.syntax is not harmony:
            return ""
        rest = f"({without(_ENDS_REASONING)}) {literal(self._tags.close)}"
        if self.thinking is Thinking.OPENED:
            return rules.terminal(rest)
        return rules.terminal(f"{regex(GAP)} {literal(self._tags.open)} {rest}") + "?"

    def _text_or_calls(self, rules: Rules) -> str:
        if self.syntax is not llama:
            text = without(ANY_OPENING.pattern)
            return either([rules.terminal(text), *([self._calls(rules, f"({text})")] if self.tools else [])])
        text = without(f"{ANY_OPENING.pattern}|{_BARE_CALL}")
        prose = rules.terminal(f"{text} & ~{regex('(?s:[{].*)')}")
        marked = rules.terminal(f"({prose}) {regex(llama.OPENING.pattern)}")
        return either([prose, *([f"{marked}? {rules.json(self._bare_calls(None))}"] if self.tools else [])])

    def _calls(self, rules: Rules, before: str) -> str:
        opening = regex(self.syntax.OPENING.pattern)
        run = rules.rule(either([self._run_of_calls(rules, pattern) for pattern in self.syntax.PATTERNS]))
        after = without(f'{ANY_OPENING.pattern}|"name"')  # such as the token that closes a section of calls
        more = f"({rules.terminal(f'({after}) {opening}')} {run})*" if self.is_parallel else ""
        return f"{rules.terminal(f'{before} {opening}')} {run} {more} {rules.terminal(after)}"

    def _run_of_calls(self, rules: Rules, pattern: CallPattern) -> str:
        calls = [
            f"{filled(pattern.head, 'NAME', name)} {_arguments(rules, pattern, schema)}"
            for name, schema in self.tools
        ]
        call = rules.rule(f"{either(calls)} {regex(pattern.tail)}")
        more = (
            f"({regex(pattern.between)} {call})*" if pattern.between is not None and self.is_parallel else ""
        )
        return f"{regex(pattern.first)} {call} {more} {regex(pattern.last)}"

    def _bare_calls(self, answer: Json | None) -> Json:
        """One schema for a call without a marker and for the answer, since both begin alike."""
        parts = {f"tool{number}": schema for number, (_, schema) in enumerate(self.tools)}
        options: list[Json] = [
            {
                "type": "object",
                "properties": {
                    "type": {"const": "function"},
                    "name": {"const": name},
                    "parameters": {"$ref": f"#/$defs/{part}"},
                },
                "required": ["name", "parameters"],
                "additionalProperties": False,
            }
            for (name, _), part in zip(self.tools, parts, strict=True)
        ]
        if answer is not None:
            parts["answer"] = answer
            options.append({"$ref": "#/$defs/answer"})
        return {"anyOf": options, "$defs": {part: embedded(schema, part) for part, schema in parts.items()}}


def _arguments(rules: Rules, pattern: CallPattern, schema: Json) -> str:
    if pattern.arguments is None:
        return rules.json(schema | {"type": "object"})
    if isinstance(pattern.arguments, QuotedArguments):
        return QuotedValues(rules, pattern.arguments, schema).arguments()
    return xml_rule(rules, pattern.arguments, schema)
