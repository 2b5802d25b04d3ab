"""`megarl doctor`: checks the installation, the machine and the cluster, and says how to fix each problem."""

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import resource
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

from megarl.config.engine import EngineConfig
from megarl.distributed.groups import check_shared
from megarl.distributed.ranks import Job
from megarl.distributed.startup import open_job, world_size
from megarl.engines.sglang import installation
from megarl.engines.sglang.launch import check_allocator, find_python
from megarl.errors import UserError, first_line
from megarl.kernels.selfcheck import check_kernels
from megarl.processes.confinement import Confinement, has_landlock

# The tested package versions for each Python version, as pinned in requirements/.
STACKS = {
    "3.11": {"torch": "2.13.0", "megatron-core": "0.16.1"},
    "3.12": {"torch": "2.15.0", "megatron-core": "0.21.0"},
}
SGLANG = installation.VERSION
_OLDEST_DRIVER = 580  # for CUDA 13
_SHARED_MEMORY_GIB = 4
_OPEN_FILES = 8192  # two or three for each of a thousand ranks, and one for each running request


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report. It is a warning if it has a `fix`, and a failure if it is `fatal`."""

    subject: str
    found: str
    fix: str | None = None
    fatal: bool = False

    def __str__(self) -> str:
        if not self.fix:
            return f"{'ok':<5} {self.subject:<19} {self.found}"
        mark = "FAIL" if self.fatal else "warn"
        return f"{mark:<5} {self.subject:<19} {self.found}\n{'':<26}Fix: {self.fix}"


def examine(folder: Path) -> bool:
    """Prints the findings, and returns False if any is fatal. `folder` should be shared by all nodes."""
    if world_size() == 1:
        return _print_findings(_check_machine())
    with open_job(world_size()) as job:
        is_first_on_node = job.nodes.index(job.nodes[job.rank]) == job.rank
        machines = job.gather((socket.gethostname(), _check_machine() if is_first_on_node else []))
        by_host = [(host, finding) for host, on_host in machines for finding in on_host]
        findings = list(dict.fromkeys(finding for _, finding in by_host if not finding.fix))
        findings += [replace(bad, found=f"{bad.found} (on {host})") for host, bad in by_host if bad.fix]
        findings += [_collectives(job), _shared_folder(folder, job)]
        return _print_findings(findings) if job.rank == 0 else True


def _print_findings(findings: list[Finding]) -> bool:
    print(*findings, sep="\n")
    return not any(finding.fatal for finding in findings)


def _check_machine() -> list[Finding]:
    packages = [*_versions(), *_cuda(), _transformer_engine(), _apex(), _deepep(), *_sglang()]
    return [*packages, _sandbox(), _cores(), _shared_memory(), _open_files()]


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
            fix = f"pip install {package}=={tested}"
            yield Finding(package, f"{found}; tested with {tested}", fix, fatal=package != "torch")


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
        yield Finding("NCCL", "not in this torch", "install torch's CUDA build for Linux", fatal=True)
    device = torch.device("cuda", torch.cuda.current_device())
    fix = "install gcc and Python's headers"
    yield _try_check("Triton kernels", lambda: check_kernels(device, torch.float32), fix)
    yield _try_check("Allocator", lambda: check_allocator(os.environ), "unset that variable")


def _try_check(subject: str, action: Callable[[], object], fix: str) -> Finding:
    try:
        action()
    except Exception as error:
        return Finding(subject, first_line(error), fix, fatal=True)
    return Finding(subject, "works")


def _transformer_engine() -> Finding:
    name, install = "Transformer Engine", "pip install --no-build-isolation 'transformer-engine[pytorch]'"
    if not importlib.util.find_spec("transformer_engine"):
        advice = f"for speed, {install}" if torch.cuda.is_available() else None
        return Finding(name, "not installed", advice)
    # Megatron imports it whenever it is installed, so a broken one stops every run.
    fix = f"{install}, or uninstall it"
    return _try_check(name, lambda: importlib.import_module("transformer_engine.pytorch"), fix)


def _apex() -> Finding:
    spec = importlib.util.find_spec("apex")
    build = "build NVIDIA's apex from source, as docker/Dockerfile does"
    if spec is None:
        return Finding("apex", "not installed; it is optional")
    folders = spec.submodule_search_locations or ()
    if not any(Path(folder, "multi_tensor_apply").is_dir() for folder in folders):
        fix = f"pip uninstall apex; if wanted, {build}"
        return Finding("apex", "this is PyPI's unrelated web package", fix, fatal=True)
    if not importlib.util.find_spec("amp_C"):
        return Finding("apex", "built without its CUDA extensions", f"{build}, or uninstall it", fatal=True)
    return Finding("apex", _version("apex") or "installed")


def _deepep() -> Finding:
    if not importlib.util.find_spec("deep_ep"):
        return Finding("DeepEP", "not installed; it is optional")
    # Megatron imports it whenever it is installed, and catches only ImportError.
    try:
        importlib.import_module("deep_ep")
    except Exception as error:
        fix, fatal = "build it for this torch and NCCL, or uninstall it", not isinstance(error, ImportError)
        return Finding("DeepEP", f"does not import: {first_line(error)}", fix, fatal)
    return Finding("DeepEP", "imports; a run with parallel.ep checks it")


def _sglang() -> Iterator[Finding]:
    try:
        python = find_python(EngineConfig())
    except UserError:
        yield Finding("SGLang", "not installed", "make install-sglang, or set rollout.engine=local")
        return
    installed = installation.describe(python)
    fix = None if installed.version == SGLANG else f"make install-sglang, or install sglang=={SGLANG} there"
    yield Finding("SGLang", f"{installed.version or 'missing'} under {python}", fix)
    if installed.version and torch.cuda.is_available():
        yield from [_sglang_build(installed), _driver(), _nvcc(), _compiler(installed)]


def _sglang_build(installed: installation.Installation) -> Finding:
    install, tested = installation.INSTALL_FOR_CUDA, installation.TESTED_CUDA
    if installed.for_cpu_only:
        return Finding("SGLang's build", "for the CPU only", install, fatal=True)
    if installed.cuda != tested:
        found = f"CUDA {installed.cuda}; SGLang is tested with {tested}"
        return Finding("SGLang's build", found, f"remove .venv-sglang, and {install}")
    return Finding("SGLang's build", f"CUDA {installed.cuda}")


def _driver() -> Finding:
    version = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader") or ""
    major = re.match(r"\d+", version)
    if not major:
        return Finding("Driver", "nvidia-smi does not say", f"see that it is {_OLDEST_DRIVER} or later")
    fix = f"SGLang needs CUDA 13, and so driver {_OLDEST_DRIVER} or later"
    return Finding("Driver", version.split()[0], fix if int(major[0]) < _OLDEST_DRIVER else None)


def _nvcc() -> Finding:
    """Looks for nvcc where SGLang does. SGLang uses the one in its own packages only if there is none."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    release = re.search(r"release (\d+\.\d+)", _output(nvcc, "--version") or "")
    fix = "SGLang compiles kernels as it runs; point CUDA_HOME at a CUDA 13 toolkit"
    if not release:
        return Finding("nvcc", f"none at {nvcc}", fix)
    return Finding("nvcc", f"{release[1]} at {nvcc}", None if release[1].startswith("13.") else fix)


def _compiler(installed: installation.Installation) -> Finding:
    compiler = os.environ.get("CXX", "c++")
    if _output(compiler, "-std=c++20", "-fsyntax-only", "-x", "c++", os.devnull) is None:
        fix = "SGLang compiles kernels as it runs; install or load a recent g++"
        return Finding("C++ compiler", f"{compiler} is missing or has no C++20", fix)
    if not installed.headers:
        return Finding("C++ compiler", "SGLang's Python has no Python.h", "install Python's headers")
    return Finding("C++ compiler", f"{compiler} has C++20")


def _output(*command: str) -> str | None:
    """Returns the command's stdout, or None if the program is missing, fails or hangs."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _cores() -> Finding:
    """Each GPU has a trainer and an SGLang scheduler, which both keep a core busy."""
    usable = len(os.sched_getaffinity(0))
    few = usable < 2 * torch.cuda.device_count()
    fix = "allow at least two a GPU; under Slurm, pass --cpu-bind=none to srun" if few else None
    return Finding("CPU cores", f"{usable} of {os.cpu_count()} usable", fix)


def _shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free / 2**30 if os.access("/dev/shm", os.W_OK) else 0
    fix = "enlarge /dev/shm; in Docker, pass --ipc=host" if free < _SHARED_MEMORY_GIB else None
    return Finding("Shared memory", f"{free:.0f} GiB free", fix)


def _open_files() -> Finding:
    """A run raises its own soft limit, so only the hard one matters."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    fix = "raise `ulimit -Hn` for a large job; in Docker, pass --ulimit nofile=1048576"
    return Finding("Open files", f"at most {hard:,}", fix if hard < _OPEN_FILES else None)


def _sandbox() -> Finding:
    try:
        Confinement()
    except UserError:
        return Finding("Sandbox", "no libseccomp", "install it, for the `math` and `code` rewards")
    if has_landlock():
        return Finding("Sandbox", "seccomp and Landlock")
    return Finding("Sandbox", "seccomp, without Landlock", "use Linux 5.13 or later, for the `code` reward")


def _collectives(job: Job) -> Finding:
    values = torch.empty(1 << 24, device=job.device)
    for _ in range(2):  # the first sets up the connections
        values.fill_(job.rank + 1)
        job.barrier()
        began = time.perf_counter()
        dist.all_reduce(values)
        is_correct = bool((values == job.size * (job.size + 1) // 2).all())
    found = f"{job.size} ranks sum 64 MiB over {dist.get_backend()} in {time.perf_counter() - began:.3f} s"
    if all(job.gather(is_correct)):
        return Finding("Collectives", found)
    fix = "run again with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1"
    return Finding("Collectives", "a sum is wrong", fix, fatal=True)


def _shared_folder(folder: Path, job: Job) -> Finding:
    try:
        check_shared(folder.resolve(), "run.dir", job)
    except UserError as error:
        fix = "put run.dir on a file system that all nodes mount"
        return Finding("Shared folder", str(error), fix, fatal=True)
    return Finding("Shared folder", f"all ranks see {folder.resolve()}")
