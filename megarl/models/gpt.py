"""Builds this rank's pipeline stages of the Megatron model."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from megarl.batching.attention import attention_for
from megarl.batching.images import PackedImages
from megarl.batching.prefix_trees import PrefixTrees
from megarl.batching.recurrence import Recurrence
from megarl.compat.megatron import supply_missing_extensions
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import DEVICE_TIMEOUT, Mesh
from megarl.kernels import ops_for, torch_ops
from megarl.models.architecture import Architecture
from megarl.models.blocks.experts.dispatchers import dispatcher_type
from megarl.models.blocks.experts.megatron import Router
from megarl.models.blocks.megatron_base import ForcedRoutes, Fusions, MegatronBlock, PackedTrees, RMSNorm
from megarl.models.blocks.per_layer_input.megatron import PerLayerEmbedding, lend_inputs
from megarl.models.features import PlacedFeatures
from megarl.models.fusions import working_fusions
from megarl.models.layers import ValueHead, layer_spec
from megarl.models.placement import padded_vocab, stage_layers

StageImages = Callable[[PackedImages, range], PlacedFeatures]
"""Gives a stage those levels of a micro-batch's image features that lie in the range."""


@dataclass(frozen=True)
class BuildOptions:
    """How to build a Megatron model, apart from its architecture and layout."""

    dtype: torch.dtype
    te: bool  # use Transformer Engine's layers
    recompute: bool | str  # as `train.recompute`
    value_head: bool  # instead of the output layer


class Stage(GPTModel):
    """A pipeline stage. It does not apply the output layer, which is left to the fused head."""

    def __init__(
        self,
        *arguments: Any,
        model: Architecture,
        layers: range,
        fusions: Fusions,
        build: BuildOptions,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        # The levels of image features that this stage would apply. See `Tower.forward`.
        self.feature_levels = range(0 if self.pre_process else layers.start + 1, layers.stop + 1)
        self.idle_parameters: list[Tensor] = []  # that autograd must visit, although no layer uses them
        self.architecture, self.fusions, self.recomputes = model, fusions, bool(build.recompute)
        self._layers = layers
        if model.per_layer_input and self.pre_process:
            self.embedding.per_layer = PerLayerEmbedding(model.per_layer_input, self.config)
        if (build.value_head or model.scores) and self.post_process:
            self.output_layer: Any = None
            self.value_head = ValueHead(self.config, bias=not model.scores)

    def forward(
        self, trees: PrefixTrees, routes: ForcedRoutes | None = None, images: StageImages | None = None
    ) -> Tensor:
        """Returns hidden states [tokens, 1, hidden] for the next stage.

        The last stage returns the value head's results, or [tokens, hidden] whose gradient is summed over TP.
        """
        features = images(trees.images, self.feature_levels) if images and trees.images else None
        hidden = self._embed(trees.input_ids) if self.pre_process else None
        if hidden is not None and features:
            hidden = features.embed(hidden)
        if hidden is not None and self.recomputes and torch.is_grad_enabled():
            hidden.requires_grad_()  # otherwise no layer is recomputed after a frozen embedding
        hidden = self._run_layers(hidden, self.pack(trees, routes, features))
        if self.idle_parameters and torch.is_grad_enabled():
            hidden = hidden + 0 * torch.stack([each.flatten()[0] for each in self.idle_parameters]).sum()
        if not self.post_process:
            return hidden
        if self.output_layer is None:
            return self.value_head(hidden)
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden).squeeze(1)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden).squeeze(1)

    @property
    def output_weight(self) -> Any:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight

    @property
    def routers(self) -> list[Router]:
        return [layer.mlp.router for layer in self.decoder.layers if layer.is_moe_layer]

    def _run_layers(self, embedded: Tensor | None, pack: PackedTrees) -> Tensor:
        """After the first stage, the decoder reads what the pipeline schedule has put in `input_tensor`."""
        if not (block := self.architecture.per_layer_input):
            return self.decoder(embedded, None, packed_seq_params=pack)
        if embedded is None:
            received = self.decoder.input_tensor
            hidden, inputs = received.split([block.hidden, received.shape[2] - block.hidden], 2)
        else:
            hidden, inputs = embedded, self.embedding.per_layer(pack.trees.input_ids, embedded)
        hidden, later_inputs = lend_inputs(block, self._layers, hidden.contiguous(), inputs, pack)
        self.decoder.set_input_tensor(hidden)
        hidden = self.decoder(hidden, None, packed_seq_params=pack)
        return hidden if self.post_process else torch.cat([hidden, later_inputs], 2)

    def _embed(self, input_ids: Tensor) -> Tensor:
        hidden, scale = self.embedding(input_ids[None], None), self.architecture.embedding_scale
        # Gemma rounds the scale to the model's precision.
        return hidden if scale == 1 else hidden * torch.tensor(scale, dtype=hidden.dtype).item()

    def pack(
        self, trees: PrefixTrees, routes: ForcedRoutes | None = None, features: PlacedFeatures | None = None
    ) -> PackedTrees:
        model, device = self.architecture, trees.input_ids.device
        windows = {block.window for block in model.attentions}
        ropes = {block.rope for block in model.attentions if block.rope}
        taps = {block.taps for block in model.recurrent_blocks}
        varlen = "varlen_attention" in self.fusions
        positions = features.positions if features and features.positions is not None else trees.positions
        return PackedTrees(
            qkv_format="thd",
            cu_seqlens_q=trees.boundaries,
            cu_seqlens_kv=trees.boundaries,
            cu_seqlens_q_padded=trees.boundaries,
            cu_seqlens_kv_padded=trees.boundaries,
            max_seqlen_q=trees.longest,
            max_seqlen_kv=trees.longest,
            trees=trees,
            attentions={window: attention_for(trees, varlen, window) for window in windows},
            rotations={rope: rope.cos_sin(positions) for rope in ropes},
            ops=ops_for(trees.positions) if "rope" in self.fusions else torch_ops,
            recurrences={size: Recurrence(trees.parents, size, device, trees.gathered) for size in taps},
            routes=routes,
            features=features,
        )


def build_stages(model: Architecture, build: BuildOptions, mesh: Mesh) -> list[Stage]:
    """Builds this rank's stages, with uninitialised weights."""
    layout, te = mesh.layout, build.te
    _start_megatron(mesh)
    fusions = working_fusions(model, build.dtype, te, mesh)
    config = _transformer_config(model, build, fusions, layout)
    ranges = stage_layers(model, layout)
    stages = []
    for chunk, number in enumerate(range(mesh.at.pp, len(ranges), layout.pp)):
        specs = [layer_spec(model.layers[layer], te, fusions) for layer in ranges[number]]
        stage = Stage(
            config,
            TransformerBlockSubmodules(layer_specs=specs, layer_norm=_final_norm(te)),
            model=model,
            layers=ranges[number],
            fusions=fusions,
            build=build,
            vocab_size=padded_vocab(model.vocab, layout.tp),
            max_sequence_length=model.context,
            pre_process=number == 0,
            post_process=number == len(ranges) - 1,
            share_embeddings_and_output_weights=model.tied and not build.value_head,
            position_embedding_type="none",
            vp_stage=chunk if layout.vpp > 1 else None,
        )
        for layer, built in zip(ranges[number], stage.decoder.layers, strict=True):
            built.complete(model.layers[layer], layer, te, fusions, build.recompute == "selective")
        stage.to(mesh.device, build.dtype)
        for name, parameter in stage.named_parameters():
            # Megatron reduces experts' gradients over the experts' own replicas only when EP is on,
            # though their replicas also differ from the dense layers' when ETP is not TP.
            if ".experts." in name and layout.etp != layout.tp:
                parameter.allreduce = False
        stages.append(stage)
    return stages


@lru_cache(maxsize=1)
def _start_megatron(mesh: Mesh) -> None:
    """Sets up Megatron's global process groups for `mesh`, replacing those of any earlier run."""
    parallel_state.destroy_model_parallel()
    dist.group.WORLD = mesh.device_group  # Megatron takes the default group's ranks for the trainers
    layout = mesh.layout
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        distributed_timeout_minutes=DEVICE_TIMEOUT // timedelta(minutes=1),
        create_gloo_process_groups=False,  # each holds many sockets, and only Megatron's checkpoints use them
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # unused, as nothing is random, but required
    supply_missing_extensions()
    megatron = (
        parallel_state.get_tensor_model_parallel_rank(),
        parallel_state.get_context_parallel_rank(),
        parallel_state.get_data_parallel_rank(),
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_expert_tensor_parallel_rank(),
        parallel_state.get_expert_model_parallel_rank(),
    )
    assert megatron == astuple(mesh.at), f"Megatron places this rank at {megatron}, not {mesh.at}"


def _transformer_config(
    model: Architecture, build: BuildOptions, fusions: Fusions, layout: Layout
) -> TransformerConfig:
    dtype, whole_layers = build.dtype, bool(build.recompute) and build.recompute != "selective"
    stages = [["decoder"] * len(layers) for layers in stage_layers(model, layout)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    # A layer whose settings differ gets a copy of this config. Megatron sums the gradients of QK norms over
    # TP only if this config has them, so a true setting wins over a false one.
    block_settings: dict[str, Any] = {}
    for block in model.blocks:
        for name, value in MegatronBlock.of(block, build.te, fusions).settings().items():
            block_settings[name] = block_settings.get(name) or value
    block_settings.setdefault("num_attention_heads", layout.tp)  # required, even where no module reads it
    return TransformerConfig(
        num_layers=len(model.layers),
        hidden_size=model.hidden,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        layernorm_zero_centered_gamma=model.centred_norms,
        gradient_accumulation_fusion="gradient_accumulation" in fusions,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        # Not `perform_initialization=False`: that also skips marking weights as TP-sharded, and
        # the gradient norm would then count one rank's shards only.
        init_method=_skip_init,
        output_layer_init_method=_skip_init,
        embedding_init_method=_skip_init,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        recompute_granularity="full" if whole_layers else None,
        recompute_method="uniform" if whole_layers else None,
        recompute_num_layers=1 if whole_layers else None,
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.sequence,
        pipeline_model_parallel_size=layout.pp,
        pipeline_model_parallel_layout=stages if layout.pp > 1 else None,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        overlap_p2p_comm=layout.vpp > 1,  # the only mode in which 0.16.1 interleaves at PP 2
        batch_p2p_comm=layout.vpp == 1,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep if model.experts else 1,  # a teacher may be dense
        expert_tensor_parallel_size=layout.etp if model.experts else layout.tp,
        variable_seq_lengths=True,
        # Set for dense models too, as the default in Megatron 0.16.1 refuses variable lengths.
        moe_token_dispatcher_type=dispatcher_type("deepep" in fusions),
        calculate_per_token_loss=True,  # gradients are summed, as our loss weights hold the denominator
        **block_settings,
    )


def _final_norm(te: bool) -> Any:
    if not te:
        return RMSNorm
    from megatron.core.extensions.transformer_engine import TENorm

    return TENorm


def _skip_init(weight: Tensor) -> Tensor:
    return weight
