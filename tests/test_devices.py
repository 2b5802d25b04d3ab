"""On a CPU the host and the run's device are one, so this keeps them apart by where each tensor came from."""

import sys
import traceback
import weakref
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers a backend whose collectives reach nobody
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.algorithms.estimators import ESTIMATORS
from megarl.distributed.groups import HostGroup
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Job
from megarl.models.placement import checkpoint_placement
from megarl.resharding.transfer import carve
from tests.support.running import small_job, train_here, write_jsonl
from tools.benchmarks.sharing import Bench, one_prompt

# These take host tensors beside device tensors on CUDA too.
MAY_MIX = {"copy_", "__getitem__"}

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")


def tensors_in(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def our_line():
    """The innermost line outside torch and Megatron's CPU stand-in, if it is megarl's or this file's."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__", "").startswith(("torch", "megarl.compat.megatron")):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return f"{module}:{frame.f_lineno}" if module.startswith(("megarl.", __name__)) else None


class Devices(TorchFunctionMode):
    """A tensor is the host's if our code made it without a device, moved it there, or derived it from such.

    The host is named by a string, and the run's device by a `torch.device` or a tensor.
    """

    def __init__(self):
        super().__init__()
        self.faults, self.callers, self._host = set(), set(), weakref.WeakSet()

    def on_host(self, tensor):
        return type(tensor) is torch.Tensor and tensor.untyped_storage() in self._host

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        result, inputs = function(*args, **kwargs), list(tensors_in(*args, *kwargs.values()))
        places = [*args[1:], *kwargs.values()] if name == "to" else [kwargs.get("device")]
        line = our_line()
        if name == "cpu" or any(isinstance(place, str) and place == "cpu" for place in places):
            return self._moved(result, to_host=True) if line else result
        if any(isinstance(place, torch.device | torch.Tensor) for place in places):
            return self._moved(result, to_host=False) if name == "to" and self.on_host(result) else result
        sides = {self.on_host(tensor) for tensor in inputs if tensor.dim()}
        if line and len(sides) == 2 and name not in MAY_MIX:
            self.faults.add(f"{line}: {name} mixes the host's tensors with the device's")
        if line and name in ("numpy", "__array__") and not self.on_host(args[0]):
            self.faults.add(f"{line}: numpy cannot read the device")
        if all(map(self.on_host, inputs)) and (inputs or line):
            self._host.update(tensor.untyped_storage() for tensor in tensors_in(result))
        return result

    def _moved(self, tensor, to_host):
        copy = tensor.clone()
        if to_host:
            self._host.add(copy.untyped_storage())
        return copy


class DeviceCollectives(TorchDispatchMode):
    """Those of `megarl.distributed` are the host's own, and run over gloo."""

    def __init__(self, devices):
        super().__init__()
        self._devices = devices

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
            caller = next((name for name in modules if name.startswith("megarl.")), __name__)
            self._devices.callers.add(caller)
            with torch._C.DisableTorchFunction():
                if caller != "megarl.distributed.groups" and any(
                    map(self._devices.on_host, tensors_in(args))
                ):
                    self._devices.faults.add(f"{caller}: {operator} is given a tensor of the host")
        return operator(*args, **kwargs or {})


@contextmanager
def kept_apart():
    with Devices() as devices, DeviceCollectives(devices):
        yield devices


@pytest.fixture
def first_of_four(monkeypatch):
    """Rank 0 of TP 2 x CP 2. The other ranks do not exist, so the numbers mean nothing."""
    store, new_group = dist.HashStore(), dist.new_group
    monkeypatch.setattr(dist, "new_group", lambda ranks=None, **unused: new_group(ranks, backend="fake"))
    dist.init_process_group("fake", store=store, rank=0, world_size=4)
    monkeypatch.setattr(HostGroup, "reduce", lambda group, value, combine: value)
    yield Job(torch.device("cpu"), store).trainers(Layout(4, tp=2, cp=2, etp=2, sequence=True))
    dist.destroy_process_group()


def test_what_cuda_would_refuse_is_noticed(mesh):
    with kept_apart() as devices:
        here = torch.ones(2, device=mesh.device)
        dist.all_reduce(here * torch.ones(2).to(here) * torch.tensor(2.0))
        np.asarray(here.cpu())
        assert not devices.faults
        here.add(torch.ones(2))
        here.numpy()
        dist.all_reduce(torch.ones(4)[:2] * 2)
    assert len(devices.faults) == 3


def test_our_collectives_are_given_tensors_of_the_device(models, first_of_four):
    with kept_apart() as devices:
        bench = Bench(str(models["qwen3"]), first_of_four, "algorithm.loss=gspo")
        bench.update(one_prompt(12, 2, 4), share=True)
        weights = bench.actor.weights(1)
        whole = checkpoint_placement(bench.actor.source.architecture, range(4))
        list(weights.stream(whole, partial(carve, weights.allocate(whole))))
    assert not devices.faults
    assert {
        "megarl.kernels.head",
        "megarl.workers.model",
        "megarl.resharding.transfer",
    } <= devices.callers


@pytest.mark.parametrize("sampling", [{}, {"rollout.top_p": 0.8}], ids=["whole", "truncated"])
def test_a_run_that_offloads_saves_and_resumes_keeps_them_apart(models, tmp_path, sampling):
    settings = small_job(
        models["mixed_moe"],
        tmp_path,
        model__dtype="bfloat16",
        algorithm__estimator="gae",
        algorithm__kl_coef=0.1,
        algorithm__kl_in="reward",
        rollout__offload=True,
        rollout__prompts_per_step=1,
        rollout__max_new_tokens=3,
        **sampling,
        train__optimizer_offload=True,
    )
    with Devices() as devices:
        for steps in (1, 2):
            train_here(settings | {"train.steps": steps}, "ppo")
    assert not devices.faults


@pytest.mark.parametrize("sampling", [{}, {"rollout.top_k": 20}], ids=["whole", "truncated"])
def test_a_teacher_and_the_estimator_none_keep_them_apart(models, tmp_path, sampling):
    settings = small_job(
        models["llama"],
        tmp_path,
        reward__fn="null",
        teacher__path=models["qwen3"],
        rollout__offload=True,
        rollout__prompts_per_step=1,
        rollout__max_new_tokens=3,
        **sampling,
    )
    with Devices() as devices:
        metrics = train_here(settings, "distill")
    assert not devices.faults
    assert metrics[0]["actor/grad_norm"] > 0


def test_adapters_that_offload_save_and_resume_with_staleness_keep_them_apart(models, tmp_path):
    settings = small_job(
        models["mixed_moe"],
        tmp_path,
        model__dtype="bfloat16",
        lora__rank=2,
        algorithm__estimator="gae",
        algorithm__kl_coef=0.1,
        rollout__offload=True,
        rollout__max_staleness=1,
        rollout__prompts_per_step=1,
        rollout__max_new_tokens=3,
    )
    with Devices() as devices:
        for steps in (1, 3):
            train_here(settings | {"train.steps": steps}, "ppo")
    assert not devices.faults


def test_supervised_training_and_its_evaluation_keep_them_apart(models, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "say", "completion": str(n)} for n in range(2)])
    settings = {"run.dir": tmp_path / "run", "model.path": models["llama"], "sft.rows_per_step": 2}
    with Devices() as devices:
        train_here(settings | {"data.train": rows, "data.eval": rows, "train.steps": 1}, "sft")
    assert not devices.faults


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name not in ("gae", "none")])
def test_the_other_estimators_keep_them_apart(models, mesh, name):
    bench = Bench(str(models["qwen3"]), mesh, f"algorithm.estimator={name}")
    with Devices() as devices:
        bench.update(one_prompt(12, 2, 4), share=True)
    assert not devices.faults
