"""The experts' adapters, forward and backward: in grouped products, and in a loop over the experts."""

import argparse
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megarl.distributed.startup import local_device
from megarl.models.blocks.experts.stacked import grouped_low_rank, low_rank_by_expert
from tools.benchmarks.recurrent import median_seconds
from tools.benchmarks.sharing import relative_error


@dataclass(frozen=True)
class Comparison:
    loop_seconds: float
    grouped_seconds: float
    error: float  # the worst of the output and the three gradients


def compare(experts: int, rows: int, hidden: int, width: int, rank: int, dtype: torch.dtype) -> Comparison:
    """Compares both ways on the gate and up adapter, with `rows` routed to the experts at random."""
    device, generator = local_device(), torch.Generator().manual_seed(0)
    counts = torch.randint(experts, (rows,), generator=generator).bincount(minlength=experts)
    shapes = (rows, 2 * width), (rows, hidden), (experts, 2 * rank, hidden), (experts, 2 * width, 2 * rank)
    slope, *inputs = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    tokens, a, b = (each.requires_grad_() for each in inputs)

    def one_pass(grouped: bool) -> list[Tensor]:
        output = (grouped_low_rank if grouped else low_rank_by_expert)(tokens, a, b, counts)
        return [output.detach(), *torch.autograd.grad(output, inputs, slope)]

    pairs = zip(one_pass(True), one_pass(False), strict=True)
    error = max(relative_error(found.float(), expected.float()) for found, expected in pairs)
    loop, grouped = median_seconds([partial(one_pass, False), partial(one_pass, True)], repeats=7)
    return Comparison(loop, grouped, error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16)
    rank = parser.parse_args().rank
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    print("| Experts | Rows | Hidden | Width | Loop, ms | Grouped, ms | Ratio | Difference |")
    for shape in ((128, 1024, 256, 128), (128, 1024, 2048, 768), (128, 8192, 2048, 768)):
        found = compare(*shape, rank, dtype)
        loop, grouped, sizes = 1000 * found.loop_seconds, 1000 * found.grouped_seconds, map(str, shape)
        print(
            f"| {' | '.join(sizes)} | {loop:.1f} | {grouped:.1f} | {loop / grouped:.2f} | {found.error:.0e} |"
        )


if __name__ == "__main__":
    main()
