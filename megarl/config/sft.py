"""The `sft` section."""

from dataclasses import dataclass

from megarl.config.keys import POSITIVE, fixed_key, key


@dataclass
class SftConfig:
    enabled: bool = fixed_key(False, "The rows are conversations to learn from. The sft recipe sets this.")
    rows_per_step: int = key(32, "Conversations in a step, over all ranks.", POSITIVE)
