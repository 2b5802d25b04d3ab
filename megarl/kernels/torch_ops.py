"""The torch references of the Triton kernels. Their docstrings define what both versions compute."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.kernels.types import NO_LOGIT, ClippedTerms, Clipping, KLTerms, Softmax

# A block of rows this large stays in the CPU cache across the passes that these unfused ops need.
_BLOCK_ELEMENTS = 1 << 18


def _blocks(logits: Tensor) -> Iterator[slice]:
    rows = max(1, _BLOCK_ELEMENTS // logits.shape[1])
    return (slice(start, start + rows) for start in range(0, len(logits), rows))


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Soft-capped logits, `cap * tanh(logits / cap)`. Without a cap, they are `logits` themselves."""
    return logits if cap is None else (logits / cap).tanh_().mul_(cap)


def cap_slope(capped_logits: Tensor, cap: float) -> Tensor:
    """The derivative of `capped`, from its result."""
    return 1 - (capped_logits / cap).square_()


def softmax_statistics(
    logits: Tensor, labels: Tensor, valid: int, scale: float, cap: float | None = None
) -> Tensor:
    """Summarises a vocabulary shard, `logits` [tokens, width], whose first `valid` columns are real.

    With `z = scale * capped(logits)` and `d = z - max z`, returns [4, tokens]: `max z`, `sum exp(d)`,
    `sum d exp(d)` and the label's `z`. Labels count from this shard; one outside it gives 0.
    """
    result = torch.zeros(4, len(logits), device=logits.device, dtype=torch.float32)
    peak, mass, moment, picked = result
    if valid == 0:
        peak.fill_(NO_LOGIT)
        return result
    for block in _blocks(logits):
        real = capped(logits[block, :valid].float(), cap)
        top = real.amax(1, keepdim=True)
        scaled = real - top if scale == 1 else (real - top).mul_(scale)
        peak[block] = top[:, 0] * scale
        weights = scaled.exp()
        mass[block] = weights.sum(1)
        moment[block] = weights.mul_(scaled).sum(1)
    clamped = labels.clamp(0, valid - 1)
    of_labels = capped(logits.gather(1, clamped[:, None])[:, 0].float(), cap)
    picked.copy_(torch.where(clamped == labels, of_labels * scale, 0))
    return result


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
    """Overwrites `logits`, or `out`, with their gradient, given those of the logprobs and the entropy.

    That is `scale * (d_logprob * (onehot - p) - d_entropy * p * (log p + entropy))`, times the cap's slope,
    and 0 in padding. Either way, `logits` may be overwritten.
    """
    out = logits if out is None else out
    out[:, valid:] = 0
    if valid == 0:
        return
    clamped = labels.clamp(0, valid - 1)
    d_scaled = scale * d_logprobs[:, None]
    on_label = torch.where((clamped == labels)[:, None], d_scaled, 0)
    for block in _blocks(logits):
        log_p = capped(logits[block, :valid].float(), cap)  # perhaps a view, which is worked on in place
        slope = None if cap is None else cap_slope(log_p, cap)
        if scale != 1:
            log_p.mul_(scale)
        log_p.sub_(softmax.peak[block, None]).sub_(softmax.log_mass[block, None])
        p_factor = -d_scaled[block]
        if d_entropy is not None:
            p_factor = p_factor - scale * d_entropy[block, None] * (log_p + softmax.entropy[block, None])
        gradient = log_p.exp_().mul_(p_factor).scatter_add_(1, clamped[block, None], on_label[block])
        out[block, :valid] = gradient if slope is None else gradient.mul_(slope)


def clipped_terms(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clipping: Clipping
) -> ClippedTerms:
    """`-clip(r) A` and its derivative, with `r = exp(logprob - old)`."""
    ratio = (logprobs - old_logprobs).exp()
    if_positive, if_negative = ratio.clamp(max=clipping.high), ratio.clamp(clipping.low, clipping.dual)
    clamped = torch.where(advantages >= 0, if_positive, if_negative)
    loss, clipped = -advantages * clamped, clamped != ratio
    return ClippedTerms(loss, torch.where(clipped, 0, loss), (clipped & (advantages != 0)).float())


def kl_terms(logprobs: Tensor, reference_logprobs: Tensor, order: int) -> KLTerms:
    """With `d = reference - logprob`: `-d`, `d^2 / 2` or `exp(d) - 1 - d` for order 1, 2 or 3."""
    gap = reference_logprobs - logprobs
    if order == 1:
        return KLTerms(-gap, torch.ones_like(gap))
    if order == 2:
        return KLTerms(gap.square() / 2, -gap)
    return KLTerms(gap.expm1() - gap, -gap.expm1())


def gae(rewards: Tensor, values: Tensor | None, offsets: Tensor, gamma: float, lam: float) -> Tensor:
    """`A[t] = r[t] + gamma V[t + 1] - V[t] + gamma lam A[t + 1]` within each `offsets[e]:offsets[e + 1]`.

    `V` is 0 beyond an episode's end, and everywhere without `values`. It is a parallel scan: each
    pass doubles the number of later terms in each sum.
    """
    result = rewards.double()
    carries = torch.ones_like(result).index_fill_(0, offsets[1:] - 1, 0)
    if values is not None:
        result = result + gamma * carries * values.roll(-1) - values
    carries *= gamma * lam
    for power in range(len(result).bit_length()):
        result = result + carries * result.roll(-(1 << power))
        carries = carries * carries.roll(-(1 << power))
    return result.float()


def group_advantages(returns: Tensor, offsets: Tensor, eps: float | None) -> Tensor:
    """Centres `returns` [episodes] in each group, and divides by `std + eps` unless `eps` is None.

    Group `g` is `offsets[g]:offsets[g + 1]`; `std` has n - 1. Returns are first taken relative to
    the group's first one, which makes the advantages of equal returns exactly 0.
    """
    sizes = offsets.diff()
    group = torch.repeat_interleave(sizes, output_size=len(returns))

    def total(values: Tensor) -> Tensor:
        return values.new_zeros(len(sizes)).index_add_(0, group, values)

    relative = returns - returns[offsets[group]]
    centred = relative - (total(relative) / sizes)[group]
    if eps is None:
        return centred
    return centred / ((total(centred.square()) / (sizes - 1).clamp(min=1)).sqrt() + eps)[group]


def rotate(states: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    """RoPE: rotates each pair `(x[i], x[i + head_dim / 2])` of `states` [tokens, heads, head_dim], in fp32.

    `cos` and `sin` are [tokens, 1, head_dim / 2]. A `direction` of -1 gives the inverse rotation.
    """
    halves = states.unflatten(-1, (2, -1))
    result = halves * cos[:, :, None]
    result[:, :, 0].addcmul_(halves[:, :, 1], sin, value=-direction)
    result[:, :, 1].addcmul_(halves[:, :, 0], sin, value=direction)
    return result.flatten(-2).to(states.dtype)


def attend_to_cache(query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
    """Each row of `query` [rows, heads, head_dim] attends to its first `lengths` [rows] keys and values.

    `keys` and `values` are [rows, kv heads, room, head_dim], and must be finite.
    """
    visible = torch.arange(keys.shape[2], device=keys.device) < lengths[:, None, None, None]
    grouped = query.unflatten(1, (keys.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, keys, values, visible).flatten(1, 2)
