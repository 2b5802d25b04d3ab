"""Metrics for MLflow, and for a user's own tracker."""

import json
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from megarl.tracking.trackers import MlflowTracker
from tests.support.running import small_job, train_here

OWN = """
import json

class Tracker:
    def __init__(self, folder, settings):
        self.file, self.seen = folder.parent / "seen.json", [settings["train"]["steps"]]

    def log(self, step, metrics):
        self.seen.append(step)
        raise OSError("its server is down")

    def close(self):
        self.file.write_text(json.dumps(self.seen))
"""


@pytest.mark.slow
def test_mlflow_gets_one_run_across_a_resume_and_a_failing_tracker_stops_nothing(
    models, tmp_path, monkeypatch
):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    from mlflow import MlflowClient

    (tmp_path / "own.py").write_text(OWN)
    changes = dict(
        log__mlflow_experiment="sums", log__trackers=f"{tmp_path}/own.py:Tracker", eval__pass_at="[1]"
    )
    settings = small_job(models["llama"], tmp_path, data__eval=tmp_path / "prompts.jsonl", **changes)
    train_here(settings | {"train.steps": 1})
    metrics, client = train_here(settings), MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("sums").experiment_id])
    history = [
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, "eval/pass_at_1")
    ]
    assert history == [(step["step"], step["eval/pass@1"]) for step in metrics]
    assert (run.info.status, run.data.params["train.lr"]) == ("FINISHED", "0.01")
    assert json.loads((tmp_path / "seen.json").read_text()) == [2, 2]


def test_mlflow_is_left_alone_after_a_failure_and_then_gets_all_that_it_missed(tmp_path, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    from mlflow import MlflowClient

    tracker = MlflowTracker("sums", SimpleNamespace(path=tmp_path, claim=tmp_path.joinpath), {}, 0)
    with patch.object(MlflowClient, "log_batch", side_effect=ConnectionError) as down:
        with pytest.raises(ConnectionError):
            tracker.log(1, {"x": 1.0})
        tracker.log(2, {"x": 2.0})
    tracker.close()
    (run,) = MlflowClient().search_runs([MlflowClient().get_experiment_by_name("sums").experiment_id])
    assert [each.value for each in MlflowClient().get_metric_history(run.info.run_id, "x")] == [1, 2]
    assert down.call_count == 1
