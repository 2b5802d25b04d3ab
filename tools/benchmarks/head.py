"""The output head with the clipped loss, forward and backward: fused, in plain PyTorch, and in Liger."""

import importlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from megarl.algorithms.losses import PolicyTokens, clipped
from megarl.config.algorithm import AlgorithmConfig
from megarl.kernels.head import OutputHead

TEMPERATURE = 0.8


class Problem:
    """Each way returns the gradients of the hidden states and the weight, and its memory includes both."""

    def __init__(
        self, sequences: int, length: int, hidden: int, vocab: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        torch.manual_seed(0)
        tokens, self.sequences, self.device = sequences * length, sequences, device
        self.hidden = torch.randn(tokens, hidden, dtype=dtype, device=device, requires_grad=True)
        self.weight = (torch.randn(vocab, hidden, dtype=dtype, device=device) * hidden**-0.5).requires_grad_()
        self.labels = torch.randint(vocab, (tokens,), device=device)
        self.advantages = torch.randn(sequences, device=device).repeat_interleave(length)

    def fused(self) -> tuple[Tensor, ...]:
        def loss(chunk: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
            old = logprobs.detach()
            tokens = PolicyTokens(logprobs, entropy, {}, None, old, old, None, self.advantages[chunk])
            return clipped(tokens, AlgorithmConfig()).loss.sum() / len(self.labels)

        d_weight = torch.zeros_like(self.weight, dtype=torch.float32)
        return OutputHead(self.weight, len(self.weight), TEMPERATURE).backpropagate(
            self.hidden, self.labels, loss, d_weight
        ), d_weight

    def fused_with_mkl(self) -> tuple[Tensor, ...]:
        """With the matrix library that `naive` gets on a CPU."""
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return self.fused()

    def naive(self) -> tuple[Tensor, ...]:
        """Like `fused`, it gives the entropy for the log."""
        logits = (self.hidden @ self.weight.T).float() / TEMPERATURE
        distribution = logits.log_softmax(-1)
        with torch.no_grad():
            self.entropy = -(distribution.exp() * distribution).sum(-1)
        logprobs = distribution.gather(1, self.labels[:, None])[:, 0]
        ratio = (logprobs - logprobs.detach()).exp()
        loss = -torch.min(ratio * self.advantages, ratio.clamp(0.8, 1.2) * self.advantages).mean()
        return torch.autograd.grad(loss, [self.hidden, self.weight])

    def liger(self) -> tuple[Tensor, ...]:
        module = importlib.import_module("liger_kernel.chunked_loss.grpo_loss")
        fused = module.LigerFusedLinearGRPOLoss(
            beta=0.0,
            temperature=TEMPERATURE,
            use_ref_model=False,
            loss_type="bnpo",
            compiled=self.hidden.is_cuda,
        )
        labels = self.labels.view(self.sequences, -1)
        advantages = self.advantages.view(self.sequences, -1)[:, 0]
        loss, _ = fused(
            self.hidden.view(*labels.shape, -1), self.weight, labels, torch.ones_like(labels), advantages
        )
        return torch.autograd.grad(loss, [self.hidden, self.weight])


def reset_peak(device: torch.device) -> int:
    """Returns the bytes in use: resident on a CPU, and reserved on a GPU."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes(device)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def measure(way: Callable[[], object], device: torch.device, repeats: int = 3) -> tuple[float, float]:
    """The median seconds, and the most MiB beyond what was in use before."""
    if on_cuda := device.type == "cuda":
        way()  # compiles
    before, seconds = reset_peak(device), []
    for _ in range(repeats):
        began = time.perf_counter()
        way()
        if on_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return median(seconds), (peak_bytes(device) - before) / 2**20


def main() -> None:
    print("| Tokens | Way | Seconds | MiB | Of those, the hidden states' gradient |")
    for sequences, ways, repeats in ((4, ("fused", "fused_with_mkl", "naive"), 3), (40, ("fused",), 1)):
        problem = Problem(sequences, 1024, 576, 49_152, torch.float32, torch.device("cpu"))
        for way in ways:
            seconds, memory = measure(getattr(problem, way), problem.device, repeats)
            tokens, gradient = len(problem.labels), problem.hidden.nbytes >> 20
            print(f"| {tokens:,} | {way} | {seconds:.2f} | {memory:.0f} | {gradient} |", flush=True)


if __name__ == "__main__":
    main()
