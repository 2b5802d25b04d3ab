"""`make gpu-check` at toy size, on a CPU."""

import json
import sys

import pytest

from tests.support.running import FORKED_SGLANG, run
from tools.gpu_check.__main__ import CHECKS, find_check
from tools.gpu_check.jobs import JOBS
from tools.gpu_check.lab import Lab, Skipped

COMMAND = [sys.executable, "-m", "tools.gpu_check"]
SLOW = ("shared_tensor", "time_step", "image_steps", "nemotron", "minimax", "gpt_oss", "gemma4", *JOBS)
NEED_GPUS = [name for name, case in JOBS.items() if case.needs_deepep]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW))
        for name in CHECKS
        if name not in NEED_GPUS
    ],
)
def test_each_check_passes_and_gives_figures(tmp_path, monkeypatch, name):
    if name in JOBS and name not in ("sglang", "sglang_tp"):  # these two start SGLang as users do
        monkeypatch.setenv("PYTHONPATH", FORKED_SGLANG["PYTHONPATH"])
    lab = Lab(tmp_path, name, toy=True)
    find_check(name)(lab)
    assert json.loads(json.dumps(lab.figures)) and lab.describe()["peak_reserved_gib"] > 0


@pytest.mark.parametrize("name", NEED_GPUS)
def test_a_job_that_the_machine_cannot_run_is_skipped_with_the_reason(tmp_path, name):
    with pytest.raises(Skipped, match="DeepEP needs GPUs"):
        find_check(name)(Lab(tmp_path, name, toy=True))


def test_a_check_that_runs_out_of_time_does_not_stop_the_next(tmp_path):
    output = run(
        [*COMMAND, "grpo", "kernels", "--toy", "--timeout=0.2", f"--out={tmp_path}/out.json"], 1
    ).stdout
    checks = json.loads((tmp_path / "out.json").read_text())
    assert {name: each["error"] for name, each in checks.items()} == dict.fromkeys(
        ["grpo", "kernels"], "it took longer than 0.2 s"
    )
    assert "FAILED: kernels" in output


def test_when_the_time_is_up_the_rest_are_named_and_a_later_run_adds_to_the_file(tmp_path):
    command = [*COMMAND, "--toy", "--minutes=0.003", f"--out={tmp_path}/out.json"]
    assert 'ARGS="kernels trees"' in run([*command, "grpo", "kernels", "trees"], 1).stdout
    run([*command, "kernels"], 1)
    assert list(json.loads((tmp_path / "out.json").read_text())) == ["grpo", "kernels"]


def test_an_unknown_check_is_refused_with_the_known_ones():
    assert "long_sequence" in run([*COMMAND, "kernel", "--toy"], 2).stderr


@pytest.mark.slow
def test_a_check_runs_alone_by_name_and_its_figures_land_in_one_file(tmp_path):
    output = run([*COMMAND, "kernels", "deepep", "--toy", f"--out={tmp_path}/out.json"]).stdout
    (name, result), (_, skipped) = json.loads((tmp_path / "out.json").read_text()).items()
    assert "1 passed, 0 failed, 1 skipped" in output and skipped["skipped"] == "DeepEP needs GPUs"
    assert (name, result["ok"], result["device"], len(result["figures"])) == ("kernels", True, "CPU", 2)
