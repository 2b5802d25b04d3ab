import asyncio
import math

import numpy as np
import pytest
import torch

import megarl
from megarl.config import ModelConfig, TrainConfig
from megarl.engines.local.engine import LocalEngine
from megarl.engines.local.sampling import sample
from megarl.engines.protocol import Request, Sampling
from megarl.models.pretrained import Pretrained
from tests.support import oracle
from tests.support.tiny import END, EOS, KINDS


def start(folder, mesh, bucket_mb=1):
    source = Pretrained(str(folder))
    actor = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(), mesh)
    engine = LocalEngine(source, torch.float32, mesh)
    engine.start()
    for parameter in engine.model.parameters():
        parameter.fill_(math.nan)
    engine.prove_sync(actor.weights(bucket_mb))
    engine.load(actor.weights(bucket_mb), 1)
    return engine


def generate(engine, requests):
    async def one(request):
        with engine.lane():
            return await engine.generate(request)

    async def every():
        return await asyncio.gather(*map(one, requests))

    return asyncio.run(every())


def requests_for(prompts, copies, max_new_tokens, sampling=Sampling(0.7)):  # noqa: B008
    each = [np.array(prompt) for prompt in prompts for _ in range(copies)]
    return [Request((n,), prompt, max_new_tokens, sampling, seed=n) for n, prompt in enumerate(each)]


PROMPTS = [[5, 6, 7], [5, 6, 7, 8, 9, 10, 11], [9]]


@pytest.mark.parametrize("kind", KINDS)
def test_logprobs_are_those_of_transformers_without_a_cache(models, mesh, kind):
    requests, model = requests_for(PROMPTS, 4, 150), oracle.load_model(models[kind])
    completions = generate(start(models[kind], mesh), requests)
    assert len({len(completion.token_ids) for completion in completions}) > 3  # the batch shrinks
    for request, completion in zip(requests, completions, strict=True):
        row = oracle.make_row(0, 0, request.prompt.tolist(), list(completion.token_ids), 0)
        expected = oracle.token_scores(model, row, 0.7)[0]
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=2e-5)


def test_every_stop_id_finishes_a_reply_and_is_kept(models, mesh):
    completions = generate(start(models["qwen2"], mesh), requests_for(PROMPTS, 16, 140, Sampling(2.0)))
    assert {c.token_ids[-1] for c in completions if c.finished} == {EOS, END}
    assert {len(c.token_ids) for c in completions if not c.finished} == {140}  # past the cache's first growth
    assert not any({EOS, END} & set(c.token_ids[:-1]) for c in completions)


def test_shared_tokens_are_prefilled_once_and_then_one_token_is_fed_at_a_time(models, mesh):
    engine, shapes = start(models["llama"], mesh), []
    engine.model.model.embed_tokens.register_forward_hook(
        lambda _, ids, out: shapes.append(tuple(ids[0].shape))
    )
    generate(engine, requests_for(PROMPTS, 8, 3))
    assert shapes == [(1, 8), (1, 24), (1, 24)]


def test_replies_repeat_to_the_bit_in_whatever_order_they_are_asked_for(models, mesh):
    engine, requests = start(models["llama"], mesh), requests_for(PROMPTS, 4, 20)
    first = generate(engine, requests)
    assert first == generate(engine, requests[::-1])[::-1]
    assert len({tuple(completion.token_ids) for completion in first}) == len(requests)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("bucket_mb", [1e-6, 0.01, 0.05, 100])
def test_any_bucket_size_restores_every_tensor_of_an_engine_filled_with_nan(models, mesh, kind, bucket_mb):
    received = start(models[kind], mesh, bucket_mb).model.state_dict()
    assert "lm_head.weight" in received
    torch.testing.assert_close(received, oracle.load_model(models[kind]).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(1.0), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampling(0.0), [0, 1, 0, 0]),
        (Sampling(1.0, top_k=3), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Sampling(1.0, top_p=0.6), [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_tokens_are_drawn_in_proportion_to_their_probability(sampling, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(10_000, 4)
    tokens, _ = sample(logits, sampling, torch.arange(10_000, dtype=torch.float64) / 10_000)
    assert (tokens.bincount(minlength=4) / 10_000).tolist() == pytest.approx(shares, abs=2e-4)


def test_without_offloading_the_engine_copies_only_the_weights_that_megatron_interleaves(models, mesh):
    source = Pretrained(str(models["llama"]))
    actor = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(), mesh)
    engine = LocalEngine(source, torch.float32, mesh, borrows=True)
    engine.start()
    engine.prove_sync(weights := actor.weights(1))
    engine.load(weights, 1)
    trainers = {parameter.untyped_storage().data_ptr() for parameter in actor.parameters.values()}
    own = {
        n.split(".")[-2]
        for n, p in engine.model.named_parameters()
        if p.untyped_storage().data_ptr() not in trainers
    }
    assert own == {"q_proj", "k_proj", "v_proj"}
    torch.testing.assert_close(
        engine.model.state_dict(), oracle.load_model(models["llama"]).state_dict(), rtol=0, atol=0
    )
