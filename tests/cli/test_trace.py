"""The formulas behind `megarl check`, beside what the real actor allocates at real sizes."""

import json
from dataclasses import astuple

import pytest

import megarl
from megarl.distributed.layout import Layout
from megarl.estimates.memory import GIB, MIB, MemoryModel
from megarl.models.pretrained import Pretrained
from tests.support.forking import run_ranks
from tests.support.published import describe


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.layout])


@pytest.mark.parametrize(
    ("name", "world", "stage", "settings"),
    [
        ("Qwen3-30B-A3B", 32, 3, "parallel.tp=2 parallel.pp=4 parallel.ep=8 train.recompute=true"),
        slow("Qwen3-30B-A3B", 32, 1, "parallel.tp=2 parallel.pp=2 parallel.ep=8 train.recompute=selective"),
        slow("Qwen3-8B", 8, 0, "parallel.tp=2 train.recompute=true"),
        slow("Qwen3-8B", 8, 0, "parallel.tp=2 parallel.pp=2"),
        slow("Qwen3.5-35B-A3B", 32, 1, "parallel.tp=2 parallel.pp=2 parallel.ep=8 train.recompute=true"),
        slow("GLM-4.5-Air", 64, 0, "parallel.tp=2 parallel.pp=4 parallel.ep=8 train.recompute=true"),
        slow("Qwen3-235B-A22B", 256, 6, "parallel.tp=4 parallel.pp=8 parallel.ep=16 train.recompute=true"),
        slow("DeepSeek-V3", 256, 6, "parallel.tp=4 parallel.pp=8 parallel.ep=32 train.recompute=true"),
    ],
)
def test_the_state_is_exact_and_the_activations_are_within_a_tenth(tmp_path, name, world, stage, settings):
    folder = describe(f"Qwen/{name}", tmp_path)
    keys = [f"model.path={folder}", "model.dtype=bfloat16", "model.layers=local", "rollout.replay=none"]
    keys += ["train.micro_batch_tokens=16384", *settings.split(), *["parallel.etp=1"] * ("ep=" in settings)]
    config = megarl.load_config(keys)
    layout = Layout.of(config.parallel, world)
    output = run_ranks(1, "tests.support.meta_trace", world, stage * world // layout.pp, *keys).stdout
    traced = json.loads(output.splitlines()[-1])
    counted = MemoryModel(Pretrained(str(folder)).architecture, config, 80 * GIB, 8192, False).trainer(
        layout
    )[stage]
    print(name, settings, traced, sum(astuple(counted.state)), counted.activations / traced["activations"])
    assert sum(astuple(counted.state)) == pytest.approx(traced["state"], abs=MIB)  # Megatron pads its buffers
    assert counted.activations == pytest.approx(traced["activations"], rel=0.1)
