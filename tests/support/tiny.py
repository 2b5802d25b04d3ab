"""Tiny random checkpoints, written by transformers, with a tokenizer of one token a character."""

import copy
import json
import re
import shutil
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, processors

SPECIAL = ["<s>", "</s>", "<|end|>"]
BOS, EOS, END = range(3)
CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " \n"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
VOCAB = 101  # no TP size divides it, and at TP 4 the last rank is nearly all padding

BASE = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    initializer_range=0.1,
    bos_token_id=BOS,
    eos_token_id=EOS,
    pad_token_id=None,
)
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=4.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
YARN = dict(rope_type="yarn", rope_theta=300.0, factor=4.0, original_max_position_embeddings=64)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
DELTA_NET = dict(
    # Its norm magnifies small outputs. With larger weights, transformers' own gradients move by more than
    # 1e-5 when the weights change in their last bit.
    initializer_range=0.05,
    rms_norm_eps=1e-4,
    head_dim=16,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=6,
    linear_value_head_dim=10,
    full_attention_interval=2,
    rope_parameters=dict(rope_type="default", rope_theta=300.0, partial_rotary_factor=0.5),
)
SIGMOID_EXPERTS = dict(
    n_routed_experts=12,
    num_experts_per_tok=3,
    moe_intermediate_size=24,
    n_group=3,
    topk_group=2,
    routed_scaling_factor=1.7,
)
LATENT = dict(num_key_value_heads=4, kv_lora_rank=20, qk_rope_head_dim=8, qk_nope_head_dim=10)
MAMBA = dict(
    initializer_range=0.05,
    head_dim=16,
    mamba_num_heads=8,
    mamba_head_dim=6,
    n_groups=4,
    ssm_state_size=10,
    conv_kernel=3,
)
MAMBA_MOE = dict(
    MAMBA,
    **SIGMOID_EXPERTS,
    initializer_range=0.1,
    moe_shared_expert_intermediate_size=40,
)
GEMMA_ROPES = dict(
    full_attention=dict(rope_type="linear", rope_theta=900.0, factor=8.0),
    sliding_attention=dict(rope_type="default", rope_theta=50.0),
)
GEMMA4 = dict(
    rms_norm_eps=1e-3,  # its norms after each block magnify the rounding of small outputs
    initializer_range=0.05,
    head_dim=8,
    global_head_dim=24,
    sliding_window=6,
    layer_types=["sliding_attention", "full_attention"] * 2,
    final_logit_softcapping=1.5,
    hidden_size_per_layer_input=0,
    rope_parameters=dict(
        full_attention=dict(rope_type="proportional", rope_theta=900.0, partial_rotary_factor=0.25),
        sliding_attention=dict(rope_type="default", rope_theta=50.0),
    ),
)
KEYS_AS_VALUES = dict(attention_k_eq_v=True, num_global_key_value_heads=1)
KINDS = {
    "llama": ("llama", dict(tie_word_embeddings=True, head_dim=16, rope_parameters=LLAMA3_ROPE)),
    "qwen2": ("qwen2", dict(num_hidden_layers=5)),
    "mistral": ("mistral", dict(sliding_window=None, num_key_value_heads=4)),
    "qwen3": ("qwen3", dict(tie_word_embeddings=True, head_dim=16, rope_parameters=YARN)),
    "qwen3_moe": ("qwen3_moe", dict(**EXPERTS, head_dim=16, norm_topk_prob=True)),
    "mixed_moe": ("qwen3_moe", dict(**EXPERTS, norm_topk_prob=False, mlp_only_layers=[0, 3])),
    "mixtral": ("mixtral", dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64)),
    "windows": ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3_5": ("qwen3_5_text", dict(**DELTA_NET, tie_word_embeddings=True)),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        dict(
            DELTA_NET,
            **EXPERTS,
            shared_expert_intermediate_size=40,
            linear_num_key_heads=4,
            full_attention_interval=4,
        ),
    ),
    "glm4_moe": (
        "glm4_moe",
        dict(**SIGMOID_EXPERTS, head_dim=16, attention_bias=True, use_qk_norm=True, n_shared_experts=2),
    ),
    "deepseek_v3": (
        "deepseek_v3",
        dict(
            **SIGMOID_EXPERTS,
            **LATENT,
            # With larger weights, the gradient of one little-used expert nearly cancels, and transformers'
            # own in fp32 is off by 1.4e-5 from the one in fp64.
            initializer_range=0.05,
            q_lora_rank=14,
            v_head_dim=12,
            first_k_dense_replace=1,
            rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=0.7),
        ),
    ),
    "dense_latent": (
        "deepseek_v3",
        dict(**LATENT, q_lora_rank=14, first_k_dense_replace=4, rope_interleave=False),
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        dict(SIGMOID_EXPERTS, **LATENT, q_lora_rank=None, v_head_dim=22, n_group=1, topk_group=1),
    ),
    "qwen3_next": (
        "qwen3_next",
        dict(DELTA_NET, **EXPERTS, shared_expert_intermediate_size=40, norm_topk_prob=False),
    ),
    "minimax_m2": (
        "minimax_m2",
        dict(
            num_local_experts=4,
            num_experts_per_tok=2,
            intermediate_size=24,
            head_dim=16,
            rope_parameters=DELTA_NET["rope_parameters"],
        ),
    ),
    "nemotron_h": (
        "nemotron_h",
        dict(MAMBA, hybrid_override_pattern="M*-M-", intermediate_size=320, time_step_min=0.02),
    ),
    "nemotron_moe": ("nemotron_h", dict(MAMBA_MOE, hybrid_override_pattern="ME*E")),
    "nemotron_latent": ("nemotron_h", dict(MAMBA_MOE, hybrid_override_pattern="*EME", moe_latent_size=20)),
    "gpt_oss": (
        "gpt_oss",
        dict(
            num_local_experts=4,
            num_experts_per_tok=2,
            intermediate_size=32,  # as published, the experts' down projection is square
            head_dim=16,
            sliding_window=6,
            swiglu_limit=0.8,
            swiglu_alpha=1.4,
            rope_parameters=dict(YARN, truncate=False),
        ),
    ),
    "gemma4": ("gemma4_text", GEMMA4 | KEYS_AS_VALUES),
    "gemma4_moe": (
        "gemma4_text",
        dict(
            GEMMA4,
            **KEYS_AS_VALUES,
            enable_moe_block=True,
            num_experts=4,
            top_k_experts=2,
            moe_intermediate_size=24,
        ),
    ),
    "gemma4_e": (
        "gemma4_text",
        dict(
            GEMMA4,
            num_hidden_layers=8,
            layer_types=["sliding_attention", "full_attention"] * 4,
            num_kv_shared_layers=3,
            use_double_wide_mlp=True,
            intermediate_size=40,
            hidden_size_per_layer_input=6,
            vocab_size_per_layer_input=VOCAB,
        ),
    ),
    "gemma3": (
        "gemma3_text",
        dict(
            head_dim=16,
            num_key_value_heads=1,
            query_pre_attn_scalar=11,
            sliding_window=6,
            sliding_window_pattern=2,
            rope_parameters=GEMMA_ROPES,
        ),
    ),
}
NEWER_KINDS = ["qwen3_5", "qwen3_5_moe", "glm4_moe", "deepseek_v3", "glm4_moe_lite", "gemma3"]
NEWEST_KINDS = ["qwen3_next", "minimax_m2", "nemotron_h", "nemotron_moe", "nemotron_latent"]
NEWEST_KINDS += ["gpt_oss", "gemma4", "gemma4_moe", "gemma4_e"]


def make_tokenizer(template=TEMPLATE, adds_bos=False):
    vocabulary = {token: number for number, token in enumerate([*SPECIAL, *CHARACTERS, "ab"])}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        additional_special_tokens=["<|end|>"],
        chat_template=template,
    )


def make_model(folder, kind, seed=0, shard_size="1GB", **changes):
    model_type, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(BASE | settings | changes))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms of 1 and biases of 0 would hide mistakes
            parameter.data += 0.1 * torch.randn_like(parameter)
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "_proj_bias", "layer_scalar")):
            tensor += 0.1 * torch.randn_like(tensor)
        if model_type == "gemma4_text" and re.search(r"(k_norm|\.post_\w+norm)\.weight", name):
            tensor *= 0.25  # or transformers' own gradients in fp32 are off by over 1e-5 from those in fp64
        if name.endswith("A_log"):  # some heads remember for long, and some forget at once
            tensor.copy_(torch.linspace(-4, 2, len(tensor)))
        if name.endswith("mixer.dt_bias"):  # some time steps are below `time_step_min`, which is no limit
            tensor.copy_(torch.linspace(0.5, -4.5, len(tensor)))
    model.generation_config.eos_token_id = [EOS, END]
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


_VISION = {
    "gemma4": dict(
        num_hidden_layers=1,
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
        position_embedding_size=4,
    ),
    "qwen3_5": dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32),
    "gemma3": dict(
        num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2, image_size=32
    ),
}


def with_vision(source, folder, kind):
    """The text model inside one that sees images, as published. Qwen's also has a prediction head."""
    text = transformers.AutoModelForCausalLM.from_pretrained(source)
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text.config.to_dict(),
        vision_config=dict(_VISION[kind.removesuffix("_moe")]),
        tie_word_embeddings=text.config.tie_word_embeddings,
        **(dict(mm_tokens_per_image=4) if kind == "gemma3" else {}),
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.generation_config = text.generation_config
    whole.save_pretrained(folder, save_original_format=kind == "gemma3")
    make_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    if "gemma" not in kind:
        path = folder / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors | {"mtp.fc.weight": torch.randn(32, 64).half()}, path, {"format": "pt"})
    return folder


def without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.index.json"))


def in_fp8(source, folder, block=(5, 7)):
    """As DeepSeek publishes it, with a prediction layer. Returns what each tensor stands for."""
    without_weights(source, folder)
    config, stored = json.loads((folder / "config.json").read_text()), {}
    meant = {name: t for path in source.glob("*.safetensors") for name, t in load_file(path).items()}
    meant[f"model.layers.{config['num_hidden_layers']}.eh_proj.weight"] = torch.randn(32, 64)
    for name, tensor in meant.items():
        stored[name] = tensor
        if "_proj" in name and tensor.dim() == 2:
            counts = [-(-size // each) for size, each in zip(tensor.shape, block, strict=True)]
            scales = stored[f"{name}_scale_inv"] = (1 + torch.rand(counts)) / 64
            spread = torch.kron(scales, torch.ones(block))[: len(tensor), : tensor.shape[1]]
            stored[name] = (tensor / spread).to(torch.float8_e4m3fn)
            meant[name] = stored[name].float() * spread
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = dict(quant_method="fp8", fmt="e4m3", weight_block_size=list(block))
    (folder / "config.json").write_text(json.dumps(config))
    return meant


def rename_to_kimi(folder):
    """Kimi's config.json names a type that transformers lacks, and spells rope as transformers 4 did."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config |= {"model_type": "kimi_k2", "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    config["auto_map"] = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    (folder / "config.json").write_text(json.dumps(config))


def as_kimi_k25(source, folder, group=8):
    """As Kimi publishes it: beside a vision tower, and with routed experts in INT4.

    Returns what each tensor stands for. The experts of `source` must have sizes that `group` divides.
    """
    without_weights(source, folder)
    rename_to_kimi(folder)
    meant = {
        f"language_model.{n}": t for path in source.glob("*.safetensors") for n, t in load_file(path).items()
    }
    meant |= {
        "vision_tower.patch_embed.proj.bias": torch.randn(8),
        "mm_projector.pre_norm.bias": torch.randn(8),
    }
    stored = dict(meant)
    for name in (name for name in meant if ".experts." in name):
        groups = stored.pop(name).unflatten(1, (-1, group))
        scales = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
        levels = (groups / scales).round().clamp(-8, 7)
        meant[name] = (levels * scales).flatten(1)
        nibbles = (levels + 8).flatten(1).to(torch.uint8)
        stored[f"{name}_packed"] = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).view(torch.int32)
        stored[f"{name}_scale"], stored[f"{name}_shape"] = scales[..., 0], torch.tensor(nibbles.shape)
    save_file(
        {name: tensor.clone() for name, tensor in stored.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    weights = dict(num_bits=4, type="int", symmetric=True, group_size=group, actorder=None)
    packing = dict(
        quant_method="compressed-tensors", format="pack-quantized", config_groups={"0": {"weights": weights}}
    )
    text = json.loads((folder / "config.json").read_text()) | {"quantization_config": packing}
    config = dict(model_type="kimi_k25", architectures=["KimiK25ForConditionalGeneration"], text_config=text)
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    config |= dict(tie_word_embeddings=False, vision_config=vision, projection_hidden_size=8)
    (folder / "config.json").write_text(json.dumps(config))
    return {name: tensor.clone() for name, tensor in meant.items()}


def in_mxfp4(source, folder):
    """As gpt-oss is published. Returns what each tensor stands for, as transformers widens it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    without_weights(source, folder)
    meant = {name: t.clone() for path in source.glob("*.safetensors") for name, t in load_file(path).items()}
    stored = dict(meant)
    for name in (name for name in meant if re.search(r"experts\.\w+_proj$", name)):
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return meant


def as_published_gemma4(source, folder):
    """Beside a vision tower, with the config of transformers 5.5, and with weights for the shared keys."""
    with_vision(source, folder, "gemma4")
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    text, tensors = config["text_config"], {name: tensor.clone() for name, tensor in load_file(path).items()}
    wide = next(iter(text.pop("per_layer_config").values()))
    text |= dict(global_head_dim=wide["head_dim"], num_global_key_value_heads=wide.get("num_key_value_heads"))
    for name in [name for name in tensors if name.endswith("q_norm.weight") and "language_model" in name]:
        size = len(tensors[name])
        if name.replace("q_norm", "k_norm") not in tensors:
            tensors[name.replace("q_norm", "k_norm")] = torch.randn(size)
            tensors |= {
                name.replace("q_norm", part): torch.randn(2 * size, 32) for part in ("k_proj", "v_proj")
            }
    save_file(tensors, path, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


UNUSUAL_FORMS = ["stale index", "as held in memory", "pickled"]


def save_unusually(source, folder, form):
    """The same weights in another form that transformers loads."""
    without_weights(source, folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    if form == "pickled":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.save_pretrained(folder, save_original_format=form == "stale index")
    if form == "stale index":
        shutil.copy(source / "model.safetensors.index.json", folder)
    return folder


class TinyModels:
    """`models["llama"]` is a folder, made on first use."""

    def __init__(self, root):
        self.root = root

    def __getitem__(self, kind):
        folder = self.root / kind
        return folder if folder.exists() else make_model(folder, kind, shard_size="200KB")
