"""`train.replay_routing`, with an engine whose router is disturbed, against transformers forced alike."""

import json
from dataclasses import dataclass, replace
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from megarl import UserError
from megarl.models.blocks.experts.local import LocalExperts
from megarl.models.blocks.experts.routing import Routing
from megarl.models.gpt import Stage
from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.running import overrides, small_job, train_here

NOISE = {"qwen3_moe": 0.2, "deepseek_v3": 0.2, "qwen3_5_moe": 0.1}  # for about a tenth of the choices


@dataclass(frozen=True)
class Disturbed(Routing):
    noise: float = 0

    def choose(self, logits, bias):
        generator = torch.Generator().manual_seed(len(logits))
        return super().choose(logits + self.noise * torch.randn(logits.shape, generator=generator), bias)


def disturbed_run(model, kind, folder, **changes):
    """Three turns an episode. Half-way through an episode nothing changes, so its turns merge."""
    build = LocalExperts.__init__

    def disturbed(self, block, *others):
        build(self, replace(block, routing=Disturbed(**vars(block.routing), noise=NOISE[kind])), *others)

    settings = small_job(model, folder, env__cls="tests.support.envs:Counting", rollout__save=True)
    settings |= {
        "rollout.max_new_tokens": 5,
        "rollout.prompts_per_step": 2,
        "train.lr": 0.003,
        "train.eps": 0.003,
    }
    del settings["reward.fn"]
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(LocalExperts, "__init__", disturbed)
        return train_here(settings | {key.replace("__", "."): value for key, value in changes.items()})


@pytest.fixture(scope="module")
def sampled(models, tmp_path_factory):
    @cache
    def run(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder / "run", disturbed_run(models[kind], kind, folder, train__replay_routing=True)

    return run


@pytest.mark.parametrize("kind", NOISE)
def test_replay_closes_the_gap_that_a_tenth_of_other_choices_opens(models, sampled, tmp_path, kind):
    for step in sampled(kind)[1]:
        assert step["rollout/logprob_gap"] < 1e-5 and 0.05 < step["rollout/routing_mismatch"] < 0.2
        assert step["tokens/computed"] < step["tokens/total"]
    changes = dict(train__steps=1, train__skip_zero_advantage=False, rollout__stop_on_gap=False)
    (plain,) = disturbed_run(models[kind], kind, tmp_path, **changes)
    assert plain["rollout/logprob_gap"] > 1e-3 and "rollout/routing_mismatch" not in plain
    assert "routed_experts" not in pq.read_schema(next((tmp_path / "run/rollouts").iterdir())).names


def test_samples_with_equal_tokens_and_other_routes_are_not_shared(models, sampled, tmp_path):
    table = pq.read_table(sampled("qwen3_moe")[0] / "rollouts/step_000001.parquet")
    rows = table.to_pylist()
    for number, row in enumerate(rows):  # in the first layer, each episode's third token gets its own pair
        row["routed_experts"][16:18] = [number % 3, 3]
    (tmp_path / "saved").mkdir()
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path := tmp_path / "saved/step_000001.parquet")
    changes = dict(rollout__replay=path.parent, train__steps=1, train__replay_routing=True)
    train_here(small_job(models["qwen3_moe"], tmp_path, **changes))
    expected = oracle.train(models["qwen3_moe"], [path], 0.8, 0.01, 0.001, replay=True)
    assert oracle.worst_error(oracle.read_trained(tmp_path / "run/hf"), expected.weights) < (1e-5, "")


@pytest.mark.parametrize("replays", [True, False])
def test_the_device_holds_only_the_routes_that_its_routers_follow(
    models, sampled, tmp_path, monkeypatch, replays
):
    held, forward = set(), Stage.forward

    def watched(stage, trees, *others):
        held.add((tuple(each.shape[1] for each in trees.columns.values()), len(stage.routers)))
        return forward(stage, trees, *others)

    saved = sampled("deepseek_v3")[0] / "rollouts"
    monkeypatch.setattr(Stage, "forward", watched)
    changes = dict(rollout__replay=saved, train__steps=1, train__replay_routing=replays)
    train_here(small_job(models["deepseek_v3"], tmp_path, **changes))
    ((layers, routers),) = held
    assert routers < 4 and layers == ((routers,) if replays else ())  # of four layers, some are dense


@pytest.fixture(scope="module")
def forced_oracle(models, sampled):
    @cache
    def train(kind):
        files = sorted((sampled(kind)[0] / "rollouts").iterdir())
        forced = oracle.train(models[kind], files, 0.8, 0.003, 0.003, kl=0.1, estimator="gae", replay=True)
        free = oracle.train(models[kind], files[:1], 0.8, 0.003, 0.003, kl=0.1, estimator="gae")
        assert oracle.worst_error(free.gradients[0], forced.gradients[0]) > (0.01, "")
        return forced

    return train


@pytest.mark.layout
@pytest.mark.parametrize(
    ("ranks", "parallel", "kinds"),
    [
        (4, dict(pp=2, vpp=2, ep=2), ["deepseek_v3"]),
        (1, {}, list(NOISE)),
        (4, dict(pp=2, ep=2), list(NOISE)),
        (4, dict(tp=2, cp=2, etp=1, ep=4), list(NOISE)),
    ],
)
@pytest.mark.slow
def test_the_gradient_is_that_of_the_forced_routes_while_the_reference_and_critic_route_for_themselves(
    models, sampled, forced_oracle, tmp_path, ranks, parallel, kinds
):
    settings = {"rollout.temperature": 0.8, "train.steps": 2, "train.lr": 0.003, "train.eps": 0.003}
    settings |= {"train.micro_batch_tokens": 60, "train.recompute": True, "train.replay_routing": True}
    settings |= {
        "algorithm.kl_coef": 0.1,
        "algorithm.estimator": "gae",
        "algorithm.lam": 1,
        "critic.lr": 0.003,
    }
    settings |= {f"parallel.{key}": size for key, size in parallel.items()}
    saved = {kind: sampled(kind)[0] / "rollouts" for kind in kinds}
    scenarios = {
        k: overrides(settings | {"model.path": models[k], "rollout.replay": saved[k]}) for k in kinds
    }
    (tmp_path / "scenarios.json").write_text(json.dumps(scenarios))
    run_ranks(ranks, "tests.support.scenarios", tmp_path)
    for kind in kinds:
        forced = forced_oracle(kind)
        for result in (torch.load(tmp_path / f"{kind}-{rank}.pt") for rank in range(ranks)):
            found = result["gradients"] + result["critic_gradients"]
            for actual, wanted in zip(found, forced.gradients + forced.critic_gradients, strict=True):
                assert oracle.worst_error(actual, wanted) < (1e-5, "")
            assert 0.05 < result["metrics"][0]["rollout/routing_mismatch"] < 0.2


def test_what_cannot_be_replayed_is_refused(models, sampled, tmp_path):
    def replay(kind, folder):
        changes = dict(rollout__replay=folder, train__steps=1, train__replay_routing=True)
        train_here(small_job(models[kind], tmp_path / kind, **changes))

    plain = oracle.write_rollouts(tmp_path / "plain", oracle.random_rows(0))[0].parent
    with pytest.raises(UserError, match="needs a model with experts"):
        replay("llama", plain)
    with pytest.raises(UserError, match="has no routed_experts of this model"):
        replay("qwen3_moe", plain)
    with pytest.raises(UserError, match="has no routed_experts of this model"):
        replay("qwen3_moe", sampled("deepseek_v3")[0] / "rollouts")
    table = pq.read_table(sampled("qwen3_moe")[0] / "rollouts/step_000001.parquet")
    rows = table.to_pylist()
    rows[1]["routed_experts"][:2] = [3, 4]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), plain / "step_000001.parquet")
    with pytest.raises(UserError, match="routed_experts that this model does not have"):
        replay("qwen3_moe", plain)
