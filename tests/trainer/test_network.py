"""On one node, nothing of a run listens beyond loopback."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from megarl.cli.main import main
from megarl.processes.claimed_folder import claimed_folder
from tests.support.processes import (
    assert_on_loopback,
    left_in_shared_memory,
    listening,
    shared_memory,
    started,
)
from tests.support.running import ROOT, megarl_torchrun, overrides, run, small_job

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "ranks", "changes"),
    [
        pytest.param("llama", 2, dict(rollout__tp=2), marks=slow),
        pytest.param("llama", 1, {}, marks=slow),
        pytest.param("llama", 2, dict(rollout__ranks=1, rollout__max_staleness=1), marks=slow),
        pytest.param("qwen3_moe", 2, dict(rollout__tp=2, rollout__attention_dp=2), marks=slow),
    ],
)
def test_every_socket_of_a_run_with_sglang_and_an_agent_is_on_loopback(
    models, tmp_path, kind, ranks, changes
):
    agent = f"{ROOT}/tests/support/agent_programs/functions.py:drawing"
    settings = small_job(models[kind], tmp_path, agent__fn=agent, rollout__engine="sglang", **changes)
    launcher = megarl_torchrun(ranks) if ranks > 1 else [sys.executable]
    before, seen = shared_memory(), set()
    with started([*launcher, "-m", "megarl.recipes.agent", *overrides(settings)], tmp_path) as job:
        process = psutil.Process(job.process.pid)
        job.until(lambda: seen.update(listening(process)) or job.steps == 2)
        job.ends(0)
    assert_on_loopback(seen)
    assert not left_in_shared_memory(before)


def test_a_start_removes_what_a_killed_server_left_and_nothing_of_a_live_one(tmp_path):
    """The process id in a file's name may be another container's. Only a lock shows a live owner."""
    foreign, killed = tmp_path / f"sgl_shm_mq_{2**22 + 1}_a", tmp_path / "sglang_loads_a.shm"
    (dead := tmp_path / "megarl-sglang-dead").mkdir()
    (dead / "other-files").write_text(f"{killed}\n")
    for path in (foreign, killed, dead / "lock"):
        path.touch()
    with (
        claimed_folder(tmp_path, "megarl-sglang-") as live,
        claimed_folder(tmp_path, "megarl-sglang-") as new,
    ):
        assert set(map(Path, os.scandir(tmp_path))) == {foreign, live, new}
    assert list(tmp_path.iterdir()) == [foreign]


def test_nodes_do_not_meet_in_a_folder_whose_locks_hold_on_one_node_only(tmp_path, monkeypatch, capsys):
    lustre = SimpleNamespace(mountpoint=str(tmp_path), opts="rw,localflock")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [lustre])
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert main(["torchrun", "--nnodes=2", f"--rdzv-endpoint={tmp_path}/store", "loop.py"]) == 2
    assert "MEGARL_RENDEZVOUS" in capsys.readouterr().err


@slow
def test_ranks_meet_although_another_process_has_taken_torchruns_port(tmp_path):
    (tmp_path / "meet.py").write_text(
        "import os, socket\n"
        "from megarl.distributed.startup import from_first_rank\n"
        "if os.environ['RANK'] == '0':\n"
        "    taken = socket.create_server(('127.0.0.1', int(os.environ['MASTER_PORT'])))\n"
        "print('met', from_first_rank('a', lambda: 7))\n"
    )
    assert run([*megarl_torchrun(2), tmp_path / "meet.py"], timeout=120).stdout.count("7") == 2
