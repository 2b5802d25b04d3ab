"""Typed configuration: the schema, and loading it from YAML and `key=value` arguments."""

from megarl.config.loading import dump_config, load_config
from megarl.config.schema import (
    AlgorithmConfig,
    Config,
    CriticConfig,
    DataConfig,
    EnvConfig,
    EvalConfig,
    LogConfig,
    ModelConfig,
    ParallelConfig,
    RewardConfig,
    RolloutConfig,
    TrainConfig,
)

__all__ = [
    "AlgorithmConfig",
    "Config",
    "CriticConfig",
    "DataConfig",
    "EnvConfig",
    "EvalConfig",
    "LogConfig",
    "ModelConfig",
    "ParallelConfig",
    "RewardConfig",
    "RolloutConfig",
    "TrainConfig",
    "dump_config",
    "load_config",
]
