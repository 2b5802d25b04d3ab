"""Checks that an update survives a real refusal by the allocator, and frees what the failed pass held."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.estimates.memory import GIB
from megarl.workers.trial import try_worst_micro_batch
from tools.benchmarks.sharing import Bench, relative_error, sample
from tools.gpu_check.lab import BF16, Lab

_SAMPLES = 32


def out_of_memory(lab: Lab) -> None:
    """With room for half of a micro-batch's activations, the update and the trial both find a budget."""
    length = 8 if lab.toy else 512
    tokens, draw = _SAMPLES * length, np.random.default_rng(0)
    samples = [
        sample(n, 0, draw.integers(3, 100, 1), draw.integers(3, 100, length), n % 2) for n in range(_SAMPLES)
    ]
    settings = [BF16, f"train.micro_batch_tokens={tokens}"]
    with open_mesh(Layout()) as mesh:
        bench = Bench(lab.large(), mesh, *settings)
        bench.step()
        idle = lab.reset_peak()
        bench.update(samples, share=False, keep_gradient=False)
        room, held = int(lab.peak_gib(idle) * GIB / 2), _allocated(lab)
        expected = _gradient(bench)
        with _limited(lab, bench, room, tokens // 2):
            bench.update(samples, share=False, keep_gradient=False)
        error, leaked = relative_error(_gradient(bench), expected), (_allocated(lab) - held) / GIB
        lab.figures |= {"tokens before": tokens, "tokens after an update": bench.actor.budget.tokens}
        lab.figures |= {"error of the gradient": error, "GiB still held": leaked}
        assert bench.actor.budget.tokens < tokens, "the limit was never reached"
        assert error < 0.05 and leaked < 0.05

        bench = Bench(lab.large(), mesh, *settings)
        bench.step()
        with _limited(lab, bench, room, tokens // 2):
            found = try_worst_micro_batch(bench.actor, [bench.actor], length, None)
            bench.update(samples, share=False, keep_gradient=False)
        lab.figures |= {"tokens after the trial": found, "tokens after its update": bench.actor.budget.tokens}
        assert found < tokens


def _gradient(bench: Bench) -> torch.Tensor:
    return torch.cat([parameter.main_grad.flatten().cpu() for parameter in bench.actor.parameters.values()])


def _allocated(lab: Lab) -> int:
    gc.collect()
    return torch.cuda.memory_allocated() if lab.on_cuda else 0


@contextmanager
def _limited(lab: Lab, bench: Bench, room: int, tokens: int) -> Iterator[None]:
    """The allocator gives `room` more bytes.

    The CPU's has no such limit, and at toy size all fits into the GPU's smallest blocks. So there a layer
    asks for more than any device has whenever it sees over `tokens`.
    """
    if lab.toy:

        def ask_too_much(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            torch.empty(2**50 if len(inputs[0]) > tokens else 0, dtype=torch.uint8, device=lab.device)

        with bench.actor.stages[0].decoder.layers[-1].mlp.register_forward_pre_hook(ask_too_much):
            yield
        return
    torch.cuda.set_per_process_memory_fraction((lab.reset_peak() + room) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
