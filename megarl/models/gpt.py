"""Builds this rank's Megatron model. All that depends on Megatron's model classes is here."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from megarl.batching.attention import attention_for
from megarl.batching.forest import Forest
from megarl.compat.megatron import supply_missing_extensions
from megarl.distributed import Layout, Mesh
from megarl.kernels import ops_for, torch_ops
from megarl.models.architecture import rotary_frequencies
from megarl.models.experts import GatheringDispatcher, StackedExperts
from megarl.models.fusions import Fusions, working_fusions
from megarl.models.layers import CoreAttention, FusedCoreAttention, PackedForest, RMSNorm, ValueHead
from megarl.models.placement import padded_vocab, stage_layers
from megarl.models.pretrained import Pretrained


@dataclass(frozen=True)
class Build:
    dtype: torch.dtype
    te: bool
    recompute: bool
    value_head: bool  # instead of the output layer


class Stage(GPTModel):
    """A pipeline stage that stops short of the output layer, whose work the fused head does."""

    frequencies: Tensor  # [head_dim / 2]; not a buffer, so that it stays in fp32
    amplitude: float
    fusions: Fusions

    def forward(self, forest: Forest) -> Tensor:
        """[tokens, 1, hidden]; on the last stage values, or [tokens, hidden] with a TP-summed gradient."""
        hidden = self.embedding(forest.input_ids[None], None) if self.pre_process else None
        hidden = self.decoder(hidden, None, packed_seq_params=self._pack(forest))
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

    def _pack(self, forest: Forest) -> PackedForest:
        angles = forest.positions[:, None, None].float() * self.frequencies
        return PackedForest(
            qkv_format="thd",
            cu_seqlens_q=forest.boundaries,
            cu_seqlens_kv=forest.boundaries,
            cu_seqlens_q_padded=forest.boundaries,
            cu_seqlens_kv_padded=forest.boundaries,
            max_seqlen_q=forest.longest,
            max_seqlen_kv=forest.longest,
            attend=attention_for(forest, self.fusions.varlen_attention),
            branched=forest.branched,
            cos=angles.cos() * self.amplitude,
            sin=angles.sin() * self.amplitude,
            ops=ops_for(angles) if self.fusions.rope else torch_ops,
        )


def build_stages(source: Pretrained, build: Build, mesh: Mesh) -> list[Stage]:
    """This rank's stages, with their weights not yet loaded."""
    model, layout, te = source.architecture, mesh.layout, build.te
    _start_megatron(mesh)
    fusions = working_fusions(model, build.dtype, te, mesh)
    config = _transformer_config(source, build, fusions, layout)
    frequencies, amplitude = rotary_frequencies(source.config)
    ranges = stage_layers(model, layout)
    stages = []
    for chunk, number in enumerate(range(mesh.at.pp, len(ranges), layout.pp)):
        specs = [_layer_spec(config, layer in model.expert_layers, te) for layer in ranges[number]]
        stage = Stage(
            config,
            TransformerBlockSubmodules(layer_specs=specs, layer_norm=_final_norm(te)),
            vocab_size=padded_vocab(model.vocab, layout.tp),
            max_sequence_length=source.config.max_position_embeddings,
            pre_process=number == 0,
            post_process=number == len(ranges) - 1,
            share_embeddings_and_output_weights=model.tied and not build.value_head,
            position_embedding_type="none",
            vp_stage=chunk if layout.vpp > 1 else None,
        )
        if build.value_head and stage.post_process:
            stage.output_layer, stage.value_head = None, ValueHead(config)
        stage.to(mesh.device, build.dtype)
        stage.frequencies, stage.amplitude = frequencies.to(mesh.device), amplitude
        stage.fusions = fusions
        if not fusions.permutation:
            _replace_dispatchers(stage)
        for name, parameter in stage.named_parameters():
            # Megatron reduces experts' gradients over the experts' own replicas only when EP is on,
            # though their replicas also differ from the dense layers' when ETP is not TP.
            if ".experts." in name and layout.etp != layout.tp:
                parameter.allreduce = False
        stages.append(stage)
    return stages


def _replace_dispatchers(stage: Stage) -> None:
    """Megatron's layer specs have no place for one."""
    for layer in (module for module in stage.modules() if isinstance(module, MoELayer)):
        layer.token_dispatcher = GatheringDispatcher(
            layer.num_local_experts, layer.local_expert_indices, stage.config, stage.pg_collection
        )


@lru_cache(maxsize=1)
def _start_megatron(mesh: Mesh) -> None:
    """Once for each mesh. Megatron keeps its process groups in globals, perhaps an earlier run's."""
    parallel_state.destroy_model_parallel()
    layout = mesh.layout
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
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
    assert megatron == tuple(vars(mesh.at).values()), (
        f"Megatron places this rank at {megatron}, not {mesh.at}"
    )


def _transformer_config(
    source: Pretrained, build: Build, fusions: Fusions, layout: Layout
) -> TransformerConfig:
    model, dtype, recompute = source.architecture, build.dtype, build.recompute
    stages = [["decoder"] * len(layers) for layers in stage_layers(model, layout)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    experts = {}
    if model.experts:
        experts = dict(
            num_moe_experts=model.experts,
            moe_ffn_hidden_size=model.expert_ffn,
            moe_layer_freq=[int(layer in model.expert_layers) for layer in range(model.layers)],
            moe_router_topk=source.config.num_experts_per_tok,
            moe_router_pre_softmax=not getattr(source.config, "norm_topk_prob", True),
            moe_router_dtype="fp32",
            moe_router_load_balancing_type="none",
            moe_grouped_gemm=build.te or fusions.grouped_experts,
            moe_permute_fusion=fusions.permutation,
        )
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=source.config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=fusions.swiglu,
        gradient_accumulation_fusion=fusions.gradient_accumulation,
        add_bias_linear=False,
        add_qkv_bias=model.family.qkv_bias,
        qk_layernorm=model.family.qk_norm,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        # Not `perform_initialization=False`: that also skips marking weights as TP-sharded, and
        # the gradient norm would then count one rank's shards only.
        init_method=_leave,
        output_layer_init_method=_leave,
        embedding_init_method=_leave,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        recompute_granularity="full" if recompute else None,
        recompute_method="uniform" if recompute else None,
        recompute_num_layers=1 if recompute else None,
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.sequence,
        pipeline_model_parallel_size=layout.pp,
        pipeline_model_parallel_layout=stages if layout.pp > 1 else None,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        overlap_p2p_comm=layout.vpp > 1,  # the only mode in which 0.16.1 interleaves at PP 2
        batch_p2p_comm=layout.vpp == 1,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even without experts
        calculate_per_token_loss=True,  # gradients are summed, never averaged; our weights do the dividing
        **experts,
    )


def _final_norm(te: bool) -> Any:
    if not te:
        return RMSNorm
    from megatron.core.extensions.transformer_engine import TENorm

    return TENorm


def _leave(weight: Tensor) -> Tensor:
    return weight


def _layer_spec(config: TransformerConfig, sparse: bool, te: bool) -> Any:
    options = dict(
        num_experts=config.num_moe_experts if sparse else None,
        moe_grouped_gemm=sparse and te,
        qk_layernorm=config.qk_layernorm,
    )
    if te:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
        spec.submodules.self_attention.submodules.core_attention = FusedCoreAttention
        return spec
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", **options)
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
    attention.core_attention = CoreAttention
    if sparse:  # a partial in 0.21.0, and a ModuleSpec in 0.16.1
        mlp = layer.mlp.keywords["submodules"] if isinstance(layer.mlp, partial) else layer.mlp.submodules
        mlp.experts = StackedExperts
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    return spec
