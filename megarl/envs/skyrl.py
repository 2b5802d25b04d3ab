"""`env.cls=skyrl`. Three of skyrl-gym's environments run the model's code, which is sandboxed here."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from megarl.chat.reasoning import THINK, after_thinking, ends_inside_reasoning
from megarl.chat.replies import is_in_channels
from megarl.envs.step import Step
from megarl.errors import UserError
from megarl.plugins import import_extra
from megarl.processes.confinement import ResourceLimits
from megarl.processes.sandbox import ConfinedObject
from megarl.rewards.code.reward import CodeReward
from megarl.rollout.attempt import Attempt

_SQL_SECONDS = 120  # more than skyrl-gym's timeouts for the model's query and the reference query together

_code = cache(CodeReward)


class SkyRLEnv:
    """A skyrl-gym environment, named by `id` or else by the row's `env_class`. The row is its `extras`."""

    def __init__(self, id: str | None = None, max_turns: int | None = None, **config: Any) -> None:
        self._limit = {"max_turns": max_turns} if max_turns else {}
        self._gym, self._id, self._config = import_extra("skyrl_gym", "skyrl-gym"), id, config
        self._close: Callable[[], None] = lambda: None

    def reset(self, row: dict[str, Any], seed: int) -> list[dict[str, Any]]:
        extras = {"reward_spec": {"ground_truth": row.get("answer")}, "extra_info": {}} | self._limit | row
        name = self._id or row["env_class"]
        episode = _GymEpisode(name, self._config, extras)
        self._step: Callable[[str], dict[str, Any]] = episode.step
        self._close = episode.env.close
        opening = list(episode.env.init(row["messages"])[0])
        modules = [cls.__module__ for cls in type(episode.env).__mro__]
        families = {module.split(".")[2] for module in modules if module.startswith("skyrl_gym.envs.")}
        if "rlm" in families:
            problem = f"the skyrl environment {name} would run the model's code with your files and keys"
            raise UserError(problem)
        if "lcb" in families:
            self._step = partial(_grade_program, episode.env.tests)
        for group in episode.env.tool_groups:
            if group.name == "PythonCodeExecutorToolGroup":
                group._tool_registry["python"] = partial(_run_python, group.timeout)
        if "sql" in families:
            imports = (__name__, type(episode.env).__module__, "omegaconf")
            limits = ResourceLimits(memory_bytes=4 << 30, readable=(episode.env.db_path,))
            confined = ConfinedObject(imports, limits, _GymEpisode, name, self._config, extras)
            self._step, self._close = partial(confined.call, "step", seconds=_SQL_SECONDS), confined.close
        return opening

    def step(self, reply: str) -> Step:
        reply = after_thinking(reply) if is_in_channels(reply) else reply  # it knows only `<think>`
        is_cut_off = ends_inside_reasoning(reply)  # skyrl-gym would parse the reasoning as an answer
        result = self._step(reply.rpartition(THINK.open)[0] + THINK.open if is_cut_off else reply)
        return Step(result["observations"], result["reward"], result["done"])

    def close(self) -> None:
        self._close()


class _GymEpisode:
    def __init__(self, name: str, config: dict[str, Any], extras: dict[str, Any]) -> None:
        settings = importlib.import_module("omegaconf").OmegaConf.create(config)
        self.env = importlib.import_module("skyrl_gym").make(name, env_config=settings, extras=extras)

    def step(self, reply: str) -> dict[str, Any]:
        result = self.env.step(reply)
        return {name: result[name] for name in ("observations", "reward", "done")}


def _grade_program(tests: list[Any], reply: str) -> dict[str, Any]:
    score = _code(seconds=6)(Attempt({"tests": tests}, [], reply))["score"]
    return {"observations": [], "reward": score, "done": True}


def _run_python(seconds: float, source: str) -> str:
    printed, problem = _code(seconds=seconds).output_of(source)
    return f"Error executing Python code: {problem}" if problem else printed.strip()
