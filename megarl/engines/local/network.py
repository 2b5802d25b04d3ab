"""The local engine's forward pass, over the parameters of transformers' model."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from megarl.batching.images import PackedImages
from megarl.kernels.cpu import LANES, load_cpu_kernels
from megarl.kernels.products import Product
from megarl.kernels.torch_ops import capped
from megarl.models.adapter import A, Adapter, B
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.local_base import Attend, ForwardPass, LocalBlock
from megarl.models.entries import Split
from megarl.models.features import PlacedFeatures
from megarl.models.pretrained import Pretrained
from megarl.models.table import constants
from megarl.models.vision import Encoder

# Packing the weights pays for itself in about ten passes, so we pack only once generation has lasted so long.
_PASSES_BEFORE_PACKING = 10
# A narrower model decodes so fast that a run would hardly win back the time to compile the CPU kernels.
_HIDDEN_FOR_KERNELS = 256
_GROUPED_ROW_BYTES = 16


def unmerged_tensors(adapter: Adapter) -> set[str]:
    """The tensors whose adapter the local engine applies itself: all split ones outside the experts."""
    return {
        tensor
        for tensor, entry in adapter.entries.items()
        if entry.split is not Split.NONE and "experts" not in entry.megatron
    }


def _can_be_grouped(experts: Experts, dtype: torch.dtype) -> bool:
    """torch's grouped matrix product, which transformers uses by default, needs aligned rows."""
    sizes = (experts.inputs, experts.width)
    return all(size * dtype.itemsize % _GROUPED_ROW_BYTES == 0 for size in sizes)


class Network:
    """The local engine's model. Its weights come from the trainer, so none are loaded or initialised."""

    def __init__(
        self, source: Pretrained, dtype: torch.dtype, device: torch.device, trainer_dtype: torch.dtype | None
    ) -> None:
        """A frozen vision tower runs in the `trainer_dtype`, so that its features serve the trainer too."""
        experts = source.architecture.experts
        options = (
            {"experts_implementation": "eager"} if experts and not _can_be_grouped(experts, dtype) else {}
        )
        with no_init_weights(), device:
            self.model: Any = AutoModelForCausalLM.from_config(
                copy.deepcopy(source.config), dtype=dtype, **options
            )
        self.model.tie_weights()
        if source.architecture.scores:
            del self.model.lm_head
            self.model.score = torch.nn.Linear(source.architecture.hidden, 1, False, device, dtype)
        self._vision, self._device = source.vision, device
        if source.vision and source.architecture.tower:
            tower = source.vision.build_tower(dtype, device)
            self._encoder = Encoder(lambda: tower, device)
            for name, module in tower.named_children():  # under the checkpoint's names, as a sync needs
                self.model.model.add_module(name, module)
        elif source.vision:
            self._encoder = source.vision.frozen(trainer_dtype or dtype, device)
        self.model.eval().requires_grad_(False)
        for constant in constants(source.architecture):
            self.model.get_buffer(constant.transformers).data = source.constants[constant.name].to(device)
        self._architecture = source.architecture
        hidden, on_cpu_in_fp32 = source.architecture.hidden, device.type == "cpu" and dtype == torch.float32
        is_wide = hidden >= _HIDDEN_FOR_KERNELS and hidden % LANES == 0
        self.kernels = load_cpu_kernels() if on_cpu_in_fp32 and is_wide else None
        for layer, module in zip(source.architecture.layers, self.model.model.layers, strict=True):
            for block in layer.blocks:
                LocalBlock.type_for(block).lay_out(block, module)
        self.factors: dict[str, Tensor] = {}  # the adapter's A and B matrices
        if adapter := source.adapter:
            for tensor in unmerged_tensors(adapter) & adapter.targets:
                linear = self.model.get_submodule(tensor.removesuffix(".weight"))
                for name in (tensor + A, tensor + B):
                    self.factors[name] = linear.weight.new_zeros(adapter.shapes[name])
                linear.update = self.factors[tensor + A], self.factors[tensor + B], adapter.scale
        self.clear_derived()

    def clear_derived(self) -> None:
        """Frees all that was derived from the weights, which may then change."""
        self._passes = 0
        self._derived: tuple[list[LocalBlock], Product] | None = None

    def forget_features(self) -> None:
        """Call this when the weights change."""
        if self._architecture.tower:
            self._encoder.clear()

    def features(self, packed: PackedImages) -> PlacedFeatures:
        """Encodes those images of a prefill that are not in the KV cache."""
        assert self._vision
        spans, levels = [span for span in packed.spans if len(span.tokens)], range(self._vision.levels)
        with self._encoder.encoding() as features_of:
            features = {span.image.name: features_of(span.image) for span in spans}
        return PlacedFeatures.of(self._vision, packed, spans, features, levels, self._device)

    def hidden(
        self, input_ids: Tensor, positions: Tensor, attend: Attend, images: PlacedFeatures | None = None
    ) -> Tensor:
        """The final hidden states [tokens, hidden] for `input_ids` [tokens], at those rope `positions`."""
        positions = images.positions if images and images.positions is not None else positions
        blocks, head = self._derive()
        if head.gains_from_packing(len(input_ids)):
            self._passes += 1
            if self._passes == _PASSES_BEFORE_PACKING:
                for product in (head, *(each for block in blocks for each in block.products.values())):
                    product.pack()
        trunk, shared = self.model.model, ForwardPass(positions, attend)
        hidden = getattr(trunk, self._architecture.embedding_module)(input_ids)
        hidden = images.embed(hidden) if images else hidden
        if self._architecture.per_layer_input:
            looked_up = trunk.get_per_layer_inputs(input_ids, hidden)
            shared.per_layer_inputs = trunk.project_per_layer_inputs(hidden, looked_up)
        for block in blocks:
            block.add_to(hidden, shared)
            if images and block.ends_layer is not None:
                hidden = images.after_layer(block.ends_layer, hidden)
        return getattr(trunk, self._architecture.final_norm_module)(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """Logits in fp32, which are never rounded to the model's precision."""
        (_, head), cap = self._derive(), self._architecture.logit_cap
        if head.weight.dtype == torch.float32:
            return capped(head(hidden.float()), cap)
        return capped(torch.mm(hidden, head.weight.T, out_dtype=torch.float32), cap)

    def _derive(self) -> tuple[list[LocalBlock], Product]:
        """The blocks and the output head, as prepared from the current weights."""
        if self._derived is None:
            model, modules = self._architecture, self.model.model.layers
            weight = (self.model.score if model.scores else self.model.lm_head).weight
            blocks = [
                LocalBlock.type_for(block)(block, modules[number], number, model, self.kernels)
                for number, layer in enumerate(model.layers)
                for block in layer.blocks
            ]
            # Only CUDA multiplies bf16 into fp32.
            self._derived = blocks, Product(weight.float() if weight.is_cpu else weight, None, self.kernels)
        return self._derived
