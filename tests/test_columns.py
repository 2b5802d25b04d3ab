"""A new per-token column needs only its producer and its consumer."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from megarl.batching.prefix_trees import Partition, build_prefix_trees
from megarl.columns import Alignment, Column
from megarl.errors import RunError
from megarl.samples import Sample
from tests.support import oracle
from tests.support.batches import store_groups
from tests.support.forking import run_ranks
from tests.support.made_up_columns import weight_of
from tests.support.running import ROOT, overrides, read_metrics, small_job

ROUTE = Column("route", "int8", (), Alignment.INPUT)


def weights_after_one_step(model, rows):
    model = oracle.load_model(model)
    losses = []
    for row in rows:
        labels = torch.tensor(row["labels"])
        positions = (labels != -100).nonzero()[:, 0]
        losses.append(-weight_of(labels[positions], positions + 1) * oracle.token_scores(model, row, 0.8)[0])
    torch.cat(losses).mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.001, weight_decay=0).step()
    return oracle.as_checkpoint(model, model.parameters())


def test_made_up_columns_travel_from_the_engine_to_the_model_and_the_loss_and_through_a_replay(
    models, tmp_path
):
    """Under PP and CP, with shared prefixes, and across the turns of an episode."""
    changes = dict(env__cls=f"{ROOT}/tests/support/envs.py:Counting", reward__fn="null", train__steps=1)
    settings = small_job(models["llama"], tmp_path, rollout__save=True, **changes)
    layout = ["parallel.pp=2", "parallel.cp=2", "rollout.max_new_tokens=3"]
    output = run_ranks(4, "tests.support.made_up_columns", *overrides(settings), *layout).stdout
    (metrics,) = read_metrics(tmp_path / "run")
    checked = sum(map(int, re.findall(r"checked (\d+) tags, branched=True", output)))
    assert (
        metrics["rollout/turns"] == 3
        and checked == 2 * metrics["tokens/computed"] < 2 * metrics["tokens/total"]
    )

    rows = pq.read_table(tmp_path / "run/rollouts/step_000001.parquet").to_pylist()
    expected = weights_after_one_step(models["llama"], rows)
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "run/hf"), expected) < (1e-5, "")

    settings |= {"run.dir": tmp_path / "again", "rollout.replay": tmp_path / "run/rollouts"}
    run_ranks(1, "tests.support.made_up_columns", *overrides(settings))
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "again/hf"), expected) < (1e-5, "")


def test_tokens_are_shared_only_while_their_input_columns_agree_too():
    ids, routes = np.arange(3, 9), [np.array(each, "int8") for each in ([0] * 6, [0, 0, 0, 0, 1, 0])]
    trees, places = build_prefix_trees([ids, ids], True, Partition(), torch.device("cpu"), {ROUTE: routes})
    assert trees.size == 8
    for own, wanted in zip(places, routes, strict=True):
        assert trees.columns["route"][own].tolist() == wanted.tolist()


@pytest.mark.parametrize("layers", [[0], [2, 1], []])
def test_stages_that_keep_different_entries_of_a_column_build_the_same_trees(layers):
    column = Column("routes", "int16", (3, 2), Alignment.INPUT)
    ids, routes = np.arange(3, 9), [np.arange(36, dtype="int16").reshape(6, 3, 2) for _ in range(2)]
    routes[1][4, 0] = 0
    inputs, entries = {column: routes}, {"routes": layers}
    trees, places = build_prefix_trees([ids, ids], True, Partition(), torch.device("cpu"), inputs, entries)
    assert trees.size == 8 and list(trees.columns) == ["routes"] * bool(layers)
    for own, wanted in zip(places, routes, strict=True):
        assert not layers or trees.columns["routes"][own].tolist() == wanted[:, layers].tolist()


def test_a_column_of_the_wrong_length_or_on_only_some_samples_is_an_error(tmp_path):
    tokens = np.array([1, 2]), np.array([-100, 3])
    with pytest.raises(RunError, match=r"route has the shape \(1,\), not \(2,\)"):
        Sample(0, 0, 0, *tokens, {ROUTE: ROUTE.zeros(1)})
    with pytest.raises(RunError, match="only some tokens have the column route"):
        store_groups(
            [[Sample(0, 0, 0, *tokens, {ROUTE: ROUTE.zeros(2)}), Sample(0, 1, 0, *tokens)]], tmp_path
        )
