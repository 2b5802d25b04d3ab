"""In-memory corrections for where SGLang 1.0.1 computes another model than transformers, on any device.

Each takes the module that it changes, and its docstring gives the symptom. The launcher applies them.
"""

from collections.abc import Callable
from typing import Any


def correct_gemma4_experts(gemma4: Any) -> None:
    """The router folds its `scale` into a buffer once, and so misses every update of it.

    The experts use the exact GELU, where the model has the tanh approximation.
    """
    build = gemma4.Gemma4MoE.__init__

    def build_with_tanh(block: Any, *arguments: Any, **options: Any) -> None:
        build(block, *arguments, **options | {"activation": "gelu_tanh"})

    def route(router: Any, hidden: Any) -> Any:
        weight, eps = router.scale * router.hidden_size**-0.5, router.norm.eps
        return router.proj(gemma4.torch.nn.functional.rms_norm(hidden, weight.shape, weight, eps))[0]

    gemma4.Gemma4MoE.__init__, gemma4.Gemma4Router.forward = build_with_tanh, route


def keep_sinks_unrounded(gpt_oss: Any) -> None:
    """The sinks are in bf16 even in a model in fp32."""
    build = gpt_oss.GptOssAttention.__init__

    def build_with_exact_sinks(attention: Any, *arguments: Any, **options: Any) -> None:
        build(attention, *arguments, **options)
        if attention.o_proj.weight.dtype == gpt_oss.torch.float32:
            attention.sinks.data = attention.sinks.data.float()

    gpt_oss.GptOssAttention.__init__ = build_with_exact_sinks


PATCHES: dict[str, Callable[[Any], None]] = {
    "sglang.srt.models.gemma4_causal": correct_gemma4_experts,
    "sglang.srt.models.gpt_oss": keep_sinks_unrounded,
}
