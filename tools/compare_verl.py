"""Compares the estimators and losses with verl's `core_algos` on random batches. Run `make compare-verl`."""

import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor
from verl.trainer.ppo import core_algos as verl

import megarl
from megarl.algorithms.experience import Experience
from megarl.algorithms.losses import OLD_VALUES, VALUE_TARGETS, value_term
from megarl.batching.batch import Batch, build_batch
from megarl.batching.plan import PlanLimits
from megarl.columns import REWARDS, ROLLOUT_LOGPROBS
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Mesh
from megarl.distributed.startup import open_mesh
from megarl.objective import Tokens, Values
from megarl.samples import IGNORED, Rollout, Sample, SampleIndex, SampleInfo

GROUPS, SIZE, WIDTH, TOLERANCE = 5, 4, 24, 1e-5
MODES = {
    "token_mean": "token-mean",
    "episode_mean": "seq-mean-token-mean",
    "constant": "seq-mean-token-sum-norm",
}
Pair = tuple[str, Tensor, Tensor]


def algorithm(**settings: Any) -> megarl.Algorithm:
    arguments = [f"algorithm.{key}={value}" for key, value in settings.items()]
    return megarl.Algorithm(
        megarl.load_config(["model.path=m", "env.cls=e", f"rollout.max_new_tokens={WIDTH}", *arguments])
    )


def pack(mask: Tensor, rewards: Tensor, mesh: Mesh) -> Batch:
    """verl's padded rows as one sample each."""
    ids, labels = np.zeros(WIDTH, np.int32), np.where(mask.numpy(), 0, IGNORED)
    samples = [
        Sample(n // SIZE, n, 0, ids, labels[n], {REWARDS: rewards[n][mask[n]].numpy()})
        for n in range(len(mask))
    ]
    infos = [
        SampleInfo(n // SIZE, n, WIDTH, 0, int(mask[n].sum()), float(rewards[n].sum()), "", n)
        for n in range(len(mask))
    ]
    reader = SimpleNamespace(read=lambda wanted: [samples[info.row] for info in wanted])
    rollout = Rollout(SampleIndex(infos), [REWARDS], reader, 1.0)
    return build_batch(rollout, PlanLimits(1, 4096), mesh)


def estimators(mesh: Mesh) -> Iterator[Pair]:
    mask = torch.rand(GROUPS * SIZE, WIDTH) < 0.6  # with gaps, as observations leave
    rewards, values, groups = (
        torch.randn(mask.shape) * mask,
        torch.randn(mask.shape),
        np.arange(len(mask)) // SIZE,
    )
    given, batch = (rewards, mask.float(), groups), pack(mask, rewards, mesh)
    theirs = {
        "grpo": verl.compute_grpo_outcome_advantage(*given),
        "dr_grpo": verl.compute_grpo_outcome_advantage(*given, norm_adv_by_std_in_grpo=False),
        "rloo": verl.compute_rloo_outcome_advantage(*given),
        "reinforce_baseline": verl.compute_reinforce_plus_plus_baseline_outcome_advantage(*given),
        "reinforce_pp": verl.compute_reinforce_plus_plus_outcome_advantage(
            *given[:2], OmegaConf.create({"gamma": 0.9})
        ),
        "gae": verl.compute_gae_advantage_return(rewards, values, mask.float(), 0.9, 0.8),
    }
    for name, (advantages, _) in theirs.items():
        ours = algorithm(estimator=name, gamma=0.9, lam=0.8)
        experience = ours.observe(batch, None, None, values[mask])  # type: ignore[arg-type]
        yield name, ours.advantages(experience), advantages[mask]
    yield gdpo(batch, mask, groups)
    yield "value targets", ours.value_targets(experience), theirs["gae"][1][mask]


def gdpo(batch: Batch, mask: Tensor, groups: np.ndarray) -> Pair:
    scores, weights = {name: torch.randn(len(mask)) for name in "ab"}, {"a": 1.0, "b": 0.3}
    config = OmegaConf.create({"gdpo_reward_keys": [*scores], "gdpo_reward_weights": [*weights.values()]})
    padded = {"prompts": torch.empty(len(mask), 0), "attention_mask": mask.long()}
    theirs, _ = verl.compute_gdpo_outcome_advantage(
        0 * mask.float(), mask.float(), groups, config=config, non_tensor_batch=scores, batch=padded
    )
    experience = Experience(batch, batch.rewards, None, reward_weights=weights)
    vars(experience).update(function_rewards=scores, returns=sum(weights[n] * scores[n] for n in scores))
    return "gdpo", algorithm(estimator="gdpo").advantages(experience), theirs[mask]


def losses(mesh: Mesh) -> Iterator[Pair]:
    """Each loss's value and gradient. A row is one turn here, as verl's GSPO has one ratio a row."""
    mask = torch.arange(WIDTH) < torch.randint(1, WIDTH + 1, (GROUPS * SIZE, 1))
    old, advantages, reference, rollout, change = 0.5 * torch.randn(5, *mask.shape)
    new, batch, real = (old + change).requires_grad_(), pack(mask, 0 * old, mesh), mask.float()
    near = old + change + reference.clamp(-1, 1)  # verl clamps k3 at 10
    clipping = dict(
        clip_ratio=0.2, clip_ratio_low=0.2, clip_ratio_high=0.28, clip_ratio_c=1.5, global_batch_info={}
    )
    config = verl.ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **clipping)

    def pair(name: str, ours: Tensor, theirs: Tensor) -> Pair:
        both = [
            torch.cat([x[None], torch.autograd.grad(x, new, retain_graph=True)[0].flatten()])
            for x in (ours, theirs)
        ]
        return name, both[0], both[1]

    def total(**settings: Any) -> Tensor:
        experience = Experience(batch, batch.rewards, None, old[mask], near[mask])
        objective = algorithm(clip_high=0.28, **settings).policy_objective(experience, advantages[mask])
        columns = {**objective.columns, ROLLOUT_LOGPROBS.name: rollout[mask]}
        tokens = Tokens(new[mask], 0 * old[mask], columns, batch.turn)
        return (objective.losses(tokens).loss * objective.weights(batch)).sum()

    for mode, their_mode in MODES.items():
        given = (old, new, advantages, real, their_mode, config)
        yield pair(
            "clipped", total(aggregation=mode, dual_clip=1.5), verl.compute_policy_loss_vanilla(*given)[0]
        )
        yield pair("gspo", total(aggregation=mode, loss="gspo"), verl.compute_policy_loss_gspo(*given)[0])
        yield pair("cispo", total(aggregation=mode, loss="cispo"), verl.compute_policy_loss_cispo(*given)[0])
    anchored = verl.ActorConfig(
        strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **clipping | {"clip_ratio_c": 20.0}
    )
    theirs = verl.compute_policy_loss_dppo_tv(rollout, new, advantages, real, "token-mean", anchored)[0]
    yield pair("dppo", total(loss="dppo"), theirs)
    weights = (old - rollout).exp().clamp(max=2)
    weighted = verl.compute_policy_loss_vanilla(old, new, advantages, real, "token-mean", config, weights)[0]
    yield pair("importance weights", total(dual_clip=1.5, importance="truncate"), weighted)
    for order in ("k1", "k2", "k3"):
        kl = verl.agg_loss(verl.kl_penalty(new, near, order), real, "token-mean")
        yield pair(order, total(kl_coef=1, kl_estimator=order) - total(), kl)
    ours = value_term(
        0.5, Values(new[mask], {OLD_VALUES: old[mask], VALUE_TARGETS: advantages[mask]})
    ).loss.mean()
    yield pair("value loss", ours, verl.compute_value_loss(new, advantages, old, real, 0.5)[0])


def main() -> int:
    worst: dict[str, float] = {}
    with open_mesh(Layout()) as mesh:
        for seed in range(20):
            torch.manual_seed(seed)
            for name, ours, theirs in (*estimators(mesh), *losses(mesh)):
                error = float((ours - theirs).detach().abs().max().nan_to_num(torch.inf))
                worst[name] = max(worst.get(name, 0), error)
    for name, error in worst.items():
        print(f"{name:<20} {error:.1e}")
    return int(max(worst.values()) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
