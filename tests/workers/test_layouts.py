"""The layout never changes the maths: real Megatron on real ranks against plain transformers."""

from dataclasses import astuple, dataclass, field
from functools import cache

import pytest
import torch

from megarl.config.model import ParallelConfig
from megarl.distributed.layout import Layout
from megarl.estimates.state import model_state
from megarl.models.pretrained import Pretrained
from tests.support import oracle
from tests.support.forking import run_scenarios
from tests.support.running import overrides, selected_cases
from tests.support.tiny import VOCAB

pytestmark = pytest.mark.layout

TOLERANCE = 1e-5
TEMPERATURE = 0.7


@dataclass(frozen=True, eq=False)
class Scenario:
    model: str
    data: str = "random"
    settings: dict = field(default_factory=dict)
    oracle: dict = field(default_factory=dict)


OFF_POLICY = dict(
    settings={
        "algorithm.kl_coef": 0.1,
        "train.prompts_per_update": 2,
        "train.epochs": 2,
        "train.weight_decay": 0.1,
    },
    oracle=dict(kl=0.1, groups=2, epochs=2, decay=0.1),
)
OVERLAP = {"train.overlap_grad_reduce": True}
RECOMPUTE = {"train.recompute": True}
GAE = {"algorithm.estimator": "gae", "algorithm.gamma": 0.9, "algorithm.lam": 0.8, "critic.lr": 0.003}
SCENARIOS = {
    "llama": Scenario("llama"),
    "qwen2_flat": Scenario("qwen2", settings={"train.share_prefixes": False}),
    "off_policy": Scenario("llama", **OFF_POLICY),
    "mistral": Scenario("mistral", settings=OVERLAP | {"train.optimizer_offload": True}),
    "qwen3": Scenario("qwen3", settings=RECOMPUTE),
    "qwen3_moe": Scenario("qwen3_moe", settings=RECOMPUTE),
    "mixed_moe": Scenario(
        "mixed_moe",
        settings={"train.optimizer_offload": True, "train.weight_decay": 0.1},
        oracle=dict(decay=0.1),
    ),
    "mixtral": Scenario("mixtral", settings=OVERLAP),
    "windows": Scenario("windows"),
    "gemma3": Scenario("gemma3", settings=OVERLAP),
    "qwen3_5": Scenario("qwen3_5", settings={"train.weight_decay": 0.1}, oracle=dict(decay=0.1)),
    "qwen3_5_moe": Scenario("qwen3_5_moe", settings=RECOMPUTE),
    "glm4_moe": Scenario("glm4_moe", settings=OVERLAP),
    "deepseek_v3": Scenario("deepseek_v3", settings=RECOMPUTE),
    "glm4_moe_lite": Scenario("glm4_moe_lite"),
    "qwen3_next": Scenario("qwen3_next"),
    "minimax_m2": Scenario("minimax_m2", settings=RECOMPUTE),
    "nemotron_h": Scenario("nemotron_h", settings={"train.weight_decay": 0.1}, oracle=dict(decay=0.1)),
    "nemotron_flat": Scenario("nemotron_h", "lopsided", {"train.share_prefixes": False} | RECOMPUTE),
    "nemotron_moe": Scenario("nemotron_moe", settings=OVERLAP),
    "nemotron_latent": Scenario("nemotron_latent", settings={"train.recompute": "selective"}),
    "ppo_nemotron": Scenario("nemotron_h", "multi_turn", GAE, dict(estimator="gae", gamma=0.9, lam=0.8)),
    "gpt_oss": Scenario("gpt_oss", settings={"train.weight_decay": 0.1}, oracle=dict(decay=0.1)),
    "gpt_oss_flat": Scenario("gpt_oss", "lopsided", {"train.share_prefixes": False} | RECOMPUTE),
    "gemma4": Scenario("gemma4"),
    "gemma4_moe": Scenario("gemma4_moe", settings={"train.recompute": "selective"}),
    "gemma4_e": Scenario("gemma4_e", settings=OVERLAP),
    "gemma4_e_flat": Scenario("gemma4_e", "lopsided", {"train.share_prefixes": False} | RECOMPUTE),
    "ppo_gemma4_e": Scenario("gemma4_e", "random", GAE, dict(estimator="gae", gamma=0.9, lam=0.8)),
    "dense_latent": Scenario("dense_latent"),
    "qwen3_5_flat": Scenario("qwen3_5", "lopsided", {"train.share_prefixes": False}),
    "ppo_qwen3_5": Scenario("qwen3_5", "multi_turn", GAE, dict(estimator="gae", gamma=0.9, lam=0.8)),
    "idle": Scenario("llama", "lopsided"),
    "idle_moe": Scenario("qwen3_moe", "lopsided", OVERLAP),
    "token_mean": Scenario(
        "llama",
        "one_and_three",
        {
            "train.micro_batch_tokens": 4,
            "algorithm.estimator": "tests.support.scenarios:return_of_episode",
            "algorithm.loss": "tests.support.scenarios:advantage_as_loss",
        },
    ),
    "ppo": Scenario(
        "llama",
        "multi_turn",
        GAE
        | {
            "algorithm.kl_coef": 0.1,
            "algorithm.kl_in": "reward",
            "train.prompts_per_update": 2,
            "critic.clip": 0.02,
        },
        dict(estimator="gae", gamma=0.9, lam=0.8, kl_in_reward=0.1, groups=2, value_clip=0.02),
    ),
    "ppo_moe": Scenario("mixtral", "multi_turn", GAE | OVERLAP, dict(estimator="gae", gamma=0.9, lam=0.8)),
    "gspo": Scenario(
        "qwen2",
        "multi_turn",
        {
            "algorithm.estimator": "turn_returns",
            "algorithm.gamma": 0.9,
            "algorithm.loss": "gspo",
            "algorithm.aggregation": "episode_mean",
            "algorithm.entropy_coef": 0.05,
            "train.epochs": 2,
        },
        dict(estimator="turn_returns", gamma=0.9, gspo=True, episode_mean=True, entropy=0.05, epochs=2),
    ),
}
DENSE = ["llama", "qwen2_flat", "off_policy", "mistral", "qwen3", "idle", "token_mean", "ppo", "gspo"]
MOE = ["qwen3_moe", "mixed_moe", "mixtral", "idle_moe", "ppo_moe"]
NEWER_DENSE = ["windows", "gemma3", "qwen3_5", "qwen3_5_flat", "ppo_qwen3_5"]
NEWER_MOE = ["qwen3_5_moe", "glm4_moe", "deepseek_v3", "glm4_moe_lite"]
NEWER = NEWER_DENSE + NEWER_MOE
NEWEST_DENSE = ["nemotron_h", "nemotron_flat", "ppo_nemotron"]
NEWEST_MOE = ["qwen3_next", "minimax_m2", "nemotron_moe", "nemotron_latent"]
GEMMA4_DENSE = ["gemma4", "gemma4_e", "gemma4_e_flat", "ppo_gemma4_e"]
NEWEST_DENSE += GEMMA4_DENSE
NEWEST_MOE += ["gpt_oss", "gpt_oss_flat", "gemma4_moe"]
NEWEST = NEWEST_DENSE + NEWEST_MOE


@dataclass(frozen=True, eq=False)
class Job:
    ranks: int
    parallel: dict
    scenarios: list
    slow: bool = False
    slow_scenarios: tuple = ()


JOBS = {
    "single": Job(1, {}, DENSE + MOE, slow_scenarios=tuple(MOE)),
    "dp2": Job(2, {}, DENSE + MOE),
    "tp2": Job(2, dict(tp=2), DENSE + MOE, slow=True),
    "pp2": Job(2, dict(pp=2), DENSE + MOE, slow=True),
    "cp2": Job(2, dict(cp=2), DENSE + MOE, slow=True),
    "tp2_pp2": Job(
        4, dict(tp=2, pp=2), DENSE, slow_scenarios=("qwen2_flat", "off_policy", "mistral", "gspo")
    ),
    "tp4_no_sequence": Job(
        4,
        dict(tp=4, sequence=False),
        ["llama", "qwen2_flat", "qwen3", "ppo", *NEWER_DENSE, "dense_latent"],
        slow=True,
    ),
    "pp2_vpp2_ep2": Job(4, dict(pp=2, vpp=2, ep=2), MOE, slow_scenarios=("mixed_moe", "mixtral")),
    "dp3": Job(3, {}, ["llama", "idle", "idle_moe", "ppo"], slow=True),
    "tp4": Job(4, dict(tp=4), DENSE + MOE, slow=True),
    "pp3": Job(3, dict(pp=3), DENSE + MOE, slow=True),
    "pp2_vpp2_dp2": Job(4, dict(pp=2, vpp=2), DENSE, slow=True),
    "tp2_etp1": Job(2, dict(tp=2, etp=1), MOE, slow=True),
    "etp2_ep2": Job(4, dict(etp=2, ep=2), MOE, slow=True),
    "tp2_cp2_ep4": Job(4, dict(tp=2, cp=2, etp=1, ep=4), MOE, slow=True),
    "tp2_pp2_dp2": Job(8, dict(tp=2, pp=2), DENSE + MOE, slow=True),
    "tp2_pp2_cp2_ep2": Job(8, dict(tp=2, pp=2, cp=2, ep=2), MOE, slow=True),
    "newer_tp2_cp2": Job(4, dict(tp=2, cp=2), ["gemma3", "qwen3_5", "nemotron_moe", "deepseek_v3"]),
    "newer_single": Job(1, {}, NEWER, slow=True),
    "newer_dp2": Job(2, {}, NEWER, slow=True),
    "newer_tp4": Job(4, dict(tp=4), NEWER, slow=True),
    "newer_cp2": Job(2, dict(cp=2), NEWER, slow=True),
    "newer_cp3": Job(3, dict(cp=3), ["gemma3", "qwen3_5"], slow=True),  # which divides no heads
    "newer_tp2_pp2_vpp2": Job(4, dict(tp=2, pp=2, vpp=2), NEWER_DENSE, slow=True),
    "newer_pp2_vpp2_ep2": Job(4, dict(pp=2, vpp=2, ep=2), NEWER_MOE, slow=True),
    "newer_tp2_cp2_ep4": Job(4, dict(tp=2, cp=2, etp=1, ep=4), NEWER_MOE, slow=True),
    "newest_single": Job(1, {}, NEWEST, slow=True),
    "newest_dp2": Job(2, {}, NEWEST, slow=True),
    "newest_tp4": Job(4, dict(tp=4), NEWEST, slow=True),
    "newest_tp2_no_sequence": Job(2, dict(tp=2, sequence=False), NEWEST_DENSE, slow=True),
    "newest_cp3": Job(3, dict(cp=3), ["nemotron_h", "qwen3_next", "gpt_oss", "gemma4_e"], slow=True),
    "newest_pp2_vpp2_ep2": Job(4, dict(pp=2, vpp=2, ep=2), NEWEST_MOE, slow=True),
    "newest_tp2_pp2_vpp2": Job(4, dict(tp=2, pp=2, vpp=2), GEMMA4_DENSE, slow=True),
    "newest_tp2_cp2_ep4": Job(4, dict(tp=2, cp=2, etp=1, ep=4), NEWEST_MOE, slow=True),
}


def cases(wanted):
    return [
        pytest.param(
            job, name, marks=[pytest.mark.slow] * (JOBS[job].slow or name in JOBS[job].slow_scenarios)
        )
        for job in JOBS
        for name in JOBS[job].scenarios
        if wanted(name)
    ]


def lopsided_steps():
    """First one episode of three long samples beside a short one, then a single episode."""
    long = [
        oracle.make_row(0, 0, list(range(10 + n, 40 + n)), [6, 7, 8 + n], n, first_turn=n) for n in range(3)
    ]
    first = [*long, oracle.make_row(0, 1, [4, 9], [3], 0)]
    return first, [oracle.make_row(0, 0, [4, 9], [3, 4], 1)]


class Lab:
    """Launches each job once, for all its scenarios that are selected."""

    def __init__(self, models, root, selected):
        self.models, self.root, self.selected = models, root, selected
        one_and_three = [oracle.make_row(0, 0, [4, 5], [6], 1), oracle.make_row(0, 1, [7, 8], [9, 9, 9], 3)]
        self.rollouts = {
            "random": oracle.write_rollouts(root / "random", oracle.random_rows(0), oracle.random_rows(1)),
            "multi_turn": oracle.write_rollouts(root / "multi_turn", *map(oracle.multi_turn_rows, (0, 1))),
            "lopsided": oracle.write_rollouts(root / "lopsided", *lopsided_steps()),
            "one_and_three": oracle.write_rollouts(root / "one_and_three", one_and_three, one_and_three),
        }
        self.expected, self._launch = cache(self._expected), cache(self._launch)

    def results(self, job, name):
        failure = self._launch(job)
        assert failure is None, failure
        return [torch.load(self.root / job / f"{name}-{rank}.pt") for rank in range(JOBS[job].ranks)]

    def _expected(self, name):
        scenario = SCENARIOS[name]
        model, rollouts = self.models[scenario.model], self.rollouts[scenario.data]
        return oracle.train(model, rollouts, TEMPERATURE, lr=0.003, eps=0.003, **scenario.oracle)

    def _launch(self, job):
        optional = JOBS[job].scenarios if JOBS[job].slow else JOBS[job].slow_scenarios
        slow = {name for name in optional if (job, name) not in self.selected}
        described = {
            name: self._describe(JOBS[job], name) for name in JOBS[job].scenarios if name not in slow
        }
        return run_scenarios(JOBS[job].ranks, self.root / job, described)

    def _describe(self, job, name):
        scenario = SCENARIOS[name]
        settings = {
            "model.path": self.models[scenario.model],
            "rollout.replay": self.root / scenario.data,
            "rollout.temperature": TEMPERATURE,
            "train.steps": 2,
            "train.lr": 0.003,
            "train.eps": 0.003,
            "train.micro_batch_tokens": 40,
            "train.skip_zero_advantage": False,  # every token's logits are compared
            **{f"parallel.{key}": value for key, value in job.parallel.items()},
            **scenario.settings,
        }
        return overrides(settings)


@pytest.fixture(scope="module")
def lab(models, tmp_path_factory, request):
    return Lab(models, tmp_path_factory.mktemp("layouts"), selected_cases(request))


def by_table_name(tensors):
    return oracle.unstacked({name.replace("backbone.", "model."): tensor for name, tensor in tensors.items()})


@pytest.mark.parametrize(("job", "name"), cases(lambda name: name != "token_mean"))
def test_logits_gradients_and_weights_equal_those_of_transformers(lab, job, name):
    """Every rank is checked, so tied embeddings and replicated norms are checked in every copy."""
    expected, results = lab.expected(name), lab.results(job, name)
    for result in results:
        gradients = result["gradients"] + result["critic_gradients"]
        for actual, wanted in zip(gradients, expected.gradients + expected.critic_gradients, strict=True):
            assert oracle.worst_error(actual, by_table_name(wanted)) < (TOLERANCE, "")
        assert oracle.worst_error(result["weights"], by_table_name(expected.weights)) < (TOLERANCE, "")
        for actual, wanted in zip(result["metrics"], expected.metrics, strict=True):
            assert {key: actual[key] for key in wanted} == pytest.approx(wanted, rel=TOLERANCE, abs=1e-6)
    last_stage = max(result["at"]["pp"] for result in results)
    by_dp_rank = {r["at"]["dp"]: r["logprobs"][0] for r in results if r["at"]["pp"] == last_stage}
    logprobs = torch.cat(list(by_dp_rank.values()))
    if "groups" not in SCENARIOS[name].oracle:  # else samples are dealt out one optimizer step at a time
        torch.testing.assert_close(logprobs, torch.cat(expected.logprobs[0]), rtol=0, atol=TOLERANCE)
        logits = torch.cat(
            list({r["at"]["dp"]: r["logits"] for r in results if r["at"]["pp"] == last_stage}.values())
        )
        torch.testing.assert_close(logits[:, :VOCAB], expected.logits, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(("job", "name"), cases(lambda name: name == "token_mean"))
def test_token_losses_of_one_and_three_threes_average_to_two_and_a_half(lab, job, name):
    for result in lab.results(job, name):
        assert result["metrics"][0]["actor/loss"] == 2.5


def test_the_off_policy_scenario_clips_some_tokens_and_leaves_the_reference(lab):
    for metrics in lab.results("single", "off_policy")[0]["metrics"]:
        assert 0.02 < metrics["actor/clip_fraction"] < 0.9
        assert metrics["actor/kl"] > 1e-3


@pytest.mark.parametrize(("job", "name"), [("dp2", "idle"), ("pp2_vpp2_ep2", "idle_moe")])
def test_the_lopsided_scenario_gives_ranks_three_micro_batches_one_and_none(lab, job, name):
    results = lab.results(job, name)
    assert {sum(map(bool, step)) for result in results for step in result["work"]} == {0, 1, 3}
    assert len({tuple(map(len, result["work"])) for result in results}) == 1


@pytest.mark.parametrize(("job", "name"), cases(lambda name: name in ("llama", "qwen2_flat", "qwen3_moe")))
def test_the_memory_estimate_is_what_each_rank_allocates(lab, job, name):
    model = Pretrained(str(lab.models[SCENARIOS[name].model])).architecture
    layout = Layout.of(ParallelConfig(**JOBS[job].parallel), JOBS[job].ranks)
    for result in lab.results(job, name):
        estimate = model_state(model, layout, result["at"]["pp"], width=4)
        # Megatron pads its buffers a little, which shows in models this small.
        assert result["bytes"] == pytest.approx(astuple(estimate), rel=0.05)
