"""The `run` and `eval` sections."""

from dataclasses import dataclass

from megarl.config.keys import FRACTION, NOT_NEGATIVE, POSITIVE, fixed_key, key
from megarl.errors import UserError


@dataclass
class RunConfig:
    dir: str = key("runs/default", "Output folder. The same command resumes from its newest checkpoint.")
    seed: int = fixed_key(0, "Seeds the data order and every request.", NOT_NEGATIVE)
    max_hours: float | None = key(None, "Save and stop before this launch has run so long.", POSITIVE)
    max_step_hours: float = key(6.0, "End a job of several ranks when one step takes this long.", POSITIVE)
    heartbeat_timeout: float = key(
        600.0, "End the job when a rank is silent for this many seconds.", POSITIVE
    )
    allow_changes: list[str] = key([], "Keys that may differ from the checkpoint's on resume.")


@dataclass
class EvalConfig:
    every: int = key(0, "Also evaluate every so many steps, beside the start and the end.", NOT_NEGATIVE)
    group_size: int = key(1, "Episodes sampled for each prompt.", POSITIVE)
    temperature: float = key(0.0, "Sampling temperature; 0 is greedy.", NOT_NEGATIVE)
    top_p: float = key(1.0, "Sample among the likeliest tokens that hold this much probability.", FRACTION)
    top_k: int | None = key(None, "Sample among this many of the likeliest tokens.", POSITIVE)
    max_new_tokens: int | None = key(
        None, "Limit on the tokens sampled in one turn; `rollout.max_new_tokens` by default.", POSITIVE
    )
    max_prompts: int | None = key(None, "Evaluate on a fixed, seeded subset of this size.", POSITIVE)
    reward_fn: list[str] = key(
        [], "Functions that score evaluation episodes; the training reward by default."
    )
    pass_fn: str | None = key(
        None, "An episode passes if this scores 1 or more; by default the first but `format` and `overlong`."
    )
    pass_at: list[int] = key([], "Each k of pass@k; `group_size` by default.")

    @property
    def ks(self) -> list[int]:
        return self.pass_at or [self.group_size]

    def validate(self) -> None:
        if wrong := [k for k in self.pass_at if not 1 <= k <= self.group_size]:
            raise UserError(
                f"eval.pass_at: k must be from 1 to eval.group_size={self.group_size}, not {wrong[0]}"
            )
