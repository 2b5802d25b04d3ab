"""Checks of the blocks beyond Llama's: recurrent blocks, latent attention, windows, and replayed routes."""

import inspect
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from megarl.batching.attention import attention_for
from megarl.batching.prefix_trees import Partition, build_prefix_trees
from megarl.compat.megatron import supply_missing_extensions
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.blocks.delta_net.rule import chunked_delta_rule, fused_delta_rule
from megarl.models.blocks.recurrent_mixer import check_scan
from megarl.models.fusions import check_attentions, fusion_problems
from megarl.models.pretrained import Pretrained
from tools.benchmarks import adapter_products
from tools.benchmarks.models import NEMOTRON_3_NANO, QWEN3_5_08B, SMALL
from tools.benchmarks.recurrent import median_seconds, pass_of_first_block
from tools.benchmarks.replay import one_step
from tools.benchmarks.sharing import Bench
from tools.gpu_check.correctness import compare_gradients
from tools.gpu_check.lab import BF16, Lab

# A few layers, with the heads of Qwen3.5-9B's delta nets, of DeepSeek-V3 and of Gemma-3-1B.
_QWEN = dict(QWEN3_5_08B, num_hidden_layers=4, vocab_size=32_000, linear_num_value_heads=32)
_DEEPSEEK = dict(
    model_type="deepseek_v3",
    vocab_size=32_000,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=2,
    first_k_dense_replace=1,
    num_attention_heads=16,
    num_key_value_heads=16,
    n_routed_experts=32,
    moe_intermediate_size=256,
)
_GEMMA = dict(
    model_type="gemma3_text",
    vocab_size=32_000,
    hidden_size=1152,
    intermediate_size=6912,
    num_hidden_layers=6,
    num_attention_heads=4,
    num_key_value_heads=1,
    sliding_window=512,
)
_TOY = {name: SMALL[name] for name in ("vocab_size", "hidden_size", "intermediate_size")}
_TOY_QWEN = dict(_QWEN, **_TOY, head_dim=16, linear_key_head_dim=8, linear_value_head_dim=8)
_TOY_DEEPSEEK = dict(_DEEPSEEK, **_TOY, q_lora_rank=32, kv_lora_rank=32, moe_intermediate_size=16)
_TOY_NEMOTRON = dict(
    NEMOTRON_3_NANO, **_TOY, mamba_num_heads=8, mamba_head_dim=8, ssm_state_size=8, head_dim=4
)
_TOY_NEMOTRON |= dict(moe_intermediate_size=16, moe_shared_expert_intermediate_size=16)
_MINIMAX = dict(
    model_type="minimax_m2",
    vocab_size=32_000,
    num_hidden_layers=2,
    num_local_experts=32,
    rope_theta=5e6,
    rotary_dim=64,
)
_TOY_MINIMAX = dict(_MINIMAX, **_TOY, num_attention_heads=8, num_key_value_heads=2)
_TOY_GEMMA = dict(_GEMMA, **_TOY, head_dim=16, sliding_window=16)
_GPT_OSS = dict(
    model_type="gpt_oss", vocab_size=32_000, num_hidden_layers=2, num_local_experts=8, rope_theta=150_000
)
_TOY_GPT_OSS = dict(
    _GPT_OSS, **_TOY, num_attention_heads=8, num_key_value_heads=2, head_dim=8, sliding_window=16
)
# The features of all of Gemma 4's types in one model, with its heads of 256 and 512.
_GEMMA4 = dict(
    _GEMMA,
    model_type="gemma4_text",
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    num_kv_shared_layers=2,
    attention_k_eq_v=True,
    final_logit_softcapping=30.0,
    vocab_size_per_layer_input=32_000,
    enable_moe_block=True,
    num_experts=16,
    top_k_experts=4,
    moe_intermediate_size=704,
)
_TOY_GEMMA4 = dict(
    _GEMMA4, **_TOY, head_dim=16, global_head_dim=32, sliding_window=16, moe_intermediate_size=16
)
_TOY_GEMMA4 |= dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=_TOY["vocab_size"])


def delta_rule(lab: Lab) -> None:
    """flash-linear-attention against its torch reference on prefix trees, and its time by length."""
    rule, shape = (
        (fused_delta_rule, (16, 32, 128, 128)) if lab.on_cuda else (chunked_delta_rule, (2, 4, 8, 8))
    )
    check_scan(rule, chunked_delta_rule, DeltaNet(0, *shape, taps=1), torch.bfloat16, lab.device)
    with open_mesh(Layout()) as mesh:
        bench = Bench(lab.model("qwen3_5_model", _TOY_QWEN if lab.toy else _QWEN), mesh, BF16)
        lengths = (64, 640) if lab.toy else (4096, 40_960)
        seconds = median_seconds(
            [partial(pass_of_first_block, bench, length) for length in lengths], repeats=3
        )
    lab.figures |= {f"ms for {n} tokens": 1000 * each for n, each in zip(lengths, seconds, strict=True)}


def qwen3_5(lab: Lab) -> None:
    """Qwen3.5 against transformers' torch code, as transformers would otherwise call our kernels too."""
    plain = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    with patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", plain):
        _check_family(lab, lab.model("qwen3_5_model", _TOY_QWEN if lab.toy else _QWEN), limit=0.05)


def nemotron(lab: Lab) -> None:
    """Mamba-2 in flash-linear-attention, and experts without a gate. Its fusions include the scan's check."""
    _check_family(lab, lab.model("nemotron_model", _TOY_NEMOTRON if lab.toy else NEMOTRON_3_NANO), limit=0.15)


def minimax(lab: Lab) -> None:
    _check_family(lab, lab.model("minimax_model", _TOY_MINIMAX if lab.toy else _MINIMAX), limit=0.15)


def deepseek(lab: Lab) -> None:
    _check_family(lab, lab.model("deepseek_model", _TOY_DEEPSEEK if lab.toy else _DEEPSEEK), limit=0.15)


def gemma(lab: Lab) -> None:
    _check_family(lab, lab.model("gemma_model", _TOY_GEMMA if lab.toy else _GEMMA), limit=0.05)


def gpt_oss(lab: Lab) -> None:
    _check_family(lab, lab.model("gpt_oss_model", _TOY_GPT_OSS if lab.toy else _GPT_OSS), limit=0.15)


def gemma4(lab: Lab) -> None:
    _check_family(lab, lab.model("gemma4_model", _TOY_GEMMA4 if lab.toy else _GEMMA4), limit=0.15)


def attention_memory(lab: Lab) -> None:
    """With sinks, and with heads of 512, four times the length takes about four times the memory."""

    def peak(length: int, head_dim: int, with_sinks: bool, share: bool) -> int:
        sequences = [np.r_[np.ones(length, int), np.full(length // 2, own)] for own in (2, 3)]
        sequences += [np.full(4, own) for own in range(4, 4 + length // 128)]  # many short beside few long
        trees, _ = build_prefix_trees(sequences, share, Partition(), lab.device)
        leaf = partial(torch.randn, dtype=torch.bfloat16, device=lab.device, requires_grad=True)
        q, k, v = (leaf(len(trees.input_ids), heads, head_dim) for heads in (8, 2, 2))
        if lab.on_cuda:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if lab.on_cuda else 0
        attention_for(trees, varlen=lab.on_cuda)(q, k, v, leaf(8) if with_sinks else None).sum().backward()
        return torch.cuda.max_memory_allocated() - before if lab.on_cuda else 0

    for (label, shape), share in product(
        {"sinks": (64, True), "heads of 512": (512, False)}.items(), (False, True)
    ):
        short, long = (peak(length, *shape, share) for length in ((8, 32) if lab.toy else (4096, 16_384)))
        lab.figures[f"{label}, {'shared' if share else 'flat'}: MiB"] = f"{short >> 20}, then {long >> 20}"
        assert long <= 5 * short, label


def _check_family(lab: Lab, path: str, limit: float) -> None:
    """Checks a family's gradients, its decoding, and its attention, where a run would only fall back."""
    compare_gradients(lab, path, limit)
    supply_missing_extensions()
    model = Pretrained(path).architecture
    problems = fusion_problems(model, Layout(), torch.bfloat16, False, lab.device)
    lab.figures |= {name: problem or "works" for name, problem in problems.items()}
    assert not any(problem for name, problem in problems.items() if name != "delta_rule")  # which has a check
    check_attentions(
        lambda pack, window: attention_for(pack, False, window),
        model,
        Layout(),
        torch.bfloat16,
        lab.device,
        share=True,
    )
    step = _one_step(lab, path, "decoded")
    lab.figures["logprob gap of the local engine"] = step["rollout/logprob_gap"]
    assert step["rollout/logprob_gap"] < 0.05


def replay(lab: Lab) -> None:
    """The logprob gap of a bf16 step with `train.replay_routing`, alone and with top-p and top-k."""
    for label, more in (("replayed", []), ("truncated", ["rollout.top_p=0.8", "rollout.top_k=5"])):
        step = _one_step(lab, lab.experts(), label, "train.replay_routing=true", *more)
        lab.figures |= {
            f"{label}: {name}": step[f"rollout/{name}"] for name in ("logprob_gap", "routing_mismatch")
        }
        assert step["rollout/logprob_gap"] < 0.05 and step["rollout/routing_mismatch"] < 0.1, label


def lora(lab: Lab) -> None:
    """Two steps in bf16 with offloading and recomputation. In the second, the adapter has been trained."""
    settings = [
        "lora.rank=16",
        "train.steps=2",
        "train.lr=1e-3",
        "algorithm.kl_coef=0.1",
        "algorithm.entropy_coef=1",
    ]
    for label, path in (("dense", lab.large()), ("experts", lab.experts())):
        step = _one_step(lab, path, label, *settings, "train.recompute=true", "rollout.offload=true")
        lab.figures |= {f"{label}: {name}": step[name] for name in ("rollout/logprob_gap", "actor/kl")}
        assert step["rollout/logprob_gap"] < 0.05 and step["actor/kl"] > 0, label


def expert_adapters(lab: Lab) -> None:
    """The adapters' grouped products against a loop over the experts, at LoRA ranks padded and not."""
    shape = (4, 40, 32, 16) if lab.toy else (128, 32_768, 2048, 768)
    for rank in (3, 16):
        found = adapter_products.compare(*shape, rank, torch.bfloat16)
        lab.figures[f"rank {rank}: error"] = found.error
        lab.figures[f"rank {rank}: times as fast as a loop"] = found.loop_seconds / found.grouped_seconds
        assert found.error < 0.02


def teacher(lab: Lab) -> None:
    """A teacher that is the student, and is offloaded for the rollout, finds next to no difference."""
    step = _one_step(lab, lab.large(), "taught", f"teacher.path={lab.large()}", "rollout.offload=true")
    lab.figures["teacher/kl"] = step["teacher/kl"]
    assert abs(step["teacher/kl"]) < 0.01


def _one_step(lab: Lab, path: str, label: str, *settings: str) -> dict[str, float]:
    """One GRPO step, on a prompt that is longer than Gemma's window."""
    prompt_tokens = 30 if lab.toy else 600
    return one_step(path, lab.folder / label, prompt_tokens, BF16, "rollout.engine=local", *settings)
