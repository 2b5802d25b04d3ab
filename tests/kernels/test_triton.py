"""The Triton source, interpreted and compiled. Triton fixes its mode on import, hence the subprocesses."""

import json
import os
import sys

import pytest

from tests.support.running import ROOT, run

INTERPRETED = {"TRITON_INTERPRET": "1"}
SELF_CHECK = """
import pytest, torch
from megarl.errors import RunError
from megarl.kernels import ops_for, selfcheck, triton_ops

assert ops_for(torch.empty(0)) is triton_ops
for dtype in (torch.float32, torch.bfloat16):
    selfcheck.check_kernels(torch.device("cpu"), dtype)
triton_ops.group_advantages = lambda returns, offsets, eps: returns
with pytest.raises(RunError, match="group_advantages"):
    selfcheck.check_kernels(torch.device("cpu"), torch.float32)
print("checked")
"""


def test_the_interpreted_kernels_pass_every_test_of_their_torch_references():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/kernels/test_kernels.py",
    ]
    summary = run(command, env=os.environ | INTERPRETED).stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


def test_the_start_up_check_finds_kernels_equal_to_torch_references_and_names_a_broken_one():
    assert "checked" in run([sys.executable, "-c", SELF_CHECK], env=os.environ | INTERPRETED).stdout


@pytest.mark.parametrize(
    "architecture", [90, *(pytest.param(sm, marks=pytest.mark.slow) for sm in (80, 100))]
)
def test_every_kernel_compiles_without_spills_and_loads_logits_128_bits_at_a_time(architecture):
    from megarl.kernels import triton_ops

    # Triton keys its cache by the source and the compiler, so it can be kept between runs.
    environment = os.environ | {"TRITON_CACHE_DIR": str(ROOT / "build/triton")}
    command = [sys.executable, "-m", "tests.support.compile_kernels", architecture]
    builds = json.loads(run(command, env=environment).stdout)
    assert {build["kernel"] for build in builds} == {
        name for name in vars(triton_ops) if name.endswith("_kernel")
    }
    for build in builds:
        assert build["stack"] == 0, build
        assert build["wide_loads"] or not build["reads_logits"], build
