"""Folders that describe real models and hold no weights: their real config.json, or else their shapes."""

import json
import shutil

import pytest

from tests.support import seeing
from tests.support.running import ROOT
from tests.support.tiny import make_tokenizer

CONFIGS = ROOT.parent / "shared/data/configs"  # third parties' files
_FILE_NAMES = {
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Nemotron-3-Nano-30B-A3B",
    "google/gemma-4-26B-A4B-it": "gemma-4-26B-A4B",
}
_KEYS = "model_type num_hidden_layers hidden_size intermediate_size"
_KEYS += " num_attention_heads num_key_value_heads head_dim"
SHAPES = {
    "Qwen/Qwen2.5-0.5B-Instruct": (("qwen2", 24, 896, 4864, 14, 2, 64), dict(tie_word_embeddings=True)),
    "Qwen/Qwen3-4B": (("qwen3", 36, 2560, 9728, 32, 8, 128), dict(tie_word_embeddings=True)),
    "Qwen/Qwen3-8B": (("qwen3", 36, 4096, 12288, 32, 8, 128), {}),
    "Qwen/Qwen3-30B-A3B": (
        ("qwen3_moe", 48, 2048, 6144, 32, 4, 128),
        dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
    ),
}


def describe_with_images(name, folder):
    """As `describe`, with an image processor, and the image tokens at the ids of the tiny tokenizer."""
    config = describe(name, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | seeing.QWEN_IDS))
    seeing.write_tokenizer(folder, "".join(seeing.SPECIAL[:3]))
    processor = dict(seeing.QWEN_PROCESSOR, patch_size=16, size=dict(shortest_edge=2**16, longest_edge=2**24))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def describe(name, folder):
    make_tokenizer().save_pretrained(folder)
    file = f"{_FILE_NAMES.get(name, name.partition('/')[2])}.json"
    real = CONFIGS / file if (CONFIGS / file).exists() else CONFIGS.with_name("newer") / file
    if real.exists():
        shutil.copy(real, folder / "config.json")
        return folder
    if name not in SHAPES:
        pytest.skip(f"needs {real}")
    sizes, more = SHAPES[name]
    config = dict(
        zip(_KEYS.split(), sizes, strict=True),
        vocab_size=151_936,
        rope_theta=1e6,
        max_position_embeddings=32_768,
        **more,
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder
