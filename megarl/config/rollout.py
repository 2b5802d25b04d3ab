from dataclasses import dataclass

from megarl.config.engine import EngineConfig
from megarl.config.keys import FRACTION, LIST_LENGTH, NOT_NEGATIVE, POSITIVE, Constraint, fixed_key, key
from megarl.errors import UserError

TOP_K_WITH_TOP_P = 1024
USUAL_TOP_LOGPROBS = 8
_TOP_K = Constraint(
    "from 2 to 4096 (1 leaves no gradient, and SGLang returns no larger sampling support) or null",
    lambda value: 2 <= value <= 4096,
)
# A partly generated character decodes to U+FFFD, so a stop string with U+FFFD would match by accident.
_STOP = Constraint(
    "a list of strings that are not empty and have no U+FFFD",
    lambda strings: all(string and "\ufffd" not in string for string in strings),
)


@dataclass
class RolloutConfig(EngineConfig):
    """The `rollout` section: how groups are sampled and collected, plus the engine's keys."""

    prompts_per_step: int = key(8, "Prompts (groups) trained on per step, over all ranks.", POSITIVE)
    group_size: int = fixed_key(8, "Episodes sampled for each prompt.", POSITIVE)
    max_new_tokens: int = key(512, "Maximum number of tokens sampled in one turn.", POSITIVE)
    temperature: float = fixed_key(1.0, "Sampling temperature. The trainer applies it too.", POSITIVE)
    top_p: float = fixed_key(
        1.0, "Top-p (nucleus) sampling. The trainer renormalises over the same sampling support.", FRACTION
    )
    top_k: int | None = fixed_key(
        None, "Top-k sampling. The default is off, or 1,024 if `top_p` is below 1.", _TOP_K
    )
    top_logprobs: int = fixed_key(
        0,
        f"The engine's likeliest tokens to keep at each position, with their logprobs. "
        f"{USUAL_TOP_LOGPROBS} if the loss needs them and sampling is not truncated.",
        LIST_LENGTH,
    )
    stop: list[str] = fixed_key(
        [], "Stop strings that end a turn, in evaluation too. The reply includes the stop string.", _STOP
    )
    filter_groups: bool = fixed_key(False, "Dynamic filtering: drop groups whose scores are all equal.")
    max_refill: int = key(
        16,
        "A step fails after trying `max_refill * (max_staleness + 1) * prompts_per_step` prompts.",
        POSITIVE,
    )
    max_staleness: int = fixed_key(
        0, "Asynchronous rollout: how many weight versions old a trained token may be.", NOT_NEGATIVE
    )
    ranks: int = key(
        0, "Dedicate the last N ranks to generation. 0 colocates the engine and the trainer.", NOT_NEGATIVE
    )
    max_logprob_gap: float | None = key(
        None,
        "Limit on `rollout/logprob_gap`. Default: 0.001 in float32, 0.1 in bfloat16, 0.2 in FP8.",
        POSITIVE,
    )
    stop_on_gap: bool = key(
        True, "Save the finished steps and stop if the gap exceeds `max_logprob_gap`. If false, only warn."
    )
    store: str | None = key(
        None, "Folder of the sample store. The default is `/dev/shm` on one node, else `run.dir`."
    )
    save: bool = key(False, "Save each step's trained samples under `rollouts/`.")
    replay: str | None = key(None, "Train on the rollouts saved in this folder, with no engine.")

    @property
    def largest_support(self) -> int | None:
        """The effective top-k in training, or None if it samples from the whole distribution."""
        return self.top_k or (TOP_K_WITH_TOP_P if self.top_p < 1 else None)

    def validate(self) -> None:
        if self.filter_groups and self.group_size == 1:
            raise UserError("rollout.filter_groups would drop every group at rollout.group_size=1")
