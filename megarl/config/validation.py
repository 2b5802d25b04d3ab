"""The checks on a configuration that need neither the model nor the machine."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

from megarl.config.schema import Config, RewardConfig
from megarl.errors import UserError


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Each key's dotted name, declaration and value."""
    for spec in dataclasses.fields(section):
        value = getattr(section, spec.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{spec.name}.")
        else:
            yield prefix + spec.name, spec, value


def _validate_reward(reward: RewardConfig) -> None:
    if reward.weights and (
        len(reward.weights) != len(reward.fn) or not all(map(math.isfinite, reward.weights))
    ):
        raise UserError(f"reward.weights must be {len(reward.fn)} finite numbers, one for each of reward.fn")
    try:
        re.compile(reward.format_pattern)
    except re.error as error:
        raise UserError(f"reward.format_pattern is not a regular expression: {error}") from error


def validate(config: Config) -> None:
    for name, spec, value in walk(config):
        rule = spec.metadata.get("rule")
        if rule and value is not None and not rule.accepts(value):
            raise UserError(f"{name} must be {rule.wanted}, not {value!r}")
    if not config.model.path:
        raise UserError("model.path is required: a Hugging Face hub name or a folder")
    if not config.run.dir:
        raise UserError("run.dir must name a folder")
    if config.algorithm.kl_target and not (config.algorithm.kl_in == "reward" and config.algorithm.kl_coef):
        raise UserError("algorithm.kl_target needs algorithm.kl_in=reward and a starting algorithm.kl_coef")
    if config.critic.warmup_steps > config.train.steps:
        raise UserError("critic.warmup_steps is beyond train.steps, so the actor would never learn")
    if config.rollout.replay:
        if config.data.eval:
            raise UserError("rollout.replay runs no engine, so it cannot evaluate; set data.eval=null")
        return
    if not (config.data.train or config.env.cls):
        raise UserError("data.train is required: a prompt file, a glob or a list of them")
    if not (config.reward.fn or config.env.cls):
        raise UserError(
            "reward.fn is required, or env.cls: a built-in name, file.py:name or package.module:name"
        )
    _validate_reward(config.reward)
    if config.rollout.filter_groups and config.rollout.group_size == 1:
        raise UserError("rollout.filter_groups would drop every group at rollout.group_size=1")
    per_update, per_step = config.train.prompts_per_update, config.rollout.prompts_per_step
    if per_update and per_step % per_update:
        raise UserError(
            f"train.prompts_per_update={per_update} must divide rollout.prompts_per_step={per_step}"
        )
