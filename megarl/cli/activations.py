"""What a training pass holds beside the weights, counted from the tensors that its operations keep.

`tools/benchmarks/memory.py` compares the count with measured peaks.
"""

from dataclasses import dataclass

from megarl.distributed import Layout
from megarl.kernels.head import CHUNK_BYTES
from megarl.models.architecture import Architecture
from megarl.models.placement import padded_vocab, stage_layers


@dataclass(frozen=True)
class Pass:
    model: Architecture
    layout: Layout
    tokens: int  # in a micro-batch, on all CP ranks
    width: int  # bytes in a number
    recompute: bool
    on_cuda: bool
    key_copies: float = 1  # on a CPU, each branch of a forest keeps the keys and values of its whole path

    def peak_bytes(self, pp_rank: int) -> float:
        """Either at the start of the backward pass, or at its end, when the embedding gets its gradient."""
        model, layout = self.model, self.layout
        chunks = stage_layers(model, layout)[pp_rank :: layout.pp]
        layers = [layer for chunk in chunks for layer in chunk]
        sizes = [self._attention() + self._feed_forward(layer) for layer in layers]
        micro_batch = len(layers) * self._stream if self.recompute else sum(sizes)
        waiting = micro_batch * (self._in_flight(pp_rank) - 1)
        working = max(map(self._backward, layers))
        if self.recompute:
            working += max(sizes)
        if pp_rank == layout.pp - 1:
            working = max(working, self._head())
        embedding = self._vocab * model.hidden * (pp_rank == 0)
        return self.width * (waiting + max(micro_batch + working, embedding))

    # The rest count numbers, not bytes.

    @property
    def _own_tokens(self) -> float:
        return self.tokens / self.layout.cp

    @property
    def _stream(self) -> float:
        """The hidden states between layers."""
        return self._own_tokens * self.model.hidden / (self.layout.tp if self.layout.sequence else 1)

    @property
    def _vocab(self) -> int:
        return padded_vocab(self.model.vocab, self.layout.tp) // self.layout.tp

    @property
    def _norm_copies(self) -> int:
        """Beside its output, a norm keeps its input; on a CPU in bf16, two fp32 tensors instead."""
        return 1 if self.on_cuda or self.width == 4 else 4

    def _in_flight(self, pp_rank: int) -> float:
        """Micro-batches whose activations a rank holds at once in Megatron's schedules."""
        pp, vpp = self.layout.pp, self.layout.vpp
        return pp - pp_rank if vpp == 1 else (2 * (pp - pp_rank - 1) + (vpp - 1) * pp + 1) / vpp

    def _attention(self) -> float:
        heads, kv_heads, head_dim = self.model.attention_shape(self.layout.tp)
        queries, keys = self._own_tokens * heads * head_dim, self._own_tokens * kv_heads * head_dim
        # The queries, the output before and after it is put in order, and all CP ranks' keys and values.
        kept = 3 * queries + 2 * keys * self.layout.cp * self.key_copies
        if self.model.family.qk_norm:  # the keys' norm holds on to the whole fused projection
            kept += self._norm_copies * (queries + keys) + queries + keys
        return (1 + self._norm_copies) * self._stream + kept

    def _feed_forward(self, layer: int) -> float:
        """Gate, up and their product; for experts also each token's copies. Routing is taken to be even."""
        model, norm = self.model, (1 + self._norm_copies) * self._stream
        if layer not in model.expert_layers:
            return norm + self._own_tokens * 3 * model.ffn / self.layout.tp
        return norm + self._expert_rows * (model.hidden * self.layout.etp + 3 * model.expert_ffn)

    @property
    def _expert_rows(self) -> float:
        return self._stream / self.model.hidden * self.model.active_experts

    def _backward(self, layer: int) -> float:
        """The gradients of a layer's widest tensors."""
        model, layout = self.model, self.layout
        if layer not in model.expert_layers:
            return self._own_tokens * 3 * model.ffn / layout.tp
        stacked = model.experts / layout.ep * 2 * model.expert_ffn / layout.etp * model.hidden
        return stacked + self._expert_rows * (2 * model.hidden * layout.etp + 3 * model.expert_ffn)

    def _head(self) -> float:
        """A chunk of fp32 logits, their gradient if that is narrower, and four copies of its input."""
        logits = min(CHUNK_BYTES["cuda" if self.on_cuda else "cpu"] / 4, self._own_tokens * self._vocab)
        return logits * (1 if self.width == 4 else 3) + 4 * self._own_tokens * self.model.hidden
