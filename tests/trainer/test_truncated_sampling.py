"""With `rollout.top_p` and `rollout.top_k`, the trainer follows the distribution that was sampled from."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import megarl
from megarl.rollout.saved import load_rollout
from tests.support import kept_oracle, oracle
from tests.support.forking import run_ranks
from tests.support.kept_oracle import read_rows, trained
from tests.support.running import FORKED_SGLANG, ROOT, overrides, small_job, train_here, write_jsonl
from tests.support.tiny import VOCAB

# This cold, top-p decides some of the tiny model's sampling supports, and top-k the others.
TEMPERATURE = 0.2
TRUNCATED = dict(rollout__top_p=0.8, rollout__top_k=5, rollout__temperature=TEMPERATURE, rollout__save=True)
THREE_TURNS = dict(env__cls=f"{ROOT}/tests/support/envs.py:Counting", reward__fn="null")


def sampling_job(models, folder, **changes):
    return small_job(models["qwen2"], folder, rollout__max_new_tokens=4, **TRUNCATED | THREE_TURNS | changes)


def assert_sampled_from_the_sampling_supports(model_folder, rows, top_p=0.8, top_k=5):
    model = oracle.load_model(model_folder)
    for row in rows:
        assert [bool(kept) for kept in row["kept_tokens"]] == [label != -100 for label in row["labels"]]
        expected = kept_oracle.sampling_supports(model, row, TEMPERATURE, top_p, top_k)
        assert list(map(sorted, trained(row, "kept_tokens"))) == list(map(sorted, expected))
        logprobs, _ = kept_oracle.scores(model, row, TEMPERATURE)
        assert trained(row, "rollout_logprobs") == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def job(models, tmp_path_factory):
    settings = sampling_job(models, tmp_path_factory.mktemp("truncated"))
    return settings, train_here(settings)


def test_each_token_of_each_turn_is_saved_with_its_sampling_support_and_the_gap_is_small(models, job):
    settings, metrics = job
    rows = read_rows(settings["run.dir"])
    assert {len(kept) for row in rows for kept in trained(row, "kept_tokens")} == {1, 2, 3, 4, 5}
    assert len(rows) == 16 and metrics[0]["rollout/turns"] == 3
    assert_sampled_from_the_sampling_supports(models["qwen2"], rows)
    assert max(step["rollout/logprob_gap"] for step in metrics) < 1e-4


@pytest.mark.slow
def test_the_same_holds_through_sglang(models, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", FORKED_SGLANG["PYTHONPATH"])
    metrics = train_here(sampling_job(models, tmp_path, rollout__engine="sglang"))
    assert_sampled_from_the_sampling_supports(models["qwen2"], read_rows(tmp_path / "run"))
    assert max(step["rollout/logprob_gap"] for step in metrics) < 1e-4


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, []),
        pytest.param(4, ["parallel.tp=2", "parallel.cp=2"], marks=pytest.mark.slow),
        pytest.param(2, ["parallel.tp=2"], marks=pytest.mark.slow),
        pytest.param(4, ["parallel.pp=2"], marks=pytest.mark.slow),
    ],
    ids=["one", "tp2-cp2", "tp2", "pp2-dp2"],
)
def test_the_gradient_is_that_of_the_renormalised_distribution(models, job, tmp_path, ranks, layout):
    """The replay is not told of top-p and top-k. The KL term has a gradient only in the second step."""
    model, run_dir = models["qwen2"], job[0]["run.dir"]
    replay = small_job(
        model, tmp_path, rollout__replay=run_dir / "rollouts", rollout__temperature=TEMPERATURE
    )
    common = [*overrides(replay), *layout, "train.micro_batch_tokens=200"]
    common += ["algorithm.kl_coef=0.3", "algorithm.entropy_coef=0.2"]
    losses = ("clipped", "gspo")
    scenarios = {
        f"{loss}{steps}": [*common, f"algorithm.loss={loss}", f"train.steps={steps}"]
        for loss in losses
        for steps in (1, 2)
    }
    (tmp_path / "scenarios.json").write_text(json.dumps(scenarios))
    run_ranks(ranks, "tests.support.scenarios", tmp_path)

    def result(loss, steps, rank=0):
        return torch.load(tmp_path / f"{loss}{steps}-{rank}.pt", weights_only=False)

    for loss in losses:
        for step, weights in ((1, None), (2, result(loss, 1)["weights"])):
            expected = kept_oracle.gradient(model, read_rows(run_dir, step), TEMPERATURE, weights, 0.3, 0.2)
            for rank in range(ranks):
                found = result(loss, step, rank)["gradients"][-1]
                assert oracle.worst_error(found, expected) < (1e-5, ""), (loss, step)


def test_top_p_alone_says_which_top_k_it_has_and_a_resume_must_keep_both(models, tmp_path, capsys):
    settings = sampling_job(models, tmp_path, rollout__top_k="null", train__steps=1)
    train_here(settings)
    assert "rollout.top_k is 1024" in capsys.readouterr().out
    assert_sampled_from_the_sampling_supports(models["qwen2"], read_rows(tmp_path / "run"), top_k=1024)
    with pytest.raises(megarl.UserError, match=r"top_p: 0.8 -> 0.9\n  rollout.top_k: None -> 7"):
        train_here(settings | {"train.steps": 2, "rollout.top_p": 0.9, "rollout.top_k": 7})


def test_evaluation_keeps_its_own_sampling(models, tmp_path):
    held_out, said = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "q"}]), []
    for name, changes in (("whole", {}), ("truncated", dict(rollout__top_p=0.1, rollout__top_k=2))):
        evaluation = dict(data__eval=held_out, eval__temperature=1, eval__group_size=4, train__steps=0)
        train_here(small_job(models["qwen2"], tmp_path / name, **evaluation, **changes))
        said.append(next((tmp_path / name / "run/trajectories").glob("eval_*")).read_text())
    assert said[0] == said[1]


def test_a_replay_without_sampling_supports_is_refused_if_it_is_to_truncate(models, job, tmp_path):
    table = pq.read_table(job[0]["run.dir"] / "rollouts/step_000001.parquet")
    pq.write_table(table.drop_columns("kept_tokens"), tmp_path / "step_000001.parquet")
    settings = sampling_job(models, tmp_path, rollout__replay=tmp_path, train__steps=1)
    message = r"no sampling support, so a replay cannot follow rollout\.top_p"
    with pytest.raises(megarl.UserError, match=message):
        megarl.Run(megarl.load_config(overrides(settings)))


@pytest.mark.parametrize(
    ("kept", "problem"),
    [
        ([[], [8, 9]], "label is not in its sampling support"),
        ([[7], []], "label is not in its sampling support"),
        ([[], [7, 8, 8]], "has a token twice"),
        ([[], [7, VOCAB]], "support tokens outside the model's vocabulary"),
        ([[], [7, -1]], "support tokens outside the model's vocabulary"),
        ([[], [7, None]], "lists with empty entries"),
        ([[7]], "lists differ in length"),
        ([7, 7], "cannot read"),
    ],
)
def test_a_saved_sampling_support_that_cannot_be_right_is_refused(tmp_path, kept, problem):
    row = oracle.make_row(0, 0, [5, 6], [7], 1.0) | {"kept_tokens": kept}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "step.parquet")
    with pytest.raises(megarl.UserError, match=problem):
        load_rollout(tmp_path / "step.parquet", VOCAB)
