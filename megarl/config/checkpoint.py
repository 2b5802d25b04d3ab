"""The `checkpoint` section."""

from dataclasses import dataclass

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, key, one_of


@dataclass
class CheckpointConfig:
    every: int = key(
        25, "Steps between checkpoints; the last step and a stop save too. 0 saves none.", NOT_NEGATIVE
    )
    keep: int = key(2, "The number of newest checkpoints to keep.", POSITIVE)
    best: str | None = key(
        None, "A metric, such as `eval/mean`. The model at its best value is kept in `best/`."
    )
    best_mode: str = key("max", "Whether its highest value is the best, or its lowest.", one_of("max", "min"))
