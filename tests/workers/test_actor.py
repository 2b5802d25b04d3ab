import gzip

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import megarl
from megarl.errors import RunError
from megarl.models.flops import peak_flops, training_flops
from megarl.models.gpt import Stage
from megarl.models.pretrained import Pretrained
from megarl.workers.model import ShardedModel
from megarl.workers.optimizer import Optimizer
from megarl.workers.packing import BatchPacker
from tests.support import oracle
from tests.support.running import small_job, train_here
from tests.support.tiny import make_model

OWN_ALGORITHM = """
import torch

def loss(tokens, config):
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    return -torch.min(ratio * tokens.advantages, ratio.clamp(0.8, 1.2) * tokens.advantages)

def estimator(experience, config):
    returns = experience.returns.view(-1, 3)
    return (returns - returns.mean(1, keepdim=True)).flatten()[experience.batch.episode]
"""


def replay_job(models, folder, rows=None, **changes):
    oracle.write_rollouts(folder / "saved", rows or oracle.random_rows(0))
    return small_job(models["llama"], folder, rollout__replay=folder / "saved", train__steps=1, **changes)


@pytest.mark.parametrize(
    ("changes", "built", "forward_only", "trained"),
    [
        ({}, 1, 0, 1),
        ({"algorithm__kl_coef": 0.1}, 2, 1, 1),
        ({"train__epochs": 3}, 1, 0, 3),
        ({"train__prompts_per_update": 1}, 1, 3, 4),
    ],
)
def test_there_is_no_model_or_forward_pass_beyond_need(
    models, tmp_path, monkeypatch, changes, built, forward_only, trained
):
    passes, policies, forward, build = [], [], Stage.forward, ShardedModel.__init__
    monkeypatch.setattr(Stage, "forward", lambda *a: passes.append(torch.is_grad_enabled()) or forward(*a))
    monkeypatch.setattr(ShardedModel, "__init__", lambda *a, **k: policies.append(1) or build(*a, **k))
    train_here(replay_job(models, tmp_path, **changes))
    assert (len(policies), passes.count(False), passes.count(True)) == (built, forward_only, trained)


def test_sharing_prefixes_computes_fewer_tokens(models, tmp_path):
    rows = [oracle.make_row(0, n, list(range(3, 23)), [30 + n] * 5, n) for n in range(4)]
    (shared,) = train_here(replay_job(models, tmp_path / "on", rows))
    (flat,) = train_here(replay_job(models, tmp_path / "off", rows, train__share_prefixes=False))
    assert (shared["tokens/total"], shared["tokens/computed"], flat["tokens/computed"]) == (96, 36, 96)


@pytest.mark.parametrize("experts", [False, True])
def test_bf16_training_follows_fp32(models, tmp_path, experts):
    # Every token goes to every expert, as rounding would otherwise change which are chosen.
    model = make_model(tmp_path / "model", "qwen3_moe", num_experts_per_tok=4) if experts else models["llama"]
    (exact,) = train_here(replay_job(models, tmp_path / "fp32", model__path=model))
    changes = dict(model__dtype="bfloat16", algorithm__importance="none")  # the rows' logprobs are made up
    (rough,) = train_here(replay_job(models, tmp_path / "bf16", model__path=model, **changes))
    assert rough["actor/grad_norm"] == pytest.approx(exact["actor/grad_norm"], rel=0.02)
    initial, fp32, bf16 = map(
        oracle.read_tensors, (model, tmp_path / "fp32/run/hf", tmp_path / "bf16/run/hf")
    )
    assert {tensor.dtype for tensor in bf16.values()} == {torch.bfloat16}
    moves = [
        torch.cat([(w[n].float() - initial[n].to(w[n].dtype).float()).flatten() for n in initial])
        for w in (fp32, bf16)
    ]
    assert torch.cosine_similarity(*moves, dim=0) > 0.99


def test_nothing_waits_for_the_device_inside_the_micro_batch_loop(models, tmp_path, monkeypatch):
    """A device must be waited for whenever a value or a shape depends on a tensor's contents."""
    waits, operators, run = [], [], ShardedModel._run

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            masks = operator == torch.ops.aten.index.Tensor and any(
                i is not None and i.dtype == torch.bool for i in args[1]
            )
            if masks or operator.__name__.split(".")[0] in (
                "_local_scalar_dense",
                "nonzero",
                "masked_select",
            ):
                waits.append(operator)
            return operator(*args, **kwargs or {})

    def watched(*arguments, **options):
        with Watch(), monkeypatch.context() as patch:
            for method in ("cpu", "numpy", "tolist"):
                patch.setattr(torch.Tensor, method, lambda *a, name=method: waits.append(name))
            run(*arguments, **options)

    monkeypatch.setattr(ShardedModel, "_run", watched)
    train_here(replay_job(models, tmp_path, algorithm__kl_coef=0.1, train__micro_batch_tokens=40))
    assert operators and not waits


def test_a_gradient_that_is_not_finite_reaches_no_weight_and_repeats_stop_the_run(models, tmp_path):
    (tmp_path / "loss.py").write_text("def loss(tokens, config):\n    return tokens.logprobs / 0\n")
    settings = small_job(models["llama"], tmp_path, algorithm__loss=f"{tmp_path}/loss.py:loss")
    for step in train_here(settings):
        assert (step["actor/skipped_updates"], step["actor/grad_norm"]) == (1, None)
        assert step["rollout/logprob_gap"] < 1e-5
    weights = [oracle.read_tensors(folder) for folder in (tmp_path / "run/hf", models["llama"])]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises(RunError, match="not been finite in 4 updates"):
        train_here(settings | {"train.steps": 9})


def test_a_loss_and_an_estimator_of_ones_own_get_the_kl_term_and_equal_the_built_in_ones(models, tmp_path):
    (tmp_path / "own.py").write_text(OWN_ALGORITHM)
    shared = dict(algorithm__kl_coef=0.1, train__epochs=2, train__micro_batch_tokens=40)
    own = dict(algorithm__loss=f"{tmp_path}/own.py:loss", algorithm__estimator=f"{tmp_path}/own.py:estimator")
    train_here(replay_job(models, tmp_path / "own", **shared, **own))
    train_here(replay_job(models, tmp_path / "built_in", **shared, algorithm__estimator="dr_grpo"))
    weights = [oracle.read_tensors(tmp_path / name / "run/hf") for name in ("own", "built_in")]
    assert oracle.worst_error(*weights) < (1e-5, "")


def test_four_prompts_at_two_a_mini_batch_are_two_optimizer_steps_however_many_turns(
    models, tmp_path, monkeypatch
):
    steps, step = [], Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self: steps.append(1) or step(self))
    rows = oracle.multi_turn_rows(0)
    assert len(rows) > 12
    train_here(replay_job(models, tmp_path, rows, train__prompts_per_update=2))
    assert len(steps) == 2


def test_a_pack_with_little_in_common_stays_flat(models, tmp_path):
    rows = [oracle.make_row(0, n, [3, *[10 + n] * 40], [30] * 5, n) for n in range(4)]
    (metrics,) = train_here(replay_job(models, tmp_path, rows))
    assert metrics["tokens/computed"] == metrics["tokens/total"]


def test_a_device_that_cannot_share_prefixes_says_so_once_and_packs_flat(
    models, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(BatchPacker, "_sharing_problem", lambda self: "injected")
    for metrics in train_here(small_job(models["llama"], tmp_path, train__skip_zero_advantage=False)):
        assert metrics["tokens/computed"] == metrics["tokens/total"]
    assert capsys.readouterr().out.count("prefixes are not shared") == 1


@pytest.mark.parametrize(
    ("changes", "options", "skips"),
    [
        ({}, {}, True),
        ({"train__prompts_per_update": 1}, {"groups": 1}, True),
        (
            {"algorithm__loss": "gspo", "algorithm__aggregation": "episode_mean"},
            {"gspo": True, "episode_mean": True},
            True,
        ),
        ({"algorithm__kl_coef": 0.1}, {"kl": 0.1}, False),
        ({"algorithm__entropy_coef": 0.1}, {"entropy": 0.1}, False),
    ],
)
def test_episodes_without_advantage_are_skipped_only_where_the_update_is_the_same(
    models, tmp_path, changes, options, skips
):
    def rows(*groups):
        return [
            oracle.make_row(g, n, [4 + g, 9, 8], [20 + n] * (2 + n), score)
            for g, scores in enumerate(groups)
            for n, score in enumerate(scores)
        ]

    files = oracle.write_rollouts(tmp_path / "saved", rows([0, 1, 2], [1, 1, 1]), rows([1, 1, 1], [0, 0, 0]))
    settings = small_job(
        models["llama"], tmp_path, rollout__replay=tmp_path / "saved", train__share_prefixes=False, **changes
    )
    computed = [step["tokens/computed"] for step in train_here(settings)]
    assert computed == ([10, 4] if skips else [30, 30])
    expected = oracle.train(models["llama"], files, 0.8, 0.01, 0.001, **options)
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "run/hf"), expected.weights) < (1e-5, "")


def test_the_logged_arithmetic_is_what_torch_counts(models, tmp_path):
    source = Pretrained(str(models["llama"]))
    model, tokens = oracle.load_model(models["llama"]), 20
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, tokens, dtype=torch.long)).logits.sum().backward()
    counted = counter.get_total_flops()
    assert training_flops(source.architecture, tokens, tokens**2, tokens) == pytest.approx(counted, rel=1e-3)
    assert [peak_flops(name) for name in ("NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "?")] == [
        756e12,
        989e12,
        None,
    ]


def test_speed_and_memory_are_logged_and_a_chosen_step_is_traced(models, tmp_path):
    _, last = train_here(small_job(models["llama"], tmp_path, log__profile_steps=2))
    assert last["speed/train_tokens_per_second"] > last["tokens/total"] / last["time/train"]
    assert last["speed/rollout_tokens_per_second"] * last["time/rollout"] == pytest.approx(
        16 * last["rollout/response_tokens"]
    )
    assert 0.1 < last["memory/host_gib"] < 100
    (path,) = (tmp_path / "run/profile").iterdir()
    assert path.name == "step_000002_rank_0.json.gz" and b"aten::mm" in gzip.decompress(path.read_bytes())


def test_a_model_wide_enough_for_onednn_samples_and_trains_as_transformers_does(tmp_path):
    shape = dict(
        hidden_size=128, intermediate_size=2048, vocab_size=4500, num_hidden_layers=1, initializer_range=0.02
    )
    model = make_model(tmp_path / "model", "qwen2", **shape)
    (tmp_path / "own.py").write_text(
        "def reward(completions, completion_ids, **rest):\n"
        "    return [sum(ids) % 3 for ids in completion_ids]\n"
    )
    (metrics,) = train_here(
        small_job(model, tmp_path, train__steps=1, rollout__save=True, reward__fn=f"{tmp_path}/own.py:reward")
    )
    expected = oracle.train(model, list((tmp_path / "run/rollouts").iterdir()), 0.8, 0.01, 0.001)
    assert metrics["rollout/logprob_gap"] < 1e-5 < metrics["actor/grad_norm"]
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "run/hf"), expected.weights) < (1e-5, "")


def test_a_system_prompt_is_shared_among_groups(models, tmp_path):
    system = [3 + n % 50 for n in range(64)]
    rows = [oracle.make_row(n, 0, [*system, 60 + n], [30, 31], n % 2) for n in range(12)]
    settings = replay_job(
        models, tmp_path, rows, algorithm__estimator="reinforce_pp", train__micro_batch_tokens=100
    )
    assert train_here(settings)[0]["tokens/computed"] == 64 + 12 * 2


def test_a_loop_that_changes_the_advantages_cannot_skip_unawares(models, tmp_path, monkeypatch):
    real = megarl.Algorithm.advantages
    monkeypatch.setattr(megarl.Algorithm, "advantages", lambda *arguments: real(*arguments).sub_(0.01))
    rows = [oracle.make_row(0, n, [4], [5], n) for n in range(3)]
    with pytest.raises(megarl.UserError, match="skip_zero_advantage=false"):
        train_here(replay_job(models, tmp_path, rows))
