"""The local engine's fp32 kernels for x86 with AVX2, which gcc compiles from `cpu.c` at start-up.

On the few rows of a decode pass, torch's matrix libraries do not overlap memory reads with arithmetic, and
its small operations cost more to dispatch than to compute. Without these kernels, the engine uses torch's.
"""

import ctypes
import logging
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.errors import first_line

logger = logging.getLogger(__name__)

LANES = 8
"""Every length that a kernel sums over must be a multiple of this."""

_FLAGS = ["-O3", "-mavx2", "-mfma", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC"]
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_int64
_SIGNATURES = {
    "linear": [_POINTER] * 3 + [_SIZE] * 4,
    "attend": [_POINTER, _SIZE] * 2 + [_POINTER] * 5 + [_SIZE] * 8,
    "rms_norm": [_POINTER] * 3 + [_SIZE] * 2 + [ctypes.c_float, _SIZE],
    "swiglu": [_POINTER] * 2 + [_SIZE] * 3,
    "rotate": [_POINTER] * 3 + [_SIZE] * 5,
}


class CpuKernels:
    """The compiled kernels, on fp32 tensors. They run on the threads of torch's own OpenMP library."""

    def __init__(self) -> None:
        if not shutil.which("gcc"):
            raise FileNotFoundError("gcc is not installed")
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_suffix(".c"), Path(folder, "cpu_kernels.so")
            command = ["gcc", *_FLAGS, str(source), "-o", str(built), "-lmvec", "-lm"]
            compiled = subprocess.run(command, capture_output=True, text=True)
            if compiled.returncode:
                raise RuntimeError(f"gcc failed: {' '.join(compiled.stderr.split())}")
            self._library = ctypes.CDLL(str(built))
        for name, arguments in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.argtypes, function.restype = arguments, None

    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        """`rows @ weight.T`: [rows, out] from [rows, in] and [out, in]."""
        rows, (count, depth), (columns, width) = rows.contiguous(), rows.shape, weight.shape
        assert count and depth == width and depth % LANES == 0
        out = rows.new_empty(count, columns)
        threads = torch.get_num_threads()
        self._library.linear(_address(rows), _address(weight), _address(out), count, columns, depth, threads)
        return out

    def attend(
        self, query: Tensor, key_value: Tensor, cache: Tensor, places: Tensor, window: int | None
    ) -> Tensor:
        """Writes each row's key and value into `cache`, and returns its attention [rows, heads, head_dim].

        `query` is [rows, heads, head_dim], `key_value` [rows, 2 * kv heads, head_dim] and `cache`
        [2, slots, kv heads, room, head_dim]. `places` is [2, rows], the slots and positions within the cache.
        """
        (rows, heads, size), (_, slots, kv_heads, room, width) = query.shape, cache.shape
        assert key_value.shape == (rows, 2 * kv_heads, size) and size == width and size % LANES == 0
        assert query.stride()[1:] == key_value.stride()[1:] == (size, 1)
        assert query.dtype == key_value.dtype == torch.float32 and places.shape == (2, rows)
        group, threads, slots_at = heads // kv_heads, torch.get_num_threads(), _address(places, torch.int64)
        out, scratch = query.new_empty(rows, heads, size), query.new_empty(threads * group * (room + LANES))
        self._library.attend(
            *(query.data_ptr(), query.stride(0), key_value.data_ptr(), key_value.stride(0), _address(cache)),
            *(slots_at, slots_at + rows * torch.int64.itemsize, out.data_ptr(), scratch.data_ptr()),
            *(rows, slots, kv_heads, group, room, size, window or room, threads),
        )
        return out

    def rms_norm(self, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm of `states` [rows, size]."""
        states, (rows, size) = states.contiguous(), states.shape
        assert weight.shape == (size,) and size % LANES == 0
        out = states.new_empty(rows, size)
        threads = torch.get_num_threads()
        self._library.rms_norm(_address(states), _address(weight), _address(out), rows, size, eps, threads)
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """`silu(gate) * up`: [rows, width] from [rows, 2 * width]."""
        rows, both = gate_up.shape
        assert both % (2 * LANES) == 0
        out = gate_up.new_empty(rows, both // 2)
        self._library.swiglu(_address(gate_up), out.data_ptr(), rows, both // 2, torch.get_num_threads())
        return out

    def rotate_(self, states: Tensor, cos: Tensor, sin: Tensor, rotated: int) -> Tensor:
        """Applies RoPE to the first `rotated` heads of [rows, heads, head_dim]. Angles: [rows, 1, pairs]."""
        (rows, heads, size), pairs = states.shape, cos.shape[2]
        assert cos.shape == sin.shape == (rows, 1, pairs) and 2 * pairs <= size and rotated <= heads
        self._library.rotate(
            _address(states), _address(cos), _address(sin), rows, heads, rotated, size, pairs
        )
        return states


def _address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    assert tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()


@cache
def load_cpu_kernels() -> CpuKernels | None:
    """Compiles and checks the kernels. None without AVX2 or gcc, or if they disagree with torch."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    try:
        kernels = CpuKernels()
        _check(kernels)
    except Exception as error:  # whatever goes wrong, torch's kernels still work
        problem = f"{type(error).__name__}: {first_line(error)}"
        logger.warning(f"the local engine decodes without its CPU kernels, which is slower: {problem}")
        return None
    return kernels


def _check(kernels: CpuKernels) -> None:
    generator = torch.Generator().manual_seed(0)
    rows, weight, fused, cache = (
        torch.randn(shape, generator=generator)
        for shape in ((7, 32), (13, 32), (1, 4, 72), (2, 1, 1, 41, 72))
    )
    cos, sin, (low, high) = rows[:, None, :16].cos(), rows[:, None, :16].sin(), rows[:, None].chunk(2, 2)
    attended = kernels.attend(fused[:, :2], fused[:, 2:], cache, torch.tensor([[0], [40]]), None)
    pairs = {
        "linear": (kernels.linear(rows, weight), rows @ weight.T),
        "attend": (attended, F.scaled_dot_product_attention(fused[:, :2], cache[0, 0], cache[1, 0])),
        "rms_norm": (kernels.rms_norm(rows, weight[0], 0.1), torch.rms_norm(rows, [32], weight[0], 0.1)),
        "swiglu": (kernels.swiglu(rows), F.silu(rows[:, :16]) * rows[:, 16:]),
        "rotate": (
            kernels.rotate_(rows[:, None].clone(), cos, sin, 1),
            torch.cat([low * cos - high * sin, high * cos + low * sin], 2),
        ),
    }
    for name, (actual, expected) in pairs.items():
        if not (error := float((actual - expected).norm() / expected.norm())) < 1e-5:
            raise ValueError(f"{name} is off by {error:.1e}")
