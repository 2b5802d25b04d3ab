"""A turn ends at the first token with which its text holds a stop string, on both engines."""

import asyncio
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megarl.chat.template import Chat
from megarl.columns import SAMPLING_SUPPORT, Alignment, Column
from megarl.concurrency import run_to_end
from megarl.config.engine import EngineConfig
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.engines.local.engine import LocalEngine
from megarl.engines.protocol import Completion, Request, Sampling
from megarl.engines.sglang.engine import SGLangEngine
from megarl.engines.sglang.pieces import generate_in_pieces
from megarl.engines.stopping import StopStrings
from megarl.models.placement import checkpoint_placement
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights
from megarl.rollout.runner import complete
from tests.support import kept_oracle, oracle
from tests.support.running import FORKED_SGLANG
from tests.support.tiny import EOS, make_tokenizer


def first_stop(tokenizer, ids, strings):
    """The rule, slowly: how many of the tokens stay, or None."""
    texts = (tokenizer.decode(ids[:n], clean_up_tokenization_spaces=False) for n in range(len(ids) + 1))
    return next((n for n, text in enumerate(texts) if any(string in text for string in strings)), None)


def byte_level():
    """As GPT-2's and Qwen's: a token may hold the end of one character and the start of the next."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((spelled, _),) = splitter.pre_tokenize_str("終了")
    merges = [("a", "b"), (spelled[2], spelled[3]), ("b", spelled[0])]
    backend = Tokenizer(models.BPE({t: n for n, t in enumerate([*alphabet, *map("".join, merges)])}, merges))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def byte_fallback():
    """As Llama 2's and Mistral's: a run of byte tokens decodes whole or not at all."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "ab"]
    backend = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [("a", "b")], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


TOKENIZERS = {make.__name__: make() for make in (byte_level, byte_fallback)}
CHATS = {name: Chat(tokenizer) for name, tokenizer in TOKENIZERS.items()}
CHARACTERS = "ab 終了é🛑"


@pytest.mark.parametrize("name", TOKENIZERS)
@given(
    text=st.text(CHARACTERS, min_size=20, max_size=60),
    spans=st.lists(st.tuples(st.integers(0, 19), st.integers(1, 5)), min_size=1, max_size=3),
    lost=st.sets(st.integers(0, 40), max_size=2),
)
def test_strings_are_found_where_decoding_each_prefix_finds_them(name, text, spans, lost):
    """Tokens that are `lost` leave broken characters."""
    tokenizer, strings = TOKENIZERS[name], [text[start : start + size] for start, size in spans]
    ids = [token for place, token in enumerate(tokenizer.encode(text)) if place not in lost]
    stop = StopStrings(strings, CHATS[name])
    found = next((n for n in range(1, len(ids) + 1) if stop.completed(ids, n)), None)
    assert found == first_stop(tokenizer, ids, strings)


def test_of_two_strings_in_one_token_the_one_that_ends_first_counts():
    tokenizer = make_tokenizer()
    assert StopStrings(["xab", "a"], Chat(tokenizer)).completed(tokenizer.encode("xab"), 2) == "a"


ROUTE, WEIGHT = Column("route", "int64", (), Alignment.INPUT), Column("weight", "int64")


@pytest.mark.parametrize("length", [1, 31, 32, 33, 1000])
def test_pieces_waste_little_and_columns_of_both_alignments_are_cut_with_the_tokens(length):
    tokenizer, asked = make_tokenizer(), []
    script = tokenizer.encode("!?" + "x" * (length - 1) + "!" + "y" * 5000)

    async def recite(request):
        asked.append(request.max_new_tokens)
        start, end = len(request.prompt), len(request.prompt) + request.max_new_tokens
        columns = {ROUTE: np.arange(end - 1), WEIGHT: np.arange(start, end)}
        return Completion(script[start:end], list(range(start, end)), False, columns=columns)

    request = Request(
        (0,), np.array(script[:2]), 5000, Sampling(1), 0, stop=StopStrings(["!"], Chat(tokenizer))
    )
    completion = asyncio.run(generate_in_pieces(recite, request))
    assert completion.token_ids == script[2 : 2 + length] and completion.finished
    assert completion.logprobs == completion.columns[WEIGHT].tolist() == list(range(2, 2 + length))
    assert completion.columns[ROUTE].tolist() == list(range(length + 1))
    assert sum(asked) <= max(length + 31, 1.25 * length) and len(asked) < 15


@pytest.fixture(scope="module", params=["local", "sglang"])
def engine(request, models, tmp_path_factory):
    source = Pretrained(str(models["qwen2"]))
    with open_mesh(Layout()) as mesh, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", FORKED_SGLANG["PYTHONPATH"])
        replicas = mesh.job.replicas(range(1), tp=1)
        engine = LocalEngine(source, torch.float32, replicas)
        if request.param == "sglang":
            logs = tmp_path_factory.mktemp("logs")
            engine = SGLangEngine(source, "float32", EngineConfig(max_context=256), logs, replicas)
        placement, tensors = (
            checkpoint_placement(source.architecture, [0]),
            oracle.read_tensors(source.folder),
        )
        with closing(engine):
            engine.start()
            engine.load(ShardedWeights(placement, tensors, torch.float32, mesh.job, 1 << 20), 0)
            yield engine


TOKENIZER, TRUNCATED = make_tokenizer(), Sampling(0.5, 0.8, 5, returns_support=True)
LENGTH = 70


@pytest.fixture(scope="module")
def free(engine):
    """A request that runs to its limit, and its tokens."""
    for seed in range(20):
        request = Request((0, 0), np.array(TOKENIZER.encode("go~~")), LENGTH, TRUNCATED, seed)
        if not (completion := run_to_end(engine.generate(request))).finished:
            return request, list(completion.token_ids)
    raise AssertionError("every request reached a stop token")


def stopping_at(request, *strings):
    return replace(request, stop=StopStrings(strings, Chat(TOKENIZER)))


def assert_scored_over_the_sampling_supports(models, request, completion):
    model, sampling = oracle.load_model(models["qwen2"]), request.sampling
    row = oracle.make_row(0, 0, request.prompt.tolist(), list(completion.token_ids), 0)
    kept = [each.tolist() for each in completion.columns[SAMPLING_SUPPORT]]
    assert list(map(set, kept)) == kept_oracle.sampling_supports(
        model, row, 0.5, sampling.top_p, sampling.top_k
    )
    row["kept_tokens"] = [[]] * (len(request.prompt) - 1) + kept
    assert completion.logprobs == pytest.approx(kept_oracle.scores(model, row, 0.5)[0].tolist(), abs=1e-4)


@pytest.mark.parametrize("length", [7, 32, 34, LENGTH])
def test_a_string_over_several_tokens_ends_the_same_reply_early(models, engine, free, length):
    """SGLang's first piece has 32 tokens."""
    request, ids = free
    string = TOKENIZER.decode(ids[length - 7 : length])
    assert first_stop(TOKENIZER, ids, [string]) == length
    completion = run_to_end(engine.generate(stopping_at(request, "never", string)))
    assert completion.token_ids == ids[:length]
    assert completion.finished and completion.stop_string == string and not completion.interrupted
    assert_scored_over_the_sampling_supports(models, request, completion)


def test_the_prompt_is_not_searched(engine, free):
    request, ids = free
    completion = run_to_end(engine.generate(stopping_at(request, "go~", "~~" + TOKENIZER.decode(ids[:1]))))
    assert completion.token_ids == ids and not (completion.finished or completion.interrupted)


def test_a_stop_token_is_not_part_of_the_text(engine):
    requests = [Request((n, 0), np.array([5, 6]), 30, Sampling(3.0), n) for n in range(16)]

    async def every():
        return await asyncio.gather(*(engine.generate(stopping_at(each, "</s>")) for each in requests))

    ended = [completion for completion in run_to_end(every()) if EOS in completion.token_ids]
    assert ended and all(completion.finished and completion.stop_string is None for completion in ended)


def test_a_string_may_begin_before_an_interruption(engine):
    request = Request((0, 0), np.array([5, 6, 7]), 20, Sampling(0.0), 0)
    ids = list(run_to_end(engine.generate(request)).token_ids)

    class InterruptedOnce:
        async def generate(self, request):
            if request.continued:
                return await engine.generate(request)
            return replace(await engine.generate(replace(request, max_new_tokens=5)), interrupted=True)

    completion = run_to_end(complete(InterruptedOnce(), stopping_at(request, TOKENIZER.decode(ids[:7]))))
    assert completion.token_ids == ids[:7] and completion.finished


@pytest.mark.parametrize("tokens_before", [0, 5, 32])
def test_an_interrupted_request_keeps_a_set_for_each_token(models, engine, free, tokens_before):
    request = stopping_at(free[0], "never")

    async def interrupt_after_a_shorter_one():
        running = asyncio.ensure_future(engine.generate(request))
        shorter = replace(free[0], order=(1, 0), max_new_tokens=tokens_before)
        await asyncio.ensure_future(engine.generate(shorter) if tokens_before else asyncio.sleep(0))
        await engine.interrupt(request)
        return await running

    first = run_to_end(interrupt_after_a_shorter_one())
    assert first.interrupted and len(first.token_ids) < LENGTH
    whole = first.followed_by(run_to_end(engine.generate(request.after(first.token_ids))))
    assert_scored_over_the_sampling_supports(models, request, whole)


def test_a_top_k_beyond_the_vocabulary_leaves_top_p_to_decide(models, engine):
    request = Request((0, 0), np.array([5, 6]), 6, replace(TRUNCATED, top_k=4096), 0)
    assert_scored_over_the_sampling_supports(models, request, run_to_end(engine.generate(request)))
