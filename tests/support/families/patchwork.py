"""A made-up family, with a made-up block, layers of one block, and other shapes in each layer.

The classes are its definition in transformers and autograd, which shares no code with the block's package.
"""

import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP, LlamaRMSNorm

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.mlp import DenseMLP
from tests.support.leaky_sum import LeakySum

ARCHITECTURE = "PatchworkForCausalLM"


def describe(fields):
    attention, mlp = Attention.of(fields), DenseMLP.of(fields)
    layers = [
        Layer(attention, mlp),
        Layer(LeakySum(fields.hidden_size, width=12, taps=3)),
        Layer(replace(mlp, width=20)),
        Layer(replace(attention, heads=6, kv_heads=6), replace(mlp, width=28)),
    ]
    return Architecture.of(fields, layers[: fields.num_hidden_layers])


class PatchworkConfig(LlamaConfig):
    model_type = "patchwork"


class PatchworkForCausalLM(LlamaForCausalLM):
    config_class = PatchworkConfig

    def __init__(self, config):
        super().__init__(config)

        def changed(**fields):
            other = copy.copy(config)
            vars(other).update(fields)
            return other

        self.model.layers[1] = MixerLayer(config.hidden_size, config.rms_norm_eps)
        self.model.layers[2] = MlpLayer(changed(intermediate_size=20))
        last = changed(num_attention_heads=6, num_key_value_heads=6, intermediate_size=28)
        self.model.layers[3] = LlamaDecoderLayer(last, 3)


class MixerLayer(nn.Module):
    def __init__(self, hidden, eps):
        super().__init__()
        self.input_layernorm = LlamaRMSNorm(hidden, eps)
        self.mixer = nn.ModuleDict(
            dict(
                value=nn.Linear(hidden, 12, bias=False),
                gate=nn.Linear(hidden, 12, bias=False),
                convolution=nn.Conv1d(12, 12, 3, groups=12, bias=False),
                output=nn.Linear(12, hidden, bias=False),
            )
        )

    def forward(self, hidden, **others):
        normed, mixer = self.input_layernorm(hidden), self.mixer
        values = F.silu(mixer.convolution(F.pad(mixer.value(normed).mT, (2, 0)))).mT
        total = F.logsigmoid(mixer.gate(normed)).cumsum(1)
        shares = (total[:, :, None] - total[:, None]).permute(0, 3, 1, 2).tril().exp().tril()
        return hidden + mixer.output(torch.einsum("bcts,bsc->btc", shares, values))


class MlpLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.post_attention_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = LlamaMLP(config)

    def forward(self, hidden, **others):
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


AutoConfig.register("patchwork", PatchworkConfig, exist_ok=True)
AutoModelForCausalLM.register(PatchworkConfig, PatchworkForCausalLM, exist_ok=True)
