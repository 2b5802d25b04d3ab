"""Which tokens of a conversation are trained, on the published templates."""

import pytest

from megarl import UserError
from megarl.chat.replies import find_calls
from megarl.chat.template import Chat
from megarl.data.rows import Example
from megarl.supervised.turns import Conversations
from tests.support.agents import TOOLS, assistant, byte_tokenizer, user
from tests.support.templates import NEWER, TEMPLATES, each_of, typed

BAR = "\N{FULLWIDTH VERTICAL LINE}"
STOPS = {  # the first is the tokenizer's end of sequence
    "DeepSeek": [f"<{BAR}end▁of▁sentence{BAR}>"],
    "GLM": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "Gemma": ["<eos>", "<end_of_turn>"],
    "Llama": ["<|eot_id|>", "<|eom_id|>"],
    "Mistral": ["</s>"],
    "Qwen": ["<|im_end|>"],
    "gpt": ["<|return|>", "<|call|>"],
}
CALL = {"type": "function", "function": {"name": "look", "arguments": {"word": "cab"}}}
PUBLISHED = each_of(TEMPLATES)


def tokenizer_for(template):
    (stops,) = (each for name, each in STOPS.items() if template.name.startswith(name))
    tokenizer = byte_tokenizer(template.text, stops[0])
    tokenizer.add_special_tokens({"additional_special_tokens": stops})
    return tokenizer, stops


def samples_of(tokenizer, stops, messages, tools=(), may_drop_reasoning=False):
    ids = tokenizer.convert_tokens_to_ids(stops)
    example = Example({}, typed(*messages), "test", id="r1", tools=list(tools))
    return Conversations(Chat(tokenizer), ids, ids[0], 300, may_drop_reasoning).samples(example, 0)


def turns_of(tokenizer, stops, messages, tools=(), **options):
    """Each turn's context and trained text."""
    turns = []
    for sample in samples_of(tokenizer, stops, messages, tools, **options):
        trained = [False, *sample.trained, False]
        edges = [place for place in range(len(trained) - 1) if trained[place] != trained[place + 1]]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            turns.append(
                (tokenizer.decode(sample.input_ids[: start + 1]), tokenizer.decode(sample.labels[start:stop]))
            )
    return turns


@PUBLISHED
def test_each_turn_has_its_context_at_inference_and_ends_where_the_engine_would_stop(template):
    tokenizer, stops = tokenizer_for(template)
    messages = [{"role": "system", "content": "Be brief."}, user("Q1"), assistant("", tool_calls=[CALL])]
    messages += [{"role": "tool", "content": "RESULT"}, assistant("First."), user("Q2"), assistant("Second.")]
    turns = turns_of(tokenizer, stops, messages, TOOLS)
    for place, (context, text) in zip((2, 4, 6), turns, strict=True):
        assert context == Chat(tokenizer).render(typed(*messages[:place]), TOOLS)
        assert sum(map(text.count, stops)) == 1 and text.endswith(tuple(stops))
        assert messages[place]["content"] in text and not any(each in text for each in ("Q1", "Q2", "RESULT"))
    assert find_calls(turns[0][1].removesuffix(stops[-1]).removesuffix(stops[0]), TOOLS)[0].name == "look"
    if template.name == "GLM-4.5":
        assert turns[0][1].endswith("<|observation|>") and turns[2][1].endswith("Second.<|user|>")


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.5-thinking", "DeepSeek-R1", "GLM-4.5"])
@pytest.mark.parametrize("is_inline", [True, False])
def test_every_turns_reasoning_is_trained_although_the_template_strips_it_later(name, is_inline):
    template = TEMPLATES[name]
    said = [
        assistant(f"<think>\nWHY{n}\n</think>\n\nSo {n}.")
        if is_inline
        else assistant(f"So {n}.", reasoning_content=f"WHY{n}")
        for n in (1, 2)
    ]
    first, second = turns_of(*tokenizer_for(template), [user("Q1"), said[0], user("Q2"), said[1]])
    for number, (context, text) in enumerate((first, second), 1):
        last_turn = (context + text).rpartition(f"Q{number}")[2]
        assert last_turn.count("<think>") == last_turn.count("</think>") == 1
        assert text.index(f"WHY{number}") < text.index("</think>") < text.index(f"So {number}.")
    assert "WHY1" not in second[0] and "So 1." in second[0]


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("Qwen2.5", "qwen2_5"),
        ("Gemma-3", "gemma3"),
        ("Llama-3.1", "llama3_1"),
        ("Qwen3-Instruct-2507", "qwen3_instruct_2507"),
    ],
)
def test_the_mask_is_that_of_trls_marked_template_but_for_whitespace_after_the_stop_token(name, theirs):
    from trl import chat_template_utils

    template = TEMPLATES[name]
    tokenizer, stops = tokenizer_for(template)
    messages = [user("Q1"), assistant("First, cab."), user("Q2"), assistant("Second.")]
    (sample,) = samples_of(tokenizer, stops, messages)
    marked = getattr(chat_template_utils, f"{theirs}_training_chat_template")
    expected = tokenizer.apply_chat_template(
        messages, chat_template=marked, return_assistant_tokens_mask=True
    )
    ids, mask, stop_ids = (
        expected["input_ids"],
        expected["assistant_masks"],
        tokenizer.convert_tokens_to_ids(stops),
    )
    mask = [bool(each) and ids[place - 1] not in stop_ids for place, each in enumerate(mask)]
    size = len(sample.input_ids)
    assert sample.input_ids.tolist() == ids[:size] and not tokenizer.decode(ids[size + 1 :]).strip()
    assert [False, *sample.trained] == mask[: size + 1]


def test_a_row_that_the_template_refuses_is_named():
    template = TEMPLATES["Llama-3.1"]
    with pytest.raises(UserError, match=r"the row r1: the chat template fails.*single tool-calls"):
        samples_of(*tokenizer_for(template), [user("q"), assistant("", tool_calls=[CALL, CALL])], TOOLS)


@PUBLISHED
def test_a_second_call_and_reasoning_beside_calls_are_trained(template):
    step = [assistant("", tool_calls=[CALL], thinking="WHY"), {"role": "tool", "content": "RESULT"}]
    conversation = (*tokenizer_for(template), [user("Q"), *step, *step, assistant("Done.")], TOOLS)
    has_reasoning = template.name in ("DeepSeek-R1", "GLM-4.5", "Qwen3", "Qwen3.5-thinking", "gpt-oss")
    turns = turns_of(*conversation, may_drop_reasoning=template.name == "DeepSeek-R1" or not has_reasoning)
    assert ["cab" in text for _, text in turns] == [True, True, False] and "Done." in turns[2][1]
    assert ("WHY" in turns[0][1]) == has_reasoning
    if not has_reasoning:
        with pytest.raises(UserError, match=r"no place for a message's reasoning.*data\.allow=dropped_text"):
            turns_of(*conversation)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpt-oss", assistant("", tool_calls=[CALL] * 2)),
        ("DeepSeek-V3", assistant("", tool_calls=[CALL] * 3)),
        ("Llama-3.1", assistant("Let me see.", tool_calls=[CALL])),
        ("Qwen3", assistant("<think>W</think>KEEP the tag </think> A")),
    ],
)
def test_a_reply_of_which_the_template_would_drop_a_part_is_refused(name, message):
    template = TEMPLATES[name]
    with pytest.raises(UserError, match=r"the row r1: the chat template leaves .* out"):
        samples_of(*tokenizer_for(template), [user("q"), message], TOOLS)


def test_words_that_begin_the_reply_are_continued():
    messages = [user("q"), assistant("The sky", weight=0), assistant(" is blue")]
    assert turns_of(byte_tokenizer(), ["</s>"], messages) == [("u:q</s>a:The sky", " is blue</s>")]


def test_a_stop_token_inside_a_message_is_refused():
    call = {"function": {"name": "look", "arguments": {"word": "</s>"}}}
    for message in (assistant("a </s> b"), assistant("", tool_calls=[call])):
        with pytest.raises(UserError, match="holds '</s>', which would end it"):
            samples_of(byte_tokenizer(), ["</s>"], [user("q"), message])


def test_a_base_model_learns_its_own_stop_token():
    closed = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]\n{% endfor %}"
    closed += "{{ '[assistant]' * add_generation_prompt }}"
    messages = [user("2 + 2 ="), assistant(" 4")]
    assert turns_of(byte_tokenizer(closed), ["</s>"], messages) == [
        ("[user]2 + 2 =[end]\n[assistant]", " 4[end]</s>")
    ]
    assert turns_of(byte_tokenizer(None), ["</s>"], messages) == [("2 + 2 =", " 4</s>")]


@pytest.mark.parametrize("name", ["Gemma-3", "Mistral-7B-Instruct-v0.2"])
def test_neighbours_in_one_role_are_joined_where_the_template_wants_alternation(name):
    ((context, text),) = turns_of(*tokenizer_for(TEMPLATES[name]), [user("Q1"), user("Q2"), assistant("A.")])
    assert "Q1\n\nQ2" in context and text.strip().startswith("A.")


@pytest.mark.parametrize("opening", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_greeting_is_context_where_the_template_would_never_ask_for_one(opening):
    messages = [*opening, assistant("Hello!"), user("Q"), assistant("A.")]
    ((context, text),) = turns_of(*tokenizer_for(TEMPLATES["Qwen3.5-thinking"]), messages)
    assert "assistant\nHello!" in context and "A." in text


@pytest.mark.parametrize("name", ["DeepSeek-V3.1", "DeepSeek-V3.2"])
@pytest.mark.parametrize("said", [assistant("<think>WHY</think>So."), assistant("So.", reasoning="WHY")])
def test_deepseeks_reasoning_is_trained_in_thinking_mode(name, said):
    tokenizer, stops = tokenizer_for(NEWER[name])
    example = Example({}, typed(user("Q"), said), "test", template_variables={"thinking": True})
    ids = tokenizer.convert_tokens_to_ids(stops)
    (sample,) = Conversations(Chat(tokenizer), ids, ids[0], 300).samples(example, 0)
    assert tokenizer.decode(sample.labels[sample.trained]) == f"WHY</think>So.{stops[0]}"


def test_deepseek_v3_is_taught_one_format_for_a_call_with_words_beside_it_or_none():
    alone, beside = (
        turns_of(
            *tokenizer_for(TEMPLATES["DeepSeek-V3"]), [user("Q"), assistant(words, tool_calls=[CALL])], TOOLS
        )[0][1]
        for words in ("", "Let me see.")
    )
    assert beside == "Let me see." + alone and "tool▁call▁begin" in alone


def test_a_row_is_built_only_up_to_its_first_turn_beyond_the_context():
    tokenizer, stops = tokenizer_for(TEMPLATES["Qwen3"])
    messages = [each for n in range(200) for each in (user(f"Q{n}"), assistant(f"<think>W</think>A{n}"))]
    ids = tokenizer.convert_tokens_to_ids(stops)
    conversations = Conversations(Chat(tokenizer), ids, ids[0], 300, max_context=300)
    *fitting, last = conversations.samples(Example({}, typed(*messages), "test"), 0)
    assert max(len(each.input_ids) for each in fitting) < 300 <= len(last.input_ids) < 400
