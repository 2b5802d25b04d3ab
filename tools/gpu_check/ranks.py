"""Checks that start whole jobs under torchrun: several ranks, real SGLang and DeepEP, where they exist."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import torch

from megarl.config.engine import EngineConfig
from megarl.engines.sglang.launch import find_python
from megarl.errors import UserError
from tools.benchmarks.models import SMALL_TOWER, write_seeing_model
from tools.benchmarks.workloads import read_steps
from tools.gpu_check.jobs import JobCase
from tools.gpu_check.lab import Lab, Skipped
from tools.gpu_check.vision import write_rows

# At TP 2, every shard's sides are multiples of 128, as FP8's blocks need.
_SHAPE = dict(
    model_type="qwen3_moe",
    vocab_size=2048,
    hidden_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=128,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=256,
    norm_topk_prob=True,
    initializer_range=0.04,
)
_STEPS = 3
_USUAL_GAP = {"bfloat16": 0.05, "float32": 1e-4}
_LEAST_KL = 0.02  # about half the squared change of a logprob, so weights that were not synced would show


def run_job(case: JobCase, lab: Lab) -> None:
    """The engine's logprobs must stay the trainer's, over updates that change them a lot."""
    if reason := _what_is_missing(case, lab):
        raise Skipped(reason)
    dtype, run_dir = "bfloat16" if lab.on_cuda else "float32", lab.folder / "run"
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={case.ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = [f"run.dir={run_dir}", f"model.dtype={dtype}", f"rollout.engine={case.engine}"]
    settings += [*_task(lab, case.has_images), *case.settings.split()]
    if status := subprocess.run([*launcher, "-m", "megarl.recipes.grpo", *settings]).returncode:
        raise RuntimeError(f"torchrun ended with status {status}{_ends_of_logs(run_dir / 'logs')}")

    steps = read_steps(run_dir)
    gap = max(step["rollout/logprob_gap"] for step in steps)
    lab.figures |= {"largest logprob gap": gap, "KL from the first weights": steps[-1]["actor/kl"]}
    lab.figures |= {name: value for name, value in steps[-1].items() if name.startswith(("time/", "sync/"))}
    lab.note_peak(max(step.get("memory/reserved_gib", 0) for step in steps))
    assert len(steps) == _STEPS and steps[-1]["actor/kl"] > _LEAST_KL, "the weights have hardly changed"
    assert gap < (case.gap or _USUAL_GAP[dtype])


def _what_is_missing(case: JobCase, lab: Lab) -> str | None:
    """Names what is not installed. What is installed and broken fails the check."""
    if lab.on_cuda and (gpus := torch.cuda.device_count()) < case.ranks:
        return f"it needs {case.ranks} GPUs, and this machine has {gpus}"
    if case.needs_deepep and not lab.on_cuda:
        return "DeepEP needs GPUs"
    if case.needs_deepep and not importlib.util.find_spec("deep_ep"):
        return "DeepEP is not installed beside megarl"
    if case.engine == "sglang":
        try:
            find_python(EngineConfig())
        except UserError:
            return "SGLang is not installed; see `make install-sglang`"
    return None


def _task(lab: Lab, has_images: bool) -> list[str]:
    """Rewards differ at random. Routes are replayed, so that rounding cannot change a token's experts."""
    rows, reward = lab.folder / "rows.jsonl", lab.folder / "reward.py"
    rows.write_text("".join(json.dumps({"prompt": f"Count up from {n}:"}) + "\n" for n in range(32)))
    reward.write_text("def reward(response, row):\n    return sum(map(ord, response)) % 7 / 6\n")
    if has_images:  # each of DeepStack's three levels needs a layer
        model = write_seeing_model(lab.folder / "model", dict(_SHAPE, num_hidden_layers=3), SMALL_TOWER)
    return [
        f"model.path={model if has_images else lab.model('job_model', _SHAPE)}",
        f"data.train={write_rows(lab) if has_images else rows}",
        f"reward.fn={reward}:reward",
        f"rollout.prompts_per_step={2 if lab.toy else 8}",
        "rollout.group_size=4",
        f"rollout.max_new_tokens={8 if lab.toy else 64}",
        f"rollout.max_context={1024 if has_images else 256}",
        "rollout.verify_every=1",
        "algorithm.kl_coef=0.001",
        f"train.steps={_STEPS}",
        "train.lr=0.002",
        "train.replay_routing=true",
        "checkpoint.every=2",
    ]


def _ends_of_logs(folder: Path) -> str:
    """The ends of SGLang's logs, which are deleted with the check's folder."""
    logs = sorted(folder.glob("*.log"))
    return "".join(f"\n\nThe end of {log.name}:\n{log.read_text(errors='replace')[-3000:]}" for log in logs)
