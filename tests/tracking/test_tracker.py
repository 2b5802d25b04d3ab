import csv
import json
from contextlib import closing
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megarl import UserError, load_config
from megarl.checkpoints.run_folder import RunFolder
from megarl.distributed.startup import open_job
from megarl.samples import Trajectory
from megarl.tracking.tracker import Tracker
from megarl.tracking.trajectories import TrajectoryLog, find_loggers

RESPONSES = ['=HYPERLINK("x")', " +1", "-2", "@a", 'é, "quoted"\r\nnext', "x" * 100_000]
EPISODES = [Trajectory(0, n, "set", "ask", text, -0.5, None) for n, text in enumerate(RESPONSES)]
EPISODES.append(Trajectory(1, 6, "set", "ask", "", None, "timeout"))
OWN = """
import json

class Mine:
    def __init__(self, folder):
        self.path = folder.parent / "mine.jsonl"

    def log(self, step, prompts, responses, rewards):
        with self.path.open("a") as file:
            print(json.dumps([step, prompts, responses, rewards]), file=file)

def broken(step, prompts, responses, rewards):
    raise OSError("no network")
"""


def configure(folder, *arguments):
    return load_config(["model.path=m", "data.train=d", "reward.fn=math", f"run.dir={folder}", *arguments])


def log_step(folder, *arguments):
    config = configure(folder, *arguments).log
    with open_job(1) as job, closing(Tracker(config, RunFolder(folder), {})) as tracker:
        trajectories = TrajectoryLog(config, folder / "trajectories", job, tracker)
        trajectories.log(7, "train", EPISODES)
        trajectories.log(7, "eval", EPISODES[:1])
        tracker.log_metrics(7, {"reward/mean": 0.25})


def test_csv_is_the_default_and_has_no_cell_that_a_spreadsheet_would_run(tmp_path):
    log_step(tmp_path)
    with (tmp_path / "trajectories/train_000007.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["response"] for row in rows] == [*(f"'{text}" for text in RESPONSES[:4]), *RESPONSES[4:], ""]
    assert [(row["step"], row["reward"], row["dropped"]) for row in rows[-2:]] == [
        ("7", "-0.5", ""),
        ("7", "", "timeout"),
    ]


def test_several_loggers_run_at_once_and_a_failing_one_only_warns(tmp_path, caplog):
    (tmp_path / "own.py").write_text(OWN)
    log_step(
        tmp_path, f"log.trajectories=[{tmp_path}/own.py:broken,jsonl,tensorboard,{tmp_path}/own.py:Mine]"
    )
    assert "own.py:broken failed, and training goes on: OSError: no network" in caplog.text
    lines = (tmp_path / "trajectories/train_000007.jsonl").read_text().splitlines()
    assert [json.loads(line)["response"] for line in lines] == [*RESPONSES, ""]
    assert json.loads((tmp_path / "mine.jsonl").read_text()) == [
        7,
        ["ask"] * 7,
        [*RESPONSES, ""],
        [-0.5] * 6 + [None],
    ]
    (event,) = (
        EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("trajectories/train/text_summary")
    )
    assert event.step == 7 and f"    {RESPONSES[-1]}" in event.tensor_proto.string_val[0].decode()


def test_the_number_of_trajectories_can_be_limited(tmp_path):
    log_step(tmp_path, "log.trajectories=jsonl", "log.max_trajectories=2")
    assert len((tmp_path / "trajectories/train_000007.jsonl").read_text().splitlines()) == 2


def test_the_real_wandb_client_gets_metrics_and_a_table(tmp_path, offline_wandb, caplog):
    log_step(tmp_path, "log.trajectories=wandb", "log.wandb_project=test")
    assert "training goes on" not in caplog.text
    (path,) = tmp_path.glob("wandb/offline-run-*/files/media/table/trajectories/train_*.json")
    table = json.loads(path.read_text())
    assert [row[table["columns"].index("response")] for row in table["data"]] == [*RESPONSES, ""]
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"reward/mean" in record.read_bytes()


@pytest.mark.parametrize(
    ("name", "message"), [("cvs", "one of csv, jsonl"), ("wandb", "needs log.wandb_project")]
)
def test_a_logger_that_cannot_work_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        find_loggers(configure(tmp_path, f"log.trajectories={name}").log)


def test_wandb_goes_on_with_its_run_unless_that_has_steps_which_were_abandoned(tmp_path, offline_wandb):
    def start(steps_done, values):
        with closing(
            Tracker(configure(tmp_path, "log.wandb_project=test").log, folder, {}, steps_done)
        ) as tracker:
            for step, value in enumerate(values, steps_done + 1):
                tracker.log_metrics(step, {"reward/mean": value})
            return tracker.wandb.id, Path(tracker.wandb.settings.sync_file)

    folder = RunFolder(tmp_path)
    (first, _), (second, _) = start(0, [0.101, 0.202]), start(2, [0.303])
    folder.truncate_metrics_from(2)
    third, record = start(1, [0.404])
    assert first == second != third
    found = [str(value).encode() in record.read_bytes() for value in (0.101, 0.202, 0.303, 0.404)]
    assert found == [True, False, False, True]
