"""In-memory patches for the bugs of SGLang 1.0.1 on CPU, applied only in a server that runs there.

Each patch takes the module that it changes, and its docstring gives the symptom. The launcher applies them.
"""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def keep_latent_attention_absorbed(handlers: Any) -> None:
    """Without this, DeepSeek-V3's logprobs are silently wrong.

    An attention back end with no handler gets Triton's, which prefills with expanded keys and values. But
    `torch_native` reads them from the cache, which holds the latents.
    """
    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda attention, batch: absorbed)


def allow_unscaled_latent_rope(factory: Any) -> None:
    """Latent attention without YaRN fails `assert rope_scaling is not None` in `get_rope_cpu`."""
    yarn_only = factory.get_rope_cpu

    def get_rope_cpu(*settings: Any) -> Any:
        *for_any_device, _device = settings
        _head_size, _rotary_dim, _positions, _base, _neox, scaling, *_ = settings
        return factory.get_rope(*for_any_device) if scaling is None else yarn_only(*settings)

    factory.get_rope_cpu = get_rope_cpu


def rotate_halves_in_latent_rope(variants: Any) -> None:
    """With `rope_interleave` off, SGLang's rotation adds a dimension, on which the next `torch.cat` fails."""
    variants.DeepseekScalingRotaryEmbedding.forward_native = variants.RotaryEmbedding.forward_native


def gate_shared_expert_in_torch(elementwise: Any) -> None:
    """Qwen3.5's MoE block launches this Triton kernel on any device, and Triton finds no driver."""

    def add_gated(hidden: "Tensor", gate_weight: "Tensor", shared: "Tensor", routed: "Tensor") -> None:
        routed += (hidden.float() @ gate_weight.float()).sigmoid()[:, None] * shared

    elementwise.fused_gate_sigmoid_mul_add = add_gated


def leave_host_memory_unpinned(pools: Any) -> None:
    """`--enable-return-routed-experts` registers its buffer with CUDA, which ends the server as it starts."""
    pools._cuda_host_register = lambda buffer, granularity=None: None


def leave_adapter_metadata_unpinned(module: Any) -> None:
    """LoRA's layers and back end pin small tensors, which raises without an accelerator."""
    torch = module.torch
    torch.Tensor.pin_memory = lambda tensor: tensor

    def unpinned(factory: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *sizes, pin_memory=False, **options: factory(*sizes, **options)

    factories = {name: unpinned(getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")}
    module.torch = SimpleNamespace(**vars(torch) | factories)


def leave_widths_unpadded(configs: Any) -> None:
    """SGLang pads MLPs for AMX kernels that are not used here, and pads KV heads that a GPU repeats."""
    adjust = configs.adjust_config_with_unaligned_cpu_tp
    configs.adjust_config_with_unaligned_cpu_tp = lambda model, loading, tp_size: adjust(model, loading, 1)
    configs.update_intermediate_size = lambda model_config, name, multiple: model_config


def skip_other_ranks_experts(native: Any) -> None:
    """With `--ep-size`, SGLang's loop over the experts fails on the -1 that marks another rank's expert.

    It also knows neither experts without a gate nor the tanh GELU.
    """
    experts = importlib.import_module("sgl_kernel.block_fp8")

    def forward(layer: Any, inputs: "Tensor", routing: Any, settings: Any) -> "Tensor":
        weights, chosen, _ = routing
        stacks, activate = [layer.w13_weight, layer.w2_weight], experts.ACTIVATIONS[settings.activation]
        if settings.gemm1_alpha is not None:  # gpt-oss
            stacks += [layer.w13_weight_bias, layer.w2_weight_bias]
            limits = settings.gemm1_alpha, settings.gemm1_clamp_limit
            activate = lambda gate_up: native.swiglu_gpt_oss_sigmoid_alpha(gate_up, *limits)  # noqa: E731
        return experts.sum_over_experts(
            inputs, lambda n: [stack[n] for stack in stacks], weights, chosen, activate
        )

    native.moe_forward_native = forward


def allow_idle_attention_ranks(backend: Any) -> None:
    """With `--attn-dp-size`, SGLang pads batches with a length that this back end does not define."""
    backend.TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1


def reduce_experts_over_gloo(utilities: Any) -> None:
    """With both attention DP and EP, SGLang would choose a collective that only NCCL has."""
    utilities.should_use_dp_reduce_scatterv = lambda: False


def run_fp8_without_amx(fp8: Any) -> None:
    """Block FP8 asserts AMX and half precision, and repacks its weights so that no update can load."""

    def use_cpu_kernels(method: Any, layer: Any) -> None:
        layer.use_intel_amx_backend = True  # this makes SGLang call `sgl_kernel.block_fp8`

    fp8.Fp8LinearMethod.process_weights_after_loading_block_quant = use_cpu_kernels
    fp8.Fp8MoEMethod.process_weights_after_loading_block_quant = use_cpu_kernels
    usual = fp8.Fp8Config.get_supported_act_dtypes()
    fp8.Fp8Config.get_supported_act_dtypes = staticmethod(lambda: [*usual, fp8.torch.float32])


def run_shared_experts_unfused(deepseek: Any) -> None:
    """With shared experts in FP8, DeepSeek's block would call a fused kernel that only AMX has."""
    deepseek.use_intel_amx_backend = lambda layer: False


def scan_mamba2_in_torch(mamba: Any) -> None:
    """Mamba-2's convolution and scans are Triton or CUDA kernels, whatever the device."""
    convolutions, scans = (importlib.import_module(f"sgl_kernel.{name}") for name in ("mamba", "state_space"))
    mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = convolutions.causal_conv1d_fn_cpu
    mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = convolutions.causal_conv1d_update_cpu
    mamba.mamba_chunk_scan_combined, mamba.selective_state_update = scans.prefill, scans.decode


def route_nemotron_on_cpu(nemotron: Any) -> None:
    """The router multiplies into fp32, which needs CUDA. And only CUDA's experts apply the routed scale."""
    unscaled = nemotron.NemotronHMoE._forward_core_normal

    def scaled(block: Any, hidden: "Tensor") -> tuple["Tensor", "Tensor"]:
        routed, shared = unscaled(block, hidden)
        return routed * block.routed_scaling_factor, shared

    def multiply(first: "Tensor", second: "Tensor", out_dtype: Any) -> "Tensor":
        return first.to(out_dtype) @ second.to(out_dtype)

    nemotron.torch = SimpleNamespace(**vars(nemotron.torch) | {"mm": multiply})
    nemotron.NemotronHMoE._forward_core_normal = scaled


def normalise_over_heads_in_torch(minimax: Any) -> None:
    """MiniMax-M2's QK norm launches two Triton kernels on any device."""

    def normalise(states: "Tensor", weight: "Tensor", squares: "Tensor", ranks: int, eps: float) -> "Tensor":
        factor = (squares[:, None] / (states.shape[1] * ranks) + eps).rsqrt()
        return (states * factor * weight).to(states.dtype)

    minimax.rms_sumsq_serial = lambda *both: minimax.torch.stack([x.float().square().sum(1) for x in both])
    minimax.rms_apply_serial = lambda query, key, of_query, of_key, squares, *others: (
        normalise(query, of_query, squares[0], *others),
        normalise(key, of_key, squares[1], *others),
    )


def gate_norm_in_torch(norms: Any) -> None:
    """The norm of Qwen3-Next's delta net launches a Triton kernel on any device."""

    def forward(norm: Any, states: "Tensor", gate: "Tensor") -> "Tensor":
        functional = norms.torch.nn.functional
        normed = functional.rms_norm(states.float(), states.shape[-1:], norm.weight.float(), norm.eps)
        return (normed * functional.silu(gate.float())).to(states.dtype)

    norms.FusedRMSNormGated.forward = forward


def cap_logits_in_torch(processor: Any) -> None:
    """The soft cap on the logits launches a Triton kernel on any device."""
    processor.softcap_to_float32_logits = lambda logits, cap, out: out.copy_(
        cap * (logits.float() / cap).tanh()
    )


def keep_amx_attention(overrides: Any) -> None:
    """Without AMX, SGLang falls back to an attention back end that lacks sinks, and that Gemma 4 refuses."""
    real_platform = overrides.get_platform

    class WithAmx:
        has_amx = True

        def __getattr__(self, name: str) -> Any:
            return getattr(real_platform(), name)

    overrides.get_platform = WithAmx


PATCHES: dict[str, Callable[[Any], None]] = {
    "sglang.srt.arg_groups.overrides": keep_amx_attention,
    "sglang.srt.configs.update_config": leave_widths_unpadded,
    "sglang.srt.layers.attention.torch_native_backend": allow_idle_attention_ranks,
    "sglang.srt.layers.moe.fused_moe_native": skip_other_ranks_experts,
    "sglang.srt.layers.moe.utils": reduce_experts_over_gloo,
    "sglang.srt.layers.quantization.fp8": run_fp8_without_amx,
    "sglang.kernels.ops.elementwise.elementwise": gate_shared_expert_in_torch,
    "sglang.srt.layers.rotary_embedding.factory": allow_unscaled_latent_rope,
    "sglang.srt.layers.rotary_embedding.rope_variant": rotate_halves_in_latent_rope,
    "sglang.srt.lora.backend.torch_backend": leave_adapter_metadata_unpinned,
    "sglang.srt.lora.layers": leave_adapter_metadata_unpinned,
    "sglang.srt.mem_cache.pool_host.common": leave_host_memory_unpinned,
    "sglang.srt.models.deepseek_common.attention_backend_handler": keep_latent_attention_absorbed,
    "sglang.srt.models.deepseek_v2": run_shared_experts_unfused,
    "sglang.srt.layers.attention.mamba.mamba": scan_mamba2_in_torch,
    "sglang.srt.models.nemotron_h": route_nemotron_on_cpu,
    "sglang.srt.layers.logits_processor": cap_logits_in_torch,
    "sglang.srt.models.minimax_m2": normalise_over_heads_in_torch,
    "sglang.kernels.ops.attention.fla.fused_norm_gate": gate_norm_in_torch,
}
