"""Logprobs at further ids than the label, and their gradient, in plain torch ops that run on every device."""

import torch
from torch import Tensor

from megarl.kernels.torch_ops import cap_slope, capped
from megarl.kernels.types import NO_LOGPROB, RaggedTensor, Softmax

LISTED_BYTES = 96
"""The approximate peak memory of `ListedLogits`, for each id."""


class ListedLogits:
    """A vocabulary shard's logits at the ids [tokens, n] that a loss has asked for. The first is the label.

    An id may repeat. One that is negative, or outside the sampling support, has the logprob `NO_LOGPROB`.
    """

    def __init__(
        self,
        logits: Tensor,
        ids: Tensor,
        rows: range,
        vocab: int,
        support: RaggedTensor | None,
        scale: float,
        cap: float | None,
    ) -> None:
        """`rows` are the ids that are in this shard. `logits` may be overwritten afterwards."""
        self._is_possible = (ids >= 0) & (ids < vocab) & _in_support(ids, support)
        self._is_here = self._is_possible & (ids >= rows.start) & (ids < rows.stop)
        self._columns = (ids - rows.start).where(self._is_here, 0)
        gathered = capped(logits.gather(1, self._columns), cap)
        self._scaled, self._slope = (
            gathered * scale,
            scale if cap is None else scale * cap_slope(gathered, cap),
        )
        # The others stand at the shard's first column, whose own gradient they must then repeat.
        self._has_mass = _in_support(self._columns + rows.start, support) & bool(rows)

    def statistics(self) -> Tensor:
        """[n, tokens] This shard's term of the scaled logits, to be summed over the shards."""
        return self._scaled.where(self._is_here, 0).T

    def logprobs(self, summed: Tensor, softmax: Softmax) -> Tensor:
        """[tokens, n - 1] The logprobs of all but the label, from the summed `statistics`."""
        logprobs = summed.T - softmax.peak[:, None] - softmax.log_mass[:, None]
        return logprobs.where(self._is_possible, NO_LOGPROB)[:, 1:]

    def slopes(self, d_logprobs: Tensor, d_listed: Tensor) -> Tensor:
        """[tokens, n] The gradient of all n logprobs."""
        return torch.cat([d_logprobs[:, None], d_listed], 1).where(self._is_possible, 0)

    def correct_(self, softmax: Softmax, slopes: Tensor, d_entropy: Tensor | None, out: Tensor) -> None:
        """Corrects the listed columns of `out`, which holds the gradient as if all slopes were the label's.

        They are computed anew in fp32, as their terms nearly cancel and `out` may be in bf16.
        """
        first = torch.searchsorted(self._columns.sort().values, self._columns)  # equal for equal columns
        own = torch.zeros_like(slopes).scatter_add_(1, first, slopes.where(self._is_here, 0)).gather(1, first)
        log_p = self._scaled - softmax.peak[:, None] - softmax.log_mass[:, None]
        factor = slopes.sum(1, keepdim=True)
        if d_entropy is not None:
            factor = factor + d_entropy[:, None] * (log_p + softmax.entropy[:, None])
        through_sum = (log_p.exp() * factor).where(self._has_mass, 0)
        out.scatter_(1, self._columns, ((own - through_sum) * self._slope).to(out.dtype))


def _in_support(ids: Tensor, support: RaggedTensor | None) -> Tensor:
    return support.contains(ids) | support.is_empty if support else torch.ones_like(ids, dtype=torch.bool)
