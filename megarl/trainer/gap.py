"""Watches the difference between the trainer's logprobs and the engine's."""

import logging

from megarl.config import RolloutConfig
from megarl.errors import RunError

logger = logging.getLogger(__name__)

DEFAULT_LIMITS = {"float32": 1e-3, "bfloat16": 0.1}


def check_gap(gap: float, step: int, config: RolloutConfig, warn: bool) -> None:
    assert config.max_logprob_gap
    if gap <= config.max_logprob_gap:
        return
    problem = (
        f"at step {step} the engine's logprobs differ from the trainer's by {gap:.3g}, over "
        f"rollout.max_logprob_gap={config.max_logprob_gap:g}. They do not compute the same model, "
        "so the gradient is biased"
    )
    if config.stop_on_gap:
        raise RunError(problem)
    if warn:
        logger.warning(problem)
