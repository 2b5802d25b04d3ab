"""The generation service's inputs: the training and evaluation splits."""

from collections.abc import Callable
from dataclasses import dataclass

from megarl.data.order import PromptOrder
from megarl.engines.protocol import Generator
from megarl.rollout.runner import EpisodeSettings, Runner, Scorer


@dataclass(frozen=True)
class DataSplit:
    """The prompts of training or of evaluation, and how their episodes are played and scored."""

    prompts: PromptOrder
    groups: int  # in one rollout
    settings: EpisodeSettings
    make_runner: Callable[[Generator, EpisodeSettings], Runner]
    scorer: Scorer


@dataclass(frozen=True)
class DataSplits:
    """A run's training split, and its evaluation split if it has one."""

    train: DataSplit
    eval: DataSplit | None = None
