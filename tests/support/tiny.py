"""Tiny random checkpoints, written by transformers, with a tokenizer of one token a character."""

import shutil
import string

import torch
import transformers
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
KINDS = {
    "llama": ("llama", dict(tie_word_embeddings=True, head_dim=16, rope_parameters=LLAMA3_ROPE)),
    "qwen2": ("qwen2", dict(num_hidden_layers=5)),
    "mistral": ("mistral", dict(sliding_window=None, num_key_value_heads=4)),
    "qwen3": ("qwen3", dict(tie_word_embeddings=True, head_dim=16, rope_parameters=YARN)),
    "qwen3_moe": ("qwen3_moe", dict(**EXPERTS, head_dim=16, norm_topk_prob=True)),
    "mixed_moe": ("qwen3_moe", dict(**EXPERTS, norm_topk_prob=False, mlp_only_layers=[0, 3])),
    "mixtral": ("mixtral", dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64)),
}


def make_tokenizer(template=TEMPLATE, adds_bos=False):
    vocabulary = {token: number for number, token in enumerate([*SPECIAL, *CHARACTERS, "ab"])}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.decoder = decoders.Fuse()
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
    config = transformers.AutoConfig.for_model(model_type, **BASE | settings | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms of 1 and biases of 0 would hide mistakes
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = [EOS, END]
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


UNUSUAL_FORMS = ["stale index", "as held in memory", "pickled"]


def save_unusually(source, folder, form):
    """The same weights in another form that transformers loads."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.index.json"))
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
