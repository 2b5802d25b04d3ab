"""Whole runs through real SGLang servers."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.processes import (
    assert_on_loopback,
    descendants,
    left_in_shared_memory,
    listening,
    shared_memory,
    wait_for,
)
from tests.support.running import FORKED_SGLANG, ROOT, overrides, read_metrics, small_job, write_jsonl


@pytest.fixture(scope="module")
def job(models, tmp_path_factory):
    """TP2 x PP2 with two replicas of two. After the last honest step, one more runs with the sync off."""
    folder = tmp_path_factory.mktemp("sglang")
    settings = small_job(
        models["llama"],
        folder,
        parallel__tp=2,
        parallel__pp=2,
        rollout__engine="sglang",
        rollout__tp=2,
        rollout__offload=True,
        rollout__bucket_mb=0.05,
        rollout__verify_every=1,
        rollout__save=True,
        rollout__stop_on_gap=False,
        train__steps=4,
    )
    before = shared_memory()
    arguments, marked = ["grpo", "4", *overrides(settings)], os.environ | {"MEGARL_TEST_JOB": str(folder)}
    output = run_ranks(4, "tests.support.observed_sglang", *arguments, env=marked | FORKED_SGLANG)
    left = left_in_shared_memory(before)
    return dict(folder=folder, run=folder / "run", model=models["llama"], left=left, output=output)


def test_the_logprob_gap_stays_under_1e_3_while_the_weights_move_and_not_without_the_sync(job):
    *synced, stale = [step["rollout/logprob_gap"] for step in read_metrics(job["run"])]
    assert len(synced) == 3 and max(synced) < 1e-3
    assert stale > 0.05


def test_the_run_ends_with_the_weights_that_transformers_gets_from_its_rollouts(job):
    rollouts = sorted((job["run"] / "rollouts").iterdir())
    expected = oracle.train(job["model"], rollouts, temperature=0.8, lr=0.01, eps=0.001)
    norms = [step["actor/grad_norm"] for step in read_metrics(job["run"])]
    assert norms == pytest.approx([step["actor/grad_norm"] for step in expected.metrics], rel=1e-5)
    assert oracle.worst_error(oracle.read_tensors(job["run"] / "hf"), expected.weights) < (1e-5, "")


def test_each_replica_gets_its_own_shards_in_buckets_between_a_release_and_a_resume(job):
    (warning,) = (line for line in job["output"].stdout.splitlines() if line.startswith("warning"))
    assert "at step 4 the engine's logprobs differ" in warning  # and none about the direct route
    for leader in (0, 2):
        calls = json.loads((job["run"] / f"calls-{leader}.json").read_text())
        step = calls[calls.index("step 2") + 1 : calls.index("step 3")]
        assert step.count("/update_weights_from_tensor direct") > 3
        assert list(dict.fromkeys(step)) == [
            "/resume_memory_occupation weights",
            "/begin_weight_update",
            "/update_weights_from_tensor direct",
            "/end_weight_update",
            "/flush_cache?timeout=30",
            "/model_info",
            "/weights_checker raw_checksum",
            "/resume_memory_occupation kv_cache cuda_graph",
            "/generate",
            "/release_memory_occupation kv_cache cuda_graph",
            "/release_memory_occupation weights",
        ]


def test_while_the_engines_generate_ranks_meet_only_in_the_host_group(job):
    for rank in range(4):
        assert json.loads((job["run"] / f"on-host-{rank}.json").read_text()) == [True]


def test_the_run_leaves_logs_without_its_key_and_no_process_or_shared_memory(job):
    logs = sorted((job["run"] / "logs").glob("*.log"))
    assert [log.name for log in logs] == ["sglang-0.log", "sglang-2.log"]
    assert (job["run"] / "key-0").read_text() not in logs[0].read_text()
    assert wait_for(lambda: not descendants(str(job["folder"])), 10)
    assert not job["left"]


@pytest.mark.slow
def test_an_updated_server_answers_as_a_cold_one_and_ends_with_a_killed_trainer(models, tmp_path):
    """Each step asks the same prompts, and without offloading only the sync's flush clears their cache."""
    settings = small_job(models["qwen2"], tmp_path, rollout__engine="sglang", train__steps=10_000)
    write_jsonl(settings["data.train"], [{"prompt": "always the same question"}])
    metrics = tmp_path / "run/metrics.jsonl"
    command = [sys.executable, "-m", "megarl.recipes.grpo", *overrides(settings)]
    environment = os.environ | {"MEGARL_TEST_JOB": str(tmp_path)}
    trainer = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL)
    try:
        wait_for(
            lambda: trainer.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 3),
            400,
        )
        assert trainer.poll() is None, "the trainer has ended; its standard error says why"
        server = psutil.Process(trainer.pid).children(recursive=True)
        assert len(server) >= 3
        assert_on_loopback(listening(psutil.Process(trainer.pid)))
    finally:
        trainer.send_signal(signal.SIGKILL)
        trainer.wait()
    gaps = [step["rollout/logprob_gap"] for step in read_metrics(tmp_path / "run")]
    assert len(gaps) > 3 and max(gaps) < 1e-4
    assert wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in server), 15)


def test_a_server_that_cannot_start_is_reported_with_its_own_words(models, tmp_path):
    settings = small_job(
        models["qwen2"], tmp_path, rollout__engine="sglang", rollout__sglang_args="--no-such-flag"
    )
    error = run_ranks(1, "megarl.recipes.grpo", *overrides(settings), status=1).stderr
    assert "SGLang exited while starting" in error and "--no-such-flag" in error and "Traceback" not in error
