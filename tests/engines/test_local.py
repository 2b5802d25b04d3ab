import asyncio
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import megarl
from megarl.columns import SAMPLING_SUPPORT
from megarl.compat.cpu_matmul import pack
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.engines.local import graph
from megarl.engines.local.engine import LocalEngine
from megarl.engines.local.sampling import sample
from megarl.engines.protocol import Request, Sampling
from megarl.models.pretrained import Pretrained
from megarl.trainer.inputs import grammars_of
from tests.support import oracle
from tests.support.running import small_job, train_here
from tests.support.tiny import END, EOS, KINDS, make_model


def start(folder, mesh, bucket_mb=1):
    source = Pretrained(str(folder))
    actor = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(), mesh)
    engine = LocalEngine(source, torch.float32, mesh.job.replicas(range(1), tp=1))
    engine.start()
    for parameter in engine.model.parameters():
        parameter.fill_(math.nan)
    engine.prove_sync(actor.weights(bucket_mb))
    engine.load(actor.weights(bucket_mb), 1)
    return engine


def generate(engine, requests):
    async def one(request):
        with engine.episode(request.episode):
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
    assert shapes == [(8,), (24,), (24,)]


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
    engine = LocalEngine(source, torch.float32, mesh.job.replicas(range(1), tp=1), borrows=True)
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


def decode(engine, requests, ended_episodes=()):
    done = engine.decoder.start(requests, ended_episodes)
    while len(done) < len(requests):
        done |= engine.decoder.advance()
    return [done[request.order] for request in requests]


def assert_like_transformers(folder, requests, completions):
    model = oracle.load_model(folder)
    for request, completion in zip(requests, completions, strict=True):
        row = oracle.make_row(0, 0, request.prompt.tolist(), list(completion.token_ids), 0)
        expected = oracle.token_scores(model, row, 0.7)[0]
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=2e-5)


def tokens_fed(engine):
    counts = []
    engine.model.model.embed_tokens.register_forward_hook(lambda _, ids, out: counts.append(ids[0].numel()))
    return counts


def next_turn(request, completion, observation):
    prompt = np.r_[request.prompt, completion.token_ids, observation]
    return replace(request, order=(request.episode, request.order[-1] + 1), prompt=prompt)


def replay_by_calling(monkeypatch):
    """A CPU has no graphs. This keeps their rule that the inputs are fixed tensors, and counts captures."""
    captures = []
    monkeypatch.setattr(graph, "capture", lambda step: captures.append(1) or step)
    return captures


@pytest.mark.parametrize("graphs", [False, True])
def test_a_later_turn_computes_only_its_new_tokens_whoever_ends_joins_or_rewrites_history(
    models, mesh, monkeypatch, graphs
):
    replay_by_calling(monkeypatch)
    engine = start(models["qwen3"], mesh)
    engine.decoder.uses_graphs, fed = graphs, tokens_fed(engine)
    first = [replace(r, max_new_tokens=2 + 3 * (r.seed % 3)) for r in requests_for(PROMPTS, 2, 0)]
    replies = decode(engine, first)
    second = [next_turn(first[n], replies[n], [20, 21]) for n in (0, 2, 5)]
    second[1].prompt[4] = 30  # of the opening's 7 tokens, 4 still stand
    second.append(Request((9, 0), np.array([40, 41, 42]), 5, Sampling(0.7), 9))
    second.append(next_turn(first[4], replies[4], [50] * 90))  # for which the cache grows
    fed.clear()
    assert_like_transformers(models["qwen3"], first + second, replies + decode(engine, second))
    assert fed[0] == 3 + (len(second[1].prompt) - 4) + 3 + 3 + 91
    assert engine.decoder.uses_graphs == graphs


@pytest.mark.parametrize(("kind", "rewinds"), [("qwen3_5", False), ("gemma3", True), ("deepseek_v3", True)])
def test_a_later_turn_continues_a_state_a_window_or_a_latent(models, mesh, kind, rewinds):
    engine = start(models[kind], mesh)
    first = [replace(r, max_new_tokens=2 + 3 * (r.seed % 3)) for r in requests_for(PROMPTS, 2, 0)]
    replies = decode(engine, first)
    second = [next_turn(first[n], replies[n], [20, 21]) for n in (0, 2, 5)]
    second[1].prompt[4] = 30
    second.append(Request((9, 0), np.array([40, 41, 42]), 5, Sampling(0.7), 9))  # in a used slot
    second.append(next_turn(first[4], replies[4], [50] * 90))
    fed = tokens_fed(engine)
    assert_like_transformers(models[kind], first + second, replies + decode(engine, second))
    assert fed[0] == 3 + (len(second[1].prompt) - 4 * rewinds) + 3 + 3 + 91


def test_finished_sequences_leave_the_batch_and_the_cache_stays_where_it_is(models, mesh):
    engine = start(models["llama"], mesh)
    requests = [replace(r, max_new_tokens=[4, 1, 3, 2][r.seed]) for r in requests_for([[5, 6, 7]], 4, 0)]
    fed = tokens_fed(engine)
    engine.decoder.start(requests)
    place = engine.decoder.cache.layers[0].data_ptr()
    for _ in range(3):
        engine.decoder.advance()
    assert (fed, engine.decoder.cache.layers[0].data_ptr()) == ([3, 3, 2, 1], place)


def test_new_weights_and_the_end_of_all_episodes_empty_the_cache(models, mesh):
    engine, requests = start(models["llama"], mesh), requests_for(PROMPTS, 1, 3)
    generate(engine, requests)
    assert engine.decoder.cache.slots == 0
    decode(engine, requests)
    source = Pretrained(str(make_model(models.root / "other llama", "llama", seed=1)))
    actor = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(), mesh)
    engine.load(actor.weights(1), 2)
    assert_like_transformers(source.folder, requests, decode(engine, requests))


def test_one_graph_serves_a_whole_batch_and_draws_the_same_tokens(models, mesh, monkeypatch):
    captures, requests = replay_by_calling(monkeypatch), requests_for(PROMPTS, 4, 100)
    engine = start(models["mixtral"], mesh)
    plain = generate(engine, requests)
    engine.decoder.uses_graphs = True
    assert [c.token_ids for c in generate(engine, requests)] == [c.token_ids for c in plain]
    assert len(captures) == 1


def test_a_graph_gives_the_same_sampling_supports(models, mesh, monkeypatch):
    requests = requests_for(PROMPTS, 2, 12, Sampling(0.2, 0.8, 5, returns_support=True))
    engine, kept = start(models["qwen2"], mesh), []
    monkeypatch.setattr(graph, "capture", lambda step: step)
    for engine.decoder.uses_graphs in (False, True):
        completions = generate(engine, requests)
        kept.append(
            [set(each) for completion in completions for each in completion.columns[SAMPLING_SUPPORT]]
        )
    assert engine.decoder.uses_graphs and kept[0] == kept[1]


def test_a_graph_that_computes_something_else_is_given_up_with_a_warning(models, mesh, monkeypatch, caplog):
    replay_by_calling(monkeypatch)
    monkeypatch.setattr("megarl.kernels.torch_ops.attend_to_cache", lambda query, *rest: query)
    engine, requests = start(models["llama"], mesh), requests_for(PROMPTS, 1, 6)
    engine.decoder.uses_graphs = True
    assert_like_transformers(models["llama"], requests, generate(engine, requests))
    assert "without a CUDA graph" in caplog.text and "logits are off" in caplog.text


@pytest.mark.parametrize("on_intel", [False, True])
def test_wide_weights_are_fused_and_packed_and_give_the_same_logprobs(tmp_path, mesh, monkeypatch, on_intel):
    monkeypatch.setattr("megarl.compat.cpu_matmul._ON_INTEL", on_intel)
    monkeypatch.setattr("megarl.engines.local.network.load_cpu_kernels", lambda: None)
    shape = dict(hidden_size=512, intermediate_size=512, vocab_size=600, num_hidden_layers=1)
    folder = make_model(tmp_path, "qwen2", initializer_range=0.02, **shape)
    engine, requests = start(folder, mesh), requests_for([[5, 6, 7], range(10, 90)], 2, 20)
    with torch.profiler.profile() as profile:
        completions = generate(engine, requests)
    assert_like_transformers(folder, requests, completions)
    counts = {event.key: event.count for event in profile.key_averages()}
    if torch.backends.mkldnn.is_available():  # QKV, the output, gate and up, down, and the head
        assert (
            counts["mkl::_mkl_reorder_linear_weight" if on_intel else "mkldnn::_reorder_linear_weight"] == 5
        )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("on_intel", [False, True])
def test_a_packed_weight_serves_any_count_of_rows(monkeypatch, on_intel):
    monkeypatch.setattr("megarl.compat.cpu_matmul._ON_INTEL", on_intel)
    torch.manual_seed(0)
    weight, bias = torch.randn(1001, 333) / 18, torch.randn(1001)
    linear = pack(weight, bias)
    for rows in (torch.randn(count, 333) for count in (*range(1, 34), 64, 257, 3000)):
        torch.testing.assert_close(linear(rows), rows @ weight.T + bias, rtol=0, atol=2e-5)


def test_draws_fall_where_the_cumulative_distribution_says_in_a_large_vocabulary():
    logits = 4 * torch.randn(1, 1001, generator=torch.Generator().manual_seed(0))
    logits[0, [0, 127, 128, 1000]] = -math.inf
    draws = torch.cat([torch.arange(5000, dtype=torch.float64) / 5000, torch.tensor([1.0]).double() - 2**-53])
    tokens, logprobs = sample(logits.expand(len(draws), -1), Sampling(1.0), draws)
    exact = logits[0].double().softmax(0)
    assert (exact[tokens] > 0).all()
    assert (exact.cumsum(0)[tokens] > draws - 1e-6).all()
    assert ((exact.cumsum(0) - exact)[tokens] < draws + 1e-6).all()
    torch.testing.assert_close(logprobs.double(), exact[tokens].log(), rtol=0, atol=1e-5)


def test_generation_in_bf16_beside_training_in_fp32(models, tmp_path, capsys):
    settings = small_job(models["llama"], tmp_path, rollout__dtype="bfloat16")
    for step in train_here(settings):
        assert 1e-4 < step["rollout/logprob_gap"] < 0.03
    assert "differ from the trainer's" not in capsys.readouterr().out
    assert {tensor.dtype for tensor in oracle.read_tensors(tmp_path / "run/hf").values()} == {torch.float32}
    with pytest.raises(megarl.UserError, match=r"rollout\.dtype may differ"):
        train_here(settings | {"rollout.engine": "sglang"})


@pytest.mark.parametrize("graphs", [False, True])
def test_a_batch_may_mix_sampling_settings_and_grammars(models, mesh, monkeypatch, graphs):
    monkeypatch.setattr(graph, "capture", lambda step: step)
    engine, source = start(models["llama"], mesh), Pretrained(str(models["llama"]))
    engine.decoder.uses_graphs = graphs
    digits = grammars_of(source).compile("start: /[0-9]{9}/")
    kinds = [
        (Sampling(0), None),
        (Sampling(0.7, top_k=3), None),
        (Sampling(0.7), digits),
        (Sampling(0), digits),
    ]
    requests = [
        Request((n,), np.array([5, 6 + n]), 12, sampling, seed=n, grammar=grammar)
        for n, (sampling, grammar) in enumerate(kinds)
    ]
    together = [completion.token_ids for completion in generate(engine, requests)]
    assert together == [generate(engine, [request])[0].token_ids for request in requests]
    assert all(source.tokenizer.decode(ids[:-1]).isdigit() and len(ids) == 10 for ids in together[2:])
    continued = generate(engine, [requests[2].after(together[2][:4])])[0]
    assert continued.token_ids == together[2][4:] and engine.decoder.uses_graphs == graphs
