"""Whatever is done in a run's folder, the user's files and the earlier models survive."""

import errno
import json
import random
import shutil
from itertools import count
from pathlib import Path

import pytest

import megarl
from megarl.checkpoints.ownership import RECORD, OwnedFolder
from megarl.checkpoints.run_folder import MODELS, RunFolder
from megarl.cli.main import main
from tests.support.running import small_job, train_here, write_jsonl

STAYING = [
    *("notes.txt", "hf/README.md", "hf/.git/HEAD", "adapter/notes.txt", "best/plot.png", "best-adapter/a/b"),
    *(
        "trajectories/mine.csv",
        "rollouts/mine.parquet",
        "logs/job.out",
        "tensorboard/mine",
        "previous/1/mine",
    ),
    *("checkpoints/notes.txt", "profile/mine", ".data/mine"),
]
MAY_BE_IN_THE_WAY = [
    *("trajectories/train_000002.csv", "rollouts/step_000003.parquet", "changes.jsonl", "stop_reason"),
    *("adapter/adapter_model.safetensors", "hf/config.json", "best/tokenizer.json", "report.html"),
    *("checkpoints/step_000001/notes.txt", "checkpoints/step_000002/notes.txt"),
]
STEP_AS_REWARD = """
def reward(completions, trainer_state, **columns):
    return [trainer_state.global_step + n / 9 for n in range(len(completions))]
"""
LOGGER = """
class Logger:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.path = folder / "mine.txt"
    def log(self, step, prompts, responses, rewards):
        with self.path.open("a") as file:
            file.write(str(step))
"""


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def settings(models, tmp_path):
    held_out = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": f"q{n}"} for n in range(3)])
    changes = dict(checkpoint__every=1, checkpoint__keep=1, rollout__save=True, rollout__prompts_per_step=2)
    return small_job(
        models["llama"], tmp_path, data__eval=held_out, checkpoint__best="actor/entropy", **changes
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_users_files_and_earlier_models_survive_runs_reruns_extensions_and_exports(settings, tmp_path, seed):
    draw, run, users, models = random.Random(seed), tmp_path / "run", {}, set()
    actions = ["rerun", "extend", "export", "report", *draw.choices(["rerun", "extend", "export"], k=4)]
    for number, action in enumerate(["rerun", *draw.sample(actions, len(actions))]):
        for name in draw.sample(STAYING, 5) + draw.sample(MAY_BE_IN_THE_WAY, 3):
            if not (run / name).exists():
                (run / name).parent.mkdir(parents=True, exist_ok=True)
                (run / name).write_bytes(text := f"{name} of {number}".encode())
                users[text] = name
        if action == "rerun":
            for manifest in run.glob("checkpoints/*/manifest.json"):
                for name in [*json.loads(manifest.read_text())["files"], manifest.name]:
                    (manifest.parent / name).unlink()
                (manifest.parent / "tensors").rmdir()
            settings |= {"run.seed": number, "train.steps": 1, "lora.rank": draw.choice([0, 2, 2])}
            train_here(settings)
        elif action == "extend":
            settings["train.steps"] += draw.randint(0, 2)
            train_here(settings)
        elif action == "export":
            assert main(["export", str(run), str(run / "hf")]) == 2
            assert main(["export", str(run), str(tmp_path / f"exported-{number}")]) == 0
        else:
            main(["report", str(run)])

        found = files_in(run)
        assert {*users, *models} <= set(found.values())
        assert all(found.get(name) == text for text, name in users.items() if name in STAYING)
        models |= {text for name, text in found.items() if name.endswith("model.safetensors")}
        recorded = {json.loads(line)["name"] for line in found[RECORD].splitlines()}
        unrecorded = {name for name, text in found.items() if name not in recorded and text not in users}
        assert {Path(name).parts[0] for name in unrecorded} <= {
            RECORD,
            ".lock",
            "checkpoints",
            "previous",
            "report.html",
        }


def test_a_checkpoint_that_is_linked_from_another_run_is_never_pruned(settings, tmp_path):
    train_here(settings | {"train.steps": 1})
    before = files_in(original := tmp_path / "run/checkpoints/step_000001")
    (tmp_path / "fork/checkpoints").mkdir(parents=True)
    (tmp_path / "fork/checkpoints/step_000001").symlink_to(original)
    assert (
        train_here(settings | {"run.dir": tmp_path / "fork"})[0]["step"] == 1
    )  # a new run would begin with 0
    assert files_in(original) == before


def test_a_finished_runs_best_model_survives_an_extension_that_is_interrupted(settings, tmp_path):
    (tmp_path / "step.py").write_text(STEP_AS_REWARD)
    settings |= {"reward.fn": f"{tmp_path}/step.py:reward", "checkpoint.best": "reward/mean"}
    train_here(settings | {"train.steps": 1})
    best = (tmp_path / "run/best/best.json").read_bytes()
    train_here(settings | {"run.max_hours": 1e-9})
    assert (tmp_path / "run/status").read_text() == "stopped\n"
    train_here(settings)
    assert (tmp_path / "run/best/best.json").read_bytes() != best
    assert best in files_in(tmp_path / "run").values()


def test_a_rerun_moves_the_files_of_a_users_logger_too(settings, tmp_path):
    (tmp_path / "logger.py").write_text(LOGGER)
    settings |= {"log.trajectories": f"{tmp_path}/logger.py:Logger", "checkpoint.every": 0}
    for _ in range(2):
        train_here(settings)
    assert [path.read_text() for path in (tmp_path / "run").rglob("mine.txt")] == ["12", "12"]


def test_a_run_never_replaces_the_adapter_that_it_starts_from(settings, tmp_path):
    train_here(settings | {"lora.rank": 2, "train.steps": 1, "checkpoint.every": 0})
    before = files_in(tmp_path / "run/adapter")
    with pytest.raises(megarl.UserError, match=r"lora\.path is an output of the earlier run"):
        train_here(settings | {"lora.path": tmp_path / "run/adapter"})
    assert files_in(tmp_path / "run/adapter") == before


def test_wherever_publishing_is_killed_a_model_is_never_beside_another_steps_adapter(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def publish(folder, step):
        staging = folder.new_staging_folder()
        for name in ("best", MODELS["best"]):
            (staging / name).mkdir()
            (staging / name / "weights").write_text(str(step))
        folder.publish(staging, step, keeps_old=False, stays_out=())

    def steps_in(path):
        return [each.read_text() for each in path.glob("best*/weights")]

    for point in count(1):
        (path := tmp_path / str(point)).mkdir()
        publish(folder := OwnedFolder(path), 1)
        (path / "best/README.md").write_text("mine")
        calls = count(1)

        def mortal(real, calls=calls, point=point):
            def call(*arguments, **options):
                if next(calls) == point:
                    raise Killed
                return real(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for owner, name in ((shutil, "move"), (Path, "replace"), (Path, "unlink"), (Path, "rmdir")):
                patch.setattr(owner, name, mortal(getattr(owner, name)))
            try:
                publish(folder, 2)
                break
            except Killed:
                assert len(set(steps_in(path))) <= 1
        OwnedFolder(path).open()
        assert steps_in(path) in (["1", "1"], ["2", "2"]) and (path / "best/README.md").read_text() == "mine"
        assert [each.name for each in path.glob(".*")] == [RECORD]
    assert point > 8


@pytest.mark.parametrize("number", [errno.EWOULDBLOCK, errno.EACCES])
def test_a_second_job_is_kept_out_whichever_error_says_that_the_lock_is_held(tmp_path, monkeypatch, number):
    def held(*arguments):
        raise OSError(number, "held")

    with RunFolder(tmp_path).locked():
        monkeypatch.setattr("fcntl.flock", held)
        with pytest.raises(megarl.UserError, match="another job"), RunFolder(tmp_path).locked():
            pass


def test_where_nothing_can_be_locked_a_second_job_is_still_kept_out(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError("Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr("megarl.checkpoints.lock._BEAT_SECONDS", 0.3)
    with RunFolder(tmp_path).locked(), pytest.raises(megarl.UserError, match="another job"):
        RunFolder(tmp_path).locked().__enter__()
    with RunFolder(tmp_path).locked():
        assert (tmp_path / ".lock").read_text()
