"""`megarl doctor`: what is installed and reachable, and how to mend what is not."""

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from megarl.config import RolloutConfig
from megarl.distributed import Layout, Mesh, check_shared, open_mesh, world_size
from megarl.engines.sglang.launch import check_allocator, find_python
from megarl.errors import UserError
from megarl.kernels.selfcheck import check_kernels

# By Python version. requirements/ pins the same.
STACKS = {
    "3.11": {"torch": "2.13.0", "megatron-core": "0.16.1"},
    "3.12": {"torch": "2.15.0", "megatron-core": "0.21.0"},
}
SGLANG = "1.0.1"
_SHARED_MEMORY_GIB = 4


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    fix: str | None = None
    fatal: bool = False

    def __str__(self) -> str:
        mark = "FAIL" if self.fatal else "warn" if self.fix else "ok"
        return f"{mark:<5} {self.subject:<19} {self.found}" + (
            f"\n{'':<26}Fix: {self.fix}" if self.fix else ""
        )


def examine(folder: Path) -> bool:
    """Prints the findings, and returns whether none is fatal."""
    if world_size() == 1:
        return _show(_machine())
    with open_mesh(Layout(world_size())) as mesh:
        machines = mesh.gather(
            (socket.gethostname(), _machine() if mesh.nodes.index(mesh.nodes[mesh.rank]) == mesh.rank else [])
        )
        findings = list(
            dict.fromkeys(finding for _, found in machines for finding in found if not finding.fix)
        )
        findings += [
            replace(each, found=f"{each.found} (on {name})")
            for name, found in machines
            for each in found
            if each.fix
        ]
        findings += [_collectives(mesh), _shared(folder, mesh)]
        return _show(findings) if mesh.rank == 0 else True


def _show(findings: list[Finding]) -> bool:
    print(*findings, sep="\n")
    return not any(finding.fatal for finding in findings)


def _machine() -> list[Finding]:
    return [*_versions(), *_cuda(), _transformer_engine(), _apex(), _sglang(), _shared_memory()]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    stack = STACKS.get("{}.{}".format(*sys.version_info), {})
    yield Finding("Python", platform.python_version(), None if stack else "use 3.11 or 3.12", not stack)
    for package, tested in stack.items():
        found = _version(package) or "not installed"
        if found.partition("+")[0] == tested:
            yield Finding(package, found)
        else:  # torch has a range that works, but megatron-core's internals change with every release
            yield Finding(
                package,
                f"{found}; tested with {tested}",
                f"pip install {package}=={tested}",
                package != "torch",
            )


def _cuda() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            yield Finding("CUDA and NCCL", "no GPU, so runs use the CPU and gloo")
        elif torch.version.cuda:
            fix = f"check nvidia-smi; it must support CUDA {torch.version.cuda}. Docker needs --gpus all"
            yield Finding("CUDA", "torch sees no GPU", fix)
        else:
            yield Finding("CUDA", "this torch is a CPU build", "install a CUDA build of torch")
        return
    name = f"{torch.version.cuda}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    old = torch.cuda.get_device_capability() < (8, 0)
    yield Finding("CUDA", name, "bf16 needs an A100 or later; set model.dtype=float32" if old else None)
    if dist.is_nccl_available():
        yield Finding("NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    else:
        yield Finding("NCCL", "not in this torch", "install torch's CUDA build for Linux", True)
    device = torch.device("cuda", torch.cuda.current_device())
    yield _trying(
        "Triton kernels", lambda: check_kernels(device, torch.float32), "install gcc and Python's headers"
    )
    yield _trying("Allocator", lambda: check_allocator(os.environ), "unset that variable")


def _trying(subject: str, action: Callable[[], object], fix: str) -> Finding:
    try:
        action()
    except Exception as error:
        return Finding(subject, str(error).strip().partition("\n")[0], fix, True)
    return Finding(subject, "works")


def _transformer_engine() -> Finding:
    install = "pip install --no-build-isolation 'transformer-engine[pytorch]'"
    if not importlib.util.find_spec("transformer_engine"):
        return Finding(
            "Transformer Engine",
            "not installed",
            f"for speed, {install}" if torch.cuda.is_available() else None,
        )
    # Megatron imports it whenever it is there, so a broken one stops every run.
    fix = f"{install}, or uninstall it"
    return _trying("Transformer Engine", lambda: importlib.import_module("transformer_engine.pytorch"), fix)


def _apex() -> Finding:
    spec, build = (
        importlib.util.find_spec("apex"),
        "build NVIDIA's apex from source, as docker/Dockerfile does",
    )
    if spec is None:
        return Finding("apex", "not installed; it is optional")
    if not any(
        Path(folder, "multi_tensor_apply").is_dir() for folder in spec.submodule_search_locations or ()
    ):
        return Finding(
            "apex", "this is PyPI's unrelated web package", f"pip uninstall apex; if wanted, {build}", True
        )
    if not importlib.util.find_spec("amp_C"):
        return Finding("apex", "built without its CUDA extensions", f"{build}, or uninstall it", True)
    return Finding("apex", _version("apex") or "installed")


def _sglang() -> Finding:
    try:
        python = find_python(RolloutConfig())
    except UserError:
        return Finding("SGLang", "not installed", "make install-sglang, or set rollout.engine=local")
    ask = [python, "-c", "import importlib.metadata as m; print(m.version('sglang'))"]
    found = subprocess.run(ask, capture_output=True, text=True).stdout.strip() or "missing"
    fix = None if found == SGLANG else f"make install-sglang, or install sglang=={SGLANG} there"
    return Finding("SGLang", f"{found} under {python}", fix)


def _shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free / 2**30 if os.access("/dev/shm", os.W_OK) else 0
    fix = "enlarge /dev/shm; in Docker, pass --ipc=host" if free < _SHARED_MEMORY_GIB else None
    return Finding("Shared memory", f"{free:.0f} GiB free", fix)


def _collectives(mesh: Mesh) -> Finding:
    values = torch.empty(1 << 24, device=mesh.device)
    for _ in range(2):  # the first sets up the connections
        values.fill_(mesh.rank + 1)
        mesh.barrier()
        began = time.perf_counter()
        dist.all_reduce(values)
        right = bool((values == mesh.size * (mesh.size + 1) // 2).all())
    found = f"{mesh.size} ranks sum 64 MiB over {dist.get_backend()} in {time.perf_counter() - began:.3f} s"
    if all(mesh.gather(right)):
        return Finding("Collectives", found)
    return Finding(
        "Collectives", "a sum is wrong", "run again with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1", True
    )


def _shared(folder: Path, mesh: Mesh) -> Finding:
    try:
        check_shared(folder.resolve(), "run.dir", mesh)
    except UserError as error:
        return Finding("Shared folder", str(error), "put run.dir on a file system that all nodes mount", True)
    return Finding("Shared folder", f"all ranks see {folder.resolve()}")
