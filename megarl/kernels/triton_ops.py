"""The Triton kernels. `torch_ops` defines what each function computes.

Values are loaded, converted to fp32 and only then used. Loads are masked by the padded width,
not by the count of real columns, because Triton emits 128-bit loads only for sizes that 16 divides.
"""

from dataclasses import astuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.kernels.types import NO_LOGIT, ClippedTerms, Clipping, KLTerms, Softmax

VOCAB_BLOCK = 4096
VOCAB_WARPS = 8
TOKEN_BLOCK = 1024
GROUP_BLOCK = 128
SCAN_BLOCK = 256
HEAD_BLOCK = 8
KEY_BLOCK = 32

_NO_LOGIT = tl.constexpr(NO_LOGIT)


@triton.jit
def _capped(logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    if cap is not None:  # tanh by way of the sigmoid, as the interpreter has no libdevice
        logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)
    return logits


@triton.jit
def statistics_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    result: tl.tensor,
    width: int,
    valid: int,
    scale: float,
    cap: tl.tensor,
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
        loaded = tl.load(logits + columns, mask=columns < width, other=0.0).to(tl.float32)
        scaled = tl.where(real, _capped(loaded, cap) * scale, _NO_LOGIT)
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
    tl.store(result + 3 * rows + row, _capped(picked, cap) * scale)


def softmax_statistics(
    logits: Tensor, labels: Tensor, valid: int, scale: float, cap: float | None = None
) -> Tensor:
    assert logits.is_contiguous()
    rows, width = logits.shape
    result = torch.empty(4, rows, device=logits.device, dtype=torch.float32)
    statistics_kernel[(rows,)](
        logits, labels.contiguous(), result, width, valid, scale, cap, VOCAB_BLOCK, num_warps=VOCAB_WARPS
    )
    return result


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    out: tl.tensor,
    labels: tl.tensor,
    peak: tl.tensor,
    log_mass: tl.tensor,
    entropy: tl.tensor,
    d_logprobs: tl.tensor,
    d_entropy: tl.tensor,
    width: int,
    valid: int,
    scale: float,
    cap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = row * width + columns
    capped = _capped(tl.load(logits + places, mask=columns < width, other=0.0).to(tl.float32), cap)
    log_p = capped * scale - tl.load(peak + row) - tl.load(log_mass + row)
    p = tl.exp(log_p)
    gradient = tl.load(d_logprobs + row) * (tl.where(columns == tl.load(labels + row), 1.0, 0.0) - p)
    if d_entropy is not None:
        gradient -= tl.load(d_entropy + row) * p * (log_p + tl.load(entropy + row))
    if cap is not None:
        gradient *= 1 - capped * capped / (cap * cap)
    gradient = tl.where(columns < valid, gradient * scale, 0.0)
    tl.store(out + places, gradient.to(out.dtype.element_ty), mask=columns < width)


def softmax_gradient_(
    logits: Tensor,
    labels: Tensor,
    valid: int,
    scale: float,
    softmax: Softmax,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
    out: Tensor | None = None,
    cap: float | None = None,
) -> None:
    out = logits if out is None else out
    assert logits.is_contiguous() and out.is_contiguous()
    rows, width = logits.shape
    per_row = _dense(labels, softmax.peak, softmax.log_mass, softmax.entropy, d_logprobs, d_entropy)
    gradient_kernel[(rows, triton.cdiv(width, VOCAB_BLOCK))](
        logits, out, *per_row, width, valid, scale, cap, VOCAB_BLOCK, num_warps=VOCAB_WARPS
    )


@triton.jit
def clipped_kernel(
    logprobs: tl.tensor,
    old_logprobs: tl.tensor,
    advantages: tl.tensor,
    result: tl.tensor,
    count: int,
    low: float,
    high: float,
    dual: float,
    BLOCK: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = tokens < count
    logprob = tl.load(logprobs + tokens, mask=real, other=0.0)
    advantage = tl.load(advantages + tokens, mask=real, other=0.0)
    ratio = tl.exp(logprob - tl.load(old_logprobs + tokens, mask=real, other=0.0))
    clamped = tl.where(advantage >= 0, tl.minimum(ratio, high), tl.minimum(tl.maximum(ratio, low), dual))
    clipped = clamped != ratio
    loss = -advantage * clamped
    tl.store(result + tokens, loss, mask=real)
    tl.store(result + count + tokens, tl.where(clipped, 0.0, loss), mask=real)
    tl.store(result + 2 * count + tokens, tl.where(clipped & (advantage != 0), 1.0, 0.0), mask=real)


def clipped_terms(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping
) -> ClippedTerms:
    count = len(logprobs)
    result = torch.empty(3, count, device=logprobs.device, dtype=torch.float32)
    inputs = _dense(logprobs, old_logprobs, advantages)
    grid = (triton.cdiv(count, TOKEN_BLOCK),)
    clipped_kernel[grid](*inputs, result, count, *astuple(clipping), TOKEN_BLOCK)
    return ClippedTerms(*result)


@triton.jit
def kl_kernel(
    logprobs: tl.tensor,
    reference_logprobs: tl.tensor,
    result: tl.tensor,
    count: int,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = tokens < count
    logprob = tl.load(logprobs + tokens, mask=real, other=0.0)
    gap = tl.load(reference_logprobs + tokens, mask=real, other=0.0) - logprob
    if ORDER == 1:
        kl = -gap
        slope = tl.full([BLOCK], 1.0, tl.float32)
    elif ORDER == 2:
        kl = 0.5 * gap * gap
        slope = -gap
    else:
        # Near 0, exp(gap) - 1 - gap cancels to rounding noise; its series does not.
        series = gap * gap * (0.5 + gap * (1 / 6 + gap * (1 / 24 + gap * (1 / 120 + gap / 720))))
        kl = tl.where(tl.abs(gap) < 0.2, series, tl.exp(gap) - 1 - gap)
        slope = -(kl + gap)
    tl.store(result + tokens, kl, mask=real)
    tl.store(result + count + tokens, slope, mask=real)


def kl_terms(logprobs: Tensor, reference_logprobs: Tensor, order: int) -> KLTerms:
    count = len(logprobs)
    result = torch.empty(2, count, device=logprobs.device, dtype=torch.float32)
    grid = (triton.cdiv(count, TOKEN_BLOCK),)
    kl_kernel[grid](*_dense(logprobs, reference_logprobs), result, count, order, TOKEN_BLOCK)
    return KLTerms(*result)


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


@triton.jit
def rotate_kernel(
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    result: tl.tensor,
    token_stride: int,
    head_stride: int,
    direction: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    real = (heads < HEADS) & (lanes < HALF)
    cosine = tl.load(cos + token * HALF + lanes, mask=lanes < HALF, other=0.0)
    sine = tl.load(sin + token * HALF + lanes, mask=lanes < HALF, other=0.0) * direction
    sources = states + token * token_stride + heads * head_stride + lanes
    first = tl.load(sources, mask=real, other=0.0).to(tl.float32)
    second = tl.load(sources + HALF, mask=real, other=0.0).to(tl.float32)
    targets = result + (token * HEADS + heads) * 2 * HALF + lanes
    tl.store(targets, (first * cosine - second * sine).to(result.dtype.element_ty), mask=real)
    tl.store(targets + HALF, (second * cosine + first * sine).to(result.dtype.element_ty), mask=real)


def rotate(states: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    states = states if states.stride(2) == 1 else states.contiguous()
    tokens, heads, half = len(states), states.shape[1], states.shape[2] // 2
    result = torch.empty(states.shape, device=states.device, dtype=states.dtype)
    sizes = heads, half, HEAD_BLOCK, triton.next_power_of_2(half)
    rotate_kernel[(tokens, triton.cdiv(heads, HEAD_BLOCK))](
        states, *_dense(cos, sin), result, *states.stride()[:2], direction, *sizes
    )
    return result


@triton.jit
def cache_attention_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    result: tl.tensor,
    room: int,
    scale: float,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Heads come first in the grid, so that those that share a KV head read it at about the same time.
    row = tl.program_id(1).to(tl.int64)
    head = row * tl.num_programs(0) + tl.program_id(0)
    length = tl.load(lengths + row)
    lanes = tl.arange(0, DIM_BLOCK)
    scaled_query = tl.load(query + head * DIM + lanes, mask=lanes < DIM, other=0.0).to(tl.float32) * scale
    peak = tl.full([], _NO_LOGIT, tl.float32)
    mass = tl.zeros([], tl.float32)
    total = tl.zeros([DIM_BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        places = (head // GROUP * room + tokens[:, None]) * DIM + lanes[None, :]
        real = (tokens[:, None] < length) & (lanes[None, :] < DIM)
        scores = tl.sum(
            tl.load(keys + places, mask=real, other=0.0).to(tl.float32) * scaled_query[None, :], 1
        )
        scores = tl.where(tokens < length, scores, _NO_LOGIT)
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        decay = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak)
        block = tl.load(values + places, mask=real, other=0.0).to(tl.float32)
        total = decay * total + tl.sum(weights[:, None] * block, 0)
        mass = decay * mass + tl.sum(weights, 0)
        peak = new_peak
    tl.store(result + head * DIM + lanes, (total / mass).to(result.dtype.element_ty), mask=lanes < DIM)


def attend_to_cache(query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
    assert keys.is_contiguous() and values.is_contiguous()
    rows, heads, dim = query.shape
    result = torch.empty(query.shape, device=query.device, dtype=query.dtype)
    sizes = heads // keys.shape[1], dim, triton.next_power_of_2(dim), KEY_BLOCK
    cache_attention_kernel[(heads, rows)](
        query.contiguous(), keys, values, lengths.contiguous(), result, keys.shape[2], dim**-0.5, *sizes
    )
    return result


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    """Makes tensors contiguous. The kernels assume unit strides, which a broadcast gradient lacks."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
