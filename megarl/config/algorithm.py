"""The `algorithm` section."""

from dataclasses import dataclass
from typing import Any

from megarl.config.keys import ABOVE_ONE, FRACTION, NOT_NEGATIVE, POSITIVE, UNIT, fixed_key, one_of
from megarl.errors import UserError


@dataclass
class AlgorithmConfig:
    estimator: str = fixed_key(
        "grpo", "Advantage estimator, by name or `file.py:name`; `gae` in the ppo recipe."
    )
    gamma: float = fixed_key(1.0, "Discount for each sampled token; for each turn in `turn_returns`.", UNIT)
    lam: float = fixed_key(1.0, "GAE's lambda.", UNIT)
    loss: str = fixed_key("clipped", "Policy loss, by name or `file.py:name`.")
    aggregation: str = fixed_key(
        "token_mean", "How token losses are averaged.", one_of("token_mean", "episode_mean", "constant")
    )
    clip_low: float = fixed_key(0.2, "PPO's probability ratio is clipped below at 1 minus this.", FRACTION)
    clip_high: float = fixed_key(0.2, "PPO's probability ratio is clipped above at 1 plus this.", POSITIVE)
    dual_clip: float | None = fixed_key(
        None, "With a negative advantage, the ratio is clipped above at this.", ABOVE_ONE
    )
    entropy_coef: float = fixed_key(0.0, "Weight of the entropy bonus.", NOT_NEGATIVE)
    importance: str = fixed_key(
        "auto",
        "Weigh tokens by the trainer's probability over the engine's; `auto` truncates wherever they "
        "may differ.",
        one_of("auto", "none", "truncate", "mask"),
    )
    importance_cap: float = fixed_key(
        2.0, "Importance weights are truncated at this, or masked above it and below its inverse.", ABOVE_ONE
    )
    kl_coef: float = fixed_key(
        0.0, "Weight of the KL term; above 0 a reference model is loaded.", NOT_NEGATIVE
    )
    kl_in: str = fixed_key(
        "loss",
        "Whether the KL term is added to the loss or subtracted from the reward.",
        one_of("loss", "reward"),
    )
    kl_estimator: str | None = fixed_key(
        None,
        "How the KL is estimated from a token; by default k3 in the loss and k1 in the reward.",
        one_of("k1", "k2", "k3"),
    )
    kl_target: float | None = fixed_key(
        None, "With KL in the reward, adapt `kl_coef` until the mean KL of a token is this.", POSITIVE
    )
    kl_horizon: int = fixed_key(
        10_000, "The number of episodes over which the KL coefficient adapts.", POSITIVE
    )
    args: dict[str, Any] = fixed_key(
        {}, "Your own settings, which your loss and estimator read as `config.args`."
    )

    def validate(self) -> None:
        if self.kl_target and not (self.kl_in == "reward" and self.kl_coef):
            raise UserError(
                "algorithm.kl_target needs algorithm.kl_in=reward and a starting algorithm.kl_coef"
            )
