"""The torch references against fp64 autograd. `test_triton.py` reruns this file on the Triton kernels."""

import math

import pytest
import torch

from megarl.kernels import ops_for
from megarl.kernels.head import OutputHead, merge_shards
from megarl.kernels.types import Clipping


@pytest.fixture
def ops():
    return ops_for(torch.empty(0))


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def close(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(
        actual.double(), torch.as_tensor(expected).double(), rtol=tolerance, atol=tolerance
    )


def shard_and_merge(ops, logits, labels, vocab, shards, scale=1.0):
    parts = [part.contiguous() for part in logits.chunk(shards, 1)]
    width = parts[0].shape[1]
    arguments = [
        (part, labels - n * width, min(max(vocab - n * width, 0), width), scale)
        for n, part in enumerate(parts)
    ]
    return arguments, merge_shards(torch.stack([ops.softmax_statistics(*each) for each in arguments]))


def exact_scores(logits, labels, scale):
    log_p = (logits * scale).log_softmax(-1)
    return log_p.gather(1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize(
    ("vocab", "padded", "shards"),
    [(9000, 9000, 1), (8999, 9024, 2), (101, 128, 4), (5, 64, 2), (4097, 12288, 3)],
)
def test_a_sharded_softmax_and_its_gradient_match_fp64(ops, vocab, padded, shards, with_entropy):
    logits, labels = 3 * randn(5, padded), torch.tensor([0, vocab - 1, vocab // 2, 1, vocab // 3])
    logits[:, vocab::2], logits[:, vocab + 1 :: 2] = math.nan, math.inf  # padding must not matter
    d_logprobs, d_entropy = randn(5, seed=1), randn(5, seed=2) * with_entropy
    exact = logits[:, :vocab].double().requires_grad_()
    logprobs, entropy = exact_scores(exact, labels, 1 / 0.7)
    (logprobs * d_logprobs + entropy * d_entropy).sum().backward()

    arguments, softmax = shard_and_merge(ops, logits, labels, vocab, shards, 1 / 0.7)
    close(softmax.logprobs, logprobs)
    close(softmax.entropy, entropy)
    for each in arguments:
        ops.softmax_gradient_(*each, softmax, d_logprobs, d_entropy if with_entropy else None)
    gradient = torch.cat([each[0] for each in arguments], 1)
    close(gradient[:, :vocab], exact.grad)
    assert not gradient[:, vocab:].any()


def test_bf16_logits_are_summed_in_fp32_and_nothing_is_written_beside_them(ops):
    memory = (3 * randn(5, 5000)).bfloat16()
    before, logits, labels = memory.clone(), memory[1:4], torch.tensor([0, 17, 4999])
    exact = logits.double().requires_grad_()
    logprobs, entropy = exact_scores(exact, labels, 1.0)
    logprobs.sum().backward()
    softmax = merge_shards(ops.softmax_statistics(logits, labels, 5000, 1.0)[None])
    close(softmax.logprobs, logprobs)
    close(softmax.entropy, entropy)
    ops.softmax_gradient_(logits, labels, 5000, 1.0, softmax, torch.ones(()).expand(3), None)
    torch.testing.assert_close(logits.double(), exact.grad, rtol=2**-7, atol=1e-12)
    assert torch.equal(memory[[0, 4]], before[[0, 4]])


def test_1001_logits_of_minus_100_are_uniform(ops):
    _, softmax = shard_and_merge(ops, torch.full((1, 1001), -100.0), torch.tensor([7]), 1001, 1)
    close(softmax.logprobs, [-math.log(1001)])


def test_five_uniform_tokens_padded_to_eight_have_entropy_ln_5(ops):
    for shards in (1, 2, 4):
        _, softmax = shard_and_merge(ops, torch.zeros(1, 8), torch.tensor([4]), 5, shards)
        close(softmax.entropy, [math.log(5)])


def test_the_head_applies_the_sampling_temperature(ops):
    output = OutputHead(torch.tensor([[0.0], [math.log(2)]]), vocab_size=2, temperature=0.5)
    close(output.scores(torch.ones(2, 1), torch.tensor([0, 1]))[0].exp(), [0.2, 0.8])


@pytest.mark.parametrize("rows_a_chunk", [1, 2, 100])
@pytest.mark.parametrize(("of_logprobs", "of_entropy"), [(1, 0), (0, 1), (1, -0.3)])
def test_token_weights_scale_the_gradients_of_the_head(ops, rows_a_chunk, of_logprobs, of_entropy):
    hidden, weight = randn(3, 8), randn(16, 8, seed=1)
    labels, weights = torch.tensor([3, 0, 12]), torch.tensor([0, 0.5, 2])

    def loss(tokens, logprobs, entropy):
        terms = [
            factor * scores for factor, scores in ((of_logprobs, logprobs), (of_entropy, entropy)) if factor
        ]
        return (weights[tokens] * sum(terms)).sum()

    exact = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    loss(slice(None), *exact_scores(exact[0] @ exact[1][:13].T, labels, 1 / 1.3)).backward()
    d_weight = torch.ones_like(weight)
    output = OutputHead(weight, 13, 1.3, chunk_bytes=rows_a_chunk * 16 * 4)
    d_hidden = output.backpropagate(hidden, labels, loss, d_weight)
    close(d_hidden, exact[0].grad)
    close(d_weight, 1 + exact[1].grad)
    assert not d_hidden[0].any()


def test_the_head_holds_one_chunk_of_logits_however_many_tokens_there_are():
    output = OutputHead(randn(2048, 4), 2048, chunk_bytes=8 * 2048 * 4)
    hidden, labels = randn(512, 4), torch.zeros(512, dtype=torch.int64)
    with torch.profiler.profile(profile_memory=True) as profile:
        output.backpropagate(
            hidden, labels, lambda _, logprobs, entropy: logprobs.sum(), torch.zeros(2048, 4)
        )
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 8 * 2048 * 4


@pytest.mark.parametrize("dual", [math.inf, 1.5])
def test_the_clipped_loss_and_its_slope_match_fp64(ops, dual):
    old, advantages = -randn(1500).abs(), randn(1500, seed=1)
    logprobs = old + 0.3 * randn(1500, seed=2)
    advantages[::7] = 0
    exact = logprobs.double().requires_grad_()
    ratio = (exact - old).exp()
    plain = ratio * advantages
    gain = torch.min(plain, ratio.clamp(0.8, 1.28) * advantages)
    gain = torch.where((advantages < 0) & (ratio > dual), min(dual, 99) * advantages.double(), gain)
    (-gain).sum().backward()

    terms = ops.clipped_terms(logprobs, old, advantages, Clipping(0.8, 1.28, dual))
    close(terms.loss, -gain)
    close(terms.slope, exact.grad)
    assert torch.equal(terms.clipped.bool(), gain != plain)
    assert 0.1 < terms.clipped.mean() < 0.5


@pytest.mark.parametrize("order", [1, 2, 3])
def test_each_kl_estimator_and_its_slope_match_fp64(ops, order):
    logprobs = -randn(1500).abs()
    reference, exact = logprobs + 0.4 * randn(1500, seed=3), logprobs.double().requires_grad_()
    gap = reference - exact
    kl = {1: -gap, 2: gap**2 / 2, 3: gap.exp() - gap - 1}[order]
    kl.sum().backward()
    terms = ops.kl_terms(logprobs, reference, order)
    close(terms.kl, kl)
    close(terms.slope, exact.grad)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_ratio_that_overflows_is_simply_clipped(ops):
    terms = ops.clipped_terms(
        torch.zeros(2), torch.full((2,), -200.0), torch.tensor([1.0, 0]), Clipping(0.8, 1.2)
    )
    close(terms.loss, [-1.2, 0])
    close(terms.slope, [0, 0])


def test_groups_of_any_size_are_centred_and_stay_finite(ops):
    returns, offsets = torch.tensor([0.0, 2, 5, 5, 5, 7]), torch.tensor([0, 2, 5, 6])
    assert ops.group_advantages(returns, offsets, None).tolist() == [-1, 1, 0, 0, 0, 0]
    close(ops.group_advantages(returns, offsets, 1e-6), [-(0.5**0.5), 0.5**0.5, 0, 0, 0, 0])


@pytest.mark.parametrize("size", [3, 7, 8, 300])
def test_equal_rewards_have_advantages_of_exactly_zero(ops, size):
    assert not ops.group_advantages(torch.full((size,), 0.35), torch.tensor([0, size]), 1e-6).any()


def test_group_advantages_match_fp64(ops):
    sizes = [2, 8, 129, 300, 5]
    returns = 100 + randn(sum(sizes))
    exact = torch.cat(
        [(group - group.mean()) / (group.std() + 1e-6) for group in returns.double().split(sizes)]
    )
    close(ops.group_advantages(returns, torch.tensor([0, *sizes]).cumsum(0), 1e-6), exact)


@pytest.mark.parametrize("with_values", [False, True])
@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.99, 0.95), (0.5, 0.0)])
def test_gae_over_packed_episodes_matches_a_loop_in_fp64(ops, gamma, lam, with_values):
    sizes = [1, 700, 3, 256, 257]
    rewards, values = 0.05 * randn(sum(sizes)), randn(sum(sizes), seed=1) * with_values
    expected = []
    for earned, worth in zip(rewards.split(sizes), values.split(sizes), strict=True):
        backwards, following = [0.0], 0.0
        for reward, value in zip(earned.tolist()[::-1], worth.tolist()[::-1], strict=True):
            backwards.append(reward + gamma * following - value + gamma * lam * backwards[-1])
            following = value
        expected += backwards[:0:-1]
    offsets = torch.tensor([0, *sizes]).cumsum(0)
    close(ops.gae(rewards, values if with_values else None, offsets, gamma, lam), expected, 1e-5)
    assert len(ops.gae(rewards[:0], None, offsets[:1], gamma, lam)) == 0


def test_a_bf16_head_never_rounds_its_logits(ops):
    """The logits are near 20, where bf16 has steps of 0.125."""
    hidden, weight = (1 + randn(6, 32) / 4).bfloat16(), (0.6 + randn(300, 32, seed=1) / 4).bfloat16()
    labels, exact = torch.arange(6) * 50, [each.double().requires_grad_() for each in (hidden, weight)]
    logprobs, entropy = exact_scores(exact[0] @ exact[1].T, labels, 1.0)
    logprobs.sum().backward()
    output, d_weight = OutputHead(weight, 300, chunk_bytes=4 * 300 * 4), torch.zeros(300, 32)
    close(output.scores(hidden, labels), torch.stack([logprobs, entropy]), 1e-5)
    d_hidden = output.backpropagate(hidden, labels, lambda _, logprobs, entropy: logprobs.sum(), d_weight)
    for found, expected in ((d_hidden, exact[0].grad), (d_weight, exact[1].grad)):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(("heads", "dim"), [(1, 2), (9, 24), (16, 128)])
def test_rotating_multiplies_each_pair_by_a_complex_unit_and_can_be_undone(ops, heads, dim):
    states, angles = randn(5, heads + 1, 2 * dim)[:, 1:, dim:], randn(5, 1, dim // 2, seed=1)
    expected = torch.complex(*states.double().chunk(2, -1)) * (1j * angles.double()).exp()
    rotated = ops.rotate(states, angles.cos(), angles.sin(), 1.0)
    close(rotated, torch.cat([expected.real, expected.imag], -1))
    close(ops.rotate(rotated, angles.cos(), angles.sin(), -1.0), states)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 16), (6, 2, 24)])
def test_a_query_attends_to_its_own_rows_first_keys(ops, heads, kv_heads, dim):
    query, (keys, values) = randn(3, heads, dim), randn(2, 3, kv_heads, 70, dim, seed=1)
    lengths = torch.tensor([1, 70, 33])
    output = ops.attend_to_cache(query, keys, values, lengths)
    for row, length in enumerate(lengths):
        for head in range(heads):
            k, v = (each[row, head * kv_heads // heads, :length].double() for each in (keys, values))
            close(output[row, head], (k @ query[row, head].double() / dim**0.5).softmax(0) @ v)
