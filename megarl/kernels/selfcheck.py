"""Start-up checks that compare fused kernels with their torch references on the run's own device."""

from collections.abc import Callable, Mapping
from dataclasses import astuple
from types import ModuleType

import torch
from torch import Tensor

from megarl.errors import RunError
from megarl.kernels import ops_for, torch_ops
from megarl.kernels.head import merge_shards
from megarl.kernels.types import Clipping

FusionCheck = Callable[[torch.dtype, torch.device], None]
"""Raises unless a fused operation agrees with plain PyTorch."""


def check_kernels(device: torch.device, dtype: torch.dtype) -> None:
    fused = ops_for(torch.empty(0, device=device))
    if fused is torch_ops:
        return
    expected = _run_kernels(torch_ops, device, dtype)
    for name, actual in _run_kernels(fused, device, dtype).items():
        # The gradient is stored in the model's dtype, where the last bit may round either way.
        tolerance = max(1e-4, 2 * torch.finfo(actual.dtype).eps)
        if not torch.allclose(actual, expected[name], rtol=tolerance, atol=1e-5):
            raise RunError(f"the Triton kernel {name} disagrees with PyTorch on {device}")


def compare_with_fp32(
    fused: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Raises unless `fused` in `dtype` has the output and gradients of `plain` in fp32, on random inputs."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes.values()]

    @torch.enable_grad()
    def results(function: Callable[..., Tensor], precision: torch.dtype) -> list[Tensor]:
        leaves = [tensor.to(precision).detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        d_output = torch.randn(output.shape, generator=generator.manual_seed(1)).to(device, dtype)
        return [output.detach(), *torch.autograd.grad(output, leaves, d_output.to(precision))]

    names = ["output", *(f"{name} gradient" for name in shapes)]
    for comparison in zip(names, results(fused, dtype), results(plain, torch.float32), strict=True):
        require_close(*comparison, dtype)


def require_close(name: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    difference = float((actual.float() - expected).norm() / expected.norm())
    if not difference < max(1e-4, 2 * torch.finfo(dtype).eps):
        raise ValueError(f"its {name} is off by {difference:.1e}")


def _run_kernels(ops: ModuleType, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(6, 4160, generator=generator).to(device)
    first, second, third, fourth = torch.randn(4, 6, generator=generator).to(device)
    labels = torch.tensor([0, 1, 77, 4095, 4096, 4149], device=device)
    offsets = torch.tensor([0, 1, 6], device=device)
    of_softmax: dict[str, Tensor] = {}
    for suffix, cap in {"": None, " with a cap": 2.5}.items():
        statistics = ops.softmax_statistics(logits, labels, 4150, 1.25, cap)
        softmax, gradient = merge_shards(statistics[None]), torch.empty_like(logits, dtype=dtype)
        ops.softmax_gradient_(logits.clone(), labels, 4150, 1.25, softmax, first, second, gradient, cap)
        of_softmax |= {f"softmax_statistics{suffix}": statistics, f"softmax_gradient{suffix}": gradient}
    return {
        **of_softmax,
        "clipped_terms": torch.stack(astuple(ops.clipped_terms(first, second, third, Clipping(0.8, 1.2)))),
        **{f"kl_terms {k}": torch.stack(astuple(ops.kl_terms(first, fourth, k))) for k in (1, 2, 3)},
        "gae": ops.gae(first, second, offsets, 0.9, 0.8),
        "group_advantages": ops.group_advantages(first, offsets, 1e-6),
        "group_advantages without eps": ops.group_advantages(first, offsets, None),
    }
