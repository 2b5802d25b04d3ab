"""The whole configuration. Each section is declared in the module of its name."""

from dataclasses import dataclass, field
from typing import Any, cast

from megarl.config.agent import AgentConfig
from megarl.config.algorithm import AlgorithmConfig
from megarl.config.checkpoint import CheckpointConfig
from megarl.config.data import DataConfig
from megarl.config.env import EnvConfig
from megarl.config.log import LogConfig
from megarl.config.lora import LoraConfig
from megarl.config.model import ModelConfig
from megarl.config.parallel import ParallelConfig
from megarl.config.reward import RewardConfig
from megarl.config.rollout import RolloutConfig
from megarl.config.run import EvalConfig, RunConfig
from megarl.config.sft import SftConfig
from megarl.config.teacher import TeacherConfig
from megarl.config.train import CriticConfig, TrainConfig
from megarl.masking import leads_to_secrets


@dataclass
class Config:
    """All configuration keys, with a dataclass for each section, as in `config.train.lr`."""

    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    sft: SftConfig = field(default_factory=SftConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)

    as_written = cast(Any, None)  # not a key: what `load_config` read, with no interpolation resolved
    given = frozenset[str]()  # not a key: those that the arguments have set

    def written(self, name: str) -> Any:
        """A key's value as the arguments gave it. None if they did not."""
        section, _, key = name.partition(".")
        return self.as_written[section][key] if name in self.given else None

    @property
    def has_variables(self) -> bool:
        """Whether it reads the environment or a secret. No interpolation is then written out resolved."""
        return leads_to_secrets(self.as_written)

    @property
    def generates(self) -> bool:
        """Whether the run has an engine."""
        return not (self.rollout.replay or self.sft.enabled)

    @property
    def is_interactive(self) -> bool:
        """Whether an environment or an agent plays the episodes. It then needs no prompts and no reward."""
        return bool(self.env.cls or self.agent.key)

    @property
    def prompt_limit(self) -> int:
        """The most tokens in a prompt. It needs `rollout.max_context` to be resolved."""
        assert self.rollout.max_context
        return self.data.max_prompt_tokens or self.rollout.max_context - self.rollout.max_new_tokens
