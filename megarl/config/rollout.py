"""The `rollout` section: the engine's keys, and those for collecting groups."""

from dataclasses import dataclass

from megarl.config.engine import EngineConfig
from megarl.config.keys import FRACTION, NOT_NEGATIVE, POSITIVE, Constraint, fixed_key, key
from megarl.errors import UserError

TOP_K_WITH_TOP_P = 1024
_TOP_K = Constraint(
    "from 2 to 4096 (1 leaves no gradient, and SGLang returns no larger kept set) or null",
    lambda value: 2 <= value <= 4096,
)
# The bytes of an unfinished character decode to U+FFFD, so it would match inside other characters.
_STOP = Constraint(
    "a list of strings that are not empty and have no U+FFFD",
    lambda strings: all(string and "\ufffd" not in string for string in strings),
)


@dataclass
class RolloutConfig(EngineConfig):
    prompts_per_step: int = key(8, "Groups trained on in a step, over all ranks.", POSITIVE)
    group_size: int = fixed_key(8, "Episodes sampled for each prompt.", POSITIVE)
    max_new_tokens: int = key(512, "Limit on the tokens sampled in one turn.", POSITIVE)
    temperature: float = fixed_key(1.0, "Sampling temperature; the trainer uses it too.", POSITIVE)
    top_p: float = fixed_key(
        1.0,
        "Sample among the likeliest tokens that hold this much probability; the trainer follows.",
        FRACTION,
    )
    top_k: int | None = fixed_key(
        None, "Sample among this many of the likeliest tokens; 1,024 if only `top_p` is set.", _TOP_K
    )
    stop: list[str] = fixed_key(
        [], "Strings that end a turn, in evaluation too. The reply's text ends with the string.", _STOP
    )
    filter_groups: bool = fixed_key(False, "Dynamic filtering: drop groups whose scores are all equal.")
    max_refill: int = key(
        16, "A step fails after trying this many times the prompts that it may have under way.", POSITIVE
    )
    max_staleness: int = fixed_key(
        0, "Let episodes outlive a step: a trained token is at most this many versions old.", NOT_NEGATIVE
    )
    ranks: int = key(0, "The last so many ranks only generate, and the others only train.", NOT_NEGATIVE)
    max_logprob_gap: float | None = key(
        None,
        "The limit of `rollout/logprob_gap`; by default 0.001 in float32, 0.1 in bfloat16 and 0.2 in FP8.",
        POSITIVE,
    )
    stop_on_gap: bool = key(
        True, "If the gap is above that, save the steps before and stop. Otherwise only warn."
    )
    store: str | None = key(None, "Folder for samples in transit: `/dev/shm` on one node, else `run.dir`.")
    save: bool = key(False, "Keep each step's trained samples under `rollouts/`.")
    replay: str | None = key(None, "Train from this folder of kept samples, with no engine.")

    @property
    def largest_support(self) -> int | None:
        """The top-k that training samples with. None if it samples from the whole distribution."""
        return self.top_k or (TOP_K_WITH_TOP_P if self.top_p < 1 else None)

    def validate(self) -> None:
        if self.filter_groups and self.group_size == 1:
            raise UserError("rollout.filter_groups would drop every group at rollout.group_size=1")
