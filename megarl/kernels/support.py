"""The softmax over each token's sampling support, in plain torch ops that run on every device."""

import torch
from torch import Tensor

from megarl.kernels.torch_ops import cap_slope, capped
from megarl.kernels.types import NO_LOGIT, RaggedTensor, Softmax

WORKING_BYTES = 48
"""The approximate peak memory of `SupportLogits`, for each entry of a [tokens, longest support] tensor."""


class SupportLogits:
    """The logits of a vocabulary shard that lie in the sampling supports of a chunk's tokens.

    Its methods are `softmax_statistics` and `softmax_gradient_` of `torch_ops`, with all other logits at
    minus infinity. Supports are padded to the longest, whose size the host knows, so nothing waits for the
    device.
    """

    def __init__(
        self,
        logits: Tensor,
        labels: Tensor,
        support: RaggedTensor,
        first_row: int,
        scale: float,
        cap: float | None,
    ) -> None:
        """`logits` is [tokens, width], and `labels` count from the shard's `first_row` of the vocabulary."""
        ids, in_support = support.padded()
        ids, width = ids.long() - first_row, logits.shape[1]
        self._in_shard = in_support & (ids >= 0) & (ids < width)
        self._is_label = self._in_shard & (ids == labels[:, None])
        self._columns = ids % width  # ids outside the shard may take any column, as they add 0 to it
        gathered = capped(logits.gather(1, self._columns), cap)
        self._scaled = (gathered * scale).where(self._in_shard, NO_LOGIT)
        self._slope = scale if cap is None else scale * cap_slope(gathered, cap)

    def statistics(self) -> Tensor:
        """[4, tokens] This shard's softmax statistics, for `merge_shards`."""
        peak = self._scaled.amax(1)
        shifted = self._scaled - peak[:, None]
        weights = shifted.exp().where(self._in_shard, 0)
        picked = self._scaled.where(self._is_label, 0).sum(1)
        return torch.stack([peak, weights.sum(1), (weights * shifted).sum(1), picked])

    def top(self, count: int) -> tuple[Tensor, Tensor]:
        """The largest scaled logits and their columns, each [tokens, at most `count`]."""
        best, places = self._scaled.topk(min(count, self._scaled.shape[1]))
        return best, self._columns.gather(1, places)

    def gradient_(self, softmax: Softmax, d_logprobs: Tensor, d_entropy: Tensor | None, out: Tensor) -> None:
        """Overwrites `out` [tokens, width] with the gradient of the logits."""
        self.add_gradient_(softmax, d_logprobs, d_entropy, out.zero_())

    def add_gradient_(
        self, softmax: Softmax, d_logprobs: Tensor, d_entropy: Tensor | None, out: Tensor
    ) -> None:
        log_p = self._scaled - softmax.peak[:, None] - softmax.log_mass[:, None]
        p = log_p.exp()
        gradient = d_logprobs[:, None] * (self._is_label.float() - p)
        if d_entropy is not None:
            gradient -= d_entropy[:, None] * p * (log_p + softmax.entropy[:, None])
        out.scatter_add_(1, self._columns, (gradient * self._slope).to(out.dtype))
