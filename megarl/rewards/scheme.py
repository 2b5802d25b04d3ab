"""Which functions score an episode, under what names and weights, and which of them decides a pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from megarl.config.reward import MODEL_NAME, RewardConfig, function_name
from megarl.rewards.functions import SHAPING, Function


@dataclass(frozen=True)
class WeightedFunction:
    """One term of the reward."""

    name: str  # in metrics
    function: Function
    key: str  # the configuration key that names it
    weight: float | None  # None if it only decides a pass

    @property
    def is_model(self) -> bool:
        return self.key == "reward.model"


@dataclass(frozen=True)
class Scheme:
    """The weighted reward functions of training, or of evaluation."""

    parts: Sequence[WeightedFunction] = ()
    deciding: Sequence[str] = ()  # the first with a score decides a pass; if empty, the return does
    on_failure: float | None = None  # the score when grading fails; None drops the episode

    @classmethod
    def for_training(cls, config: RewardConfig) -> "Scheme":
        scheme = cls(on_failure=None if config.on_failure == "drop" else float(config.on_failure))
        for spec, weight in zip(config.fn, config.weights or [1.0] * len(config.fn), strict=True):
            scheme = scheme._with_function(Function(spec), "reward.fn", weight)
        for spec in config.group_fn:
            scheme = scheme._with_function(Function(spec, is_group_fn=True), "reward.group_fn", 1.0)
        if config.model:
            scheme = scheme._with_function(Function(MODEL_NAME), "reward.model", config.model_weight)
        return scheme

    @property
    def without_model(self) -> "Scheme":
        return replace(self, parts=[part for part in self.parts if not part.is_model])

    @classmethod
    def for_evaluation(cls, config: RewardConfig, eval_fns: Sequence[str], pass_fn: str | None) -> "Scheme":
        """`eval_fns`, if any, replace the training rewards. An episode whose grading fails gets no score."""
        scheme = cls() if eval_fns else cls(cls.for_training(config).parts)
        for spec in eval_fns:
            scheme = scheme._with_function(Function(spec), "eval.reward_fn", 1.0)
        if not pass_fn:
            deciding = [part.name for part in scheme.without_model.parts if part.function.spec not in SHAPING]
            return replace(scheme, deciding=deciding)
        if named := [part.name for part in scheme.parts if pass_fn in (part.function.spec, part.name)]:
            return replace(scheme, deciding=named[:1])
        scheme = scheme._with_function(Function(pass_fn), "eval.pass_fn", None)
        return replace(scheme, deciding=[scheme.parts[-1].name])

    def _with_function(self, function: Function, key: str, weight: float | None) -> "Scheme":
        name = function_name(function.spec, [part.name for part in self.parts])
        return replace(self, parts=[*self.parts, WeightedFunction(name, function, key, weight)])
