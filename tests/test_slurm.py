"""The templates, on a real two-node Slurm cluster."""

import os
import shutil
import sys

import pytest

from tests.support.running import ROOT, overrides, read_metrics, run, small_job

TEMPLATES, SUPPORT = ROOT / "tools/slurm", ROOT / "tests/support"
needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "munged", "ip"))),
    reason="needs root, slurm-wlm, munge and iproute2",
)


def submit(folder, template, *arguments, **environment):
    cluster = [
        "unshare",
        "--net",
        "--pid",
        "--kill-child",
        "--mount-proc",
        "bash",
        SUPPORT / "slurm_cluster.sh",
        folder / "slurm",
    ]
    job = [
        "bash",
        SUPPORT / "slurm_submit.sh",
        "--nodes=2",
        f"--output={folder}/output",
        TEMPLATES / template,
    ]
    environment |= {"MEGARL_PYTHON": sys.executable, "MEGARL_PROCESSES": "1"}
    record = run([*cluster, *job, *arguments], env=os.environ | environment, timeout=600).stdout
    return record, (folder / "output").read_text()


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes():
    assert not run(["shellcheck", *TEMPLATES.iterdir(), *SUPPORT.glob("*.sh"), ROOT / ".ci/run"]).stdout


@pytest.mark.slow
@needs_slurm
def test_a_job_on_two_nodes_saves_ahead_of_its_time_limit_requeues_resumes_and_finishes(models, tmp_path):
    (tmp_path / "steps.yaml").write_text("train: {steps: 100000}")
    arguments = [*overrides(small_job(models["llama"], tmp_path, parallel__pp=2)), tmp_path / "steps.yaml"]
    record, output = submit(tmp_path, "multi-node.sbatch", "grpo", *arguments, RUN_DIR=str(tmp_path / "run"))
    assert "JobState=COMPLETED" in record and "Restarts=1" in record, output
    steps = [step["step"] for step in read_metrics(tmp_path / "run")]
    assert steps == list(range(1, len(steps) + 1))
    assert "Stopped by the stop file" in output and f"Resuming after step {steps[-4]}," in output
    assert (tmp_path / "run/status").read_text() == "finished\n"


@pytest.mark.slow
@needs_slurm
def test_the_apptainer_template_starts_each_step_through_the_container_command(models, tmp_path):
    """A stand-in records how Apptainer is called."""
    (tmp_path / "apptainer").write_text(
        f'#!/bin/sh\necho "$1 $2 $3 $4 $5" >> {tmp_path}/calls\nshift 5\nexec "$@"\n'
    )
    (tmp_path / "apptainer").chmod(0o755)
    environment = dict(PATH=f"{tmp_path}:{os.environ['PATH']}", MEGARL_IMAGE="x.sif", MEGARL_MOUNTS="/data")
    record, output = submit(
        tmp_path, "apptainer.sbatch", "grpo", *overrides(small_job(models["llama"], tmp_path)), **environment
    )
    assert "JobState=COMPLETED" in record and "Restarts=0" in record, output
    assert (tmp_path / "calls").read_text().splitlines() == [f"exec --nv --bind {ROOT},/data x.sif"] * 4
