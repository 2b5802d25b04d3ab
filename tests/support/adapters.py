"""Adapters that PEFT has written, and ours in PEFT's form."""

import peft
import torch

from tests.support import oracle

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def make_adapter(model, folder, **options):
    """Both factors are random, so every one has a gradient and an effect."""
    torch.manual_seed(0)
    settings = dict(r=3, lora_alpha=5, target_modules="all-linear") | options
    adapted = peft.get_peft_model(oracle.load_model(model), peft.LoraConfig(**settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.05)
    adapted.save_pretrained(folder)
    return folder


def as_peft(adapter, factors, folder):
    adapter.write(factors, "base", folder, trunk="model", template=None)
    return oracle.read_tensors(folder) | {
        name: each for name, each in factors.items() if "value_head" in name
    }


def logits_of(model):
    with torch.no_grad():
        return model(torch.arange(3, 40)[None]).logits
