"""Reads a model's geometry from `config.json`, and refuses what we would compute differently."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megarl.errors import UserError
from megarl.models.families import FAMILIES, Family

# The others change their frequencies with the length of the sequence.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_MUST_BE_OFF = (
    "attention_bias",
    "compression_config",
    "dual_chunk_attention_config",
    "mlp_bias",
    "quantization_config",
    "rope_interleaved",
    "sliding_window",
)


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    tied: bool
    expert_layers: frozenset[int] = frozenset()
    experts: int = 0
    expert_ffn: int = 0
    scaled_rope: bool = False
    active_experts: int = 0  # for each token

    def attention_shape(self, tp: int) -> tuple[int, int, int]:
        """The query heads, KV heads and dimensions of a TP rank's attention."""
        return self.heads // tp, max(1, self.kv_heads // tp), self.head_dim


def parse_config(raw: Mapping[str, Any]) -> PreTrainedConfig:
    """transformers' view of `config.json`, once we know that we implement all of it."""
    model_type = raw.get("model_type")
    if model_type not in FAMILIES:
        raise UserError(f"model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}")
    expected = FAMILIES[model_type].architecture
    if expected not in (raw.get("architectures") or [expected]):
        raise UserError(f"the architecture {raw['architectures'][0]} is not supported, only {expected}")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if rope.get("rope_theta", raw.get("rope_theta")) is None:
        raise UserError("config.json gives no rope_theta; add it (models that predate the field use 10000)")
    try:
        config = AutoConfig.for_model(**copy.deepcopy(raw))
    except Exception as error:  # its validators raise types of their own
        raise UserError(f"transformers refuses config.json: {' '.join(str(error).split())}") from error
    unsupported = {name: getattr(config, name) for name in _MUST_BE_OFF if getattr(config, name, None)}
    if config.hidden_act != "silu":
        unsupported["hidden_act"] = config.hidden_act
    if config.rope_parameters["rope_type"] not in _ROPE_TYPES:
        unsupported["rope_type"] = config.rope_parameters["rope_type"]
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        unsupported["partial_rotary_factor"] = config.rope_parameters["partial_rotary_factor"]
    if other_layers := set(getattr(config, "layer_types", None) or []) - {"full_attention"}:
        unsupported["layer_types"] = other_layers
    if unsupported:
        fields = ", ".join(f"{name}={value!r}" for name, value in unsupported.items())
        raise UserError(f"config.json sets {fields}, which megarl does not implement")
    return config


def read_architecture(config: PreTrainedConfig) -> Architecture:
    family = FAMILIES[config.model_type]
    period, dense = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", None) or []
    sparse = [n for n in range(config.num_hidden_layers) if (n + 1) % period == 0 and n not in dense]
    experts = config.num_local_experts if family.experts and sparse else 0
    return Architecture(
        family=family,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=_head_dim(config),
        ffn=config.intermediate_size,
        vocab=config.vocab_size,
        tied=config.tie_word_embeddings,
        expert_layers=frozenset(sparse if experts else ()),
        experts=experts,
        expert_ffn=getattr(config, "moe_intermediate_size", config.intermediate_size) if experts else 0,
        scaled_rope=(config.rope_parameters or {})["rope_type"] != "default",
        active_experts=config.num_experts_per_tok if experts else 0,
    )


def rotary_frequencies(config: PreTrainedConfig) -> tuple[Tensor, float]:
    """[head_dim / 2] angles per position, and the factor on their sines and cosines."""
    rope: Any = config.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    size = _head_dim(config)
    return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0


def longest_context(config: PreTrainedConfig) -> int:
    """YaRN is usually switched on without touching `max_position_embeddings`."""
    rope: Any = config.rope_parameters
    stretched = (
        (rope.get("factor") or 0) * rope["original_max_position_embeddings"]
        if rope["rope_type"] == "yarn"
        else 0
    )
    return int(max(config.max_position_embeddings, stretched))


def _head_dim(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
