"""Reinforcement learning for language models on Megatron-Core and SGLang.

The names here are the public interface. Each is imported on first use, so that a mistyped
argument is refused at once, and a reward file can import megarl without loading torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megarl.compat.openmp import request_passive_waiting

if TYPE_CHECKING:
    from megarl.agents.endpoint import Endpoint as Endpoint
    from megarl.algorithms.algorithm import Algorithm as Algorithm
    from megarl.config import Config as Config
    from megarl.envs.step import Step as Step
    from megarl.errors import UserError as UserError
    from megarl.objective import Maximum as Maximum
    from megarl.objective import Minimum as Minimum
    from megarl.objective import Objective as Objective
    from megarl.outcomes import Unscorable as Unscorable
    from megarl.trainer.from_python import load_config as load_config
    from megarl.trainer.from_python import train as train
    from megarl.trainer.launch import launch as launch
    from megarl.trainer.rollouts import open_rollouts as open_rollouts
    from megarl.trainer.run import Run as Run
    from megarl.trainer.supervision import open_conversations as open_conversations
    from megarl.trainer.supervision import open_pairs as open_pairs
    from megarl.workers.actor import Actor as Actor
    from megarl.workers.critic import Critic as Critic
    from megarl.workers.policy import Policy as Policy
    from megarl.workers.reward_model import RewardModel as RewardModel

_MODULE_OF = {
    "Actor": "workers.actor",
    "Algorithm": "algorithms.algorithm",
    "Config": "config",
    "Critic": "workers.critic",
    "Endpoint": "agents.endpoint",
    "Maximum": "objective",
    "Minimum": "objective",
    "Objective": "objective",
    "Policy": "workers.policy",
    "RewardModel": "workers.reward_model",
    "Run": "trainer.run",
    "Step": "envs.step",
    "Unscorable": "outcomes",
    "UserError": "errors",
    "launch": "trainer.launch",
    "load_config": "trainer.from_python",
    "open_conversations": "trainer.supervision",
    "open_pairs": "trainer.supervision",
    "open_rollouts": "trainer.rollouts",
    "train": "trainer.from_python",
}
__all__ = list(_MODULE_OF)

request_passive_waiting()  # here, because OpenMP reads its settings when torch is imported


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'megarl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"megarl.{_MODULE_OF[name]}"), name)
