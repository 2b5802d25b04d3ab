"""Memory runs out on one of two DP ranks, at each micro-batch in turn, and nothing comes out differently."""

import json
import re
from contextlib import nullcontext

import pytest
import torch

from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.running import overrides, small_job, train_here
from tests.support.short_of_memory import Fault
from tests.support.tiny import make_model

OVERLAP = {"train.overlap_grad_reduce": True}
KL = {"algorithm.kl_coef": 0.1}
TWO_UPDATES = {"train.prompts_per_update": 5}
# A model; the settings; and what the engine samples with, if the samples are not made up.
SCENARIOS = {
    "overlap": ("llama", OVERLAP | TWO_UPDATES, None),
    "routes": ("qwen3_moe", {"train.replay_routing": True}, {"rollout.top_k": 20}),
    "plain": ("llama", {"train.steps": 2, "train.share_prefixes": False}, None),
    "ppo": ("llama", OVERLAP | KL | {"algorithm.estimator": "gae", "critic.lr": 0.003}, None),
    "lora": ("qwen3_moe", OVERLAP | KL | {"lora.rank": 4, "train.epochs": 2}, None),
    "gspo": ("qwen3_5", TWO_UPDATES | {"algorithm.loss": "gspo", "train.recompute": True}, None),
    "selective": ("deepseek_v3", OVERLAP | {"train.recompute": "selective"}, None),
    "all_of_routes": (
        "deepseek_v3",
        OVERLAP | {"train.prompts_per_update": 2, "train.replay_routing": True, "train.recompute": True},
        {"rollout.top_k": 20},
    ),
}
QUICK = ("overlap",)


def same_in_any_packing(metrics):
    return {name: value for name, value in metrics.items() if not re.match("speed/|tokens/computed", name)}


@pytest.mark.layout
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in SCENARIOS]
)
def test_weights_and_metrics_are_those_of_an_undisturbed_run(models, tmp_path, name):
    kind, changes, sampling = SCENARIOS[name]
    settings = {"rollout.temperature": 0.8, "train.steps": 1, "train.lr": 0.003, "train.eps": 0.003}
    settings |= {"train.micro_batch_tokens": 40, **changes}
    saved = tmp_path / "run/rollouts"
    if sampling:
        # The engine's weights are another model's, so that the actor would choose other experts.
        other = make_model(tmp_path / "other", kind, seed=1)
        train_here(small_job(other, tmp_path, rollout__save=True) | settings | sampling)
    else:
        oracle.write_rollouts(saved, oracle.random_rows(0, groups=7), oracle.multi_turn_rows(1, groups=2))
    settings |= {"model.path": models[kind], "rollout.replay": saved}
    (tmp_path / "scenarios.json").write_text(json.dumps({name: overrides(settings)}))
    run_ranks(2, "tests.support.short_of_memory", "sweep", tmp_path)
    first, last = (torch.load(tmp_path / f"{name}-{rank}.pt") for rank in range(2))
    expected, worst = first.pop("undisturbed"), 0
    assert expected["metrics"][0]["actor/grad_norm"] > 0
    assert expected["buckets"] > 2 or "train.overlap_grad_reduce" not in changes or name == "lora"
    assert not sampling or expected["metrics"][0]["rollout/routing_mismatch"] > 0.1
    assert len(first) >= 4 and min(result["budget"] for result in first.values()) <= 20
    for place in first:
        assert (first[place]["raised"], last[place]["raised"], last[place]["leaked"]) == (0, 1, False), place
        assert first[place]["budget"] == last[place]["budget"], place
        for result in (first[place], last[place]):
            worst = max(worst, oracle.worst_error(result["weights"], expected["weights"])[0])
            for actual, wanted in zip(result["metrics"], expected["metrics"], strict=True):
                wanted = pytest.approx(same_in_any_packing(wanted), rel=1e-5, abs=1e-6)
                assert same_in_any_packing(actual) == wanted, place
    print(f"{name}: {len(first)} places, worst error {worst:.1e}")
    assert worst < 1e-5


def test_the_budget_halves_until_it_fits_stays_there_and_gives_the_oracles_weights(models, tmp_path, capsys):
    files = oracle.write_rollouts(tmp_path / "saved", oracle.random_rows(0), oracle.random_rows(1))
    settings = small_job(models["llama"], tmp_path, rollout__replay=files[0].parent, algorithm__kl_coef=0.1)
    with Fault(over=30) as fault:
        first, second = train_here(settings)
    expected = oracle.train(models["llama"], files, 0.8, 0.01, 0.001, kl=0.1)
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "run/hf"), expected.weights) < (1e-5, "")
    assert 15 <= first["memory/micro_batch_tokens"] == second["memory/micro_batch_tokens"] <= 30
    assert capsys.readouterr().out.count("ran out of memory in the reference model's") == fault.raised > 1


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_only_a_lack_of_memory_is_tried_again(models, tmp_path, monkeypatch, error, is_retried):
    def fail(self):
        raise RuntimeError(error)

    monkeypatch.setattr(Fault, "_raise", fail)
    files = oracle.write_rollouts(tmp_path / "saved", oracle.random_rows(0))
    settings = small_job(models["llama"], tmp_path, rollout__replay=files[0].parent, train__steps=1)
    with Fault((0,)), nullcontext() if is_retried else pytest.raises(RuntimeError, match="illegal"):
        assert "memory/micro_batch_tokens" in train_here(settings)[0]


def test_a_term_of_ones_own_that_the_allocator_refuses_is_tried_again(models, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "def loss(tokens, config):\n"
        "    torch.empty(2**60 if len(tokens.logprobs) > 40 else 0, dtype=torch.uint8)\n"
        "    return -tokens.advantages * (tokens.logprobs - tokens.old_logprobs).exp()\n"
    )
    files = oracle.write_rollouts(tmp_path / "saved", oracle.random_rows(0))
    changes = dict(rollout__replay=files[0].parent, train__steps=1, algorithm__loss=f"{tmp_path}/own.py:loss")
    assert "memory/micro_batch_tokens" in train_here(small_job(models["llama"], tmp_path, **changes))[0]
    expected = oracle.train(models["llama"], files, 0.8, 0.01, 0.001)
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "run/hf"), expected.weights) < (1e-5, "")
