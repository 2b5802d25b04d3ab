"""Lets unmodified megatron-core (0.16.1 and 0.21.0) import quietly, and train on CPU over gloo.

Megatron asks `torch.cuda` for its device, streams and random state. Without a GPU, each of its modules gets
an overlay of `torch` that answers those requests for the CPU. The real `torch.cuda` is untouched. With a GPU,
only the warning filters and `supply_missing_extensions` apply.
"""

import contextlib
import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from megarl.compat import gloo
from megarl.compat.cpu_matmul import project
from megarl.compat.weight_gradient import add_weight_gradient

_CPU = torch.device("cpu")
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")


@cache
def prepare_megatron() -> None:
    """Silences Megatron and, without a GPU, adapts it to the CPU. Call it before `megatron.core` loads."""
    # On every rank, Megatron warns of each missing optional package and of its own deprecated calls.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", message=r".*`?torch\.jit\.script")
    warnings.filterwarnings("ignore", message=r"`torch\.distributed\.\w+` is deprecated")
    warnings.filterwarnings("ignore", message=r".*was called without `pg_collection`")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    if torch.cuda.is_available():
        return
    if "megatron.core" in sys.modules:
        raise RuntimeError("without a GPU, megarl's workers must be imported before megatron.core")
    sys.meta_path.insert(0, _Finder())
    _patch_tensor_methods()


class _Overlay(ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, __wrapped__=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _no_op(*args: Any, **kwargs: Any) -> None:
    return None


class _FinishedWork:
    """A stand-in for a CUDA stream or event. On CPU, all work has finished by the time it is queried."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = _no_op

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> "_FinishedWork":
        return self


def _is_cuda(device: Any) -> bool:
    return str(device).startswith("cuda")


class _DeviceType(type):
    """Makes `torch.device("cuda")` the CPU while `isinstance(x, torch.device)` keeps working."""

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        return _CPU if args and _is_cuda(args[0]) else torch.device(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.device)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device=_CPU if _is_cuda(device) else device, **kwargs)

    return create


def _skip_for_one_rank(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Skips an in-place collective in a group of one, where gloo would copy the model several times."""

    def run(output: torch.Tensor, source: torch.Tensor, *, group: Any, **kwargs: Any) -> Any:
        if group.size() == 1 and output.data_ptr() == source.data_ptr() and not kwargs.get("async_op"):
            return None
        return collective(output, source, group=group, **kwargs)

    return run


def _matmul(left: torch.Tensor, right: torch.Tensor, **options: Any) -> torch.Tensor:
    """A faster `matmul` for Megatron's linear layers, which pass the transposed weight without autograd."""
    if options or torch.is_grad_enabled() or right.dim() != 2:
        return torch.matmul(left, right, **options)
    return project(left, right.T).detach()  # or autograd would treat the result as a view


@cache
def _torch_for_cpu() -> ModuleType:
    def rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.get_rng_state()

    cuda = _Overlay(
        torch.cuda,
        Event=_FinishedWork,
        Stream=_FinishedWork,
        current_device=lambda: _CPU,
        current_stream=_FinishedWork,
        default_generators=defaultdict(lambda: torch.default_generator),
        default_stream=_FinishedWork,
        empty_cache=_no_op,
        get_rng_state=rng_state,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        random=_Overlay(torch.cuda.random, get_rng_state=rng_state),
        stream=contextlib.nullcontext,
        synchronize=_no_op,
    )
    return _Overlay(
        torch,
        cuda=cuda,
        matmul=_matmul,
        device=_DeviceType("device", (), {}),
        **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
    )


def _patch_tensor_methods() -> None:
    """Patches `Tensor` methods globally, as no overlay can. `cuda` and `type` change only for Megatron."""
    real_cuda, real_type = torch.Tensor.cuda, torch.Tensor.type

    def from_megatron(package: str) -> bool:
        return bool(sys._getframe(2).f_globals.get("__name__", "").startswith(package))

    def cuda(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self if from_megatron("megatron.core") else real_cuda(self, *args, **kwargs)

    def type_(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # The optimizers tell dtypes apart by comparing with strings like "torch.cuda.FloatTensor".
        result = real_type(self, *args, **kwargs)
        if isinstance(result, str) and from_megatron("megatron.core.optimizer"):
            return result.replace("torch.", "torch.cuda.")
        return result

    for name, method in {"cuda": cuda, "type": type_, "record_stream": _no_op}.items():
        setattr(torch.Tensor, name, method)


def _patch_module(module: Any) -> None:
    """Applies the patches that single Megatron modules need in addition to the overlay."""
    match module.__name__.removeprefix("megatron.core."):
        case "jit":  # torch.compile would need a C++ compiler, and recompile for each length
            module.disable_jit_fuser()
        case "fusions.fused_bias_swiglu":  # uncompiled, its backward would take twelve passes
            module.swiglu_back = _swiglu_backward
        case "distributed.param_and_grad_buffer":
            module.dist_all_gather_func = _skip_for_one_rank(module.dist_all_gather_func)
            module.dist_reduce_scatter_func = _skip_for_one_rank(module.dist_reduce_scatter_func)
        case "tensor_parallel.mappings":
            lists = _Overlay(
                torch.distributed, all_gather=gloo.all_gather, reduce_scatter=gloo.reduce_scatter
            )
            module.torch = _Overlay(module.torch, distributed=lists)
            module.dist_all_gather_func = gloo.all_gather_into_tensor
            module.dist_reduce_scatter_func = gloo.reduce_scatter_tensor
        case "tensor_parallel.random":  # waits for CUDA to start before it sets a random state
            module._lazy_call = lambda callback: callback()
        case "transformer.moe.moe_utils":  # converts split sizes to numpy only for CUDA tensors
            module.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, record_stream=False: (
                tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
            )


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if vars(module).get("torch") is torch:
            vars(module)["torch"] = _torch_for_cpu()
        _patch_module(module)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.core") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def _swiglu_backward(d_output: torch.Tensor, gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, -1)
    result = torch.empty_like(gate_up)
    d_gate, d_up = result.chunk(2, -1)
    torch.ops.aten.silu.out(gate, out=d_up).mul_(d_output)
    torch.ops.aten.silu_backward.grad_input(torch.mul(d_output, up, out=d_gate), gate, grad_input=d_gate)
    return result


def supply_missing_extensions() -> None:
    """Fills in what Megatron needs from Transformer Engine or apex, if they are missing. For any device."""
    from megatron.core.tensor_parallel import layers
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16.1's router reads it, but only TE defines it
    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
        layers._grad_accum_fusion_available = True
