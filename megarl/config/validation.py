"""The checks on a configuration that need neither the model nor the machine."""

import difflib
from collections.abc import Sequence

from megarl.config.env import EnvConfig
from megarl.config.keys import walk
from megarl.config.rollout import RolloutConfig
from megarl.config.schema import Config
from megarl.config.train import SftConfig
from megarl.errors import UserError
from megarl.masking import MASK, is_prose


def validate_each_key(config: Config) -> None:
    for name, spec, value in walk(config):
        constraint = spec.metadata["constraint"]
        if constraint and value is not None and not constraint.accepts(value):
            raise UserError(f"{name} must be {constraint.wanted}, not {value!r}")
        if isinstance(value, dict | list | str) and MASK in str(value) and not is_prose(name, value):
            raise UserError(f"{name} holds a secret that was masked; give it again, best as ${{oc.env:NAME}}")


def validate(config: Config) -> None:
    validate_each_key(config)
    if not config.model.path:
        raise UserError("model.path is required: a Hugging Face hub name or a folder")
    if not config.run.dir:
        raise UserError("run.dir must name a folder")
    _validate_allowed_changes(config)
    config.algorithm.validate()
    config.lora.validate()
    if config.lora.is_on and config.model.layers == "te":
        raise UserError("LoRA needs model.layers=local, as Transformer Engine hides a linear layer's input")
    if config.lora.is_on and not config.train.freeze_vision:
        raise UserError("LoRA trains only its adapter, so it needs train.freeze_vision=true")
    _validate_evaluation(config)
    if config.critic.warmup_steps > config.train.steps > 0:
        raise UserError("critic.warmup_steps is beyond train.steps, so the actor would never learn")
    _validate_teacher(config)
    if config.is_supervised:
        _validate_supervision(config)
    elif not config.rollout.replay:
        _validate_generation(config)
    elif config.evaluates:
        raise UserError(
            "rollout.replay runs no engine, so it cannot evaluate; set data.eval=null, and no suites"
        )


def nearest_key(name: str, known: Sequence[str]) -> str:
    """Returns the known key that a mistyped or misplaced name most likely means."""
    same_ending = [key for key in known if key.rpartition(".")[2] == name.rpartition(".")[2]]
    return difflib.get_close_matches(name.lstrip("-+"), same_ending or known, n=1, cutoff=0)[0]


def _validate_allowed_changes(config: Config) -> None:
    known = [name for name, _, _ in walk(config)]
    fixed = [name for name, spec, _ in walk(config) if spec.metadata["fixed"]]
    # Resume compares these by their contents, and not by the key's value.
    fixed += ["data.train", "data.chat_template", "model.path", "lora.path", "teacher.path", "reward.model"]
    for name in config.run.allow_changes:
        if name not in known:
            hint = f"did you mean [{nearest_key(name, fixed)}]?"
            raise UserError(f"run.allow_changes takes a list of whole keys, and {name} is not a key; {hint}")


def _validate_evaluation(config: Config) -> None:
    config.eval.validate()
    best = config.checkpoint.best or ""
    if config.train.steps == 0 and not config.evaluates:
        raise UserError("train.steps=0 only evaluates, so it needs data.eval or eval.suites")
    if config.train.steps == 0 and config.run.init_from:
        raise UserError("run.init_from goes on training; to evaluate a checkpoint, name it in model.path")
    if best.startswith("eval/") and not (config.data.eval or config.suite_of(best)):
        raise UserError(f"checkpoint.best={best} needs data.eval, or a suite's name after eval/")
    if best.startswith("eval/pass@") and best not in [f"eval/pass@{k}" for k in config.eval.ks]:
        raise UserError(f"checkpoint.best={best} is not computed; add its k to eval.pass_at")


def _validate_supervision(config: Config) -> None:
    if not (config.data.train or config.train.steps == 0):
        raise UserError("data.train is required: a file of conversations, a glob or a list of them")
    if config.sft.enabled and config.preference.trains:
        raise UserError("set sft.enabled or preference.trains, not both")
    config.data.validate()
    rl_only = {
        "reward.model": config.reward.model,
        "reward.fn": config.reward.fn or config.reward.group_fn or config.eval.reward_fn,
        "env.cls or agent": config.is_interactive,
        "teacher": config.teacher.is_on,
        "data.max_prompt_tokens; rollout.max_context limits a row": config.data.max_prompt_tokens,
        "data.sampler": config.data.sampler,
        "algorithm.kl_coef": config.algorithm.kl_coef,
        "train.replay_routing": config.train.replay_routing,
        "rollout.replay or rollout.save": config.rollout.replay or config.rollout.save,
        "rollout.ranks or rollout.max_staleness": config.rollout.ranks or config.rollout.max_staleness,
    }
    if unused := [name for name, value in rl_only.items() if value]:
        raise UserError(f"supervised training samples nothing, so it has no use for {unused[0]}")
    if config.rollout.prompts_per_step != RolloutConfig.prompts_per_step:
        size = "preference.pairs_per_step" if config.preference.trains else "sft.rows_per_step"
        raise UserError(f"the size of a supervised step is {size}, not rollout.prompts_per_step")
    if config.preference.trains and config.sft.rows_per_step != SftConfig.rows_per_step:
        raise UserError("the size of a step on pairs is preference.pairs_per_step, not sft.rows_per_step")
    if config.checkpoint.best == "eval/loss" and config.checkpoint.best_mode != "min":
        raise UserError("checkpoint.best=eval/loss needs checkpoint.best_mode=min")


def _validate_teacher(config: Config) -> None:
    config.teacher.validate()
    if config.teacher.url and (config.rollout.temperature != 1 or config.rollout.largest_support):
        raise UserError(
            "a remote teacher scores only at rollout.temperature=1, without rollout.top_p or rollout.top_k; "
            "teacher.path has no such limits"
        )
    if config.algorithm.estimator == "none" and not config.teacher.is_on:
        raise UserError(
            "algorithm.estimator=none leaves nothing to learn from without teacher.path or teacher.url"
        )


def _validate_agent(config: Config) -> None:
    config.agent.validate()
    if config.agent.key and config.env.cls:
        raise UserError(f"set env.cls or {config.agent.key}, not both: each plays whole episodes")
    if config.agent.key and config.env.max_turns != EnvConfig.max_turns:
        raise UserError("env.max_turns does not limit an agent; set agent.max_calls")
    if config.agent.key and config.env.timeout != EnvConfig.timeout:
        raise UserError("env.timeout does not limit an agent; set agent.timeout")


def _validate_generation(config: Config) -> None:
    _validate_agent(config)
    if not (config.data.train or config.is_interactive or config.train.steps == 0):
        raise UserError("data.train is required: a prompt file, a glob or a list of them")
    only_eval_reward = config.train.steps == 0 and (config.eval.reward_fn or not config.data.eval)
    has_reward = config.reward.fn or config.reward.group_fn or config.reward.model or only_eval_reward
    has_scores = has_reward or config.is_interactive
    if config.env.on_limit == "grade" and not has_reward:
        raise UserError("env.on_limit=grade needs reward.fn to grade the last reply")
    if config.teacher.is_on and config.data.eval and not (has_scores or config.eval.reward_fn):
        raise UserError("data.eval needs eval.reward_fn to score its episodes")
    if config.rollout.filter_groups and not has_scores:
        raise UserError("rollout.filter_groups compares scores, so it needs reward.fn")
    only_distills = config.teacher.is_on and config.algorithm.estimator == "none"
    if not (has_scores or only_distills):
        forms = "a built-in name, file.py:name or package.module:name"
        raise UserError(f"reward.fn is required, or reward.model, env.cls or agent.fn: {forms}")
    config.data.validate()
    config.reward.validate()
    config.rollout.validate()
    per_update, per_step = config.train.prompts_per_update, config.rollout.prompts_per_step
    if per_update and per_step % per_update:
        raise UserError(
            f"train.prompts_per_update={per_update} must divide rollout.prompts_per_step={per_step}"
        )
