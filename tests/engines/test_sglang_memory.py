"""What keeps a GPU's memory in order around a sync or a restart, as far as a CPU can show it."""

import contextlib
import os
import sys
import time

import psutil
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from megarl.config.engine import EngineLayout
from megarl.config.rollout import RolloutConfig
from megarl.engines.protocol import Memory
from megarl.engines.sglang.capacity import MemoryBudget, Workload, replica_capacity
from megarl.engines.sglang.engine import SGLangEngine
from megarl.engines.sglang.server import Server
from megarl.engines.sglang.weights import WeightSender, separate_buckets
from megarl.models.placement import checkpoint_placement
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights
from tests.support import oracle
from tests.support.published import describe


@pytest.fixture
def model(models, mesh):
    architecture, tensors = (
        Pretrained(str(models["llama"])).architecture,
        oracle.read_tensors(models["llama"]),
    )
    placement = checkpoint_placement(architecture, [0])
    return (
        architecture,
        tensors,
        placement,
        ShardedWeights(placement, tensors, torch.float32, mesh.job, 1 << 14),
    )


def test_a_bucket_that_the_server_still_holds_is_never_overwritten(model, mesh):
    _, tensors, placement, weights = model
    held = [dict(bucket) for bucket in separate_buckets(weights, placement, mesh.device)]
    assert len(held) > 2
    received = {name: tensor for bucket in held for name, tensor in bucket.items()}
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)


def test_a_bucket_is_dropped_before_the_next_is_allocated(model, mesh, monkeypatch):
    _, _, placement, weights = model
    storages, empty_like = [], torch.empty_like

    def allocate(*arguments, **options):
        assert all(storage.expired() for storage in storages)
        tensor = empty_like(*arguments, **options)
        storages.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(torch, "empty_like", allocate)
    for bucket in separate_buckets(weights, placement, mesh.device):
        assert bucket
    assert len(storages) > 2


@pytest.mark.parametrize(
    ("lost_at", "handles"), [("/begin_weight_update", 0), ("/update_weights_from_tensor", 1)]
)
def test_a_lost_server_is_given_no_further_handles(
    models, model, replicas, tmp_path, monkeypatch, lost_at, handles
):
    class Dying(Server):
        def attempt(self, path, method="POST", **body):
            if path == lost_at:
                self.lost = "it died"

    *_, weights = model
    made = []
    monkeypatch.setattr(
        "megarl.engines.sglang.weights.ForkingPickler.dumps", lambda it: made.append(it) or b""
    )
    server = Dying(0, "key", tmp_path / "log", 1)
    sender = WeightSender(Pretrained(str(models["llama"])), EngineLayout(), server, replicas)
    sender.send(weights, 1, sender.targets.of_sync())
    assert len(made) == handles


def test_a_restarted_server_gets_the_bytes_that_the_first_had_as_far_as_they_fit():
    budget = MemoryBudget(0.6)
    assert budget.fraction_of(60, 80) == 0.6
    assert budget.fraction_of(45, 80) * 45 == pytest.approx(36)
    assert budget.fraction_of(70, 80) * 70 == pytest.approx(36)
    assert budget.fraction_of(30, 80) == 0.9
    assert MemoryBudget(0.95).fraction_of(60, 80) == 0.95


def test_an_automatic_share_leaves_the_reserved_bytes_of_the_whole_gpu():
    budget = MemoryBudget(None, reserved=20)
    assert budget.fraction_of(75, 80) * 75 == pytest.approx(60)
    assert budget.fraction_of(70, 80) * 70 == pytest.approx(60)


@pytest.mark.parametrize(
    ("longest", "episodes", "requests"),
    [(9216, 999, 112), (1024, 999, 168), (9216, 40, 40), (262_144, 999, 87)],
)
def test_delta_nets_get_the_state_slots_that_the_lengths_leave_room_for(
    tmp_path, longest, episodes, requests
):
    """Qwen3.5-9B has 24 delta nets, and 8 attention layers that cache 32 KiB a token together."""
    model = Pretrained(str(describe("Qwen/Qwen3.5-9B", tmp_path))).architecture
    slot, pool = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2), 2 * 8_953_803_264 + 46.1e9
    capacity = replica_capacity(model, EngineLayout(), 2, pool, Workload(episodes, longest, 0))
    assert (capacity.requests, capacity.state_slots) == (requests, 5 * requests)
    assert capacity.state_slots * slot + capacity.cache_tokens * 2**15 == pytest.approx(46.1e9, rel=1e-3)
    assert capacity.cache_tokens >= max(longest, requests * min(longest / 2, 8192))


@pytest.mark.parametrize("lost", [None, "it died"])
def test_a_lost_replicas_other_nodes_give_their_memory_back(models, replicas, tmp_path, monkeypatch, lost):
    engine = SGLangEngine(Pretrained(str(models["llama"])), "float32", RolloutConfig(), tmp_path, replicas)
    closed = []
    monkeypatch.setattr(
        "megarl.distributed.groups.HostGroup.broadcast", lambda group, value: lost
    )  # the leader's
    monkeypatch.setattr(engine, "close", lambda: closed.append(True))
    engine.release(Memory.CACHE)
    assert bool(closed) == bool(lost)


def test_stopping_a_server_waits_until_its_children_have_let_go_of_their_memory(tmp_path):
    scheduler = "import os, time; held = b'x' * (1 << 28); print(os.getpid(), flush=True); time.sleep(60)"
    (tmp_path / "python").write_text(f'#!/bin/sh\n{sys.executable} -c "{scheduler}" &\nwait\n')
    (tmp_path / "python").chmod(0o755)
    server = Server(0, "key", tmp_path / "log", 1)
    server.start(str(tmp_path / "python"), [], os.environ)
    while not (said := (tmp_path / "log").read_text()).endswith("\n"):
        time.sleep(0.02)
    child = psutil.Process(int(said))
    server.lost = "it stalled"
    server.stop()
    with contextlib.suppress(psutil.NoSuchProcess):
        assert child.status() == psutil.STATUS_ZOMBIE
