from dataclasses import dataclass
from typing import Any, cast

from megarl.config.keys import FRACTION, NOT_NEGATIVE, POSITIVE, fixed_key, key, one_of
from megarl.errors import UserError


@dataclass
class RunConfig:
    """The `run` section: the output folder, the seed and the time limits."""

    dir: str = key("runs/default", "Output folder. Rerunning the command resumes from its newest checkpoint.")
    seed: int = fixed_key(0, "Seed for the data order and every sampling request.", NOT_NEGATIVE)
    init_from: str | None = fixed_key(
        None,
        "Branch from a checkpoint, or a run's newest, with its weights, optimizer, data position and step.",
    )
    max_hours: float | None = key(None, "Save and stop before this job has run this many hours.", POSITIVE)
    max_step_hours: float = key(6.0, "Abort a multi-rank job if one step takes this many hours.", POSITIVE)
    heartbeat_timeout: float = key(
        600.0, "Abort the job if a rank sends no heartbeat for this many seconds.", POSITIVE
    )
    allow_changes: list[str] = key([], "Keys that may differ from the checkpoint's on resume.")

    started = cast(float | None, None)  # not a key: when `max_hours` began, if not with the process


@dataclass
class EvalConfig:
    """The `eval` section: how `data.eval` is sampled and scored."""

    every: int = key(
        0, "Steps between evaluations. With 0, only the start and the end are evaluated.", NOT_NEGATIVE
    )
    group_size: int = key(1, "Episodes sampled for each prompt.", POSITIVE)
    temperature: float = key(0.0, "Sampling temperature; 0 is greedy.", NOT_NEGATIVE)
    top_p: float = key(1.0, "Top-p (nucleus) sampling.", FRACTION)
    top_k: int | None = key(None, "Top-k sampling. Off by default.", POSITIVE)
    max_new_tokens: int | None = key(
        None, "Maximum tokens sampled in one turn. The default is `rollout.max_new_tokens`.", POSITIVE
    )
    max_prompts: int | None = key(None, "Evaluate on a fixed, seeded subset of this size.", POSITIVE)
    reward_fn: list[str] = key([], "Reward functions for evaluation. The default is the training reward.")
    pass_fn: str | None = key(
        None,
        "For pass@k, an episode passes if this reward function scores 1 or more. The default is the first "
        "one other than `format` and `overlong`.",
    )
    pass_at: list[int] = key(
        [], "Values of k for pass@k. The default is `group_size`, unless the reward is continuous."
    )
    suites: dict[str, Any] = key(
        {},
        "Further benchmarks, each with its `data` and any key of `eval`, as in `eval.suites.aime.data`.",
    )

    @property
    def ks(self) -> list[int]:
        return self.pass_at or [self.group_size]

    def validate(self) -> None:
        if wrong := [k for k in self.pass_at if not 1 <= k <= self.group_size]:
            wanted = f"from 1 to eval.group_size={self.group_size}"
            raise UserError(f"eval.pass_at: k must be {wanted}, not {wrong[0]}")


@dataclass
class CheckpointConfig:
    """The `checkpoint` section: when to save, and what to keep."""

    every: int = key(
        25, "Steps between checkpoints. A run also saves when it ends or stops. 0 saves none.", NOT_NEGATIVE
    )
    keep: int = key(2, "Number of recent checkpoints to keep.", POSITIVE)
    best: str | None = key(
        None, "Keep the model with the best value of this metric, such as `eval/mean`, in `best/`."
    )
    best_mode: str = key("max", "Whether `best` is maximised or minimised.", one_of("max", "min"))


@dataclass
class LogConfig:
    """The `log` section: trajectory loggers, trackers of metrics, the console and profiling."""

    trajectories: list[str] = key(
        ["csv"], "Trajectory loggers: one or more of `csv`, `jsonl`, `tensorboard`, `wandb`, `file.py:name`."
    )
    wandb_project: str | None = key(None, "Also send the metrics to this Weights & Biases project.")
    mlflow_experiment: str | None = key(
        None, "Also send the metrics to this experiment, on the MLflow server in `MLFLOW_TRACKING_URI`."
    )
    trackers: list[str] = key([], "Your own trackers of metrics, each as `file.py:name`.")
    console: list[str] = key([], "Further metrics to print for each step: names, or globs such as `env/*`.")
    max_trajectories: int | None = key(
        None, "Maximum number of episodes logged per step. By default all are logged.", NOT_NEGATIVE
    )
    profile_steps: list[int] = key([], "Write a torch profiler trace of these steps under `profile/`.")
