"""The learning rate as a function of the step, so that a checkpoint needs nothing more for it."""

import math

from megarl.config.train import TrainConfig


def learning_rate(config: TrainConfig, step: int) -> float:
    """Steps count from 1. The decay would reach its floor one step after the last, so none is wasted."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    remaining = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    largest_fall = 1 - config.final_lr_ratio
    return config.lr * (1 - largest_fall * (1 - remaining[config.schedule]))
