"""The whole configuration, assembled from the sections that the other modules here declare."""

from dataclasses import dataclass, field
from typing import Any, cast

from megarl.config.agent import AgentConfig
from megarl.config.algorithm import AlgorithmConfig, TeacherConfig
from megarl.config.data import DataConfig
from megarl.config.env import EnvConfig
from megarl.config.model import LoraConfig, ModelConfig, ParallelConfig
from megarl.config.reward import RewardConfig
from megarl.config.rollout import RolloutConfig
from megarl.config.run import CheckpointConfig, EvalConfig, LogConfig, RunConfig
from megarl.config.train import CriticConfig, PreferenceConfig, SftConfig, TrainConfig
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
    preference: PreferenceConfig = field(default_factory=PreferenceConfig)

    # These two are not keys. `load_config` sets them.
    as_written = cast(Any, None)  # all values by section, before interpolations are resolved
    given = frozenset[str]()  # the keys that the arguments set

    def written(self, name: str) -> Any:
        """Returns a key's value before interpolation, or None if the arguments did not set it."""
        section, _, key = name.partition(".")
        return self.as_written[section][key] if name in self.given else None

    @property
    def has_variables(self) -> bool:
        """Whether any value reads the environment or a secret. If so, dumps resolve no interpolation."""
        return leads_to_secrets(self.as_written)

    @property
    def evaluates(self) -> bool:
        return bool(self.data.eval or self.eval.suites)

    def suite_of(self, metric: str) -> str | None:
        """The name of the suite to which an evaluation's metric belongs, if any."""
        return next((name for name in self.eval.suites if metric.startswith(f"eval/{name}/")), None)

    @property
    def generates(self) -> bool:
        """Whether the run has an engine."""
        return not (self.rollout.replay or self.is_supervised)

    @property
    def is_supervised(self) -> bool:
        """Whether the rows hold the replies to train on, as conversations or as pairs."""
        return self.sft.enabled or bool(self.preference.trains)

    @property
    def rows_per_step(self) -> int:
        """The conversations, pairs or prompts that a step trains on."""
        if self.preference.trains:
            return self.preference.pairs_per_step
        return self.sft.rows_per_step if self.sft.enabled else self.rollout.prompts_per_step

    @property
    def is_interactive(self) -> bool:
        """Whether an environment or an agent plays the episodes, which makes data and rewards optional."""
        return bool(self.env.cls or self.agent.key)

    @property
    def prompt_limit(self) -> int:
        """The maximum prompt length in tokens. `rollout.max_context` must already be resolved."""
        assert self.rollout.max_context
        return self.data.max_prompt_tokens or self.rollout.max_context - self.rollout.max_new_tokens
