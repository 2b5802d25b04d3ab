"""The supported model families: how each departs from Llama."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experts:
    """What the checkpoint calls a mixture-of-experts block and each expert's projections."""

    block: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True)
class Family:
    architecture: str
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None


FAMILIES = {  # by `model_type`
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM"),
    "mixtral": Family("MixtralForCausalLM", experts=Experts("block_sparse_moe", "w1", "w3", "w2")),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", qk_norm=True),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qk_norm=True, experts=Experts()),
}
