"""The training memory that `megarl check` estimates, beside the peak that a CPU process reaches."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import torch

from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.estimates.memory import GIB
from tools.benchmarks.head import peak_bytes, reset_peak
from tools.benchmarks.models import QWEN3_06B, SMALL, with_experts, write_model
from tools.benchmarks.sharing import Bench, one_prompt

DENSE = dict(
    QWEN3_06B,
    vocab_size=16_384,
    hidden_size=512,
    intermediate_size=1536,
    num_hidden_layers=8,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=64,
)
SHAPES = {"dense": DENSE, "MoE": with_experts(DENSE, experts=8, active=2, width=256)}


def measure(model: str, warm_up: str, length: int, recompute: bool) -> tuple[float, float, float]:
    """Bytes: the estimate, its activations, and the measured peak beyond the libraries.

    The update has two micro-batches of one sequence each, and Adam has its moments already.
    """
    settings = [f"train.micro_batch_tokens={length}", f"train.recompute={recompute}", "model.dtype=float32"]
    with open_mesh(Layout()) as mesh:
        Bench(warm_up, mesh, *settings).update(one_prompt(8, 2, 8), share=False)  # loads the libraries
        before = reset_peak(mesh.device)
        bench = Bench(model, mesh, *settings)
        bench.step()
        bench.update(one_prompt(length // 8, 2, length - length // 8), share=False, keep_gradient=False)
        estimate, activations = bench.estimate(length)
        return estimate, activations, peak_bytes(mesh.device) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 4096])
    lengths = parser.parse_args().lengths
    assert not torch.cuda.is_available(), "on a GPU, `make gpu-check` makes this comparison"
    print("| Model | Tokens | Recomputation | Estimated GiB | Of those, activations | Measured GiB | Error |")
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        warm_up = write_model(Path(folder, "small"), SMALL)
        for name, length, recompute in product(SHAPES, lengths, (False, True)):
            model = write_model(Path(folder, name), SHAPES[name])
            estimate, activations, measured = fresh.submit(
                measure, model, warm_up, length, recompute
            ).result()
            print(
                f"| {name} | {length:,} | {'on' if recompute else 'off'} | {estimate / GIB:.2f} "
                f"| {activations / GIB:.2f} | {measured / GIB:.2f} | {estimate / measured - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
