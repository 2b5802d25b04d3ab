"""The output projection fused with its softmax, so that only one chunk of logits exists at a time.

Logits are in fp32 whatever the model's precision: near 16, bf16 would round them in steps of 0.125.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megarl.compat.cpu_matmul import prefers_onednn, project
from megarl.compat.weight_gradient import add_weight_gradient
from megarl.kernels import ops_for
from megarl.kernels.listed import LISTED_BYTES, ListedLogits
from megarl.kernels.support import WORKING_BYTES, SupportLogits
from megarl.kernels.torch_ops import capped
from megarl.kernels.types import NO_ID, NO_LOGIT, NO_LOGPROB, RaggedTensor, Softmax

# Large enough that the matrix products run at full speed on that kind of device.
CHUNK_BYTES = {"cpu": 96 << 20, "cuda": 1 << 30}
_CPU_TILE = 2048

ChunkLoss = Callable[..., Tensor]
"""Maps a range of tokens, their logprobs and their entropies to their share of the loss, a scalar.

If the head is given `ids`, their logprobs [tokens, n] are a further argument.
"""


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

    def top(self, count: int) -> tuple[Tensor, Tensor]:
        best, columns = self.logits[:, : self.valid].topk(min(count, self.valid))
        return capped(best, self.cap) * self.scale, columns

    def gradient_(self, softmax: Softmax, d_logprobs: Tensor, d_entropy: Tensor | None, out: Tensor) -> None:
        ops_for(self.logits).softmax_gradient_(
            self.logits, self.labels, self.valid, self.scale, softmax, d_logprobs, d_entropy, out, self.cap
        )


@dataclass(frozen=True)
class _MixedLogits:
    """For tokens of which only some have a sampling support, as when only some turns had a grammar."""

    whole: _AllLogits
    supported: SupportLogits
    is_whole: Tensor  # [tokens, 1]

    def statistics(self) -> Tensor:
        return self.whole.statistics().where(self.is_whole.T, self.supported.statistics())

    def top(self, count: int) -> tuple[Tensor, Tensor]:
        def padded(best: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
            padding = 0, count - best.shape[1]
            return F.pad(best, padding, value=NO_LOGIT), F.pad(columns, padding)

        (best, columns), others = padded(*self.whole.top(count)), padded(*self.supported.top(count))
        return best.where(self.is_whole, others[0]), columns.where(self.is_whole, others[1])

    def gradient_(self, softmax: Softmax, d_logprobs: Tensor, d_entropy: Tensor | None, out: Tensor) -> None:
        self.whole.gradient_(softmax, d_logprobs, d_entropy, out)
        self.supported.add_gradient_(softmax, d_logprobs, d_entropy, out.masked_fill_(~self.is_whole, 0))


@dataclass(frozen=True)
class _Chunk:
    tokens: slice
    logits: Tensor
    shard: _AllLogits | SupportLogits | _MixedLogits  # the logits that are in the softmax
    softmax: Softmax
    listed: ListedLogits | None
    scores: tuple[Tensor, ...]  # the arguments of a `ChunkLoss`


@dataclass(frozen=True)
class OutputHead:
    """This TP rank's shard of the output layer. Every rank of `group` passes the same tokens.

    Given a sampling `support`, each token's distribution is normalised over those ids alone. They must be
    distinct, and include the token's label. A token with an empty support has the whole vocabulary.
    """

    weight: Tensor  # [padded vocabulary / tp, hidden]
    vocab_size: int  # rows from here on are padding
    temperature: float = 1.0
    group: dist.ProcessGroup | None = None
    chunk_bytes: int | None = None
    cap: float | None = None  # soft-caps the logits, before the temperature

    @torch.no_grad()
    def scores(
        self, hidden: Tensor, labels: Tensor, support: RaggedTensor | None = None, ids: Tensor | None = None
    ) -> Tensor:
        """[2 + n, tokens] The logprobs of `labels`, the entropies, and the logprobs of `ids` [tokens, n]."""
        rows = 2 if ids is None else 2 + ids.shape[1]
        result = torch.empty(rows, len(labels), device=hidden.device, dtype=torch.float32)
        for chunk in self._chunks(hidden, labels, support, ids):
            result[:, chunk.tokens] = torch.column_stack(chunk.scores).T
        return result

    @torch.no_grad()
    def likeliest(
        self, hidden: Tensor, labels: Tensor, support: RaggedTensor | None, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The labels' logprobs [tokens], and the likeliest ids and their logprobs, each [tokens, count]."""
        found = hidden.new_empty(len(labels), 1 + 2 * count, dtype=torch.float32)  # ids are exact in fp32
        for chunk in self._chunks(hidden, labels, support, None):
            (best, columns), softmax = chunk.shard.top(count), chunk.softmax
            padding = 0, count - best.shape[1]
            own = F.pad(best, padding, value=NO_LOGIT), F.pad(columns + self._rows.start, padding).float()
            scaled, ids = self._gather(torch.stack(own)).permute(1, 2, 0, 3).flatten(2)
            best, places = scaled.topk(count)
            logprobs, is_real = best - (softmax.peak + softmax.log_mass)[:, None], best > NO_LOGIT
            top = ids.gather(1, places).where(is_real, NO_ID), logprobs.where(is_real, NO_LOGPROB)
            found[chunk.tokens] = torch.column_stack([softmax.logprobs, *top])
        return found[:, 0], found[:, 1 : 1 + count].long(), found[:, 1 + count :]

    @torch.no_grad()
    def backpropagate(
        self,
        hidden: Tensor,
        labels: Tensor,
        loss: ChunkLoss,
        d_weight: Tensor | None,
        support: RaggedTensor | None = None,
        ids: Tensor | None = None,
    ) -> Tensor:
        """Differentiates `loss` chunk by chunk while the logits exist, so that none is projected twice.

        Adds the weight's gradient to the fp32 `d_weight`, if given. Returns this shard's term of the gradient
        of `hidden`, which the caller sums over `group`.
        """
        d_hidden = torch.empty_like(hidden)
        d_buffer = None  # for the logits' gradient, if its dtype keeps it from overwriting them
        for chunk in self._chunks(hidden, labels, support, ids):
            tokens, d_logits, softmax = chunk.tokens, chunk.logits, chunk.softmax
            with torch.enable_grad():
                inputs = [scores.detach().requires_grad_() for scores in chunk.scores]
                d_logprobs, d_entropy, *d_listed = torch.autograd.grad(
                    loss(tokens, *inputs), inputs, allow_unused=True
                )
            if d_logprobs is None:
                d_logprobs = torch.zeros_like(softmax.logprobs)
            if hidden.dtype != d_logits.dtype:
                d_buffer = torch.empty_like(d_logits, dtype=hidden.dtype) if d_buffer is None else d_buffer
                d_logits = d_buffer[: len(d_logits)]
            if chunk.listed and d_listed[0] is not None:
                slopes = chunk.listed.slopes(d_logprobs, d_listed[0])
                chunk.shard.gradient_(softmax, slopes.sum(1), d_entropy, d_logits)
                chunk.listed.correct_(softmax, slopes, d_entropy, d_logits)
            else:
                chunk.shard.gradient_(softmax, d_logprobs, d_entropy, d_logits)
            torch.mm(d_logits, self.weight, out=d_hidden[tokens])
            if d_weight is not None:
                add_weight_gradient(hidden[tokens], d_logits, d_weight)
        return d_hidden

    @property
    def _rows(self) -> range:
        """The ids in this shard, without padding."""
        first = len(self.weight) * (self.group.rank() if self.group else 0)
        return range(first, min(first + len(self.weight), self.vocab_size))

    def _chunks(
        self, hidden: Tensor, labels: Tensor, support: RaggedTensor | None, ids: Tensor | None
    ) -> Iterator[_Chunk]:
        rows, budget = self._rows, self.chunk_bytes or CHUNK_BYTES[hidden.device.type]
        token_bytes = len(self.weight) * torch.float32.itemsize
        token_bytes += (support.longest * WORKING_BYTES if support else 0) + (
            0 if ids is None else ids.shape[1] * LISTED_BYTES
        )
        size, scale = max(1, budget // token_bytes), 1 / self.temperature
        buffer = hidden.new_empty(min(size, len(hidden)), len(self.weight), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            tokens = slice(start, min(start + size, len(hidden)))
            logits = self._project(hidden[tokens], buffer[: tokens.stop - start])
            shard_labels, allowed = labels[tokens] - rows.start, support[tokens] if support else None
            shard = self._shard(logits, shard_labels, allowed)
            statistics, listed = shard.statistics(), None
            if ids is not None:
                asked = torch.column_stack([labels[tokens], ids[tokens].long()])
                listed = ListedLogits(logits, asked, rows, self.vocab_size, allowed, scale, self.cap)
                statistics = torch.cat([statistics, listed.statistics()])
            gathered = self._gather(statistics)
            softmax = merge_shards(gathered[:, :4])
            at_ids = [listed.logprobs(gathered[:, 4:].sum(0), softmax)] if listed else []
            yield _Chunk(tokens, logits, shard, softmax, listed, (softmax.logprobs, softmax.entropy, *at_ids))

    def _shard(
        self, logits: Tensor, labels: Tensor, support: RaggedTensor | None
    ) -> _AllLogits | SupportLogits | _MixedLogits:
        rows, scale = self._rows, 1 / self.temperature
        whole = _AllLogits(logits, labels, len(rows), scale, self.cap)
        if not support:
            return whole
        supported = SupportLogits(logits, labels, support, rows.start, scale, self.cap)
        return _MixedLogits(whole, supported, support.is_empty) if support.has_empty else supported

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
