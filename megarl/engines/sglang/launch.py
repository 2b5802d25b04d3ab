"""The interpreter, arguments and environment of an SGLang server."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

import megarl.compat
from megarl.config.engine import EngineConfig
from megarl.engines.sglang.capacity import Capacity
from megarl.engines.sglang.installation import VERSION
from megarl.engines.sglang.model import ServedModel, served_modules
from megarl.errors import UserError
from megarl.models.adapter import Adapter

COMPAT = Path(megarl.compat.__file__).parent
KEEP_ALIVE_SECONDS = 86_400  # how long a server keeps an idle connection; SGLang's default is 5

# SGLang refuses requests that come within a few tokens of its context length.
_CONTEXT_MARGIN = 8
_CPU_STATES = 256  # a delta net's state slots on a CPU, for running requests and cached prefixes
# With torchrun's variables SGLang would join the trainer's rendezvous and hang. The others tune Megatron,
# or would number SGLang's devices differently from ours, and CUDA IPC handles carry those numbers.
_NOT_INHERITED = (
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "GROUP_",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "PYTHONDONTWRITEBYTECODE",
    "RANK",
    "ROLE_",
    "SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS",
    "SGLANG_RETURN_ORIGINAL_LOGPROB",
    "TORCHELASTIC_",
    "TRITON_INTERPRET",
    "WORLD_SIZE",
)


@dataclass(frozen=True)
class Site:
    """Where one node's server of a replica runs: its device, ports and addresses."""

    device: torch.device  # of the replica's first rank on this node
    port: int
    rendezvous_port: int
    address: str = "127.0.0.1"  # at which the replica's other nodes reach this one
    leader_address: str = "127.0.0.1"
    nodes: int = 1
    node: int = 0


@dataclass(frozen=True)
class GpuShare:
    """What a server takes of its GPUs."""

    fraction: float  # of their free memory
    capacity: Capacity
    capability: tuple[int, int] = (9, 0)  # the CUDA compute capability


def check_allocator(environment: Mapping[str, str]) -> None:
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if "expandable_segments:true" in environment.get(name, "").lower().replace(" ", ""):
            raise UserError(
                f"remove expandable_segments from {name}: SGLang cannot release such memory, "
                "and CUDA IPC cannot share it in most containers"
            )


def find_python(config: EngineConfig) -> str:
    if config.sglang_python:
        if executable := shutil.which(os.path.expanduser(config.sglang_python)):
            return executable
        raise UserError(f"rollout.sglang_python: no such interpreter: {config.sglang_python}")
    # Prefer this interpreter: a checkout that is mounted into the image brings along the host's venv.
    installed = importlib.metadata.distributions(name="sglang")
    if any(package.version.partition("+")[0] == VERSION for package in installed):
        return sys.executable
    for folder in (COMPAT.parents[1], Path.cwd()):
        if (python := folder / ".venv-sglang/bin/python").exists():
            return str(python)
    if importlib.util.find_spec("sglang"):
        return sys.executable
    raise UserError(
        "SGLang is not installed: run `make install-sglang` in a checkout, install megarl's `sglang` extra, "
        "name an interpreter in rollout.sglang_python, or set rollout.engine=local"
    )


def server_arguments(
    model: ServedModel, config: EngineConfig, site: Site, key: str, share: GpuShare | None = None
) -> list[str]:
    """The server's command-line flags. A server on GPUs needs a `share`."""
    assert config.max_context
    options: dict[str, object] = {
        "model-path": model.folder,
        "load-format": "dummy",
        "dtype": model.dtype,
        "context-length": config.max_context + _CONTEXT_MARGIN,
        "tp-size": config.tp,
        "ep-size": config.ep,
        "attn-dp-size": config.attention_dp,
        "host": "127.0.0.1",  # only the leader, which is on this node, talks to it
        "port": site.port,
        "api-key": key,
        "admin-api-key": key,
        "grammar-backend": "none",
        "log-level-http": "warning",
    }
    switches = ["skip-tokenizer-init", "sleep-on-idle"]
    if model.takes_images:
        options["image-processor-backend"] = "pil"  # as in the trainer
        # Without the first, SGLang tokenises a prompt again. With the last, each rank has the whole tower.
        switches += ["enable-token-space-processor", "no-allow-local-media-files", "mm-enable-dp-encoder"]
    if model.returns_routes:
        switches.append("enable-return-routed-experts")
    if model.has_shared_experts:
        switches.append("disable-shared-experts-fusion")  # else they count among the routed ones
    if model.dtype != "float32":
        switches.append("enable-fp32-lm-head")  # else logits are rounded to `dtype` before the softmax
    if site.nodes > 1 or config.attention_dp > 1:
        rendezvous = f"{site.leader_address}:{site.rendezvous_port}"
        options |= {"nnodes": site.nodes, "node-rank": site.node, "dist-init-addr": rendezvous}
    if site.nodes == 1 or config.attention_dp > 1:  # with attention DP, SGLang only checks that it is free
        options["nccl-port"] = site.rendezvous_port
    if site.device.type == "cuda":
        assert share
        options |= {"base-gpu-id": site.device.index, "mem-fraction-static": share.fraction}
        options["moe-runner-backend"] = "triton"  # others reorder the experts' weights after loading
        if config.layout.fp8 and share.capability >= (10, 0):
            options["fp8-gemm-backend"] = "triton"  # DeepGEMM repacks the scales there, so none can load
        # SGLang captures graphs up to this batch size. If unset, graphs stop at 256 on an H100, but batches
        # grow beyond that.
        running = min(config.max_concurrency or share.capacity.requests, share.capacity.requests)
        options["max-running-requests"] = max(running, config.attention_dp)
        if model.is_recurrent:
            options["max-mamba-cache-size"] = share.capacity.state_slots
        switches.append("enable-memory-saver")
    else:
        options |= {"device": "cpu", "attention-backend": model.cpu_attention}
        options["max-total-tokens"] = config.max_context + 8192  # else it takes most of the host's memory
        if model.is_recurrent:
            options["max-mamba-cache-size"] = _CPU_STATES * config.attention_dp
        switches.append("disable-overlap-schedule")
    arguments = [f"--{name}={value}" for name, value in options.items()]
    if model.adapter:
        arguments += _adapter_arguments(model.adapter, config, site.device)
    return [*arguments, *(f"--{name}" for name in switches), *config.sglang_args]


def _adapter_arguments(adapter: Adapter, config: EngineConfig, device: torch.device) -> list[str]:
    arguments = ["--enable-weights-cpu-backup"] if config.offload and device.type == "cuda" else []
    if modules := served_modules(adapter, config.layout):
        # Without strict loading, SGLang skips a tensor whose name it does not know.
        arguments += ["--enable-lora", "--lora-strict-loading", f"--max-lora-rank={adapter.rank}"]
        arguments += ["--max-device-loras=2", "--lora-target-modules", *modules]
        arguments += ["--lora-backend=torch_native"] if device.type == "cpu" else []
    return arguments


def server_environment(
    inherited: Mapping[str, str], python: str, dtype: str, tp: int, site: Site
) -> dict[str, str]:
    environment = {name: value for name, value in inherited.items() if not name.startswith(_NOT_INHERITED)}
    environment["SGLANG_HOST_IP"] = site.address  # else SGLang finds one by connecting to a public host
    environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"  # for `_CONTEXT_MARGIN`
    environment["SGLANG_TIMEOUT_KEEP_ALIVE"] = str(KEEP_ALIVE_SECONDS)
    environment["SGLANG_MAMBA_CONV_DTYPE"] = dtype  # else a delta net's last inputs are kept in bf16
    # SGLang compiles kernels with its own environment's `ninja`, and warms up by calling itself over HTTP.
    environment["PATH"] = os.pathsep.join([os.path.dirname(python), inherited.get("PATH", os.defpath)])
    unproxied = inherited.get("no_proxy") or inherited.get("NO_PROXY")
    environment["no_proxy"] = environment["NO_PROXY"] = ",".join(filter(None, [unproxied, "127.0.0.1"]))
    if site.device.type == "cuda":
        environment["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = "1"  # else releasing the graphs does nothing
        # Pipeline stages leave unequal free memory. SGLang sizes by the fullest GPU, so a warning is enough.
        environment.setdefault("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", "0")
    else:
        cores = ",".join(map(str, range(os.cpu_count() or 1)))
        search_path = [str(COMPAT / "sglang_cpu"), *filter(None, [inherited.get("PYTHONPATH")])]
        environment |= {
            "PYTHONPATH": os.pathsep.join(search_path),
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * tp),
            "SGLANG_NCCL_SO_PATH": os.devnull,  # a CUDA build of torch would make it try NCCL
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            "TORCH_COMPILE_DISABLE": "1",
        }
    return environment
