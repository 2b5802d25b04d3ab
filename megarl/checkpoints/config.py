"""The `checkpoint` section."""

from dataclasses import dataclass

from megarl.keys import NOT_NEGATIVE, POSITIVE, key


@dataclass
class CheckpointConfig:
    every: int = key(
        25, "Steps between checkpoints; the last step and a stop save too. 0 saves none.", NOT_NEGATIVE
    )
    keep: int = key(2, "The number of newest checkpoints to keep.", POSITIVE)
