from dataclasses import dataclass

from megarl.config.keys import POSITIVE, fixed_key, key


@dataclass
class SftConfig:
    """The `sft` section: supervised fine-tuning."""

    enabled: bool = fixed_key(False, "Train on the rows as conversations. The sft recipe sets this.")
    rows_per_step: int = key(32, "Conversations per step, over all ranks.", POSITIVE)
