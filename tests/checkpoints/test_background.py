"""A checkpoint is written behind the next step, from memory that the run goes on using."""

import errno
import threading
import time

import pytest
import torch

import megarl
from megarl.checkpoints import folders
from megarl.checkpoints.state import open_tensors
from megarl.compat import dist_checkpoint
from megarl.compat.dist_checkpoint import TensorSlice
from megarl.engines.local.decoding import Decoder
from megarl.workers.offload import Offloadable, copy_to_host
from tests.support import oracle
from tests.support.running import overrides, small_job, train_here


def stored(checkpoint):
    reader = open_tensors(checkpoint)
    tensors = {key: torch.empty(each.size) for key, each in reader.metadata.state_dict_metadata.items()}
    reader.fill([TensorSlice(key, t.shape, (0,) * t.dim(), t) for key, t in tensors.items()])
    return tensors


def hold_writer_until_the_next_rollout(monkeypatch):
    """That rollout in turn waits until half of the slices are written. Returns those written meanwhile."""
    generating, half_written, early = threading.Event(), threading.Event(), []
    serialise, decode, rollouts = dist_checkpoint.serialise, Decoder.start, []

    def held(tensor):
        assert generating.wait(60), "the next step did not begin"
        if not half_written.is_set():
            early.append(tensor)
            if len(early) == 60:
                half_written.set()
        return serialise(tensor)

    def waiting(*arguments):
        rollouts.append(1)
        if len(rollouts) == 2:
            generating.set()
            assert half_written.wait(60)
        return decode(*arguments)

    monkeypatch.setattr(dist_checkpoint, "serialise", held)
    monkeypatch.setattr(Decoder, "start", waiting)
    return early


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_holds_its_own_step_though_the_trainer_is_offloaded_meanwhile(
    models, tmp_path, monkeypatch, dtype
):
    changes = dict(model__dtype=dtype, rollout__offload=True, checkpoint__every=1)
    train_here(small_job(models["llama"], tmp_path / "alone", train__steps=1, **changes))
    early = hold_writer_until_the_next_rollout(monkeypatch)
    train_here(small_job(models["llama"], tmp_path / "behind", **changes))
    alone, behind = (stored(tmp_path / name / "run/checkpoints/step_000001") for name in ("alone", "behind"))
    assert len(early) == 60
    torch.testing.assert_close(behind, alone, rtol=0, atol=0)


def test_a_step_that_fails_still_leaves_the_checkpoint_before_it(models, tmp_path, monkeypatch):
    failed, serialise, decode, rollouts = threading.Event(), dist_checkpoint.serialise, Decoder.start, []

    def failing(*arguments):
        if rollouts:
            failed.set()
            raise megarl.UserError("injected")
        rollouts.append(1)
        return decode(*arguments)

    monkeypatch.setattr(dist_checkpoint, "serialise", lambda tensor: failed.wait(60) and serialise(tensor))
    monkeypatch.setattr(Decoder, "start", failing)
    with pytest.raises(megarl.UserError, match="injected"):
        train_here(small_job(models["llama"], tmp_path, checkpoint__every=1))
    assert folders.damage(tmp_path / "run/checkpoints/step_000001") is None


@pytest.mark.parametrize("steps", [1, 3])
def test_a_write_that_fails_ends_the_run_before_the_next_update(models, tmp_path, monkeypatch, steps):
    def full(tensor):
        raise OSError(errno.ENOSPC, "injected")

    monkeypatch.setattr(dist_checkpoint, "serialise", full)
    with pytest.raises(OSError, match="injected"):
        train_here(small_job(models["llama"], tmp_path, checkpoint__every=1, train__steps=steps))
    assert (tmp_path / "run/metrics.jsonl").read_text().count("\n") == 1
    assert (tmp_path / "run/status").read_text() == "running\n"
    assert not folders.list_checkpoints(tmp_path / "run/checkpoints")


def test_a_loop_that_leaves_early_is_not_finished_if_its_last_save_fails(models, tmp_path, monkeypatch):
    monkeypatch.setattr(dist_checkpoint, "serialise", lambda tensor: 1 / 0)
    settings = small_job(models["llama"], tmp_path, checkpoint__every=1)
    with pytest.raises(ZeroDivisionError), megarl.Run(megarl.load_config(overrides(settings))) as run:
        actor = megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)
        for step in run.steps(megarl.open_rollouts(run, megarl.Algorithm(run.config), actor), actor=actor):
            if step == 2:
                break
        run.finish(actor)
    assert (tmp_path / "run/status").read_text() == "running\n"


def test_an_interrupt_cancels_the_write(models, tmp_path, monkeypatch):
    serialise, written, decode, rollouts = dist_checkpoint.serialise, [], Decoder.start, []

    def slow(tensor):
        written.append(time.sleep(0.2))
        return serialise(tensor)

    def interrupting(*arguments):
        if rollouts:
            raise KeyboardInterrupt
        rollouts.append(1)
        return decode(*arguments)

    monkeypatch.setattr(dist_checkpoint, "serialise", slow)
    monkeypatch.setattr(Decoder, "start", interrupting)
    with pytest.raises(KeyboardInterrupt):
        train_here(small_job(models["llama"], tmp_path, checkpoint__every=1))
    count = len(written)
    time.sleep(0.5)
    assert len(written) == count and not folders.list_checkpoints(tmp_path / "run/checkpoints")


def test_large_tensors_are_written_in_parts_that_join_up(models, tmp_path, monkeypatch):
    train_here(small_job(models["mixtral"], tmp_path / "whole", train__steps=1))
    monkeypatch.setattr("megarl.checkpoints.slices.SLICE_BYTES", 3000)
    train_here(small_job(models["mixtral"], tmp_path / "parts", train__steps=1))
    whole, parts = (tmp_path / name / "run/checkpoints/step_000001" for name in ("whole", "parts"))
    assert len(open_tensors(parts).metadata.storage_data) > 2 * len(open_tensors(whole).metadata.storage_data)
    torch.testing.assert_close(stored(parts), stored(whole), rtol=0, atol=0)


def test_the_tensors_are_not_read_back_and_megatron_can_load_them(models, tmp_path, monkeypatch):
    read, checksum = [], folders._checksum
    monkeypatch.setattr(folders, "_checksum", lambda path: read.append(path.suffix) or checksum(path))
    train_here(small_job(models["llama"], tmp_path, train__steps=1))
    checkpoint = tmp_path / "run/checkpoints/step_000001"
    assert ".json" in read and ".distcp" not in read
    assert folders.damage(checkpoint) is None

    from megatron.core import dist_checkpointing

    from megarl.distributed.layout import Layout
    from megarl.distributed.startup import open_mesh

    with open_mesh(Layout()):
        loaded = dist_checkpointing.load_plain_tensors(str(checkpoint / "tensors"))
    for name, weight in oracle.read_tensors(tmp_path / "run/hf").items():
        assert torch.equal(loaded[f"actor/weight/{name}"], weight)


def test_any_view_of_an_offloaded_tensor_can_be_read():
    """The host's copy lies in pieces of 131,072, 65,536 and 3,392 bytes."""
    whole = torch.arange(50_000.0).view(500, 100).clone()
    views = [whole, whole[327:329], whole[300:, 40:60], whole[499, 99:]]
    expected, memory = [view.clone() for view in views], Offloadable(lambda: [whole])
    memory.offload()
    assert memory.resident_bytes == 0
    for view, wanted in zip(views, expected, strict=True):
        copy = copy_to_host([memory], view)
        assert torch.equal(copy, wanted) and copy.untyped_storage().nbytes() == wanted.nbytes
