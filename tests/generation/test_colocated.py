"""The hand-over, with a real actor and an engine that is as strict as SGLang is on a GPU."""

from dataclasses import astuple

import pytest
import torch

import megarl
from megarl.config.model import ModelConfig
from megarl.config.rollout import RolloutConfig
from megarl.config.train import TrainConfig
from megarl.engines.protocol import Memory
from megarl.errors import RunError
from megarl.estimates.state import model_state
from megarl.generation.hosts import ColocatedHost
from megarl.models.pretrained import Pretrained
from megarl.tracking.timing import Stopwatch
from tests.support import oracle
from tests.support.batches import make_batch
from tests.support.collectives import Collectives
from tests.support.running import small_job, train_here


class StrictEngine:
    lost = None

    def __init__(self, memories):
        self.memories, self.holding, self.seen, self.version = memories, set(), [], None

    def note(self, event):
        self.seen.append((event, {name for name, memory in self.memories.items() if memory.resident_bytes}))

    def start(self):
        self.note("start")
        self.holding, self.lost, self.version = set(Memory), None, None

    def release(self, memory):
        self.note(f"release {memory.value}")
        self.holding.remove(memory)

    def resume(self, memory):
        assert memory not in self.holding
        self.note(f"resume {memory.value}")
        self.holding.add(memory)

    def prove_sync(self, initial):
        assert self.holding == {Memory.WEIGHTS}
        self.note("prove")

    def load(self, weights, version):
        assert self.holding == {Memory.WEIGHTS}
        self.note("load")
        self.version = version


@pytest.fixture
def parts(models, mesh):
    source, model = Pretrained(str(models["llama"])), ModelConfig(dtype="bfloat16", layers="local")
    actor, reference = megarl.Actor(source, model, TrainConfig(), mesh), megarl.Policy(source, model, mesh)
    actor.optimizer.zero_gradients()
    actor.optimizer.step()
    memories = {
        "parameters": actor.parameter_memory,
        "gradients": actor.optimizer.gradient_memory,
        "optimizer": actor.optimizer.state_memory,
        "reference": reference.parameter_memory,
    }
    engine = StrictEngine(memories)
    host = ColocatedHost(engine, actor, [reference], RolloutConfig(offload=True), Stopwatch())
    return host, engine, actor


def test_memory_changes_hands_in_one_order(parts):
    host, engine, actor = parts
    host.start()
    assert engine.seen == [
        ("start", set()),
        ("release cache", set()),
        ("prove", {"parameters"}),
        ("release weights", {"parameters"}),
    ]
    for version in (1, 2):
        engine.seen.clear()
        with host.serving(version, revision=1):
            assert (engine.holding, engine.version) == (set(Memory), version)
        actor.mesh.claim_device()
        engine.note("train")
        assert engine.seen == [
            ("resume weights", {"parameters"}),
            ("load", {"parameters"}),
            ("resume cache", set()),
            ("release cache", set()),
            ("release weights", {"parameters"}),
            ("train", set(engine.memories)),
        ]


def test_an_engine_that_still_has_the_weights_is_not_sent_them_again_and_a_pass_takes_the_device_back(parts):
    host, engine, actor = parts
    host.start()
    for _ in range(3):
        with host.serving(1, revision=1):
            assert engine.holding == set(Memory)
    assert [event for event, _ in engine.seen].count("load") == 1
    actor.logprobs(make_batch(oracle.random_rows(0), actor.mesh))
    assert not engine.holding and all(memory.resident_bytes for memory in engine.memories.values())


def test_what_is_offloaded_is_all_of_the_trainer(parts):
    _, engine, actor = parts
    count = sum(parameter.numel() for parameter in actor.parameters.values())
    per_parameter = {name: memory.resident_bytes / count for name, memory in engine.memories.items()}
    assert per_parameter == pytest.approx(
        dict(parameters=2, gradients=4, optimizer=12, reference=2), rel=0.01
    )
    estimate = model_state(actor.source.architecture, actor.mesh.layout, 0, width=2)
    assert [memory.resident_bytes for memory in actor.memories] == pytest.approx(astuple(estimate), rel=0.01)


def test_an_offloaded_optimizer_keeps_nothing_on_the_device(models, mesh):
    model, config = ModelConfig(dtype="bfloat16", layers="local"), TrainConfig(optimizer_offload=True)
    optimizer = megarl.Actor(Pretrained(str(models["llama"])), model, config, mesh).optimizer
    optimizer.zero_gradients()
    optimizer.step()
    assert optimizer.state_memory.resident_bytes == 0


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloading_changes_nothing_in_a_run(models, tmp_path, dtype, on_host):
    for offload in (True, False):
        changes = dict(rollout__offload=offload, model__dtype=dtype, algorithm__kl_coef=0.1, train__steps=3)
        changes["train__optimizer_offload"] = on_host and offload
        train_here(small_job(models["llama"], tmp_path / str(offload), **changes))
    moved, stayed = (oracle.read_tensors(tmp_path / name / "run/hf") for name in ("True", "False"))
    torch.testing.assert_close(moved, stayed, rtol=0, atol=0)


def test_no_collective_runs_after_an_exception(models, tmp_path, monkeypatch):
    with Collectives() as collectives:

        def fail(*arguments):
            assert collectives.groups
            collectives.groups.clear()
            raise RunError("injected")

        monkeypatch.setattr("megarl.engines.local.decoding.draw", fail)
        with pytest.raises(RunError, match="injected"):
            train_here(small_job(models["llama"], tmp_path, rollout__offload=True))
    assert not collectives.groups


def test_an_engine_that_is_lost_between_rollouts_restarts_on_an_empty_device(parts):
    host, engine, _ = parts
    host.start()
    engine.lost, engine.seen = "it died during training", []
    with host.serving(1, revision=1):
        assert ("start", set()) in engine.seen
        assert (engine.holding, engine.version) == (set(Memory), 1)


def test_a_lost_engine_restarts_on_an_empty_device_and_gets_the_current_weights_up_to_a_limit(parts):
    host, engine, _ = parts
    host.start()
    with pytest.raises(RunError, match="max_restarts=3: it died"), host.serving(1, revision=1):
        for _ in range(4):
            engine.lost, engine.seen = "it died", []
            host.recover()
            assert (engine.holding, engine.version) == (set(Memory), 1)
            assert engine.seen == [
                ("start", set()),
                ("release cache", set()),
                ("load", {"parameters"}),
                ("resume cache", set()),
            ]


def test_an_offloaded_optimizer_never_makes_a_master_weight_on_the_device(models, mesh):
    """Megatron's optimizer would leave one on each parameter."""
    source, model = Pretrained(str(models["llama"])), ModelConfig(dtype="bfloat16", layers="local")
    for on_host in (False, True):
        actor = megarl.Actor(source, model, TrainConfig(optimizer_offload=on_host), mesh)
        assert {hasattr(parameter, "main_param") for parameter in actor.parameters.values()} == {not on_host}
