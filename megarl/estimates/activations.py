"""Estimates a training pass's activation memory, by counting the tensors that its operations save.

`tools/benchmarks/memory.py` compares the count with measured peaks.
"""

from dataclasses import dataclass

from megarl.distributed.layout import Layout
from megarl.kernels.head import CHUNK_BYTES
from megarl.models.architecture import Architecture
from megarl.models.blocks.base import PassSize
from megarl.models.placement import padded_vocab, stage_layers

# On a CPU the trainer keeps freed memory, and glibc's heap then has holes. Fitted by that benchmark.
_HEAP_PER_BYTE = 1.7


@dataclass(frozen=True)
class TrainingPass:
    """The shapes and settings that determine the activation memory of a forward and backward pass."""

    model: Architecture
    layout: Layout
    tokens: int  # in a micro-batch, on all CP ranks
    width: int  # bytes per element
    recompute: bool | str  # as `train.recompute`
    on_cuda: bool
    key_copies: float = 1  # on a CPU, each branch of a prefix tree keeps its whole path's keys and values

    def peak_bytes(self, pp_rank: int) -> float:
        """The peak, which is at the start of the backward pass, or at its end with the embedding's grad."""
        model, layout, size = self.model, self.layout, self._size
        chunks = stage_layers(model, layout)[pp_rank :: layout.pp]
        layers = [model.layers[number] for chunk in chunks for number in chunk]
        output_norm = size.norm_copies * size.stream_tokens * model.hidden
        saved = [
            sum(block.kept_activations(size) + layer.output_norms * output_norm for block in layer.blocks)
            for layer in layers
        ]
        # `recomputed` is what each layer drops, and holds again during its own backward pass.
        if self.recompute == "selective":
            normed = size.normed_input(model.hidden)
            recomputed = [layer.mlp.kept_activations(size) - normed if layer.mlp else 0 for layer in layers]
            micro_batch = sum(saved) - sum(recomputed)
        elif self.recompute:
            recomputed, micro_batch = saved, len(layers) * size.stream_tokens * model.hidden
        else:
            recomputed, micro_batch = [0], sum(saved)
        waiting = micro_batch * (self._in_flight(pp_rank) - 1)
        working = max(block.working_activations(size) for layer in layers for block in layer.blocks)
        working += max(recomputed)
        if pp_rank == layout.pp - 1:
            working = max(working, self._head())
        per_layer = model.per_layer_input
        widest = max(model.hidden, per_layer.layers * per_layer.width if per_layer else 0)
        embedding = self._vocab * widest if pp_rank == 0 else 0
        heap_factor = 1 if self.on_cuda else _HEAP_PER_BYTE
        return heap_factor * self.width * (waiting + max(micro_batch + working, embedding))

    # The methods below count elements, not bytes.

    @property
    def _size(self) -> PassSize:
        norm_copies = 1 if self.on_cuda or self.width == 4 else 4  # on a CPU in bf16, two fp32 tensors
        is_fused = self.on_cuda and self.width == 2
        tokens = self.tokens / self.layout.cp
        return PassSize(self.layout, tokens, self.width, is_fused, self.key_copies, norm_copies)

    @property
    def _vocab(self) -> int:
        return padded_vocab(self.model.vocab, self.layout.tp) // self.layout.tp

    def _in_flight(self, pp_rank: int) -> float:
        """Micro-batches whose activations a rank holds at once in Megatron's schedules."""
        pp, vpp = self.layout.pp, self.layout.vpp
        return pp - pp_rank if vpp == 1 else (2 * (pp - pp_rank - 1) + (vpp - 1) * pp + 1) / vpp

    def _head(self) -> float:
        """A chunk of fp32 logits, their gradient if that is narrower, and four copies of the input."""
        logits = min(CHUNK_BYTES["cuda" if self.on_cuda else "cpu"] / 4, self._size.tokens * self._vocab)
        return logits * (1 if self.width == 4 else 3) + 4 * self._size.tokens * self.model.hidden
