"""Checks that memory goes where it should, and that `megarl check` knows how much there is.

At toy size the libraries outweigh the model, so sizes are noted but not judged.
"""

import math
import multiprocessing
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler

import torch

from megarl.checkpoints.slices import learner_slices
from megarl.checkpoints.state import TensorWriter
from megarl.compat.device_memory import return_to_driver
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Mesh
from megarl.distributed.startup import open_mesh
from megarl.estimates.memory import FRAGMENTATION, GIB
from tools.benchmarks.sharing import Bench, one_prompt, relative_error
from tools.gpu_check.lab import BF16, Lab


def shared_tensor(lab: Lab) -> None:
    """Another process writes to a view, as SGLang reads one."""
    tensor, (ours, theirs) = torch.ones(1000, device=lab.device), multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=_double, args=(theirs,), daemon=True)
    child.start()
    return_to_driver(lab.device)
    ours.send_bytes(ForkingPickler.dumps(tensor[10:20]))
    assert ours.poll(120), "the other process did not answer"
    lab.figures |= {"sum there": ours.recv(), "sum here": float(tensor.sum())}
    child.join()
    assert list(lab.figures.values()) == [20, 1010]


def _double(pipe: Connection) -> None:
    tensor = ForkingPickler.loads(pipe.recv_bytes())
    pipe.send(float(tensor.mul_(2).sum()))


def offload(lab: Lab) -> None:
    """The trainer leaves the device and comes back equal, and a checkpoint meanwhile pins nothing more."""
    with open_mesh(Layout()) as mesh:
        bench = Bench(lab.large(), mesh, BF16)
        bench.step()
        actor = bench.actor

        def in_use() -> float:
            return (lab.reset_peak() if lab.on_cuda else sum(m.resident_bytes for m in actor.memories)) / GIB

        weights, before = _weights(bench), in_use()
        writer = TensorWriter(lab.folder, learner_slices("actor", actor), actor.memories)
        for memory in actor.memories:
            memory.offload()
        after, pinned = in_use(), _pinned_gib(lab)
        written = writer.write(mesh)
        more_pinned = _pinned_gib(lab) - pinned
        for memory in actor.memories:
            memory.restore()
        lab.figures |= {"GiB before": before, "GiB after": after, "GiB pinned": pinned}
        lab.figures |= {"GiB saved": written.size / GIB, "GiB pinned by saving": more_pinned}
        assert torch.equal(_weights(bench), weights) and after < 0.05 * before and more_pinned < 0.01


def _pinned_gib(lab: Lab) -> float:
    return torch.cuda.host_memory_stats()["allocated_bytes.current"] / GIB if lab.on_cuda else 0.0


def _weights(bench: Bench) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten().cpu() for parameter in bench.actor.parameters.values()])


def optimizer_offload(lab: Lab) -> None:
    """No master weight is ever on the device, and the host's Adam takes the device's step."""
    path, moves = lab.large(), []
    with open_mesh(Layout()) as mesh:
        for on_host in (True, False):
            before = lab.reset_peak()
            bench = Bench(path, mesh, BF16, f"train.optimizer_offload={on_host}", "train.lr=0.01")
            start = _weights(bench).float()
            bench.step()
            per_parameter = lab.peak_gib(before) * GIB / len(start)
            lab.figures[f"peak bytes a parameter, Adam on the {'host' if on_host else 'device'}"] = (
                per_parameter
            )
            # A weight and its gradient are 6 bytes, and a master weight would be 4 more.
            assert per_parameter < 8 or not on_host or lab.toy
            bench.update(one_prompt(24, 2, 8), share=False, keep_gradient=False)
            bench.actor.optimizer.step()
            moves.append(_weights(bench).float() - start)
            del bench
    lab.figures["difference of the steps"] = difference = relative_error(*moves)
    assert difference < 0.05


def recomputation(lab: Lab) -> None:
    """Both kinds save memory, and the estimate holds with each and without, for dense layers and experts."""
    length = 64 if lab.toy else 8192
    with open_mesh(Layout()) as mesh:
        for label, path in (("dense", lab.large()), ("experts", lab.experts())):
            kept = _train_once(lab, f"{label}, kept", path, mesh, length, recompute=False)
            recomputed = _train_once(lab, f"{label}, recomputed", path, mesh, length, recompute=True)
            selective = _train_once(lab, f"{label}, selective", path, mesh, length, recompute="selective")
            assert max(recomputed, selective) < kept or lab.toy


def long_sequence(lab: Lab) -> None:
    """Sequences of 32,768 tokens need no mask of that size squared."""
    with open_mesh(Layout()) as mesh:
        _train_once(lab, "dense, recomputed", lab.large(), mesh, 256 if lab.toy else 32_768, recompute=True)


def _train_once(lab: Lab, label: str, path: str, mesh: Mesh, length: int, recompute: bool | str) -> float:
    """Returns the peak GiB, which must lie within the estimate and its margin for fragmentation."""
    before = lab.reset_peak()
    bench = Bench(path, mesh, BF16, f"train.recompute={recompute}", f"train.micro_batch_tokens={length}")
    bench.step()
    metrics = bench.update(
        one_prompt(length // 8, 2, length - length // 8), False, keep_gradient=False
    ).metrics
    peak, estimate = lab.peak_gib(before), bench.estimate(length)[0] / GIB
    lab.figures |= {f"{label}: GiB reserved": peak, f"{label}: GiB estimated": estimate}
    assert math.isfinite(metrics["actor/entropy"])
    assert lab.toy or peak <= estimate + FRAGMENTATION * torch.cuda.mem_get_info()[1] / GIB, label
    return peak
