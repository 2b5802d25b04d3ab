"""One function for each fault of SGLang 1.0.1 on CPU. Each is given the module that it changes."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def keep_latent_attention_absorbed(handlers: Any) -> None:
    """Without this, DeepSeek-V3's logprobs are silently wrong.

    A back end that has no handler gets Triton's, which prefills with expanded keys and values. But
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
    """With `rope_interleave` off, its own rotation adds a dimension, on which the next `torch.cat` fails."""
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


PATCHES: dict[str, Callable[[Any], None]] = {
    "sglang.kernels.ops.elementwise.elementwise": gate_shared_expert_in_torch,
    "sglang.srt.layers.rotary_embedding.factory": allow_unscaled_latent_rope,
    "sglang.srt.layers.rotary_embedding.rope_variant": rotate_halves_in_latent_rope,
    "sglang.srt.lora.backend.torch_backend": leave_adapter_metadata_unpinned,
    "sglang.srt.lora.layers": leave_adapter_metadata_unpinned,
    "sglang.srt.mem_cache.pool_host.common": leave_host_memory_unpinned,
    "sglang.srt.models.deepseek_common.attention_backend_handler": keep_latent_attention_absorbed,
}
