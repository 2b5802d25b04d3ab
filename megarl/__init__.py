"""Reinforcement learning for language models on Megatron-Core and SGLang.

The names here are the public interface. Each is imported on first use, so that a mistyped
argument is refused at once, and a reward file can import megarl without loading torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megarl.algorithms.estimators import load_estimator as load_estimator
    from megarl.algorithms.losses import load_loss as load_loss
    from megarl.config import Config as Config
    from megarl.config import load_config as load_config
    from megarl.errors import UserError as UserError
    from megarl.trainer.launch import launch as launch
    from megarl.trainer.rollouts import open_rollouts as open_rollouts
    from megarl.trainer.run import Run as Run
    from megarl.workers.actor import Actor as Actor
    from megarl.workers.policy import Policy as Policy

_HOMES = {
    "Actor": "workers.actor",
    "Config": "config",
    "Policy": "workers.policy",
    "Run": "trainer.run",
    "UserError": "errors",
    "launch": "trainer.launch",
    "load_config": "config",
    "load_estimator": "algorithms.estimators",
    "load_loss": "algorithms.losses",
    "open_rollouts": "trainer.rollouts",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'megarl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"megarl.{_HOMES[name]}"), name)
