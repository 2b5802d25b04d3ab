"""Training on images equals transformers at every layout, with the vision tower frozen or not."""

from dataclasses import astuple, dataclass, field
from functools import cache

import pytest
import torch

import megarl
from megarl.config.model import ParallelConfig
from megarl.distributed.layout import Layout
from megarl.estimates.state import model_state
from megarl.trainer.inputs import open_source
from tests.support import oracle, seeing
from tests.support.forking import run_scenarios
from tests.support.running import overrides, selected_cases

pytestmark = pytest.mark.layout

TOLERANCE, TEMPERATURE = 1e-5, 0.7


@dataclass(frozen=True, eq=False)
class Scenario:
    model: str
    is_frozen: bool
    settings: dict = field(default_factory=dict)
    oracle: dict = field(default_factory=dict)


RECOMPUTE, OVERLAP = {"train.recompute": True}, {"train.overlap_grad_reduce": True}
TWO_UPDATES = {"algorithm.kl_coef": 0.1, "train.prompts_per_update": 2, "train.weight_decay": 0.1}
GAE = {"algorithm.estimator": "gae", "algorithm.gamma": 0.9, "algorithm.lam": 0.8, "critic.lr": 0.003}
SCENARIOS = {
    "vl_frozen": Scenario("qwen3_vl", True, {"algorithm.kl_coef": 0.1}, dict(kl=0.1)),
    "vl_learning": Scenario("qwen3_vl", False, RECOMPUTE),
    "vl_updates": Scenario("qwen3_vl", False, TWO_UPDATES | OVERLAP, dict(kl=0.1, groups=2, decay=0.1)),
    "vl_flat": Scenario("qwen3_vl", False, {"train.share_prefixes": False, "train.optimizer_offload": True}),
    "vl_ppo": Scenario("qwen3_vl", False, GAE, dict(estimator="gae", gamma=0.9, lam=0.8)),
    "qwen3_5_frozen": Scenario("qwen3_5", True, RECOMPUTE),
    "qwen3_5_learning": Scenario("qwen3_5", False),
    "idefics_frozen": Scenario("idefics3", True),
    "idefics_learning": Scenario("idefics3", False, RECOMPUTE),
    "vl_moe_frozen": Scenario("qwen3_vl_moe", True, {"train.recompute": "selective"}),
    "vl_moe_learning": Scenario("qwen3_vl_moe", False, OVERLAP),
    "qwen3_5_moe_frozen": Scenario("qwen3_5_moe", True),
    "qwen3_5_moe_learning": Scenario("qwen3_5_moe", False, RECOMPUTE),
}
MOE = [name for name in SCENARIOS if "moe" in name]
DENSE = [name for name in SCENARIOS if name not in MOE]
VL = [name for name in DENSE if name.startswith("vl")]
JOBS = {  # ranks, layout, scenarios
    "single": (1, {}, DENSE + MOE),
    "dp2": (2, {}, DENSE + MOE),
    "tp2_pp2": (4, dict(tp=2, pp=2), DENSE),
    "tp2_no_sequence": (2, dict(tp=2, sequence=False), VL),
    "cp2": (2, dict(cp=2), DENSE),
    "dp3": (3, {}, VL),
    "pp2_vpp2_ep2": (4, dict(pp=2, vpp=2, ep=2), MOE),
    "tp2_cp2_ep4": (4, dict(tp=2, cp=2, etp=1, ep=4), MOE),
    "pp4": (4, dict(pp=4), VL),
}
QUICK = {
    ("dp2", "vl_frozen"),
    ("dp2", "vl_learning"),
    ("dp2", "idefics_learning"),
    ("dp2", "vl_moe_learning"),
}


def cases(wanted=lambda job, name: True):
    pairs = [(job, name) for job, (_, _, names) in JOBS.items() for name in names if wanted(job, name)]
    return [pytest.param(*pair, marks=[pytest.mark.slow] * (pair not in QUICK)) for pair in pairs]


class Lab:
    """Launches each job once, for all its scenarios that are selected."""

    def __init__(self, models, root, selected):
        self.models, self.root, self.selected = models, root, selected
        self.rollouts = cache(lambda kind: seeing.write_rollouts(models[kind], root / kind))
        self.expected, self._launch = cache(self._expected), cache(self._launch)

    def results(self, job, name):
        failure = self._launch(job)
        assert failure is None, failure
        return [torch.load(self.root / job / f"{name}-{rank}.pt") for rank in range(JOBS[job][0])]

    def source(self, name):
        return open_source(megarl.load_config(self.arguments(name, {})))

    def arguments(self, name, layout):
        scenario = SCENARIOS[name]
        settings = {
            "model.path": self.models[scenario.model],
            "rollout.replay": self.rollouts(scenario.model)[0].parent,
            "rollout.temperature": TEMPERATURE,
            "train.freeze_vision": scenario.is_frozen,
            "train.steps": 2,
            "train.lr": 0.003,
            "train.eps": 0.003,
            "train.micro_batch_tokens": 120,
            **{f"parallel.{key}": value for key, value in layout.items()},
        }
        return overrides(settings | scenario.settings)

    def _expected(self, name):
        scenario = SCENARIOS[name]
        options = dict(scenario.oracle, lr=0.003, eps=0.003, freeze_vision=scenario.is_frozen)
        return oracle.train(
            self.models[scenario.model], self.rollouts(scenario.model), TEMPERATURE, **options
        )

    def _launch(self, job):
        ranks, layout, names = JOBS[job]
        described = {name: self.arguments(name, layout) for name in names if (job, name) in self.selected}
        return run_scenarios(ranks, self.root / job, described)


@pytest.fixture(scope="module")
def lab(seeing_models, tmp_path_factory, request):
    return Lab(seeing_models, tmp_path_factory.mktemp("layouts"), selected_cases(request))


@pytest.mark.parametrize(("job", "name"), cases())
def test_gradients_and_two_updates_equal_those_of_transformers(lab, job, name):
    """Every rank is checked, and so is each rank's own copy of the tower."""
    expected, source, is_frozen = lab.expected(name), lab.source(name), SCENARIOS[name].is_frozen
    wanted = [*expected.gradients, *expected.critic_gradients, expected.weights]
    wanted = [{k: t for k, t in each.items() if not (is_frozen and oracle.is_in_tower(k))} for each in wanted]
    for result in lab.results(job, name):
        found = [*result["gradients"], *result["critic_gradients"], result["weights"]]
        for ours, theirs in zip(found, wanted, strict=True):
            ours, theirs = seeing.trained_as_stored(source, ours, theirs), dict(theirs)
            for key in [key for key in theirs if key.endswith("k_proj.bias")]:  # its true gradient is 0
                assert (ours.pop(key) - theirs.pop(key)).abs().max() < 1e-7
            assert oracle.worst_error(ours, theirs) < (TOLERANCE, "")
        for actual, metrics in zip(result["metrics"], expected.metrics, strict=True):
            assert {key: actual[key] for key in metrics} == pytest.approx(metrics, rel=TOLERANCE, abs=1e-6)
    tower = [gradient.norm() for key, gradient in expected.gradients[0].items() if oracle.is_in_tower(key)]
    assert is_frozen or max(tower) > 1e-3


@pytest.mark.parametrize(("job", "name"), cases(lambda job, name: name == "vl_frozen"))
def test_each_image_is_encoded_once_in_the_whole_job_for_actor_and_reference(lab, job, name):
    for result in lab.results(job, name):
        assert [step["speed/images_encoded"] for step in result["metrics"]] == [4, 0]
        assert all(step["tokens/computed"] < step["tokens/total"] for step in result["metrics"])


@pytest.mark.parametrize(("job", "name"), cases(lambda job, name: (job, name) == ("dp2", "vl_learning")))
def test_one_rank_has_no_image_in_the_first_step(lab, job, name):
    assert [result["images"][0] for result in lab.results(job, name)] == [4, 0]


@pytest.mark.parametrize(("job", "name"), cases(lambda job, name: name == "vl_learning"))
def test_the_memory_estimate_counts_a_tower_that_learns(lab, job, name):
    (ranks, parallel, _), model = JOBS[job], lab.source(name).architecture
    for result in lab.results(job, name):
        estimate = model_state(
            model, Layout.of(ParallelConfig(**parallel), ranks), result["at"]["pp"], width=4
        )
        assert result["bytes"] == pytest.approx(astuple(estimate), rel=0.1)  # Megatron pads each small tensor
