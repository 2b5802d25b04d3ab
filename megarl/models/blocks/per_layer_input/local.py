"""Per-layer embeddings in the local engine."""

from torch import Tensor

from megarl.models.blocks.local_base import ForwardPass, LocalBlock


class LocalPerLayerInput(LocalBlock):
    """Calls transformers' own modules."""

    def _output(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        assert shared.per_layer_inputs is not None
        layer = self._layer
        gated = layer.act_fn(layer.per_layer_input_gate(hidden)) * shared.per_layer_inputs[:, self._number]
        return self._normalise_rows(layer.per_layer_projection(gated), self._norm, self._eps)
