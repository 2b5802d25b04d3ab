"""The output projection fused with its softmax, so that only one chunk of logits exists at a time.

Logits are in fp32 whatever the model's precision: near 16, bf16 would round them in steps of 0.125.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.compat.cpu_matmul import prefers_onednn, project
from megarl.compat.weight_gradient import add_weight_gradient
from megarl.kernels import ops_for
from megarl.kernels.support import WORKING_BYTES, SupportLogits
from megarl.kernels.types import RaggedTensor, Softmax

# Large enough that the matrix products run at full speed on that kind of device.
CHUNK_BYTES = {"cpu": 96 << 20, "cuda": 1 << 30}
_CPU_TILE = 2048

ChunkLoss = Callable[[slice, Tensor, Tensor], Tensor]
"""Maps a range of tokens, their logprobs and their entropies to their share of the loss, a scalar."""


@dataclass(frozen=True)
class _AllLogits:
    """The counterpart of `SupportLogits` for the whole vocabulary."""

    logits: Tensor  # [tokens, width]
    labels: Tensor  # [tokens] relative to this shard's first row
    valid: int  # columns that are not padding
    scale: float  # 1 / temperature
    cap: float | None

    def statistics(self) -> Tensor:
        return ops_for(self.logits).softmax_statistics(
            self.logits, self.labels, self.valid, self.scale, self.cap
        )

    def gradient_(self, softmax: Softmax, d_logprobs: Tensor, d_entropy: Tensor | None, out: Tensor) -> None:
        ops_for(self.logits).softmax_gradient_(
            self.logits, self.labels, self.valid, self.scale, softmax, d_logprobs, d_entropy, out, self.cap
        )


@dataclass(frozen=True)
class OutputHead:
    """This TP rank's shard of the output layer. Every rank of `group` passes the same tokens.

    Given a sampling `support`, each token's distribution is normalised over those ids alone. They must be
    distinct, and include the token's label.
    """

    weight: Tensor  # [padded vocabulary / tp, hidden]
    vocab_size: int  # rows from here on are padding
    temperature: float = 1.0
    group: dist.ProcessGroup | None = None
    chunk_bytes: int | None = None
    cap: float | None = None  # soft-caps the logits, before the temperature

    @torch.no_grad()
    def scores(self, hidden: Tensor, labels: Tensor, support: RaggedTensor | None = None) -> Tensor:
        """[2, tokens] The logprobs and entropies, from `hidden` [tokens, hidden] and `labels` [tokens]."""
        result = torch.empty(2, len(labels), device=hidden.device, dtype=torch.float32)
        for tokens, _, _, softmax in self._chunks(hidden, labels, support):
            result[0, tokens], result[1, tokens] = softmax.logprobs, softmax.entropy
        return result

    @torch.no_grad()
    def backpropagate(
        self,
        hidden: Tensor,
        labels: Tensor,
        loss: ChunkLoss,
        d_weight: Tensor | None,
        support: RaggedTensor | None = None,
    ) -> Tensor:
        """Differentiates `loss` chunk by chunk while the logits exist, so that none is projected twice.

        Adds the weight's gradient to the fp32 `d_weight`, if given. Returns this shard's term of the gradient
        of `hidden`, which the caller sums over `group`.
        """
        d_hidden = torch.empty_like(hidden)
        d_buffer = None  # for the logits' gradient, if its dtype keeps it from overwriting them
        for tokens, logits, shard, softmax in self._chunks(hidden, labels, support):
            with torch.enable_grad():
                inputs = [scores.detach().requires_grad_() for scores in (softmax.logprobs, softmax.entropy)]
                d_logprobs, d_entropy = torch.autograd.grad(loss(tokens, *inputs), inputs, allow_unused=True)
            if d_logprobs is None:
                d_logprobs = torch.zeros_like(softmax.logprobs)
            d_logits = logits
            if hidden.dtype != logits.dtype:
                d_buffer = torch.empty_like(logits, dtype=hidden.dtype) if d_buffer is None else d_buffer
                d_logits = d_buffer[: len(logits)]
            shard.gradient_(softmax, d_logprobs, d_entropy, d_logits)
            torch.mm(d_logits, self.weight, out=d_hidden[tokens])
            if d_weight is not None:
                add_weight_gradient(hidden[tokens], d_logits, d_weight)
        return d_hidden

    def _chunks(
        self, hidden: Tensor, labels: Tensor, support: RaggedTensor | None
    ) -> Iterator[tuple[slice, Tensor, _AllLogits | SupportLogits, Softmax]]:
        """Yields each chunk's token range, its logits, the logits in its softmax, and that softmax."""
        first_row = len(self.weight) * (self.group.rank() if self.group else 0)
        valid = min(max(self.vocab_size - first_row, 0), len(self.weight))
        budget = self.chunk_bytes or CHUNK_BYTES[hidden.device.type]
        support_bytes = support.longest * WORKING_BYTES if support else 0
        token_bytes = len(self.weight) * torch.float32.itemsize + support_bytes
        size, scale = max(1, budget // token_bytes), 1 / self.temperature
        buffer = hidden.new_empty(min(size, len(hidden)), len(self.weight), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            tokens = slice(start, min(start + size, len(hidden)))
            logits = self._project(hidden[tokens], buffer[: tokens.stop - start])
            shard_labels = labels[tokens] - first_row
            shard = (
                SupportLogits(logits, shard_labels, support[tokens], first_row, scale, self.cap)
                if support
                else _AllLogits(logits, shard_labels, valid, scale, self.cap)
            )
            yield tokens, logits, shard, merge_shards(self._gather(shard.statistics()))

    def _project(self, hidden: Tensor, out: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32 and not prefers_onednn(self.weight):
            return torch.mm(hidden, self.weight.T, out=out)
        if self.weight.is_cuda:
            return torch.mm(hidden, self.weight.T, out_dtype=torch.float32, out=out)
        # oneDNN has no `out=`, and a CPU has no bf16 matmul into fp32. Tiles keep the copies small.
        hidden = hidden.float()
        for weight, part in zip(self.weight.split(_CPU_TILE), out.split(_CPU_TILE, 1), strict=True):
            part.copy_(project(hidden, weight.float()))
        return out

    def _gather(self, shard: Tensor) -> Tensor:
        if self.group is None or self.group.size() == 1:
            return shard[None]
        shards = shard.new_empty(self.group.size(), *shard.shape)
        dist.all_gather(list(shards), shard, group=self.group)
        return shards


def merge_shards(statistics: Tensor) -> Softmax:
    """Combines the `softmax_statistics` of all shards, [shards, 4, tokens]."""
    peaks, masses, moments, picked = statistics.unbind(1)
    peak = peaks.amax(0)
    shifts = peaks - peak
    decays = shifts.exp()
    mass = (decays * masses).sum(0)
    moment = (decays * (moments + shifts * masses)).sum(0)
    log_mass = mass.log()
    return Softmax(peak, log_mass, picked.sum(0) - peak - log_mass, log_mass - moment / mass)
