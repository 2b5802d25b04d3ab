"""The fused head's logprobs at listed ids, and their gradient, against autograd in fp64."""

import pytest
import torch

from megarl.kernels.head import OutputHead
from megarl.kernels.types import NO_LOGPROB
from tests.kernels.test_sampling_support import LABELS, SUPPORTS, ragged, randn

# With the label, a repeated id, padding, an id outside the vocabulary, and ids outside the supports.
IDS = torch.tensor([[9, 3, -1], [1, 1, 0], [22, 8, 17], [0, 25, 4], [-1, -1, -1]])
VOCAB, TEMPERATURE = 23, 0.7


def exact_logprobs(hidden, weight, cap, supported):
    logits = hidden @ weight[:VOCAB].T
    logits = (cap * (logits / cap).tanh() if cap else logits) / TEMPERATURE
    allowed = torch.tensor([[not supported or token in each for token in range(VOCAB)] for each in SUPPORTS])
    return logits.masked_fill(~allowed, -1e4).log_softmax(1), allowed


@pytest.mark.parametrize("chunk_bytes", [1, None])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
@pytest.mark.parametrize("cap", [None, 1.5])
@pytest.mark.parametrize("supported", [False, True])
def test_logprobs_at_ids_and_their_gradient_are_exact(supported, cap, dtype, tolerance, chunk_bytes):
    hidden, weight, d_weight = randn(5, 4).to(dtype), randn(32, 4).to(dtype), torch.zeros(32, 4)
    exact = [each.double().requires_grad_() for each in (hidden, weight)]
    log_p, allowed = exact_logprobs(*exact, cap, supported)
    safe = IDS.clamp(0, VOCAB - 1)
    is_possible = (safe == IDS) & allowed.gather(1, safe)
    listed = log_p.gather(1, safe).where(is_possible, NO_LOGPROB)
    scores = torch.column_stack([log_p.gather(1, LABELS[:, None]), -(log_p.exp() * log_p).sum(1), listed])
    slopes = torch.randn(5, 5, generator=torch.Generator().manual_seed(1))
    (scores * slopes).sum().backward()

    head = OutputHead(weight, VOCAB, TEMPERATURE, None, chunk_bytes=chunk_bytes, cap=cap)
    support = ragged() if supported else None
    found = head.scores(hidden, LABELS, support, IDS).T
    torch.testing.assert_close(found, scores.detach().float(), rtol=tolerance, atol=tolerance)

    def loss(tokens, *outputs):
        return (torch.column_stack(outputs) * slopes[tokens]).sum()

    d_hidden = head.backpropagate(hidden, LABELS, loss, d_weight, support, IDS)
    for actual, wanted in zip((d_hidden, d_weight), exact, strict=True):
        assert (actual - wanted.grad).norm() < tolerance * wanted.grad.norm()


@pytest.mark.parametrize("supported", [False, True])
def test_the_likeliest_ids_are_padded_where_the_support_is_smaller(supported):
    hidden, weight = randn(5, 4), randn(32, 4)
    log_p, allowed = exact_logprobs(hidden, weight, None, supported)
    head = OutputHead(weight, VOCAB, TEMPERATURE, None)
    _, ids, logprobs = head.likeliest(hidden, LABELS, ragged() if supported else None, 4)
    best = log_p.topk(4)
    is_real = allowed.gather(1, best.indices)
    assert torch.equal(ids, best.indices.where(is_real, -1))
    torch.testing.assert_close(logprobs, best.values.where(is_real, NO_LOGPROB))
