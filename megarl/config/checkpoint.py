from dataclasses import dataclass

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, key, one_of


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
