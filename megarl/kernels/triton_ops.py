"""The Triton kernels. `torch_ops` defines what each function computes.

Values are loaded, converted to fp32 and only then used. Loads are masked by the padded width,
not by the count of real columns, because a size that 16 divides is what allows 128-bit loads.
"""

from dataclasses import astuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels.types import NO_LOGIT, ClippedTerms, Clipping, Softmax

VOCAB_BLOCK = 4096
VOCAB_WARPS = 8
TOKEN_BLOCK = 1024
GROUP_BLOCK = 128
SCAN_BLOCK = 256

_NO_LOGIT = tl.constexpr(NO_LOGIT)


@triton.jit
def statistics_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    result: tl.tensor,
    width: int,
    valid: int,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    peak = tl.full([], _NO_LOGIT, tl.float32)
    mass = tl.zeros([], tl.float32)
    moment = tl.zeros([], tl.float32)
    for start in range(0, valid, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        real = columns < valid
        scaled = tl.load(logits + columns, mask=columns < width, other=0.0).to(tl.float32) * scale
        scaled = tl.where(real, scaled, _NO_LOGIT)
        new_peak = tl.maximum(peak, tl.max(scaled, 0))
        shift = peak - new_peak
        decay = tl.exp(shift)
        below = scaled - new_peak
        weights = tl.exp(below)
        moment = decay * (moment + shift * mass) + tl.sum(weights * below, 0)
        mass = decay * mass + tl.sum(weights, 0)
        peak = new_peak
    label = tl.load(labels + row)
    picked = tl.load(logits + label, mask=(label >= 0) & (label < valid), other=0.0).to(tl.float32)
    rows = tl.num_programs(0)
    tl.store(result + row, peak)
    tl.store(result + rows + row, mass)
    tl.store(result + 2 * rows + row, moment)
    tl.store(result + 3 * rows + row, picked * scale)


def softmax_statistics(logits: Tensor, labels: Tensor, valid: int, scale: float) -> Tensor:
    assert logits.is_contiguous()
    rows, width = logits.shape
    result = torch.empty(4, rows, device=logits.device, dtype=torch.float32)
    statistics_kernel[(rows,)](
        logits, labels.contiguous(), result, width, valid, scale, VOCAB_BLOCK, num_warps=VOCAB_WARPS
    )
    return result


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    peak: tl.tensor,
    log_mass: tl.tensor,
    entropy: tl.tensor,
    d_logprobs: tl.tensor,
    d_entropy: tl.tensor,
    width: int,
    valid: int,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + row * width + columns
    scaled = tl.load(pointers, mask=columns < width, other=0.0).to(tl.float32) * scale
    log_p = scaled - tl.load(peak + row) - tl.load(log_mass + row)
    p = tl.exp(log_p)
    gradient = tl.load(d_logprobs + row) * (tl.where(columns == tl.load(labels + row), 1.0, 0.0) - p)
    if d_entropy is not None:
        gradient -= tl.load(d_entropy + row) * p * (log_p + tl.load(entropy + row))
    gradient = tl.where(columns < valid, gradient * scale, 0.0)
    tl.store(pointers, gradient.to(logits.dtype.element_ty), mask=columns < width)


def softmax_gradient_(
    logits: Tensor,
    labels: Tensor,
    valid: int,
    scale: float,
    softmax: Softmax,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
) -> None:
    assert logits.is_contiguous()
    rows, width = logits.shape
    per_row = _dense(labels, softmax.peak, softmax.log_mass, softmax.entropy, d_logprobs, d_entropy)
    gradient_kernel[(rows, triton.cdiv(width, VOCAB_BLOCK))](
        logits, *per_row, width, valid, scale, VOCAB_BLOCK, num_warps=VOCAB_WARPS
    )


@triton.jit
def clipped_kernel(
    logprobs: tl.tensor,
    old_logprobs: tl.tensor,
    advantages: tl.tensor,
    reference_logprobs: tl.tensor,
    result: tl.tensor,
    count: int,
    low: float,
    high: float,
    dual: float,
    kl_coef: float,
    KL_ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = tokens < count
    logprob = tl.load(logprobs + tokens, mask=real, other=0.0)
    advantage = tl.load(advantages + tokens, mask=real, other=0.0)
    ratio = tl.exp(logprob - tl.load(old_logprobs + tokens, mask=real, other=0.0))
    held = tl.where(advantage >= 0, tl.minimum(ratio, high), tl.minimum(tl.maximum(ratio, low), dual))
    clipped = held != ratio
    loss = -advantage * held
    slope = tl.where(clipped, 0.0, loss)
    kl = tl.zeros([BLOCK], tl.float32)
    if reference_logprobs is not None:
        gap = tl.load(reference_logprobs + tokens, mask=real, other=0.0) - logprob
        if KL_ORDER == 1:
            kl = -gap
            slope += kl_coef
        elif KL_ORDER == 2:
            kl = 0.5 * gap * gap
            slope -= kl_coef * gap
        else:
            # Near 0, exp(gap) - 1 - gap cancels to rounding noise; its series does not.
            series = gap * gap * (0.5 + gap * (1 / 6 + gap * (1 / 24 + gap * (1 / 120 + gap / 720))))
            kl = tl.where(tl.abs(gap) < 0.2, series, tl.exp(gap) - 1 - gap)
            slope -= kl_coef * (kl + gap)
        loss += kl_coef * kl
    tl.store(result + tokens, loss, mask=real)
    tl.store(result + count + tokens, slope, mask=real)
    tl.store(result + 2 * count + tokens, tl.where(clipped & (advantage != 0), 1.0, 0.0), mask=real)
    tl.store(result + 3 * count + tokens, kl, mask=real)


def clipped_terms(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    reference_logprobs: Tensor | None,
    clipping: Clipping,
    kl_coef: float,
    kl_order: int,
) -> ClippedTerms:
    count = len(logprobs)
    result = torch.empty(4, count, device=logprobs.device, dtype=torch.float32)
    inputs = _dense(logprobs, old_logprobs, advantages, reference_logprobs)
    clipped_kernel[(triton.cdiv(count, TOKEN_BLOCK),)](
        *inputs, result, count, *astuple(clipping), kl_coef, kl_order, TOKEN_BLOCK
    )
    return ClippedTerms(*result)


@triton.jit
def advantages_kernel(
    returns: tl.tensor, offsets: tl.tensor, result: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # Triton types arguments by their annotations, and `eps: float` would rule out None.
    begin = tl.load(offsets + tl.program_id(0))
    end = tl.load(offsets + tl.program_id(0) + 1)
    size = (end - begin).to(tl.float32)
    first = tl.load(returns + begin)
    lanes = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(begin, end, BLOCK):
        total += tl.load(returns + start + lanes, mask=start + lanes < end, other=first) - first
    mean = tl.sum(total, 0) / size
    divisor = tl.full([], 1.0, tl.float32)
    if eps is not None:
        total = tl.zeros([BLOCK], tl.float32)
        for start in range(begin, end, BLOCK):
            real = start + lanes < end
            centred = tl.load(returns + start + lanes, mask=real, other=0.0) - first - mean
            total += tl.where(real, centred * centred, 0.0)
        divisor = tl.sqrt(tl.sum(total, 0) / tl.maximum(size - 1, 1.0)) + eps
    for start in range(begin, end, BLOCK):
        real = start + lanes < end
        centred = tl.load(returns + start + lanes, mask=real, other=0.0) - first - mean
        tl.store(result + start + lanes, centred / divisor, mask=real)


def group_advantages(returns: Tensor, offsets: Tensor, eps: float | None) -> Tensor:
    result = torch.empty(len(returns), device=returns.device, dtype=torch.float32)
    advantages_kernel[(len(offsets) - 1,)](*_dense(returns, offsets), result, eps, GROUP_BLOCK)
    return result


@triton.jit
def _chain(
    later_carry: tl.tensor, later_sum: tl.tensor, carry: tl.tensor, term: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return later_carry * carry, later_sum * carry + term


@triton.jit
def gae_kernel(
    rewards: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    result: tl.tensor,
    gamma: float,
    decay: float,
    BLOCK: tl.constexpr,
) -> None:
    begin = tl.load(offsets + tl.program_id(0))
    end = tl.load(offsets + tl.program_id(0) + 1)
    lanes = tl.arange(0, BLOCK)
    following = tl.zeros([], tl.float32)
    for done in range(0, end - begin, BLOCK):
        tokens = end - 1 - done - lanes  # last first, so that a forward scan runs backwards in time
        real = tokens >= begin
        delta = tl.load(rewards + tokens, mask=real, other=0.0)
        if values is not None:
            delta += gamma * tl.load(values + tokens + 1, mask=real & (tokens + 1 < end), other=0.0)
            delta -= tl.load(values + tokens, mask=real, other=0.0)
        carries, sums = tl.associative_scan((tl.zeros([BLOCK], tl.float32) + decay, delta), 0, _chain)
        advantages = sums + carries * following
        tl.store(result + tokens, advantages, mask=real)
        following = tl.sum(tl.where(lanes == BLOCK - 1, advantages, 0.0), 0)


def gae(rewards: Tensor, values: Tensor | None, offsets: Tensor, gamma: float, lam: float) -> Tensor:
    result = torch.empty(len(rewards), device=rewards.device, dtype=torch.float32)
    gae_kernel[(len(offsets) - 1,)](*_dense(rewards, values, offsets), result, gamma, gamma * lam, SCAN_BLOCK)
    return result


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    """The kernels assume unit strides, which a broadcast gradient does not have."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
