"""Runs the named checks, or all. Each has a process of its own, and a failure does not stop the rest."""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from tools.gpu_check.jobs import JOBS

# Each check's module. The most basic come first, in case the time runs out.
CHECKS = {
    "kernels": "correctness",
    "fusions": "correctness",
    "gradients": "correctness",
    "experts": "correctness",
    "trees": "correctness",
    "decoding": "correctness",
    "grpo": "correctness",
    "delta_rule": "families",
    "qwen3_5": "families",
    "nemotron": "families",
    "minimax": "families",
    "deepseek": "families",
    "gemma": "families",
    "gpt_oss": "families",
    "gemma4": "families",
    "attention_memory": "families",
    "replay": "families",
    "lora": "families",
    "expert_adapters": "families",
    "teacher": "families",
    "image_gradients": "vision",
    "image_steps": "vision",
    **dict.fromkeys(JOBS, "ranks"),
    "shared_tensor": "memory",
    "offload": "memory",
    "optimizer_offload": "memory",
    "recomputation": "memory",
    "long_sequence": "memory",
    "out_of_memory": "out_of_memory",
    "time_head": "speed",
    "time_training": "speed",
    "time_step": "speed",
}
PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "megatron-core",
    "transformer-engine",
    "fla-core",
    "deep-ep",
    "sgl-deep-ep",
    "liger-kernel",
    "trl",
)
_SECONDS, _SECONDS_OF_A_JOB = 300, 900  # SGLang compiles kernels as it first starts


def find_check(name: str) -> Callable[..., None]:
    """The check's function, which takes a `Lab`."""
    module = importlib.import_module(f"tools.gpu_check.{CHECKS[name]}")
    return partial(module.run_job, JOBS[name]) if name in JOBS else getattr(module, name)


def run_here(name: str, scratch: Path, toy: bool) -> None:
    """Figures that a check noted before it failed are kept."""
    from tools.gpu_check.lab import Lab, Skipped

    lab, result = Lab(scratch, name, toy), {}
    try:
        find_check(name)(lab)
    except Skipped as reason:
        result["skipped"] = str(reason)
    except Exception:
        result["error"] = traceback.format_exc()
    result |= {"ok": "error" not in result, "figures": lab.figures, **lab.describe()}  # type: ignore[dict-item]
    (scratch / f"{name}.json").write_text(json.dumps(result))


def run_apart(name: str, scratch: Path, toy: bool, seconds: float) -> dict[str, Any]:
    command = [sys.executable, "-m", "tools.gpu_check", name, f"--inside={scratch}", *["--toy"] * toy]
    began, log, answer = time.perf_counter(), scratch / f"{name}.log", scratch / f"{name}.json"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        ending = f"its process ended with status {process.wait(seconds)}"
    except subprocess.TimeoutExpired:
        ending = f"it took longer than {seconds:.3g} s"
    finally:
        if process.poll() is None:
            _kill_descendants(process.pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
        process.wait()
    result = json.loads(answer.read_text()) if answer.exists() else {"ok": False, "error": ending}
    output_tail = log.read_text(errors="replace")[-4000:]
    return result | {"seconds": round(time.perf_counter() - began, 1), "output": output_tail}


def _kill_descendants(pid: int) -> None:
    """torchrun gives each rank a process group of its own."""
    for descendant in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()


def outcome(result: dict[str, Any]) -> str:
    if "skipped" in result:
        return "skipped"
    return "ok" if result["ok"] else "FAILED"


def show(name: str, result: dict[str, Any]) -> None:
    print(f"{outcome(result)}: {name} ({result['seconds']:.0f} s)")
    if "skipped" in result:
        print(f"    {result['skipped']}")
    for label, value in result.get("figures", {}).items():
        print(f"    {label}: {f'{value:.4g}' if isinstance(value, float) else value}")
    if not result["ok"]:
        print(result["output"], result["error"], sep="\n")
    sys.stdout.flush()


def versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def record(path: Path, name: str, result: dict[str, Any]) -> None:
    """The file keeps the latest result of each check, also those of earlier runs."""
    results = json.loads(path.read_text()) if path.exists() else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results | {name: result}, indent=1) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--toy", action="store_true", help="the same steps at a size that a CPU can take")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="added to after each check")
    parser.add_argument(
        "--timeout",
        type=float,
        help=f"seconds for each check ({_SECONDS}, or {_SECONDS_OF_A_JOB} under torchrun)",
    )
    parser.add_argument("--minutes", type=float, help="for all of them; those left over are named")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]}; these are: {', '.join(CHECKS)}")
    if options.inside:
        run_here(options.names[0], options.inside, options.toy)
        return 0
    if not (options.toy or importlib.import_module("torch").cuda.is_available()):
        parser.error("there is no GPU; --toy runs the same steps on a CPU")
    names = list(dict.fromkeys(options.names or CHECKS))
    deadline = time.monotonic() + 60 * (options.minutes or math.inf)
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        while names and (left := deadline - time.monotonic()) > 0:
            name = names.pop(0)
            seconds = options.timeout or (_SECONDS_OF_A_JOB if name in JOBS else _SECONDS)
            result = run_apart(name, Path(scratch), options.toy, min(seconds, left))
            record(options.out, name, result | {"toy": options.toy, "versions": versions()})
            show(name, result)
            outcomes[outcome(result)] += 1
    print(f"{outcomes['ok']} passed, {outcomes['FAILED']} failed, {outcomes['skipped']} skipped")
    print(f"The figures are in {options.out}.")
    if names:
        print(f'The time is up. For the rest: make gpu-check ARGS="{" ".join(names)}"')
    return int(bool(names or outcomes["FAILED"]))


if __name__ == "__main__":
    sys.exit(main())
