import dataclasses
import signal
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import megarl
from megarl.errors import RunError, UserError
from megarl.rollout.saved import load_rollout
from megarl.rollout.store import open_store
from megarl.samples import Sample
from megarl.tracking.tracker import Tracker
from tests.support import oracle
from tests.support.processes import wait_for
from tests.support.running import run, small_job, train_here

SAMPLE = Sample(0, 5, 0, *np.array([[1, 2], [-100, 3]], np.int32))
KILLED_RUN = """
import os, pathlib, sys
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.rollout.store import open_store
with open_mesh(Layout()) as mesh, open_store(sys.argv[1], pathlib.Path(), mesh.job):
    os.kill(os.getpid(), 9)
"""


def test_metadata_that_points_at_no_payload_is_refused(files):
    ((info,),) = files.write("a", [[SAMPLE]])
    read = files.read
    assert read([info])[0].labels.tolist() == [-100, 3]
    for change in (dict(file="absent.arrow"), dict(row=1), dict(row=-1), dict(episode_id=6), dict(length=3)):
        with pytest.raises(RunError, match="the store"):
            read([dataclasses.replace(info, **change)])


def test_a_full_disk_is_a_clear_error(files, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/samples-a.arrow").symlink_to("/dev/full")
    with pytest.raises(UserError, match=r"no room for .*--shm-size.*rollout\.store"):
        files.write("a", [[SAMPLE]])


def test_a_killed_run_leaves_nothing_and_a_start_sweeps_all_but_live_stores(mesh, tmp_path):
    with open_store(str(tmp_path), tmp_path, mesh.job) as live:
        run([sys.executable, "-c", KILLED_RUN, tmp_path], status=-signal.SIGKILL)
        assert wait_for(lambda: list(tmp_path.iterdir()) == [live.root], 10)
        (abandoned := tmp_path / "megarl-store-of-a-lost-node").mkdir()
        (abandoned / "lock").touch()
        with open_store(str(tmp_path), tmp_path, mesh.job) as new:
            assert set(tmp_path.iterdir()) == {live.root, new.root}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("case", ["train_and_evaluate", "dropped_groups", "replay", "exception"])
def test_the_store_is_empty_again(models, tmp_path, monkeypatch, case):
    store, left, update, log = tmp_path / "store", [], megarl.Actor.learn, Tracker.log_metrics
    settings = small_job(models["llama"], tmp_path, rollout__store=store)
    if case == "replay":
        oracle.write_rollouts(tmp_path / "saved", oracle.random_rows(0), oracle.random_rows(1))
        settings["rollout.replay"] = tmp_path / "saved"
    elif case == "dropped_groups":
        (tmp_path / "reward.py").write_text(
            "def reward(response, row):\n    return int(row['answer']) % 2 or None\n"
        )
    else:
        settings["data.eval"] = settings["data.train"]

    def checked_update(*arguments):
        assert list(store.rglob("*.arrow"))
        if case == "exception":
            raise RunError("injected")
        return update(*arguments)

    monkeypatch.setattr(megarl.Actor, "learn", checked_update)
    monkeypatch.setattr(
        "megarl.tracking.tracker.Tracker.log_metrics",
        lambda *a: left.append(list(store.glob("*/*/"))) or log(*a),
    )
    if case == "exception":
        with pytest.raises(RunError, match="injected"):
            train_here(settings)
    else:
        metrics = train_here(settings)
        assert any(step.get("rollout/dropped/incomplete_group") for step in metrics) == (
            case == "dropped_groups"
        )
    assert left and not any(left) and not list(store.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(labels=[-100]), "lists differ in length"),
        (dict(labels=[-100, -100]), "no trained position"),
        (dict(input_ids=[1, 500]), "outside the model's vocabulary"),
        (dict(rewards=[0, float("nan")]), "not finite"),
        (dict(rewards=[1.0, 0]), "not trained"),
        (dict(rewards=None), "empty cells"),
        (dict(input_ids="text"), "cannot read"),
    ],
)
def test_a_saved_rollout_that_makes_no_sense_is_refused(tmp_path, change, message):
    pq.write_table(
        pa.Table.from_pylist([oracle.make_row(0, 0, [1, 2], [3], 1) | change]), tmp_path / "a.parquet"
    )
    with pytest.raises(UserError, match=message):
        load_rollout(tmp_path / "a.parquet", vocab=100)


WITHOUT_PANDAS = """
import sys
sys.modules["pandas"] = None
import pyarrow
from megarl.columns import REWARDS
from megarl.rollout.tables import declared_columns, field_of
assert declared_columns(pyarrow.schema([field_of(REWARDS)])) == [REWARDS]
"""


def test_the_store_works_without_pandas_which_only_the_tests_install():
    run([sys.executable, "-c", WITHOUT_PANDAS])
