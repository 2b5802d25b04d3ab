"""Compiles the kernels for real GPUs, which needs none, and prints what their machine code shows.

Each is specialised as Triton would for the arguments that our launchers really pass.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from megarl.kernels import triton_ops
from megarl.kernels.types import Clipping, Softmax

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64", int: "i32", float: "fp32"}


class Recorder:
    def __init__(self, kernel, launches):
        self.kernel, self.launches = kernel, launches

    def __getitem__(self, grid):
        return lambda *arguments, **options: self.launches.append((self.kernel, arguments, options))


def record_launches():
    launches = []
    for name, kernel in list(vars(triton_ops).items()):
        if name.endswith("_kernel"):
            setattr(triton_ops, name, Recorder(kernel, launches))
    x, ids = torch.zeros(3), torch.zeros(3, dtype=torch.int64)
    for dtype, width, valid in (
        (torch.float32, 49_152, 49_152),
        (torch.bfloat16, 128_256, 128_256),
        (torch.bfloat16, 151_936, 151_936),
        (torch.bfloat16, 151_936 // 8, 151_936 // 8 - 3),
    ):
        logits, out = torch.empty(3, width), torch.empty(3, width, dtype=dtype)
        cap = 30.0 if width == 128_256 else None
        triton_ops.softmax_statistics(logits, ids, valid, 1.0, cap)
        triton_ops.softmax_gradient_(
            logits, ids, valid, 1.0, Softmax(x, x, x, x), x, x if valid < width else None, out, cap
        )
    for dtype, heads, kv_heads, dim in ((torch.float32, 9, 3, 64), (torch.bfloat16, 16, 8, 128)):
        states, cache = (
            torch.empty(3, heads, dim, dtype=dtype),
            torch.empty(3, kv_heads, 100, dim, dtype=dtype),
        )
        triton_ops.rotate(states, x, x, 1.0)
        triton_ops.attend_to_cache(states, cache, cache, ids)
    for optional in (None, x):
        triton_ops.gae(x, optional, ids, 0.9, 0.8)
        triton_ops.group_advantages(x, ids, None if optional is None else 1e-6)
    triton_ops.clipped_terms(x, x, x, Clipping(0.8, 1.2))
    for order in (1, 2, 3):
        triton_ops.kl_terms(x, x, order)
    return launches


def specialise(kernel, arguments):
    signature, constants, attributes = {}, {}, {}
    for number, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        assert value is not None or not parameter.annotation_type, f"{parameter.name} cannot be None"
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = TYPES[value.dtype if torch.is_tensor(value) else type(value)]
        if torch.is_tensor(value) or (isinstance(value, int) and value % 16 == 0):
            attributes[(number,)] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, attributes)


def inspect(kernel, arguments, options, architecture):
    built = triton.compile(specialise(kernel, arguments), GPUTarget("cuda", architecture, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        usage = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
        code = subprocess.check_output([TOOLS / "nvdisasm", file.name], text=True)
    return {
        "kernel": kernel.__name__,
        "architecture": architecture,
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "reads_logits": "logits" in kernel.arg_names,
        "wide_loads": bool(re.search(r"LDG[.\w]*\.128", code)),
    }


if __name__ == "__main__":
    print(json.dumps([inspect(*launch, int(sys.argv[1])) for launch in record_launches()]))
