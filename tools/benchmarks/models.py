"""Checkpoints with random weights, and a tokenizer of one token a character."""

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

_TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


def with_experts(shape: Shape, experts: int, active: int, width: int) -> Shape:
    sizes = dict(num_experts=experts, num_experts_per_tok=active, moe_intermediate_size=width)
    return dict(shape, model_type="qwen3_moe", norm_topk_prob=True, tie_word_embeddings=False, **sizes)


def write_model(folder: Path, shape: Shape) -> str:
    """Writes a checkpoint, unless it exists already. Token 0 ends a reply."""
    if not folder.exists():
        torch.manual_seed(0)
        config, partial = (
            transformers.AutoConfig.for_model(**shape, eos_token_id=0),
            folder.with_suffix(".new"),
        )
        with local_device():
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                partial
            )
        # Letters stand for the whole vocabulary, so that any reply decodes to some text.
        letters = Tokenizer(models.BPE({_letter(code): code for code in range(shape["vocab_size"])}, []))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=letters, eos_token="\0", pad_token="\1", chat_template=_TEMPLATE
        )
        tokenizer.save_pretrained(partial)
        partial.rename(folder)
    return str(folder)


def _letter(code: int) -> str:
    return chr(code if code < 0xD800 else code + 0x800)  # surrogates are no text
