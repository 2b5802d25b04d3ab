import pytest
import torch

from megarl.models.adapter import B
from megarl.models.blocks.experts.dispatchers import Combine, Spread
from tests.support import oracle
from tests.support.running import small_job, train_here
from tools.benchmarks.sharing import Bench, one_prompt

BREAKAGES = {
    "swiglu": ("megarl.models.fusions.bias_swiglu_impl", lambda gate_up, bias: gate_up.chunk(2, -1)[0]),
    "rope": ("megarl.models.fusions.ops_for", lambda states: None),
    "gradient accumulation": ("megarl.models.fusions.megatron_layers", None),
    "grouped experts": ("torch.nn.functional.grouped_mm", lambda rows, weight, offs: rows @ weight[0]),
    "grouped adapters": ("megarl.models.blocks.experts.stacked.grouped_low_rank", None),
}


def test_every_fusion_that_a_cpu_has_is_on(models, mesh):
    (stage,) = Bench(str(models["mixed_moe"]), mesh).actor.stages
    assert stage.fusions == {"swiglu", "rope", "gradient_accumulation", "grouped_experts", "grouped_adapters"}
    assert stage.config.bias_activation_fusion and stage.config.gradient_accumulation_fusion


def test_fusions_that_fail_their_checks_are_named_and_the_run_is_still_right(
    models, tmp_path, monkeypatch, capsys
):
    rollouts = oracle.write_rollouts(tmp_path / "rollouts", oracle.random_rows(0))
    expected = oracle.train(models["mixed_moe"], rollouts, 0.8, 0.01, 0.001)
    for target, broken in BREAKAGES.values():
        monkeypatch.setattr(target, broken)
    train_here(
        small_job(models["mixed_moe"], tmp_path, rollout__replay=tmp_path / "rollouts", train__steps=1)
    )
    output = " ".join(capsys.readouterr().out.split())
    assert [name for name in BREAKAGES if output.count(f"fused {name} failed its check") != 1] == []
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "run/hf"), expected.weights) < (1e-5, "")


@pytest.mark.parametrize("backward", [False, True])
def test_a_tokens_copies_are_summed_before_they_are_rounded_to_bf16(backward):
    """In bf16, 256 + 1 is 256."""
    rows, order = torch.tensor([[256.0], *[[1.0]] * 8]).bfloat16(), torch.zeros(9, dtype=torch.int64)
    copies, token = torch.arange(9)[None], torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    if backward:
        (total,) = torch.autograd.grad(Spread.apply(token, order, copies, None), token, rows)
    else:
        total = Combine.apply(rows, order, copies, None)
    assert total.item() == 264


@pytest.mark.parametrize("rank", [3, 8])
def test_experts_adapters_take_grouped_products_and_no_loop_over_experts(models, mesh, monkeypatch, rank):
    bench = Bench(str(models["qwen3_moe"]), mesh, f"lora.rank={rank}")
    monkeypatch.setattr("megarl.models.blocks.experts.stacked.product_by_expert", None)
    bench.update(one_prompt(8, 2, 8), share=True, keep_gradient=False)
    assert bench.actor.parameters["0.decoder.layers.0.mlp.experts.down" + B].main_grad.any()
