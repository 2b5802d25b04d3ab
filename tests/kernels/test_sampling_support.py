"""The fused head over sampling supports, against autograd in fp64."""

from dataclasses import replace

import pytest
import torch

from megarl.kernels.head import OutputHead, merge_shards
from megarl.kernels.support import SupportLogits
from megarl.kernels.types import RaggedTensor

# The first support is a single token, and the second lies in one shard of four.
SUPPORTS = [[9], [2, 0, 1], [22, 3, 11, 17, 8], [22, 0], list(range(23))]
LABELS = torch.tensor([9, 0, 17, 22, 5])
SLOPES = torch.tensor([[1.0, -2, 0.5, 3, -1], [0.3, 1, -1, 2, 0.7]])  # of the logprobs and the entropies


def ragged(device="cpu"):
    offsets = torch.tensor([0, *map(len, SUPPORTS)]).cumsum(0).to(device)
    items = torch.tensor(
        [token for support in SUPPORTS for token in support], dtype=torch.int32, device=device
    )
    return RaggedTensor(items, offsets[:-1], offsets[1:], 23)


def exact_scores(logits):
    scores = []
    for row, support, label in zip(logits, SUPPORTS, LABELS.tolist(), strict=True):
        log_p = (row[support] / 0.7).log_softmax(0)
        scores.append(torch.stack([log_p[support.index(label)], -(log_p.exp() * log_p).sum()]))
    return torch.stack(scores, 1)


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(shape[0]))


def test_shards_that_hold_none_of_a_support_or_only_padding_add_nothing():
    logits = 3 * randn(5, 32)
    logits[:, 23:] = torch.nan
    exact = logits.double().requires_grad_()
    (exact_scores(exact) * SLOPES).sum().backward()
    parts = [part.clone() for part in logits.chunk(4, 1)]
    shards = [
        SupportLogits(part, LABELS - 8 * n, ragged(), 8 * n, 1 / 0.7, None) for n, part in enumerate(parts)
    ]
    softmax = merge_shards(torch.stack([shard.statistics() for shard in shards]))
    for shard, part in zip(shards, parts, strict=True):
        shard.gradient_(softmax, *SLOPES, out=part)
    torch.testing.assert_close(torch.stack([softmax.logprobs, softmax.entropy]), exact_scores(exact).float())
    torch.testing.assert_close(torch.cat(parts, 1), exact.grad.float())


@pytest.mark.parametrize("chunk_bytes", [1, 2500, None])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
@pytest.mark.parametrize("cap", [None, 1.5])
def test_the_head_gives_the_same_in_chunks_of_any_size(dtype, tolerance, chunk_bytes, cap):
    hidden, weight, d_weight = randn(5, 4).to(dtype), randn(32, 4).to(dtype), torch.zeros(32, 4)
    exact = [each.double().requires_grad_() for each in (hidden, weight)]
    logits = exact[0] @ exact[1].T
    scores = exact_scores(cap * (logits / cap).tanh() if cap else logits)
    (scores * SLOPES).sum().backward()

    def loss(tokens, logprobs, entropy):
        return (torch.stack([logprobs, entropy]) * SLOPES[:, tokens]).sum()

    head = OutputHead(weight, 23, 0.7, chunk_bytes=chunk_bytes, cap=cap)
    torch.testing.assert_close(head.scores(hidden, LABELS, ragged()), scores.float())
    d_hidden = head.backpropagate(hidden, LABELS, loss, d_weight, ragged())
    for found, wanted in zip((d_hidden, d_weight), exact, strict=True):
        assert (found - wanted.grad).norm() < tolerance * wanted.grad.norm()


def test_nothing_waits_for_a_value():
    """Tensors on the meta device have none to read."""
    logits = torch.empty(5, 32, device="meta")
    shard = SupportLogits(logits[1:], LABELS[1:].to("meta"), ragged("meta")[1:], 0, 1.0, None)
    shard.gradient_(merge_shards(shard.statistics()[None]), *SLOPES[:, 1:].to("meta"), out=logits[1:])


@pytest.mark.parametrize("cap", [None, 1.5])
def test_a_token_with_an_empty_support_has_the_whole_vocabulary(cap):
    listed = ragged()
    empty = replace(
        listed, stops=torch.cat([listed.stops[:-1], listed.starts[-1:]]), longest=5, has_empty=True
    )
    hidden, ids = (
        30 * randn(5, 4),
        torch.tensor([[0, 22]] * 5),
    )  # large, so that a masked logit would overflow
    head, results = OutputHead(randn(32, 4), 23, 0.7, cap=cap), []

    def loss(tokens, logprobs, entropy, at_ids):
        return (torch.stack([logprobs, entropy]) * SLOPES[:, tokens]).sum() + at_ids.exp().sum()

    for support in (listed, empty):
        d_weight = torch.zeros(32, 4)
        d_hidden = head.backpropagate(hidden, LABELS, loss, d_weight, support, ids)
        likeliest = head.likeliest(hidden, LABELS, support, 7)[2]
        results.append((head.scores(hidden, LABELS, support, ids), d_hidden, d_weight, likeliest))
    torch.testing.assert_close(*results)
