"""The `log` section."""

from dataclasses import dataclass

from megarl.config.keys import NOT_NEGATIVE, key


@dataclass
class LogConfig:
    trajectories: list[str] = key(
        ["csv"],
        "Where episodes are logged: `csv`, `jsonl`, `tensorboard`, `wandb`, `file.py:name`, or a list.",
    )
    wandb_project: str | None = key(None, "Also send the metrics to this Weights & Biases project.")
    max_trajectories: int | None = key(
        None, "The most episodes logged in a step; all by default.", NOT_NEGATIVE
    )
    profile_steps: list[int] = key([], "Write a torch profiler trace of these steps under `profile/`.")
