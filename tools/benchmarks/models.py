"""Checkpoints with random weights, and a tokenizer of one token a character."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

from megarl.distributed.startup import local_device

Shape = Mapping[str, Any]

QWEN3_06B: Shape = dict(
    model_type="qwen3",
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    tie_word_embeddings=True,
    max_position_embeddings=40_960,
)
SMALL: Shape = dict(
    QWEN3_06B,
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
QWEN3_5_08B: Shape = dict(
    model_type="qwen3_5_text",
    vocab_size=248_320,
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
    max_position_embeddings=262_144,
)
# One block of each kind, with an eighth of the experts and of the vocabulary.
NEMOTRON_3_NANO: Shape = dict(
    model_type="nemotron_h",
    vocab_size=16_384,
    hidden_size=2688,
    hybrid_override_pattern="ME*",
    time_step_min=1e-9,  # which transformers would take for a limit
    num_key_value_heads=2,
    mamba_num_heads=64,
    n_routed_experts=16,
    num_experts_per_tok=6,
    moe_intermediate_size=1856,
    moe_shared_expert_intermediate_size=3712,
    max_position_embeddings=262_144,
)
QWEN3_235B: Shape = dict(
    model_type="qwen3_moe",
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    num_hidden_layers=94,
    num_attention_heads=64,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=1536,
    rope_theta=1e6,
)
GLM_4_5_AIR: Shape = dict(
    model_type="glm4_moe",
    vocab_size=151_552,
    hidden_size=4096,
    intermediate_size=10_944,
    num_hidden_layers=46,
    num_attention_heads=96,
    num_key_value_heads=8,
    head_dim=128,
    attention_bias=True,
    n_routed_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=1408,
    rope_theta=1e6,
)
DEEPSEEK_V3: Shape = dict(model_type="deepseek_v3", rope_theta=1e4)  # whose sizes are transformers' defaults
SMALL_TOWER: Shape = dict(
    depth=3,
    hidden_size=32,
    intermediate_size=64,
    num_heads=2,
    patch_size=16,
    deepstack_visual_indexes=[0, 1, 2],
)

_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
)
_VISION_TOKENS = {name: f"<|{name}|>" for name in ("vision_start", "vision_end")}
_VISION_TOKENS |= {name: f"<|{name}_pad|>" for name in ("image", "video")}
_THREE_AXES = dict(rope_type="default", rope_theta=1e4, mrope_section=[24, 20, 20], mrope_interleaved=True)
_IMAGE_PROCESSOR = dict(
    image_processor_type="Qwen2VLImageProcessor",
    size=dict(shortest_edge=1 << 12, longest_edge=1 << 20),
    patch_size=16,
    image_mean=[0.5] * 3,
    image_std=[0.5] * 3,
)


def with_experts(shape: Shape, experts: int, active: int, width: int) -> Shape:
    sizes = dict(num_experts=experts, num_experts_per_tok=active, moe_intermediate_size=width)
    return dict(shape, model_type="qwen3_moe", norm_topk_prob=True, tie_word_embeddings=False, **sizes)


def write_model(folder: Path, shape: Shape) -> str:
    """Writes a checkpoint, unless it exists already. Token 0 ends a reply."""
    config = transformers.AutoConfig.for_model(**shape, eos_token_id=0)
    return _write(folder, transformers.AutoModelForCausalLM, config, _tokenizer(shape["vocab_size"]))


def write_seeing_model(folder: Path, shape: Shape, tower: Shape) -> str:
    """Writes the Qwen3-VL checkpoint whose language model has a Qwen3 `shape`, with or without experts."""
    model_type = shape["model_type"].replace("qwen3", "qwen3_vl")
    text = dict(shape, model_type=f"{model_type}_text", eos_token_id=0, rope_parameters=_THREE_AXES)
    tokenizer = _tokenizer(shape["vocab_size"] - len(_VISION_TOKENS))
    tokenizer.add_tokens(list(_VISION_TOKENS.values()), special_tokens=True)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=dict(tower, out_hidden_size=shape["hidden_size"]),
        tie_word_embeddings=shape.get("tie_word_embeddings", False),
        **{
            f"{name}_token_id": tokenizer.convert_tokens_to_ids(token)
            for name, token in _VISION_TOKENS.items()
        },
    )
    _write(folder, transformers.AutoModelForImageTextToText, config, tokenizer)
    (folder / "preprocessor_config.json").write_text(json.dumps(_IMAGE_PROCESSOR))
    return str(folder)


def _write(folder: Path, auto_model: Any, config: Any, tokenizer: Any) -> str:
    if not folder.exists():
        torch.manual_seed(0)
        partial = folder.with_suffix(".new")
        with local_device():
            model = auto_model.from_config(config, dtype=torch.bfloat16)
        for name, weight in model.named_parameters():
            if config.model_type == "gemma4_text" and name.endswith("k_norm.weight"):
                weight.data *= len(weight) ** -0.5  # its attention scores have no other scale
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        partial.rename(folder)
    return str(folder)


def _tokenizer(size: int) -> Any:
    """Letters stand for the whole vocabulary, so that any reply decodes to some text."""
    letters = Tokenizer(models.BPE({_letter(code): code for code in range(size)}, []))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="\0", pad_token="\1", chat_template=_TEMPLATE
    )


def _letter(code: int) -> str:
    return chr(code if code < 0xD800 else code + 0x800)  # surrogates are no text
