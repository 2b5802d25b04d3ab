"""An adapter's gradients and updates are PEFT's, at every layout."""

from functools import cache

import pytest
import torch

from megarl.lora.peft import read_adapter
from megarl.models.pretrained import Pretrained
from tests.support import oracle
from tests.support.adapters import EXPERTS, as_peft, make_adapter
from tests.support.forking import run_scenarios
from tests.support.running import overrides, selected_cases

pytestmark = pytest.mark.layout

KL = {"algorithm.kl_coef": 0.1}, dict(kl=0.1)
PPO = {"algorithm.estimator": "gae", "critic.lr": 0.003}, dict(estimator="gae")
RECOMPUTED = {"train.recompute": True, "train.overlap_grad_reduce": True}, {}
NEMOTRON = ["in_proj", "k_proj", "o_proj", "fc1_latent_proj", "shared_experts.up_proj"]
GEMMA = ["q_proj", "k_proj", "v_proj", "down_proj", "per_layer_input_gate", "per_layer_projection"]
UNGATED = ["experts.up_proj", "experts.down_proj"]
# The model, PEFT's options, and our settings with the oracle's.
SCENARIOS = {
    "dense": ("llama", {}, KL),
    "some_targets": ("qwen2", dict(target_modules=["k_proj", "up_proj"], use_rslora=True), RECOMPUTED),
    "critic": ("qwen3", {}, PPO),
    "delta_net": ("qwen3_5", {}, RECOMPUTED),
    "shared_keys": ("gemma4_e", dict(target_modules=GEMMA), RECOMPUTED),
    "biased": ("gpt_oss", dict(target_parameters=EXPERTS), RECOMPUTED),
    "beside_mlp": ("gemma4_moe", dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"]), KL),
    "moe": ("qwen3_moe", {}, KL),
    "delta_net_moe": ("qwen3_5_moe", dict(target_parameters=EXPERTS), RECOMPUTED),
    "mamba_moe": ("nemotron_latent", dict(target_modules=NEMOTRON, target_parameters=UNGATED), RECOMPUTED),
    "interleaved": ("qwen3_next", {}, ({}, {})),
    "norms_over_heads": ("minimax_m2", {}, ({}, {})),
    "latent": ("deepseek_v3", {}, ({}, {})),
}
DENSE, MOE = list(SCENARIOS)[:5], list(SCENARIOS)[5:]
JOBS = {
    "single": (1, {}, DENSE + MOE),
    "tp2_pp2": (4, dict(tp=2, pp=2), DENSE + MOE),
    "cp2_ep2": (2, dict(cp=2, ep=2), MOE),
    "tp4_no_sequence": (4, dict(tp=4, sequence=False), DENSE),
    "cp2_dp2": (4, dict(cp=2), DENSE),
    "tp2_ep2_etp1_dp2": (4, dict(tp=2, ep=2, etp=1), MOE),
    "pp2_vpp2": (2, dict(pp=2, vpp=2), ["dense", "moe"]),
}
QUICK = {"tp2_pp2": ["dense", "moe"]}


class Lab:
    def __init__(self, models, root, selected):
        self.models, self.root, self.selected = models, root, selected
        self.rollouts = oracle.write_rollouts(root / "rollouts", *map(oracle.multi_turn_rows, (0, 1)))
        self.start, self.expected, self.launch = map(cache, (self._start, self._expected, self._launch))

    def _start(self, name):
        kind, options, _ = SCENARIOS[name]
        return make_adapter(self.models[kind], self.root / name, **options)

    def _expected(self, name):
        kind, _, (_, options) = SCENARIOS[name]
        return oracle.train(
            self.models[kind], self.rollouts, 0.7, 0.003, 0.003, adapter=self.start(name), **options
        )

    def _launch(self, job):
        ranks, parallel, names = JOBS[job]
        common = {"rollout.replay": self.root / "rollouts", "rollout.temperature": 0.7, "train.steps": 2}
        common |= {"train.lr": 0.003, "train.eps": 0.003, "train.micro_batch_tokens": 40}
        common |= {
            "train.skip_zero_advantage": False,
            **{f"parallel.{key}": n for key, n in parallel.items()},
        }
        described = {}
        for name in (name for name in names if (job, name) in self.selected):
            kind, _, (settings, _) = SCENARIOS[name]
            described[name] = overrides(
                common | settings | {"model.path": self.models[kind], "lora.path": self.start(name)}
            )
        return run_scenarios(ranks, self.root / job, described)


@pytest.fixture(scope="module")
def lab(models, tmp_path_factory, request):
    return Lab(models, tmp_path_factory.mktemp("adapters"), selected_cases(request))


@pytest.mark.parametrize(
    ("job", "name"),
    [
        pytest.param(job, name, marks=[] if name in QUICK.get(job, ()) else [pytest.mark.slow])
        for job, (_, _, names) in JOBS.items()
        for name in names
    ],
)
def test_gradients_and_two_updates_equal_those_of_peft(lab, job, name, tmp_path):
    failure, expected = lab.launch(job), lab.expected(name)
    assert failure is None, failure
    adapter = read_adapter(lab.start(name), Pretrained(str(lab.models[SCENARIOS[name][0]])).architecture)
    for rank in range(JOBS[job][0]):
        result = torch.load(lab.root / job / f"{name}-{rank}.pt")
        found = [*result["gradients"], *result["critic_gradients"], result["weights"]]
        wanted = [*expected.gradients, *expected.critic_gradients, expected.weights]
        for ours, theirs in zip(found, wanted, strict=True):
            assert oracle.worst_error(as_peft(adapter, ours, tmp_path), theirs) < (1e-5, "")
        for ours, theirs in zip(result["metrics"], expected.metrics, strict=True):
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-5, abs=1e-6)
