"""Times megarl beside its peers, on Qwen3-0.6B's shapes. A peer that fails costs only its own figures."""

import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from megarl.batching.attention import AttentionFunction, attention_for
from megarl.batching.prefix_trees import Partition, build_prefix_trees
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.errors import failure_of
from megarl.samples import Sample
from tools.benchmarks.head import Problem, measure
from tools.benchmarks.sharing import Bench, one_prompt
from tools.benchmarks.workloads import read_steps, settings, write_rows
from tools.gpu_check.lab import BF16, Lab


def _peer(lab: Lab, name: str, package: str, run: Callable[[], None]) -> None:
    problem = failure_of(run) if importlib.util.find_spec(package) else f"{package} is not installed"
    if problem:
        lab.figures[f"{name}: not timed"] = problem


def time_head(lab: Lab) -> None:
    """The output head and loss, forward and backward, on 16,384 tokens."""
    problem = Problem(*(2, 16, 32, 500) if lab.toy else (16, 1024, 1024, 151_936), torch.bfloat16, lab.device)

    def note(way: str) -> None:
        lab.reset_peak()
        seconds, memory = measure(getattr(problem, way), lab.device)
        lab.figures |= {f"{way}: ms": 1000 * seconds, f"{way}: MiB": memory}

    note("fused")
    _peer(lab, "liger", "liger_kernel", lambda: note("liger"))
    _peer(lab, "naive", "torch", lambda: note("naive"))


def time_training(lab: Lab) -> None:
    """Forward and backward over 16 replies of 512 tokens to a prompt of 1,024."""
    path, samples = lab.large(), one_prompt(32, 4, 8) if lab.toy else one_prompt(1024, 16, 512)
    tokens = sum(len(sample.input_ids) for sample in samples)
    with open_mesh(Layout()) as mesh:
        bench = Bench(path, mesh, BF16, "train.micro_batch_tokens=12288")
        for name, share in {"flat": False, "prefix trees": True}.items():
            lab.reset_peak()
            runs = [bench.update(samples, share, keep_gradient=False) for _ in range(4)][1:]
            lab.figures[f"{name}: tokens a second"] = tokens / median(run.seconds for run in runs)
            lab.figures[f"{name}: TFLOP/s"] = median(run.metrics["speed/tflops_per_rank"] for run in runs)
            lab.figures[f"{name}: GiB"] = lab.peak_gib()
        varlen = "varlen_attention" in bench.actor.stages[0].fusions
        del bench
    lab.figures["cost of a pair in prefix trees, over a flat one"] = _pair_cost(lab, samples, varlen)
    _peer(lab, "transformers", "transformers", lambda: _time_transformers(lab, path, samples))


def _pair_cost(lab: Lab, samples: Sequence[Sample], varlen: bool) -> float:
    """The figure for `TREE_PAIR_COST`."""

    def seconds_a_pair(share: bool) -> float:
        trees, _ = build_prefix_trees(
            [sample.input_ids for sample in samples], share, Partition(), lab.device
        )
        attend: AttentionFunction = attention_for(trees, varlen)
        states = [
            torch.randn(trees.size, heads, 128, dtype=torch.bfloat16, device=lab.device, requires_grad=True)
            for heads in (16, 8, 8)
        ]
        return measure(lambda: attend(*states).square().sum().backward(), lab.device)[0] / trees.pairs

    return seconds_a_pair(True) / seconds_a_pair(False)


def _time_transformers(lab: Lab, path: str, samples: Sequence[Sample]) -> None:
    """In bf16, four sequences at a time, with logits for the replies only."""
    before = lab.reset_peak()
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).to(lab.device)  # type: ignore[arg-type]
    reply = int((samples[0].labels >= 0).sum())
    input_ids = torch.tensor(np.stack([sample.input_ids for sample in samples]), device=lab.device)
    labels = torch.tensor(np.stack([sample.labels[-reply:] for sample in samples]), device=lab.device)

    def train() -> None:
        for ids, wanted in zip(input_ids.split(4), labels.split(4), strict=True):
            logits = model(ids, logits_to_keep=reply, use_cache=False).logits
            F.cross_entropy(logits.flatten(0, 1).float(), wanted.flatten()).backward()

    lab.figures["transformers: tokens a second"] = input_ids.numel() / measure(train, lab.device)[0]
    lab.figures["transformers: GiB"] = lab.peak_gib(before)


def time_step(lab: Lab) -> None:
    """A whole GRPO step on the local engine, and in TRL with transformers' `generate`."""
    workload, path = "short" if lab.toy else "synthetic", lab.large()
    rows = write_rows("short", lab.folder / "rows.jsonl")
    lab.reset_peak()

    def note(name: str, *arguments: object) -> None:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)
        steps = read_steps(lab.folder / name)[1:]
        lab.figures[f"{name}: seconds in all"] = time.perf_counter() - began
        for key in (
            "time/step",
            "time/rollout",
            "time/sync",
            "rollout/response_tokens",
            "memory/reserved_gib",
        ):
            if key in steps[0]:
                lab.figures[f"{name}: {key}"] = median(step[key] for step in steps)

    ours = settings(workload, rows, lab.folder / "megarl", steps=3)
    ours += [f"model.path={path}", "model.dtype=auto", "rollout.engine=local", "rollout.offload=false"]
    note("megarl", "megarl.recipes.grpo", *ours, "train.micro_batch_tokens=8192")
    lab.note_peak(lab.figures.get("megarl: memory/reserved_gib", 0))
    theirs = workload, rows, lab.folder / "trl", 3, path
    _peer(lab, "trl", "pandas", lambda: note("trl", "tools.benchmarks.trl_peer", *theirs))
