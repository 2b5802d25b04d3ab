from dataclasses import dataclass
from typing import Any

from megarl.config.keys import (
    ABOVE_ONE,
    FRACTION,
    LIST_LENGTH,
    NOT_NEGATIVE,
    POSITIVE,
    UNIT,
    fixed_key,
    key,
    one_of,
)
from megarl.errors import UserError


@dataclass
class AlgorithmConfig:
    """The `algorithm` section: the advantage estimator, the policy loss and the KL term."""

    estimator: str = fixed_key(
        "grpo", "Advantage estimator: a built-in name or `file.py:name`. The ppo recipe uses `gae`."
    )
    gamma: float = fixed_key(1.0, "Discount per sampled token, or per turn with `turn_returns`.", UNIT)
    lam: float = fixed_key(1.0, "GAE's lambda.", UNIT)
    loss: str = fixed_key("clipped", "Policy loss: a built-in name or `file.py:name`.")
    aggregation: str = fixed_key(
        "token_mean", "How token losses are averaged.", one_of("token_mean", "episode_mean", "constant")
    )
    clip_low: float = fixed_key(
        0.2,
        "PPO's ratio is clipped below at `1 - clip_low`. In `dppo`, how far a probability may fall.",
        FRACTION,
    )
    clip_high: float = fixed_key(
        0.2,
        "PPO's ratio is clipped above at `1 + clip_high`. In `dppo`, how far a probability may rise.",
        POSITIVE,
    )
    dual_clip: float | None = fixed_key(
        None, "Dual-clip PPO: the upper limit on the ratio where the advantage is negative.", ABOVE_ONE
    )
    entropy_coef: float = fixed_key(0.0, "Weight of the entropy bonus.", NOT_NEGATIVE)
    importance: str = fixed_key(
        "auto",
        "Importance weights: the trainer's old probability of a token over the engine's. `auto` is "
        "`truncate` whenever the two may differ.",
        one_of("auto", "none", "truncate", "mask"),
    )
    importance_cap: float = fixed_key(
        2.0,
        "`truncate` caps importance weights here. `mask` and `centered` zero those outside `[1 / cap, cap]`.",
        ABOVE_ONE,
    )
    kl_coef: float = fixed_key(
        0.0, "Weight of the KL term. A value above 0 loads a reference model.", NOT_NEGATIVE
    )
    kl_in: str = fixed_key(
        "loss",
        "Whether the KL term is added to the loss or subtracted from the reward.",
        one_of("loss", "reward"),
    )
    kl_estimator: str | None = fixed_key(
        None,
        "Per-token KL estimator. The default is k3 in the loss and k1 in the reward.",
        one_of("k1", "k2", "k3"),
    )
    kl_target: float | None = fixed_key(
        None, "Target for the mean KL per token, which `kl_coef` adapts to. Needs `kl_in=reward`.", POSITIVE
    )
    kl_horizon: int = fixed_key(10_000, "Number of episodes over which `kl_coef` adapts.", POSITIVE)
    args: dict[str, Any] = fixed_key(
        {}, "Your own settings, which your loss and estimator read as `config.args`."
    )

    def validate(self) -> None:
        if self.kl_target and not (self.kl_in == "reward" and self.kl_coef):
            raise UserError(
                "algorithm.kl_target needs algorithm.kl_in=reward and a starting algorithm.kl_coef"
            )


@dataclass
class TeacherConfig:
    """The `teacher` section: on-policy distillation from a frozen model."""

    path: str | None = key(
        None, "Teacher model, run frozen on the training ranks. It needs the actor's tokenizer."
    )
    url: str | None = key(None, "SGLang server to use as teacher instead, such as `http://host:30000`.")
    api_key_env: str | None = key(None, "Environment variable that holds the API key for `url`.")
    coef: float = fixed_key(
        1.0, "Adds `coef * (teacher logprob - old logprob)` to each token's advantage.", POSITIVE
    )
    top_k: int = fixed_key(
        0,
        "Above 0, the KL is exact on this many of the teacher's likeliest tokens at each position.",
        LIST_LENGTH,
    )

    @property
    def is_on(self) -> bool:
        return bool(self.path or self.url)

    def validate(self) -> None:
        if self.path and self.url:
            raise UserError("set teacher.path or teacher.url, not both")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise UserError("teacher.url must start with http:// or https://")
        if not self.is_on and (self.coef != 1 or self.top_k):
            raise UserError(
                f"teacher.{'top_k' if self.top_k else 'coef'} does nothing "
                "without teacher.path or teacher.url"
            )
