"""What a process gets when it joins a job: room for its sockets, time-outs, and threads that do not spin."""

import json
import os
import re
import resource
import sys

import pytest

from megarl.distributed.ranks import check_room_for_gloo_group
from megarl.errors import UserError
from tests.support.forking import run_ranks
from tests.support.running import ROOT, run

_, HARD = resource.getrlimit(resource.RLIMIT_NOFILE)


def test_ranks_raise_their_limit_on_open_files_and_every_device_group_waits_an_hour(models, tmp_path):
    run_ranks(2, "tests.support.joining_rank", tmp_path, models["qwen3_moe"])
    trainer, other = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert trainer["limits"] == other["limits"] == [HARD, HARD]
    assert {"default_pg", "undefined", "EXPERT_MODEL_PARALLEL_GROUP"} < set(trainer["minutes"])
    assert set(trainer["minutes"].values()) == {60}


@pytest.mark.slow
def test_a_rank_raises_the_limit_of_torchruns_agent():
    rank = "from megarl.distributed.startup import raise_open_files_limit as lift; lift()"
    agent = f'ulimit -Sn 100; TORCHELASTIC_RUN_ID=1 "$0" -c "{rank}"; ulimit -Sn'
    assert int(run(["bash", "-c", agent, sys.executable]).stdout) == HARD
    assert int(run(["bash", "-c", agent.replace("TORCHELASTIC_RUN_ID=1", ""), sys.executable]).stdout) == 100


def test_a_group_that_the_hard_limit_has_no_room_for_is_refused_with_the_remedy():
    with pytest.raises(UserError, match=r"open files, but this process may have only .* \(`ulimit -Hn`"):
        check_room_for_gloo_group(HARD)


def test_the_images_entry_point_raises_the_limit_and_passes_arguments_on():
    (entry,) = re.findall(r"^ENTRYPOINT (.*)", (ROOT / "docker/Dockerfile").read_text(), re.MULTILINE)
    command = [*json.loads(entry), "bash", "-c", 'echo "$(ulimit -Sn) $0"', "a  b"]
    assert run(["bash", "-c", 'ulimit -Sn 100; exec "$@"', "-", *command]).stdout == f"{HARD} a  b\n"


def python(script, **variables):
    """In a process whose user has set only these of OpenMP's variables."""
    inherited = {name: value for name, value in os.environ.items() if "MP_" not in name}
    return run([sys.executable, "-c", script], env=inherited | variables)


@pytest.mark.parametrize(
    ("variables", "spins"),
    [
        ({}, 1000),
        pytest.param({"OMP_WAIT_POLICY": "ACTIVE"}, 30_000_000_000, marks=pytest.mark.slow),
        pytest.param({"GOMP_SPINCOUNT": "7"}, 7, marks=pytest.mark.slow),
    ],
)
def test_openmp_spins_only_briefly_unless_the_user_has_chosen(variables, spins):
    shown = python("import megarl, torch", OMP_DISPLAY_ENV="verbose", **variables).stderr
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown


@pytest.mark.slow
@pytest.mark.parametrize(("first", "throttled"), [("torch", True), ("megarl", False)])
def test_openmp_gets_more_threads_than_cores_and_so_stops_spinning_if_torch_came_first(first, throttled):
    script = f"""
import {first}, os, psutil, torch
from megarl.compat.openmp import throttle_if_requested_too_late
before = psutil.Process().num_threads()
throttle_if_requested_too_late()
print(psutil.Process().num_threads() - before > len(os.sched_getaffinity(0)))"""
    assert python(script).stdout == f"{throttled}\n"
