"""A family's layers: what sharing a prompt gains, a pass against transformers', and how time grows."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from megarl.batching.prefix_trees import Partition, build_prefix_trees
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.samples import IGNORED, Sample
from tools.benchmarks.models import NEMOTRON_3_NANO, QWEN3_5_08B, write_model
from tools.benchmarks.sharing import Bench, one_prompt, relative_error

# Three delta nets and one attention, with the vocabulary cut in step so that the head keeps its share.
_QWEN = dict(QWEN3_5_08B, num_hidden_layers=4, vocab_size=41_344)
# The others are cut to a third of their widths or so, which a CPU can take.
_SPARSE = dict(vocab_size=4096, hidden_size=768, num_experts_per_tok=4, rope_theta=1e6, num_key_value_heads=2)
_GEMMA4 = dict(
    model_type="gemma4_text",
    vocab_size=4096,
    hidden_size=768,
    intermediate_size=768,
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    num_attention_heads=4,
    num_key_value_heads=2,
    final_logit_softcapping=30.0,
)
SHAPES = {
    "qwen3_5": _QWEN,
    "nemotron_h": dict(
        NEMOTRON_3_NANO,
        vocab_size=4096,
        hidden_size=896,
        hybrid_override_pattern="MEM*EM",
        num_attention_heads=8,
        mamba_num_heads=24,
        n_groups=3,
        chunk_size=32,  # for transformers, whose memory grows with it
        moe_intermediate_size=640,
        moe_shared_expert_intermediate_size=1280,
    ),
    "qwen3_next": dict(
        _SPARSE,
        model_type="qwen3_next",
        num_hidden_layers=4,
        num_attention_heads=4,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        num_experts=32,
        moe_intermediate_size=192,
        shared_expert_intermediate_size=192,
    ),
    "minimax_m2": dict(
        _SPARSE,
        model_type="minimax_m2",
        num_hidden_layers=3,
        num_attention_heads=12,
        num_local_experts=32,
        intermediate_size=384,
    ),
    "kimi_k25": dict(
        _SPARSE,
        model_type="deepseek_v3",
        num_hidden_layers=3,
        first_k_dense_replace=1,
        intermediate_size=2048,
        num_attention_heads=8,
        num_key_value_heads=8,
        q_lora_rank=192,
        kv_lora_rank=128,
        n_routed_experts=32,
        n_group=1,
        topk_group=1,
        moe_intermediate_size=256,
    ),
    "gpt_oss": dict(
        _SPARSE,
        model_type="gpt_oss",
        num_hidden_layers=2,
        num_attention_heads=16,
        num_local_experts=16,
        intermediate_size=768,
    ),
    "gemma4_moe": dict(
        _GEMMA4,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=32,
        top_k_experts=4,
        moe_intermediate_size=192,
    ),
    "gemma4_e": dict(
        _GEMMA4, num_kv_shared_layers=2, hidden_size_per_layer_input=96, vocab_size_per_layer_input=4096
    ),
}


def median_seconds(tasks: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """The candidates take turns, so that a busy machine slows all alike. The first round warms up."""
    times: list[list[float]] = [[] for _ in tasks]
    for _ in range(repeats + 1):
        for task, own in zip(tasks, times, strict=True):
            began = time.perf_counter()
            task()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            own.append(time.perf_counter() - began)
    return [statistics.median(own[1:]) for own in times]


def pass_of_transformers(model: Any, samples: Sequence[Sample]) -> None:
    """Two samples at a time, as in our micro-batches, with logits for the trained positions only."""
    model.zero_grad()
    for start in range(0, len(samples), 2):
        pair = samples[start : start + 2]
        input_ids = torch.tensor(np.stack([each.input_ids for each in pair]), device=model.device)
        labels = torch.tensor(
            np.stack([each.labels[each.labels != IGNORED] for each in pair]), device=model.device
        )
        logits = model(input_ids, logits_to_keep=labels.shape[1], use_cache=False).logits
        F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()).backward()


def pass_of_first_block(bench: Bench, length: int) -> None:
    """A pass of the first layer's first block, with its projections, on one sequence."""
    stage, device = bench.actor.stages[0], bench.actor.mesh.device
    trees, _ = build_prefix_trees([np.zeros(length, int)], False, Partition(), device)
    hidden = torch.randn(length, 1, stage.architecture.hidden, dtype=bench.actor.dtype, device=device)
    output, _ = stage.decoder.layers[0].self_attention(hidden.requires_grad_(), stage.pack(trees))
    output.backward(torch.ones_like(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=SHAPES, default="qwen3_5")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--length", type=int, default=1024, help="of the recurrent block's shorter sequence")
    options, samples = parser.parse_args(), one_prompt()
    with tempfile.TemporaryDirectory() as folder, open_mesh(Layout()) as mesh:
        path = write_model(Path(folder, "model"), SHAPES[options.family])
        bench = Bench(path, mesh, "train.micro_batch_tokens=2560")
        theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=bench.actor.dtype)
        off, on = bench.update(samples, False), bench.update(samples, True)
        tokens = off.metrics["tokens/computed"] / on.metrics["tokens/computed"]
        print(f"Sharing changes the gradient by {relative_error(on.gradient, off.gradient):.1e}")
        ours = [partial(bench.update, samples, share, keep_gradient=False) for share in (False, True)]
        peer_pass = partial(pass_of_transformers, theirs.to(mesh.device).train(), samples)
        flat, shared, peer = median_seconds([*ours, peer_pass], options.repeats)
        print(f"Flat {flat:.2f} s, shared {shared:.2f} s, transformers {peer:.2f} s")
        print(
            f"Sharing gains {flat / shared:.2f}x, {flat / shared / tokens:.0%} of the tokens' {tokens:.2f}x"
        )
        print(f"A flat pass is {peer / flat:.2f} times as fast as transformers'", flush=True)
        if not bench.actor.source.architecture.recurrent_blocks:
            return
        lengths = (options.length, 10 * options.length)
        short, long = median_seconds(
            [partial(pass_of_first_block, bench, n) for n in lengths], 2 * options.repeats
        )
        print(f"One block takes {short:.3f} s and {long:.3f} s for {lengths} tokens: {long / short:.1f}x")


if __name__ == "__main__":
    main()
