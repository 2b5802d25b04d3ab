"""The whole configuration. Each section is declared in the `config.py` of the component that reads it."""

from dataclasses import dataclass, field
from typing import Any, cast

from megarl.agents.config import AgentConfig
from megarl.algorithms.config import AlgorithmConfig
from megarl.checkpoints.config import CheckpointConfig
from megarl.data.config import DataConfig
from megarl.distributed.config import ParallelConfig
from megarl.envs.config import EnvConfig
from megarl.masking import leads_to_secrets
from megarl.models.config import ModelConfig
from megarl.models.lora.config import LoraConfig
from megarl.rewards.config import RewardConfig
from megarl.rollout.config import RolloutConfig
from megarl.supervised.config import SftConfig
from megarl.teachers.config import TeacherConfig
from megarl.tracking.config import LogConfig
from megarl.trainer.config import EvalConfig, RunConfig
from megarl.workers.config import CriticConfig, TrainConfig


@dataclass
class Config:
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
