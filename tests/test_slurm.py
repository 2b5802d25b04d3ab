"""The templates: their decisions beside stand-ins, and whole jobs on a real two-node Slurm cluster."""

import os
import resource
import shutil
import sys
from pathlib import Path

import pytest
from torch.distributed.run import config_from_args, get_args_parser

from megarl.checkpoints.run_folder import RunFolder
from megarl.config.run import RunConfig
from megarl.trainer.stopping import StopRequests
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
    defaults = {
        "MEGARL_PYTHON": sys.executable,
        "MEGARL_PROCESSES": "1",
        "MEGARL_CACHE": str(folder / "cache"),
    }
    environment = defaults | environment
    record = run([*cluster, *job, *arguments], env=os.environ | environment, timeout=600).stdout
    return record, (folder / "output").read_text()


def program(path, script):
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)
    return str(path)


def stand_in_for_python(folder, step):
    """It names `run` as run.dir, and in torchrun's place runs the shell command `step` there."""
    return program(folder / "python", f'[ "$1" = -c ] && exec echo {folder}/run\ncd {folder}/run\n{step}')


def run_job(folder, step, status=0, arguments=("grpo",), **environment):
    """Runs job.sh with no Slurm, and returns whether it asked for a requeue."""
    program(folder / "srun", 'while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=0 exec "$@"')
    program(
        folder / "scontrol",
        f'echo NodeAddr=127.0.0.1; if [ "$1" = requeue ]; then touch {folder}/requeued; fi',
    )
    program(folder / "squeue", "date --date tomorrow +%FT%T")
    environment |= {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "MEGARL_PYTHON": stand_in_for_python(folder, step),
        "HOME": str(folder),
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST": "a",
        "SLURM_JOB_NUM_NODES": "1",
    }
    batch = ["bash", "-c", f"export BATCH=$$; source {TEMPLATES}/job.sh", "batch", *arguments]
    run(batch, status, env=environment, timeout=60)
    return (folder / "requeued").exists()


def stopped_by(reason):
    return f"echo stopped > status; echo {reason} > stop_reason"


SAVE = "mkdir -p checkpoints/step_000001"
OUT_OF_TIME = f"{SAVE}; {stopped_by('run.max_hours')}"


@pytest.mark.parametrize(
    ("step", "switch", "status", "requeued"),
    [
        (OUT_OF_TIME, "", 0, False),
        (OUT_OF_TIME, "1", 0, True),
        (OUT_OF_TIME, "yes", 2, False),
        (f"{OUT_OF_TIME}; touch stop", "1", 0, False),
        (f"{OUT_OF_TIME}; exit 3", "1", 3, False),
        (stopped_by("run.max_hours"), "1", 1, False),
        (f"{SAVE}; {stopped_by('the stop file')}", "1", 0, False),
        (f"{SAVE}; {stopped_by('SIGTERM')}", "1", 0, False),
        (f"{SAVE}; echo finished > status", "1", 0, False),
    ],
)
def test_only_a_job_that_saved_and_ran_out_of_hours_is_requeued_and_only_on_request(
    tmp_path, step, switch, status, requeued
):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/stop_reason").write_text("run.max_hours\n")  # an earlier job's
    assert run_job(tmp_path, step, status, MEGARL_REQUEUE=switch, MEGARL_CACHE=str(tmp_path)) == requeued


@pytest.mark.parametrize(("before", "requeued"), [("true", True), ("touch stop", False)])
def test_the_time_limit_does_not_bring_back_a_job_that_its_user_was_stopping(tmp_path, before, requeued):
    step = f"{before}; kill -USR1 $BATCH; sleep 3; rm stop; {SAVE}; {stopped_by('the stop file')}"
    assert run_job(tmp_path, step, MEGARL_CACHE=str(tmp_path)) == requeued


@pytest.mark.parametrize(
    ("touched", "reason"), [(None, "run.max_hours"), ("before", "the stop file"), ("saving", "the stop file")]
)
def test_a_run_blames_max_hours_only_if_nobody_asked_it_to_stop(tmp_path, mesh, touched, reason):
    folder = RunFolder(tmp_path)
    with StopRequests(RunConfig(dir=str(tmp_path), max_hours=1), folder, mesh.job) as requests:
        if touched == "before":
            (tmp_path / "stop").touch()
        agreed = requests.agree_on_reason(mesh, seconds_needed=3601)
        if touched == "saving":
            (tmp_path / "stop").touch()
        requests.record_stop(agreed)
    assert (tmp_path / "stop_reason").read_text() == f"{reason}\n"
    assert (tmp_path / "status").read_text() == "stopped\n"
    with StopRequests(RunConfig(dir=str(tmp_path)), folder, mesh.job):
        assert not (tmp_path / "stop_reason").exists()


def caches(folder, **environment):
    run_job(folder, "env | grep -E '^(SGLANG|TRITON|TORCH|TVM|CUDA).*_(DIR|PATH)=' > caches", **environment)
    return dict(line.split("=") for line in (folder / "run/caches").read_text().splitlines())


def test_compiled_kernels_go_to_a_private_folder_on_the_node(tmp_path):
    found = caches(tmp_path)
    root = Path(found["SGLANG_CACHE_DIR"])
    assert root.parent == Path("/tmp") and root.stat().st_mode & 0o077 == 0
    assert {"TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "SGLANG_JIT_CACHE_DIR"} < set(
        found
    )
    assert all(Path(each).is_relative_to(root) for each in found.values())


@pytest.mark.parametrize("root", ["MEGARL_CACHE", "SGLANG_CACHE_DIR"])
def test_the_users_own_choice_of_caches_stands(tmp_path, root):
    found = caches(tmp_path, CUDA_CACHE_PATH="/mine", TRITON_HOME="/mine", **{root: str(tmp_path)})
    assert found.pop("CUDA_CACHE_PATH") == "/mine" and "TRITON_CACHE_DIR" not in found
    assert all(Path(each).is_relative_to(tmp_path) for each in found.values())


def test_torchrun_waits_longer_for_a_node_than_that_node_may_take_to_stop_its_workers(tmp_path):
    run_job(tmp_path, 'printf "%s\\n" "$@" > arguments', MEGARL_CACHE=str(tmp_path), MEGARL_PROCESSES="1")
    arguments = get_args_parser().parse_args((tmp_path / "run/arguments").read_text().splitlines()[3:])
    given = config_from_args(arguments)[0].rdzv_configs
    assert (given["read_timeout"], given["join_timeout"]) == ("600", "2400")


def test_nodes_meet_in_a_private_folder_that_goes_with_the_job(tmp_path):
    run_job(tmp_path, 'stat -c "%a" .rendezvous-* > seen; echo "$@" >> seen', MEGARL_CACHE=str(tmp_path))
    mode, arguments = (tmp_path / "run/seen").read_text().splitlines()
    assert mode == "700" and f"--rdzv-endpoint {tmp_path}/run/.rendezvous-" in arguments
    assert not list(tmp_path.glob("run/.rendezvous-*"))


def test_torchrun_may_open_as_many_files_as_the_hard_limit_allows(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        run_job(tmp_path, "ulimit -Sn > limit", MEGARL_CACHE=str(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert int((tmp_path / "run/limit").read_text()) == hard


@pytest.mark.parametrize(
    ("given", "started"), [("ppo", ["-m", "megarl.recipes.ppo"]), ("my loop.py", ["my loop.py"])]
)
def test_torchrun_starts_a_recipe_by_name_or_a_script(tmp_path, given, started):
    run_job(tmp_path, 'printf "%s\\n" "$@" > arguments', 0, [given, "a.b=c d"], MEGARL_CACHE=str(tmp_path))
    assert (tmp_path / "run/arguments").read_text().splitlines()[-len(started) - 2 :] == [
        "2",
        *started,
        "a.b=c d",
    ]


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
        tmp_path,
        "apptainer.sbatch",
        ROOT / "recipes/grpo/__main__.py",
        *overrides(small_job(models["llama"], tmp_path)),
        **environment,
    )
    assert "JobState=COMPLETED" in record and "Restarts=0" in record, output
    assert (tmp_path / "calls").read_text().splitlines() == [f"exec --nv --bind {ROOT},/data x.sif"] * 5


@pytest.mark.slow
@needs_slurm
def test_a_job_keeps_all_cores_where_tasks_are_bound_and_comes_back_after_max_hours(tmp_path):
    step = f"""
        nproc >> cores
        [ "$SLURM_NODEID" = 0 ] || exit 0
        if [ -e checkpoints ]; then echo finished > status; else {OUT_OF_TIME}; fi
    """
    python = stand_in_for_python(tmp_path, f"unset OMP_NUM_THREADS; {step.strip()}")
    environment = dict(MEGARL_PYTHON=python, MEGARL_REQUEUE="1", SLURM_CPU_BIND="map_cpu:0")
    record, output = submit(tmp_path, "multi-node.sbatch", "grpo", **environment)
    assert "JobState=COMPLETED" in record and "Restarts=1" in record, output
    cores = list(map(int, (tmp_path / "run/cores").read_text().split()))
    assert len(cores) == 4 and min(cores) >= min(2, len(os.sched_getaffinity(0)))
