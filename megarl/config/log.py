from dataclasses import dataclass

from megarl.config.keys import NOT_NEGATIVE, key


@dataclass
class LogConfig:
    """The `log` section: trajectory loggers, Weights & Biases and profiling."""

    trajectories: list[str] = key(
        ["csv"],
        "Trajectory loggers: one or more of `csv`, `jsonl`, `tensorboard`, `wandb`, `file.py:name`.",
    )
    wandb_project: str | None = key(None, "Also send the metrics to this Weights & Biases project.")
    max_trajectories: int | None = key(
        None, "Maximum number of episodes logged per step. By default all are logged.", NOT_NEGATIVE
    )
    profile_steps: list[int] = key([], "Write a torch profiler trace of these steps under `profile/`.")
