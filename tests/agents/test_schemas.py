"""Replies under response schemas and `strict` tools, judged by the `jsonschema` library."""

import json
import re
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from megarl.chat.message import Message, ToolCall
from megarl.chat.template import Chat
from megarl.cli.dry_run import CannedEngine
from megarl.columns import SAMPLING_SUPPORT
from megarl.engines.protocol import Completion
from tests.support.agents import Script, byte_tokenizer, serving, user
from tests.support.templates import NEWER, TEMPLATES, each_of


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def strict(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


SMALL = {"type": "integer", "minimum": -7, "exclusiveMaximum": 120}
VALUES = {
    "pattern": {"type": "string", "pattern": "^a.{0,3}$"},
    "search": {"type": "string", "pattern": "[0-9]", "maxLength": 3},
    "length": {"minLength": 2, "maxLength": 4},
    "long": {"type": "string", "maxLength": 20_000},
    "enum": {"enum": ['a"b', 1, None, "é\n", " x", "1"]},
    "const": {"const": {"a": [1, "x"]}},
    "multiple": {"type": "integer", "multipleOf": 5, "minimum": 3, "maximum": 40},
    "fraction": {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    "either": {"anyOf": [{"type": "string", "maxLength": 2}, SMALL, {"type": "null"}]},
    "list": {"type": "array", "items": SMALL, "minItems": 1, "maxItems": 3},
    "optional": closed(["c"], d={"type": "boolean"}, c=SMALL, B={"type": "null"}),
    "flag": {"type": ["boolean", "null"]},
    "beside": {"type": "integer", "anyOf": [{"minimum": 5, "maximum": 7}, {"const": 1}]},
    "zod": {"anyOf": [{"not": {}}, {"type": "string", "format": "path", "maxLength": 3}]},
    "record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": SMALL},
    "recursive": {"$ref": "#/$defs/node"},
    "into_a_list": {"$ref": "#/$defs/node/properties/next/anyOf/1"},  # as zod writes a part that it reuses
    "escaped": {"$ref": "#/$defs/Page%5Ba~1b%5D"},
    "many_references": {
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in ("Page%5Ba~1b%5D", *["node"] * 17)]
    },
    "undeclared": {"type": "object", "required": ["q"], "additionalProperties": SMALL},
}
DEFINITIONS = {"$defs": {"node": closed([], next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}}
DEFINITIONS["$defs"]["Page[a/b]"] = SMALL
CALL = closed(
    ["city", "days"], city={"type": "string", "maxLength": 4}, days=VALUES["list"], unit={"enum": ["c"]}
)
MAYBE = closed(a={"type": "boolean"}, b={"anyOf": [{"type": "string"}, VALUES["list"], {"type": "null"}]})
ONE_OF_EACH_NOTATION = ["Qwen2.5", "Qwen3.6", "GLM-5", "Gemma-4-31B", "MiniMax"]
MINIMAX = (
    "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}<minimax:tool_call>\n"
    '{% for call in m.tool_calls %}<invoke name="{{ call.function.name }}">\n'
    '{% for key, value in call.function.arguments.items() %}<parameter name="{{ key }}">'
    "{{ value if value is string else value | tojson }}</parameter>\n{% endfor %}</invoke>"
    "{% endfor %}</minimax:tool_call>{% endif %}</s>{% endfor %}{{ '' if tools }}"
)
MARKERS = re.compile(r"<[^<> {}'\"]{2,30}>|<\|\"\|>|\[TOOL_CALLS\]")


class Wanderer(Script):
    """Samples at random among the allowed tokens. It favours markers, and what ends a value."""

    def __init__(self, template):
        tokenizer = byte_tokenizer(template)
        markers = [*MARKERS.findall(template), "<tool_call>", "<|channel|>commentary to=functions.", "null"]
        tokenizer.add_tokens(sorted({*markers, "\n</parameter>", "<|end|><|start|>assistant"} - {"</s>"}))
        super().__init__([], tokenizer)
        texts = [tokenizer.decode([token]) for token in range(len(tokenizer))] + ["padding"] * 3
        weights = [8 if len(text) > 1 or text in '",]}{\\' else 0.05 if text > "~" else 1 for text in texts]
        self.weights, self.random = np.array(weights), np.random.default_rng(0)
        self.weights[[n for n, text in enumerate(texts) if re.search("think>|channel|param|arg_", text)]] = 40

    async def generate(self, request):
        self.requests.append(request)
        matcher, ids = request.grammar.matcher_after([]), []
        while len(ids) < request.max_new_tokens and self.tokenizer.eos_token_id not in ids[-1:]:
            weights = np.frombuffer(matcher.compute_logit_bias(), np.uint8) * self.weights
            assert not matcher.is_error(), (self.tokenizer.decode(ids), matcher.get_error())
            weights[self.tokenizer.eos_token_id] *= len(ids) / 10 + 0.1
            ids.append(int(self.random.choice(len(weights), p=weights / weights.sum())))
            matcher.consume_token(ids[-1])
        return Completion(ids, [-0.5] * len(ids), finished=ids[-1] == self.tokenizer.eos_token_id)


def finished_replies(served, count, **options):
    client = served.openai()
    choices = [
        client.chat.completions.create(model="m", messages=[user(f"q{n}")], **options).choices[0]
        for n in range(count)
    ]
    finished = [choice.message for choice in choices if choice.finish_reason != "length"]
    assert len(finished) >= count / 3
    return finished


def assert_valid_calls(message, schemas):
    assert message.tool_calls
    for call in message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


def wandering(template):
    return serving(
        engine=Wanderer(template), max_turns=1000, max_new_tokens=600, vocab=1000, max_context=9000
    )


@pytest.mark.parametrize("name", ONE_OF_EACH_NOTATION)
def test_every_kind_of_value_is_valid_in_every_notation(name):
    with wandering(MINIMAX if name == "MiniMax" else (TEMPLATES | NEWER)[name].text) as served:
        for value in VALUES.values():
            schema = closed(x=value) | DEFINITIONS
            options = dict(tools=[strict("f", schema)], tool_choice="required", parallel_tool_calls=False)
            for message in finished_replies(served, 5, **options):
                assert_valid_calls(message, {"f": schema})


@each_of(TEMPLATES, NEWER)
def test_every_finished_reply_is_valid_on_every_template(template):
    schemas = {"f": CALL, "f.g": closed(x=SMALL)}
    tools = [strict(*tool) for tool in schemas.items()]
    with wandering(template.text) as served:
        for message in finished_replies(served, 4, response_format=as_format(CALL)):
            jsonschema.validate(json.loads(message.content), CALL)
        for message in finished_replies(served, 6, response_format=as_format(SMALL), tools=tools):
            if message.tool_calls:
                assert_valid_calls(message, schemas)
            else:
                jsonschema.validate(json.loads(message.content), SMALL)
        for message in finished_replies(served, 4, tools=tools):
            if message.tool_calls:
                assert_valid_calls(message, schemas)
        for choice in ("required", {"type": "function", "function": {"name": "f"}}):
            for message in finished_replies(served, 3, tools=tools, tool_choice=choice):
                assert_valid_calls(message, schemas if choice == "required" else {"f": CALL})


@each_of(TEMPLATES, NEWER)
def test_the_calls_that_a_template_writes_are_allowed_and_others_are_not(template):
    tokenizer = byte_tokenizer(template.text)
    chat, loose = Chat(tokenizer), {"type": "function", "function": {"name": "loose"}}
    with serving("x", tokenizer=tokenizer, max_context=9000, max_prompt_tokens=8000) as served:
        served.say(user("q"), tools=[strict("f", CALL), strict("g", MAYBE), loose])
    grammar = served.engine.requests[0].grammar

    def allows(name, **arguments):
        reply = Message.of("assistant", "", calls=[ToolCall(name, arguments, "abcdefghi")])
        text = chat.render_whole([Message.of("user", "ask?"), reply], ()).partition("ask?")[2]
        text = text.removeprefix(chat.render([Message.of("user", "ask?")]).partition("ask?")[2])
        if chat.opens_thinking(served.engine.requests[0].prompt) and chat.tags.close not in text:
            text = chat.tags.close + text  # DeepSeek-R1's template leaves out all reasoning
        return grammar.is_complete(
            tokenizer.encode(re.sub(r"(</s>|<\|eot_id\|>).*", "", text, flags=re.DOTALL))
        )

    assert allows("f", city="Oslo", days=[1, 2]) and allows("f", city="", days=[0], unit="c")
    assert allows("g", a=True, b=None) and allows("g", a=False, b="./run.sh")
    assert allows("loose", any="thing", more=[{"a": 1}])
    assert not allows("f", city="Oslo") and not allows("f", city="Paris", days=[1]) and not allows("other")


class Verdict(pydantic.BaseModel):
    grade: Literal["good", "bad"]
    sure: bool


def test_each_api_parses_into_the_clients_own_types():
    with wandering(TEMPLATES["Qwen2.5"].text) as served:
        client, anthropic, asked = served.openai(), served.anthropic(), dict(model="m", messages=[user("q")])
        parsed = [
            client.chat.completions.parse(**asked, response_format=Verdict).choices[0].message.parsed,
            client.responses.parse(model="m", input="q", text_format=Verdict).output_parsed,
            anthropic.messages.parse(**asked, max_tokens=500, output_format=Verdict).parsed_output,
        ]
        assert all(isinstance(each, Verdict) for each in parsed)
        function = {"name": "f", "strict": True, "parameters": CALL}
        tools = [{"type": "function", **function}]
        call = client.responses.create(model="m", input="q", tools=tools, tool_choice="required").output[-1]
        jsonschema.validate(json.loads(call.arguments), CALL)
        tools = [{"name": "f", "strict": True, "input_schema": CALL}]
        reply = anthropic.messages.create(**asked, max_tokens=500, tools=tools, tool_choice={"type": "any"})
        jsonschema.validate(reply.content[-1].input, CALL)
        for message in finished_replies(served, 6, response_format={"type": "json_object"}):
            assert isinstance(json.loads(message.content), dict)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("GLM-4.5", '\n<think>I could write <tool_call> here.</think>\n{"a": "\\u00e9"}'),
        ("Qwen3.6", 'I could write <tool_call> here.\n</think>\n\n{"a": "\\u00e9"}'),
        ("Qwen2.5", ' {"a": "\\u00e9"}'),
    ],
)
def test_a_reply_may_begin_as_the_template_has_it_and_reason_about_calls(name, reply):
    for options in (dict(response_format={"type": "json_object"}), dict(tools=[strict("f", CALL)])):
        with serving(reply, tokenizer=byte_tokenizer((TEMPLATES | NEWER)[name].text)) as served:
            (message,) = finished_replies(served, 1, **options)
        assert json.loads(message.content) == {"a": "é"}


@pytest.mark.parametrize(("x", "is_call"), [(1, True), ("<|end|>", False)])
def test_llamas_json_is_a_call_only_if_it_fits_the_tool(x, is_call):
    reply = json.dumps({"name": "f", "parameters": {"x": x}})
    with serving(reply, tokenizer=byte_tokenizer(TEMPLATES["Llama-3.1"].text)) as served:
        said = served.say(
            user("q"), response_format={"type": "json_object"}, tools=[strict("f", closed(x=SMALL))]
        )
    assert ("tool_calls" in said, said.get("content")) == (is_call, None if is_call else reply)


def test_xml_arguments_of_any_name_get_their_type():
    schema = {"type": "object", "additionalProperties": SMALL}
    with wandering(NEWER["Qwen3-Coder"].text) as served:
        for message in finished_replies(served, 8, tools=[strict("f", schema)], tool_choice="required"):
            assert_valid_calls(message, {"f": schema})


def test_a_tag_in_an_answer_is_data():
    answer = json.dumps(
        {"a": "<|end|></think><tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>"}
    )
    options = dict(response_format={"type": "json_object"}, tools=[strict("f", closed(x=SMALL))], stop="}")
    with serving(answer) as served:
        assert served.say(user("q"), **options) == {"role": "assistant", "content": answer}


def test_json_without_the_models_marker_is_no_call_of_a_strict_tool():
    with serving(text := 'So {"name": "f", "arguments": {"x": "wrong"}}') as served:
        assert served.say(user("q"), tools=[strict("f", closed(x=SMALL))]) == {
            "role": "assistant",
            "content": text,
        }


@pytest.mark.parametrize("name", ["Qwen3.6", "Gemma-4-31B", "gpt-oss", "GLM-5"])
def test_the_dry_run_makes_up_valid_replies(name):
    tokenizer = byte_tokenizer((TEMPLATES | NEWER)[name].text)
    engine, schema = Script([], tokenizer), closed(text={"type": "string"}, more=CALL)
    engine.generate = CannedEngine(Chat(tokenizer), tokenizer.eos_token_id, lambda request: "canned").generate
    with serving(engine=engine, max_context=9000, max_prompt_tokens=8000) as served:
        jsonschema.validate(
            json.loads(served.say(user("q"), response_format=as_format(schema))["content"]), schema
        )
        (message,) = finished_replies(served, 1, tools=[strict("f", schema)], tool_choice="required")
        assert_valid_calls(message, {"f": schema})
        assert served.say(user("q"), tools=[strict("f", schema)])["content"] in ("canned", "")


def test_white_space_cannot_go_on_for_ever():
    with serving("{}") as served:
        served.say(user("q"), response_format={"type": "json_object"})
    allows, encode = served.engine.requests[0].grammar.is_complete, served.engine.tokenizer.encode
    assert allows(encode("{\n" + " " * 30 + "}")) and not allows(encode("{" + " " * 50 + "}"))


def test_a_call_that_a_stop_string_cuts_short_is_reported_as_cut_off():
    with serving('<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>') as served:
        asked = dict(model="m", messages=[user("q")], tools=[strict("f", closed(x=SMALL))])
        cut, whole = (
            served.openai().chat.completions.create(**asked, stop=stop) for stop in ("1}}", "</tool_call>")
        )
    assert (cut.choices[0].finish_reason, cut.choices[0].message.tool_calls) == ("length", None)
    assert whole.choices[0].finish_reason == "tool_calls"


def test_only_a_trained_turn_under_a_grammar_is_truncated():
    for is_trained in (True, False):
        with serving("{}", is_trained=is_trained) as served:
            served.say(user("q"), tools=[{"type": "function", "function": {"name": "f", "strict": False}}])
            served.say(user("q"), response_format={"type": "json_object"})
        free, held = served.engine.requests
        assert (free.grammar, free.sampling.top_k, free.sampling.returns_support) == (None, None, False)
        assert (held.sampling.top_k, held.sampling.returns_support) == (
            1024 if is_trained else None,
            is_trained,
        )
        assert (SAMPLING_SUPPORT in served.samples()[0].columns) == is_trained


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (dict(response_format=as_format({"type": "array", "uniqueItems": True})), "uniqueItems"),
        (dict(response_format=as_format({"$ref": "http://127.0.0.1:9/schema"})), "127.0.0.1:9"),
        (dict(response_format=as_format({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (dict(response_format={"type": "json_schema", "json_schema": {}}), "json_schema.schema is required"),
        (dict(tools=[strict("f", {"properties": 5})]), "the strict tool f"),
        (dict(tools=[strict("f", closed(x={"type": "string", "pattern": "(?=a)"}))]), "the strict tool f"),
        (dict(tools=[strict("f", closed(x={"oneOf": [{"type": "integer"}, {"type": "number"}]}))]), "oneOf"),
        (dict(tools=[strict("f", closed(**{"a>b": SMALL}))]), "the property name 'a>b'"),
        (dict(tools=[strict("f", {"type": "string"})]), "must be an object"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_cause(options, said):
    with serving("x", tokenizer=byte_tokenizer(NEWER["Qwen3.6"].text)) as served:
        with pytest.raises(openai.BadRequestError, match=re.escape(said)):
            served.say(user("q"), **options)
        assert not served.engine.requests and not served.session.history.as_logged()
