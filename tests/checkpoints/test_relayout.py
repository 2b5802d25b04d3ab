"""A checkpoint resumes at any layout, with the update that one uninterrupted process would make."""

import pytest

from megarl.cli.main import main
from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.running import overrides, read_metrics

pytestmark = pytest.mark.layout

DP2, TP2_PP2 = (2, {}), (4, dict(tp=2, pp=2))


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("llama", [TP2_PP2, DP2]),
        pytest.param("llama", [DP2, TP2_PP2], marks=pytest.mark.slow),
        pytest.param("qwen2", [(3, {}), (4, dict(tp=4)), (2, dict(cp=2))], marks=pytest.mark.slow),
        pytest.param(
            "mixed_moe",
            [(4, dict(pp=2, vpp=2, ep=2)), (4, dict(tp=2, etp=1, ep=2)), (2, dict(tp=2))],
            marks=pytest.mark.slow,
        ),
        pytest.param("qwen3_5", [(3, {}), (2, dict(tp=2))], marks=pytest.mark.slow),
        pytest.param("gemma4_e", [TP2_PP2, (3, {})], marks=pytest.mark.slow),
        pytest.param("gemma3", [TP2_PP2, (3, {})], marks=pytest.mark.slow),
        *(
            pytest.param(kind, [(4, dict(pp=2, ep=2)), (3, {}), (2, dict(tp=2))], marks=pytest.mark.slow)
            for kind in (
                "qwen3_5_moe",
                "glm4_moe",
                "deepseek_v3",
                "glm4_moe_lite",
                "qwen3_next",
                "minimax_m2",
                "nemotron_latent",
                "gpt_oss",
                "gemma4_moe",
            )
        ),
    ],
)
def test_actor_critic_and_optimizers_carry_over(models, tmp_path, kind, layouts):
    files = oracle.write_rollouts(tmp_path / "saved", *map(oracle.multi_turn_rows, range(len(layouts))))
    settings = {"model.path": models[kind], "run.dir": tmp_path / "run", "rollout.replay": tmp_path / "saved"}
    settings |= {"train.lr": 0.003, "train.eps": 0.003, "critic.lr": 0.003, "train.epochs": 2}
    for step, (ranks, layout) in enumerate(layouts, 1):
        here = settings | {"train.steps": step} | {f"parallel.{key}": size for key, size in layout.items()}
        run_ranks(ranks, "megarl.recipes.ppo", *overrides(here))
    expected = oracle.train(models[kind], files, 1.0, 0.003, 0.003, estimator="gae", epochs=2)
    for actual, wanted in zip(read_metrics(tmp_path / "run"), expected.metrics, strict=True):
        assert {key: actual[key] for key in wanted} == pytest.approx(wanted, rel=1e-5, abs=1e-6)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "exported")]) == 0
    for folder in ("run/hf", "exported"):
        assert oracle.worst_error(oracle.read_trained(tmp_path / folder), expected.weights) < (1e-5, "")
