"""The local engine's compiled kernels, beside fp64 and inside the engine beside transformers."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from megarl.kernels import cpu as cpu_kernels
from tests.engines.test_local import (
    PROMPTS,
    assert_like_transformers,
    decode,
    generate,
    next_turn,
    requests_for,
    start,
)
from tests.support.running import small_job, train_here
from tests.support.tiny import KINDS, make_model

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or not shutil.which("gcc"),
    reason="needs AVX2 and gcc",
)


@pytest.fixture
def kernels(monkeypatch):
    """Tiny models get them too, and so do the products on a processor with AVX-512."""
    monkeypatch.setattr("megarl.engines.local.network._HIDDEN_FOR_KERNELS", 0)
    monkeypatch.setattr("megarl.kernels.products.has_only_avx2", lambda: True)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    assert cpu_kernels.load_cpu_kernels()
    yield cpu_kernels.load_cpu_kernels()
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("columns", "depth"), [(1, 8), (7, 24), (130, 576)])
def test_a_rows_product_is_right_and_has_the_same_bits_in_any_batch_on_any_threads(kernels, columns, depth):
    rows, weight = torch.randn(17, depth), torch.randn(columns, depth) / depth**0.5
    whole = kernels.linear(rows, weight)
    torch.testing.assert_close(whole.double(), rows.double() @ weight.double().T, rtol=0, atol=3e-6)
    for count in range(1, 17):
        torch.set_num_threads(1 + count % 3)
        assert torch.equal(kernels.linear(rows[-count:], weight), whole[-count:])


@pytest.mark.parametrize("window", [None, 1, 10])
@pytest.mark.parametrize(("group", "size", "spread"), [(1, 8, 1), (3, 64, 1), (4, 136, 1), (7, 16, 60)])
def test_attention_reads_only_a_rows_own_past_and_writes_only_its_place(kernels, group, size, spread, window):
    places, cache = [(0, 0), (1, 7), (3, 8), (4, 33), (6, 69)], torch.full((2, 7, 2, 70, size), torch.nan)
    for slot, position in places:
        cache[:, slot, :, :position].normal_()
    query, key_value = torch.randn(len(places), 2 * group + 4, size).split([2 * group, 4], 1)
    query *= spread
    expected_cache = cache.clone()
    found = kernels.attend(query, key_value, cache, torch.tensor(places).T.contiguous(), window)
    for row, (slot, position) in enumerate(places):
        expected_cache[:, slot, :, position] = key_value[row].view(2, 2, size)
        keys, values = expected_cache[:, slot, :, : position + 1][:, :, -(window or 70) :].double()
        weights = (query[row].view(2, group, size).double() @ keys.mT / size**0.5).softmax(-1)
        expected = (weights @ values).flatten(0, 1)
        torch.testing.assert_close(found[row].double(), expected, rtol=0, atol=2e-6 * spread)
    torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)


def test_a_key_that_is_not_a_number_spoils_the_output_and_huge_gates_do_not(kernels):
    cache, fused = torch.randn(2, 1, 1, 20, 8), torch.randn(1, 3, 8)
    cache[0, 0, 0, 11, 3] = torch.nan
    assert kernels.attend(fused[:, :1], fused[:, 1:], cache, torch.tensor([[0], [19]]), None).isnan().all()
    gate = torch.tensor([[-1e4, -90, -20, -0.0, 1e-20, 20, 90, 1e4]])
    found = kernels.swiglu(torch.cat([gate, torch.full_like(gate, 2)], 1))
    torch.testing.assert_close(
        found.double(), 2 * gate.double() * gate.double().sigmoid(), rtol=1e-6, atol=1e-30
    )


@pytest.mark.parametrize("kind", KINDS)
def test_with_them_two_turns_have_the_logprobs_of_transformers(models, mesh, kernels, kind):
    engine = start(models[kind], mesh)
    assert engine.decoder.network.kernels is kernels
    first = [replace(r, max_new_tokens=[3, 80, 20][r.seed % 3]) for r in requests_for(PROMPTS, 2, 0)]
    replies = decode(engine, first)
    second = [next_turn(first[n], replies[n], [20, 21]) for n in (0, 2, 5)]
    assert_like_transformers(models[kind], first + second, replies + decode(engine, second))


def test_a_wide_model_gets_them_unasked_and_repeats_to_the_bit_with_few_rows_or_many(tmp_path, mesh):
    shape = dict(hidden_size=512, intermediate_size=512, vocab_size=600, num_hidden_layers=1)
    folder = make_model(tmp_path, "qwen2", initializer_range=0.02, **shape)
    engine = start(folder, mesh)
    assert engine.decoder.network.kernels
    requests = [replace(r, max_new_tokens=12 + r.seed // 8) for r in requests_for([np.arange(5, 9)], 70, 0)]
    completions = generate(engine, requests)
    assert_like_transformers(folder, requests[::23], completions[::23])
    assert completions == generate(engine, requests[::-1])[::-1]


@pytest.mark.parametrize("rank", [0, 4])
def test_they_follow_the_trainers_weights_and_its_adapter(models, tmp_path, kernels, rank):
    steps = train_here(small_job(models["qwen2"], tmp_path, lora__rank=rank))
    assert len(steps) > 1 and all(step["rollout/logprob_gap"] < 1e-5 for step in steps)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("shutil.which", lambda name: None, "gcc is not installed"),
        ("_FLAGS", ["--no-such-flag"], "gcc failed"),
        ("CpuKernels.swiglu", lambda self, gate_up: gate_up[:, :16], "swiglu is off"),
    ],
)
def test_kernels_that_cannot_be_built_or_are_wrong_are_left_out_with_a_warning(
    monkeypatch, caplog, name, value, reason
):
    monkeypatch.setattr(f"megarl.kernels.cpu.{name}", value)
    assert cpu_kernels.load_cpu_kernels.__wrapped__() is None
    assert "without its CPU kernels" in caplog.text and reason in caplog.text
