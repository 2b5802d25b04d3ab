"""Selective recomputation and DeepEP change no gradient: real Megatron on real ranks against transformers."""

import json
import random
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from megarl.columns import Alignment, Column
from megarl.distributed import deepep
from megarl.distributed.layout import Layout
from megarl.estimates.activations import TrainingPass
from megarl.lora.peft import read_adapter
from megarl.models.pretrained import Pretrained
from megarl.rollout.tables import field_of
from tests.support import oracle
from tests.support.adapters import EXPERTS, as_peft, make_adapter
from tests.support.forking import run_ranks
from tests.support.running import overrides, small_job
from tools.benchmarks.sharing import Bench, one_prompt

slow = pytest.mark.slow
SELECTIVE, DEEPEP = {"train.recompute": "selective"}, {"parallel.dispatcher": "deepep"}
DISPATCHES_OF_THE_CHECK = 2  # forward and backward


@dataclass(frozen=True)
class Case:
    kind: str
    adapter: dict | None = None  # PEFT's options
    experts: int | None = None  # routes are replayed, drawn at random among the first so many experts


CASES = {
    "dense": Case("llama"),
    "output_norms": Case("gemma3"),
    "mlp_adapter": Case("llama", dict(target_modules=["up_proj"])),  # no gradient reaches the first attention
    "moe": Case("mixed_moe"),
    "replayed": Case("qwen3_moe", experts=4),
    "unvisited_rank": Case("qwen3_moe", experts=2),  # under EP 2, the second rank gets no token
    "expert_adapters": Case("qwen3_moe", dict(target_parameters=EXPERTS)),
    "shared_experts": Case("glm4_moe"),
}


def write_rollouts(folder, experts):
    steps = [oracle.random_rows(seed, groups=2) for seed in (0, 1)]
    paths, draw = oracle.write_rollouts(folder, *steps), random.Random(0)
    for path in paths if experts else ():
        table = pq.read_table(path)
        routes = [
            [expert for _ in range(4 * len(tokens)) for expert in sorted(draw.sample(range(experts), 2))]
            for tokens in table["input_ids"].to_pylist()
        ]
        field = field_of(Column("routed_experts", "int16", (4, 2), Alignment.INPUT))
        pq.write_table(table.append_column(field, pa.array(routes, field.type)), path)
    return paths


class Job:
    """Two steps of each named case, on the same ranks."""

    def __init__(self, models, folder, names, settings):
        self.models, self.folder, self.names = models, folder, names
        self.rollouts, self.adapters, described = {}, {}, {}
        for name in names:
            case = CASES[name]
            self.rollouts[name] = write_rollouts(folder / name, case.experts)
            adapter = case.adapter and make_adapter(models[case.kind], folder / f"{name}-a", **case.adapter)
            self.adapters[name] = adapter
            own = {"model.path": models[case.kind], "rollout.replay": folder / name}
            own |= {"lora.path": adapter or "null", "train.replay_routing": bool(case.experts)}
            own |= {"rollout.temperature": 0.7, "train.steps": 2, "train.lr": 0.003, "train.eps": 0.003}
            described[name] = overrides(own | {"train.micro_batch_tokens": 30} | settings)
        (folder / "scenarios.json").write_text(json.dumps(described))

    def assert_like_transformers(self, ranks):
        for name in self.names:
            case, adapter = CASES[name], self.adapters[name]
            model, options = self.models[case.kind], dict(adapter=adapter, replay=bool(case.experts))
            expected = oracle.train(model, self.rollouts[name], 0.7, 0.003, 0.003, **options)
            for rank in range(ranks):
                result = torch.load(self.folder / f"{name}-{rank}.pt")
                found = [*result["gradients"], result["weights"]]
                if adapter:
                    ours = read_adapter(adapter, Pretrained(str(model)).architecture)
                    found = [as_peft(ours, each, self.folder / "peft") for each in found]
                for actual, wanted in zip(found, [*expected.gradients, expected.weights], strict=True):
                    assert oracle.worst_error(actual, wanted) < (1e-5, ""), name

    def dispatches(self, ranks):
        return {int((self.folder / f"dispatches-{rank}").read_text()) for rank in range(ranks)}


def parallel(**sizes):
    return {f"parallel.{name}": size for name, size in sizes.items()}


@pytest.mark.layout
@pytest.mark.parametrize(
    ("ranks", "layout", "names"),
    [
        (2, parallel(pp=2, vpp=2), ["mlp_adapter", "replayed"]),
        pytest.param(1, {}, list(CASES), marks=slow),
        pytest.param(2, parallel(tp=2), list(CASES), marks=slow),
        pytest.param(4, parallel(pp=2, cp=2, ep=2), ["moe", "replayed", "expert_adapters"], marks=slow),
    ],
)
def test_selective_recomputation_gives_the_gradients_of_transformers(models, tmp_path, ranks, layout, names):
    job = Job(models, tmp_path, names, layout | SELECTIVE | {"train.overlap_grad_reduce": True})
    run_ranks(ranks, "tests.support.scenarios", tmp_path)
    job.assert_like_transformers(ranks)


def kept_bytes(model, mesh, recompute, tokens):
    """What the layers of one micro-batch hold for its backward pass."""
    bench = Bench(model, mesh, f"train.recompute={recompute}", "train.micro_batch_tokens=4096")
    weights = {parameter.untyped_storage().data_ptr() for parameter in bench.actor.parameters.values()}
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hooks, (stage,) = (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        bench.actor.stages,
    )
    stage.decoder.register_forward_pre_hook(lambda *unused: hooks.__enter__())
    stage.decoder.register_forward_hook(lambda *unused: hooks.__exit__())
    bench.update(one_prompt(1, 2, tokens // 2), share=False, keep_gradient=False)
    return sum(size for address, size in kept.items() if address not in weights)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_selective_recomputation_drops_the_activations_that_check_counts(models, mesh, kind):
    path, tokens = str(models[kind]), 256
    everything, selective, inputs = (
        kept_bytes(path, mesh, way, tokens) for way in (False, "selective", True)
    )
    assert inputs < selective < 0.65 * everything

    def counted(recompute):
        """Each of four stages has one layer, and holds one micro-batch more than the stage after it."""
        estimate = TrainingPass(Pretrained(path).architecture, Layout(4, pp=4), tokens, 4, recompute, True)
        return 4 * (estimate.peak_bytes(1) - estimate.peak_bytes(2))

    assert counted(False) - counted("selective") == pytest.approx(everything - selective, rel=0.1)


@pytest.mark.layout
@pytest.mark.parametrize(
    ("ranks", "settings", "names"),
    [
        (2, parallel(ep=2) | SELECTIVE, ["unvisited_rank", "expert_adapters"]),
        pytest.param(2, parallel(ep=2) | DEEPEP, ["moe", "replayed", "shared_experts"], marks=slow),
        pytest.param(4, parallel(tp=2, ep=2) | DEEPEP, ["moe", "expert_adapters"], marks=slow),
        pytest.param(4, parallel(pp=2, vpp=2, ep=2) | {"train.recompute": True}, ["replayed"], marks=slow),
    ],
)
def test_a_simulated_deepep_passes_its_check_and_gives_the_gradients_of_transformers(
    models, tmp_path, ranks, settings, names
):
    job = Job(models, tmp_path, names, settings)
    run_ranks(ranks, "tests.support.simulated_deepep", tmp_path)
    job.assert_like_transformers(ranks)
    assert min(job.dispatches(ranks)) > 10 * DISPATCHES_OF_THE_CHECK


@pytest.mark.parametrize(
    ("fault", "dispatches", "said"),
    [
        (
            "loses a token",
            DISPATCHES_OF_THE_CHECK,
            "failed its check on rank 1: ValueError: its output is off",
        ),
        pytest.param("raises", DISPATCHES_OF_THE_CHECK, "on rank 1: RuntimeError: DeepEP error", marks=slow),
        pytest.param("is missing", 0, "DeepEP does not import on rank 1", marks=slow),
    ],
)
def test_all_ranks_fall_back_to_alltoall_when_deepep_fails_on_one(models, tmp_path, fault, dispatches, said):
    job = Job(models, tmp_path, ["moe"], parallel(ep=2))
    output = run_ranks(2, "tests.support.simulated_deepep", tmp_path, fault).stdout
    job.assert_like_transformers(2)
    assert job.dispatches(2) == {dispatches} and output.count(said) == 1


@slow
def test_deepep_is_not_tried_under_alltoall_and_must_pass_its_check_when_asked_for(models, tmp_path):
    job = Job(models, tmp_path, ["moe"], parallel(ep=2, dispatcher="alltoall"))
    run_ranks(2, "tests.support.simulated_deepep", tmp_path)
    assert job.dispatches(2) == {0}
    Job(models, tmp_path, ["moe"], parallel(ep=2) | DEEPEP)
    errors = run_ranks(2, "tests.support.simulated_deepep", tmp_path, "loses a token", status=1).stderr
    assert "UserError: parallel.dispatcher=deepep cannot work, as DeepEP failed its check on rank 1" in errors


def test_deepep_without_gpus_is_refused_before_weights_load(models, tmp_path):
    settings = small_job(models["qwen3_moe"], tmp_path, parallel__ep=2) | DEEPEP
    errors = run_ranks(2, "megarl.recipes.grpo", *overrides(settings), status=2).stderr
    assert "error: parallel.dispatcher=deepep cannot work, as DeepEP needs GPUs." in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("layout", "per_node", "hidden", "active", "problem"),
    [
        (Layout(256, pp=8, ep=32), 8, 7168, 8, None),
        (Layout(8, ep=4), 4, 2880, 4, None),
        (Layout(16, ep=8), 4, 7168, 8, "the ranks 0 to 7 on one node"),
        (Layout(16, ep=16), 8, 2880, 4, "hidden size of 2880 is no multiple of 256"),
        (Layout(8, ep=8), 8, 8192, 4, "hidden size of 8192 is above"),
        (Layout(16, ep=2, etp=8), 8, 4096, 8, "8 experts a token x parallel.etp=8"),
    ],
)
def test_what_deepeps_kernels_would_assert_is_found_beforehand(layout, per_node, hidden, active, problem):
    nodes = [rank // per_node for rank in range(layout.world)]
    found = deepep.nodes_problem(layout, nodes) or deepep.model_problem(layout, hidden, active)
    assert problem in found if problem else found is None
