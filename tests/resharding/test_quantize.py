"""FP8 at any trainer layout, and the costs of a sync for real models."""

import pytest
import torch

from megarl.config.engine import EngineLayout
from megarl.engines.sglang.targets import Targets
from megarl.models import fp8
from megarl.models.pretrained import Pretrained
from megarl.models.serving import quantized_parameters, weight_bytes
from tests.support.published import describe
from tests.support.quantized import quantize


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matrix_with_short_last_blocks_is_quantised_as_the_plain_loop_does(dtype):
    matrix = torch.randn(300, 200, generator=torch.Generator().manual_seed(0)).to(dtype)
    values, scales, _ = quantize(matrix)
    assert torch.equal(fp8.scales_for(fp8.block_maxima(matrix, (0, 0))), scales)
    part = fp8.quantize(matrix[150:, 70:], scales[1:], (150, 70))
    assert torch.equal(part.view(torch.uint8), values[150:, 70:].view(torch.uint8))


def test_a_block_of_zeros_stays_zero():
    zeros = torch.zeros(128, 128)
    scales = fp8.scales_for(fp8.block_maxima(zeros, (0, 0)))
    assert scales > 0 and not fp8.quantize(zeros, scales, (0, 0)).float().any()


def test_in_glm_the_layers_that_ranks_would_cut_inside_a_block_keep_their_precision(tmp_path):
    """Its dense MLP is 85.5 blocks wide, and its shared expert 11."""
    model = Pretrained(str(describe("any/GLM-4.5-Air", tmp_path))).architecture
    assert {each.kind for each in quantized_parameters(model, EngineLayout(8, 8, fp8=True))} == {
        "self_attn.qkv_proj.weight",
        "self_attn.o_proj.weight",
        "mlp.experts.w13_weight",
        "mlp.experts.w2_weight",
    }


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("Llama-3.1-8B", EngineLayout(8)),
        ("Qwen2.5-7B-Instruct", EngineLayout(4, fp8=True)),
        ("Qwen3-8B", EngineLayout(2)),
        ("Qwen3-30B-A3B", EngineLayout(8, 8, 2)),
        ("Qwen3.5-27B", EngineLayout(4)),
        ("Qwen3.5-35B-A3B", EngineLayout(8, 8, 4, fp8=True)),
        ("gemma-3-1b-it", EngineLayout(2)),
        ("GLM-4.5-Air", EngineLayout(8)),
        ("GLM-4.7-Flash", EngineLayout(4)),
        pytest.param("DeepSeek-V3", EngineLayout(32), marks=pytest.mark.slow),
        pytest.param("Kimi-K2-Instruct", EngineLayout(32, 32, 8, fp8=True), marks=pytest.mark.slow),
    ],
)
def test_each_rank_of_a_published_model_is_handed_only_what_it_holds(tmp_path, name, layout):
    model = Pretrained(str(describe(f"Qwen/{name}", tmp_path))).architecture
    targets = Targets(model, layout, range(layout.tp)).of_sync()
    for rank in range(layout.tp):
        handed = sum(s.nbytes(torch.bfloat16) for target in targets for s in target.placement.shards(rank))
        assert handed == weight_bytes(model, layout, 2)
