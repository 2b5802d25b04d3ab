"""A decode pass of the local engine with its CPU kernels and without, beside this machine's floor.

The two engines take turns, pass by pass. With one thread the times are processor time, which other programs
disturb little.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from megarl.compat.cpu_matmul import project
from megarl.engines.local.decoding import Decoder
from megarl.engines.protocol import Request, Sampling
from megarl.models.pretrained import Pretrained
from tools.benchmarks.workloads import MODEL

WARM_UP = 11  # passes, after which torch's way has packed its weights


def start(folder: str, rows: int, context: int, uses_kernels: bool) -> Decoder:
    source = Pretrained(folder)
    source.stop_ids = frozenset()  # so that the batch keeps its size
    decoder = Decoder(source, torch.float32, torch.device("cpu"))
    if not uses_kernels:
        decoder.network.kernels = None
    decoder.network.model.load_state_dict(AutoModelForCausalLM.from_pretrained(folder).state_dict())
    decoder.start([Request((n,), np.arange(context) + 100, 1000, Sampling(1.0), n) for n in range(rows)])
    for _ in range(WARM_UP):
        decoder.advance()
    return decoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--context", type=int, default=120, help="tokens of the prompt")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--passes", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    clock = time.process_time if options.threads == 1 else time.perf_counter
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    plain, fast = (start(folder, options.rows, options.context, uses) for uses in (False, True))
    parameters, square = (
        sum(each.numel() for each in fast.network.model.parameters()),
        torch.randn(1152, 1152),
    )
    weights = torch.ones(parameters)
    # What is timed, and the factor that makes its time that of a pass.
    ways: dict[str, tuple[Callable[[], object], float]] = {
        "A pass with torch's operations": (plain.advance, 1),
        "A pass with the kernels": (fast.advance, 1),
        "Its products at the rate of a large one": (
            lambda: project(square, square),
            options.rows * parameters / len(square) ** 3,
        ),
        "Reading the weights": (weights.sum, 1),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(options.passes):
        for name, (work, factor) in ways.items():
            began = clock()
            work()
            times[name].append(factor * (clock() - began))
    print(f"| {options.rows} sequences | Milliseconds |")
    for name, each in times.items():
        print(f"| {name} | {1000 * median(each):.0f} |")


if __name__ == "__main__":
    main()
