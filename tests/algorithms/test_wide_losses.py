"""Losses on listed ids, episodes and groups: real Megatron on real ranks against oracles on whole logits."""

import shutil
from functools import cache
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import megarl
from megarl.algorithms.estimators import gdpo
from megarl.algorithms.losses import LOSSES, PolicyTokens
from megarl.config.algorithm import AlgorithmConfig
from tests.support import oracle, wide_losses
from tests.support.forking import run_scenarios
from tests.support.running import ROOT, overrides, small_job, train_here
from tests.support.stale import rollout_files

TEMPERATURE, OWN = 0.8, "tests.support.wide_losses"
SCENARIOS = {  # the rollout, and settings
    "centered": ("top", {"algorithm.loss": "centered"}),
    "centered_on_support": ("support", {"algorithm.loss": "centered"}),
    "dppo": ("top", {"algorithm.loss": "dppo", "algorithm.clip_low": 0.01, "algorithm.clip_high": 0.01}),
    "episodes": ("top", {"algorithm.loss": f"{OWN}:of_episodes"}),
    "groups": ("top", {"algorithm.loss": f"{OWN}:of_groups"}),
    "groups_at_once": ("top", {"algorithm.loss": f"{OWN}:of_groups", "train.micro_batch_tokens": 4000}),
    "teacher": ("top", {"algorithm.estimator": "none", "teacher.top_k": 20}),
    "whole_teacher": ("top", {"algorithm.estimator": "none", "teacher.top_k": 101}),
}
JOBS = {
    "tp2_cp2": (4, dict(tp=2, cp=2)),
    "dp3": (3, {}),
    "single": (1, {}),
    "pp2_dp2": (4, dict(pp=2)),
    "tp4": (4, dict(tp=4)),
    "pp2_vpp2_cp2": (4, dict(pp=2, vpp=2, cp=2)),
}


def sampled_by(model, folder, **changes):
    """Two steps, of which the second is sampled by a model that has moved."""
    env = dict(env__cls=f"{ROOT}/tests/support/envs.py:Uneven", rollout__max_new_tokens=5, rollout__save=True)
    train_here(small_job(model, folder, algorithm__loss="centered", **env | changes))
    return rollout_files(folder / "run")


@pytest.fixture(scope="module")
def lab(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("wide")
    files = {
        "top": sampled_by(models["llama"], root / "a", train__lr=0.003),
        "support": sampled_by(models["llama"], root / "b", train__lr=0.003, rollout__top_k=6),
    }
    for name, (_, stale) in files.items():
        (root / name).mkdir()
        shutil.copy(stale, root / name / "step_000001.parquet")

    @cache
    def launch(job):
        common = {"model.path": models["llama"], "rollout.temperature": TEMPERATURE, "train.steps": 1}
        common |= {"train.micro_batch_tokens": 40, "algorithm.importance": "none"}
        common |= {f"parallel.{key}": value for key, value in JOBS[job][1].items()}
        described = {}
        for name, (data, settings) in SCENARIOS.items():
            teacher = {"teacher.path": models["qwen3"]} if "teacher" in name else {}
            described[name] = overrides(common | {"rollout.replay": root / data} | settings | teacher)
        return run_scenarios(JOBS[job][0], root / job, described)

    @cache
    def expected(name):
        rows, model = (
            oracle.read_rows(files[SCENARIOS[name][0]][1]),
            oracle.load_model(models["llama"]).double(),
        )
        with oracle._in_fp64():
            episodes = wide_losses.read_episodes(model, rows, TEMPERATURE)
            taught = wide_losses.read_episodes(oracle.load_model(models["qwen3"]).double(), rows, TEMPERATURE)
            torch.cat(exact_losses(name, episodes, taught)).mean().backward()
        sums = [float(each.logprobs.detach().sum()) for each in episodes]
        return oracle.as_checkpoint(model, [parameter.grad for parameter in model.parameters()]), sums

    return SimpleNamespace(root=root, files=files, launch=launch, expected=expected)


def exact_losses(name, episodes, taught):
    if name.startswith("groups"):
        return [
            loss for group in wide_losses.groups_of(episodes) for loss in wide_losses.exact_of_group(group)
        ]
    if name == "teacher":
        return [wide_losses.exact_distillation(*pair, 20) for pair in zip(episodes, taught, strict=True)]
    if name == "whole_teacher":  # the definition of KL(policy || teacher)
        pairs = zip(episodes, taught, strict=True)
        return [(own.log_p.exp() * (own.log_p - other.log_p.detach())).sum(1) for own, other in pairs]
    exact = {"dppo": wide_losses.exact_dppo, "episodes": wide_losses.exact_of_episodes}
    return list(map(exact.get(name, wide_losses.exact_centered), episodes))


@pytest.mark.layout
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize(
    "job", [pytest.param(job, marks=[pytest.mark.slow] * (job != "single")) for job in JOBS]
)
def test_the_gradient_is_the_oracles(lab, job, name):
    assert (failure := lab.launch(job)) is None, failure
    gradient, sums = lab.expected(name)
    for rank in range(JOBS[job][0]):
        result = torch.load(lab.root / job / f"{name}-{rank}.pt")
        assert oracle.worst_error(result["gradients"][0], gradient) < (1e-5, "")
        (metrics,) = result["metrics"]
        if name == "episodes":
            assert (metrics["actor/most"], metrics["actor/least"]) == pytest.approx(
                (max(sums), min(sums)), 1e-5
            )
        if name in ("dppo", "centered", "centered_on_support"):
            assert 0.01 < metrics["actor/clip_fraction"] < 0.9


def assert_the_samplers_logprobs(model, file):
    episodes = wide_losses.read_episodes(oracle.load_model(model), oracle.read_rows(file), TEMPERATURE)
    for each in episodes:
        for log_p, listed in zip(each.log_p.detach(), each.listed, strict=True):
            best = log_p.topk(len(listed))
            assert listed == pytest.approx(
                dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=1e-4
            )


@pytest.mark.parametrize("data", ["top", "support"])
def test_the_local_engine_returns_the_samplers_logprobs(lab, models, data):
    assert_the_samplers_logprobs(models["llama"], lab.files[data][0])


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, dict(rollout__top_k=6), dict(rollout__top_k=30, rollout__top_p=0.5)])
def test_sglang_returns_the_samplers_logprobs(models, tmp_path, changes):
    files = sampled_by(models["llama"], tmp_path, rollout__engine="sglang", train__steps=1, **changes)
    assert_the_samplers_logprobs(models["llama"], files[0])


def every_action(logits, log_q, count):
    """A token for each action of one position, whose sampler has given its `count` likeliest."""
    log_p, (top, ids) = logits.log_softmax(0), log_q.topk(count)
    size, ones = len(log_p), torch.ones_like(log_q)
    columns, listed = (
        {"sampler_logprobs": top.expand(size, -1)},
        {"sampler_tokens": log_p[ids].expand(size, -1)},
    )
    return PolicyTokens(log_p, ones, columns, None, log_q, log_q, None, ones, logprobs_at=listed)


@pytest.mark.parametrize(("loss", "is_zero"), [("centered", True), ("clipped", False)])
def test_only_centering_gives_a_constant_advantage_no_expected_gradient(loss, is_zero):
    torch.manual_seed(0)
    logits = torch.randn(12, requires_grad=True)
    log_q = (logits.detach() + torch.randn(12)).log_softmax(0)
    losses = LOSSES[loss](every_action(logits, log_q, 12), AlgorithmConfig()).loss
    (gradient,) = torch.autograd.grad((log_q.exp() * losses).sum(), logits)
    assert gradient.norm() < 1e-6 if is_zero else gradient.norm() > 0.01


@pytest.mark.parametrize("seed", range(5))
def test_centering_is_that_of_trls_asynchronous_trainer(seed, monkeypatch):
    from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer

    monkeypatch.setattr("trl.trainer.async_grpo_trainer.unpad_tree", lambda inputs: {})
    torch.manual_seed(seed)
    logits = torch.randn(12, requires_grad=True)
    tokens = every_action(logits, (logits.detach() + torch.randn(12)).log_softmax(0), 4)
    ours = LOSSES["centered"](tokens, AlgorithmConfig()).loss.mean()

    ones, trainer = torch.ones(1, 12, dtype=torch.long), MagicMock(aux_loss_enabled=False)
    trainer.configure_mock(epsilon_low=0.2, epsilon_high=0.2)
    trainer.accelerator.configure_mock(num_processes=1, reduce=lambda x, **_: x, gather=lambda x: x)
    trainer.args.configure_mock(vllm_importance_sampling_clip_min=0.5, vllm_importance_sampling_clip_max=2)
    inputs = dict.fromkeys(
        ("attention_mask", "input_ids", "position_ids", "shift_labels", "sampler_ids"), ones
    )
    inputs |= dict(token_index=torch.arange(12)[None], segment_id=0 * ones, sampling_mask_counts=0 * ones)
    inputs |= dict(old_log_probs=tokens.rollout_logprobs[None], advantages=tokens.advantages[None])
    inputs |= dict(sampler_log_probs=tokens.columns["sampler_logprobs"][None])
    scores = SimpleNamespace(log_probs=tokens.logprobs, entropy=tokens.entropy)
    scores.score_log_probs = tokens.logprobs_at["sampler_tokens"][None]
    theirs = AsyncGRPOTrainer.compute_loss(
        trainer, lambda **_: scores, Ones(inputs), False, torch.tensor(12.0)
    )
    both = [torch.autograd.grad(loss, logits, retain_graph=True)[0] for loss in (ours, theirs)]
    torch.testing.assert_close((ours, both[0]), (theirs, both[1]))


class Ones(dict):
    """TRL's inputs, with ones for those that only its metrics read."""

    def __missing__(self, name):
        return torch.ones(1)


LOOKING_TOO_FAR = """
def normalised(tokens, config):
    return -tokens.advantages * (tokens.logprobs - tokens.logprobs.mean())

def against_the_others(tokens, config):
    sums = tokens.episode_sum(tokens.logprobs)
    return -tokens.advantages * sums.log_softmax(0)[tokens.episode]

def undeclared(tokens, config):
    return against_the_others(tokens, config)

against_the_others.whole_episodes = True
"""


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("normalised", "one turn depends on other turns.*whole_episodes or whole_groups"),
        ("against_the_others", "one episode depends on other episodes.*whole_groups"),
        ("undeclared", "needs whole_episodes=True"),
    ],
)
@pytest.mark.parametrize("tokens", [4, 4000])
def test_a_loss_that_would_change_with_the_layout_is_refused(models, tmp_path, name, message, tokens):
    (tmp_path / "losses.py").write_text(LOOKING_TOO_FAR)
    with pytest.raises(megarl.UserError, match=message):
        train_here(
            small_job(
                models["llama"],
                tmp_path,
                algorithm__loss=f"{tmp_path}/losses.py:{name}",
                train__micro_batch_tokens=tokens,
            )
        )


def test_gdpo_normalises_each_reward_apart_with_missing_scores_and_other_rewards():
    def normalised(*scores):
        values = torch.tensor(scores)
        return (values - values.mean()) / (values.std() + 1e-6)

    batch = SimpleNamespace(index=SimpleNamespace(group_offsets=np.array([0, 3])), episode=torch.arange(3))
    scores = {"a": torch.tensor([1.0, 0, 0]), "b": torch.tensor([30.0, torch.nan, 10])}
    returns = torch.tensor([1 + 3, 0 + 2, 1.0])  # an environment has paid the second episode 2
    experience = SimpleNamespace(
        batch=batch, returns=returns, function_rewards=scores, reward_weights={"b": 0.1}, whiten=lambda x: x
    )
    expected = normalised(1.0, 0, 0) + 0.1 * normalised(30.0, 0, 10) + normalised(0.0, 2, 0)
    torch.testing.assert_close(gdpo(experience, AlgorithmConfig()), expected)
    with pytest.raises(megarl.UserError, match="gdpo would normalise"):
        keys = {"estimator": "gdpo", "kl_coef": 0.1, "kl_in": "reward"}
        megarl.Algorithm(megarl.load_config(["model.path=m", "env.cls=e", {"algorithm": keys}]))
