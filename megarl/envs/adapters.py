"""Environments written for Gymnasium, skyrl-gym and reasoning-gym."""

import importlib
import re
from typing import Any

from megarl.envs.step import Step
from megarl.errors import UserError
from megarl.rewards.attempt import after_thinking


def _require(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this environment needs `pip install {package}`: {error}") from error


class GymnasiumEnv:
    """Observations are text, or the `ansi` rendering. An action is the reply, or its first integer."""

    def __init__(self, id: str, instructions: str = "", **options: Any) -> None:
        gymnasium = _require("gymnasium", "gymnasium")
        self._env = gymnasium.make(id, **options)
        self._instructions = instructions
        self._discrete = isinstance(self._env.action_space, gymnasium.spaces.Discrete)

    def reset(self, row: dict[str, Any], seed: int) -> list[dict[str, Any]]:
        observation, _ = self._env.reset(seed=int(row.get("seed", seed)))
        opening = "\n\n".join(filter(None, [self._instructions, self._as_text(observation)]))
        return [*row.get("messages", []), {"role": "user", "content": opening}]

    def step(self, reply: str) -> Step:
        action: Any = reply.strip()
        if self._discrete:
            space, number = self._env.action_space, re.search(r"-?[0-9]{1,9}", reply)
            if not number or (action := int(number[0])) not in space:
                return Step(f"Reply with a number from {space.start} to {space.start + space.n - 1}.")
        observation, reward, terminated, truncated, _ = self._env.step(action)
        return Step(self._as_text(observation), float(reward), terminated or truncated)

    def close(self) -> None:
        self._env.close()

    def _as_text(self, observation: Any) -> str:
        if isinstance(observation, str) or self._env.render_mode != "ansi":
            return str(observation)
        # Toy-text games mark the player's cell by its background colour alone.
        marked = re.sub(r"\x1b\[4\dm(.)", r"[\1]", self._env.render())
        return re.sub(r"\x1b\[[\d;]*m", "", marked).strip("\n")


class SkyRLEnv:
    """The row's `env_class` names the environment unless `id` does, and the row is its `extras`."""

    def __init__(self, id: str | None = None, max_turns: int | None = None, **config: Any) -> None:
        self._limit = {"max_turns": max_turns} if max_turns else {}
        self._gym, self._id = _require("skyrl_gym", "skyrl-gym"), id
        self._config = importlib.import_module("omegaconf").OmegaConf.create(config)
        self._env: Any = None

    def reset(self, row: dict[str, Any], seed: int) -> list[dict[str, Any]]:
        extras = {"reward_spec": {"ground_truth": row.get("answer")}, "extra_info": {}} | self._limit | row
        self._env = self._gym.make(self._id or row["env_class"], env_config=self._config, extras=extras)
        return list(self._env.init(row["messages"])[0])

    def step(self, reply: str) -> Step:
        result = self._env.step(reply)
        return Step(result["observations"], result["reward"], result["done"])

    def close(self) -> None:
        if self._env:
            self._env.close()


class ReasoningGymEnv:
    """One generated question, scored by its task. The answer is in `<answer>` tags, or is the whole reply."""

    def __init__(self, task: str | None = None, system_prompt: str = "default", **options: Any) -> None:
        """Without `task`, each row's `task` names it. `system_prompt` is a name of the library's, or text."""
        self._gym, self._task, self._options = _require("reasoning_gym", "reasoning-gym"), task, options
        self._utils = importlib.import_module("reasoning_gym.utils")
        self._system = self._utils.SYSTEM_PROMPTS.get(system_prompt, system_prompt)

    def reset(self, row: dict[str, Any], seed: int) -> list[dict[str, Any]]:
        if not (task := self._task or row.get("task")):
            raise UserError("env.cls=reasoning_gym needs env.args.task, or a `task` in each row")
        try:
            seed = int(row.get("seed", seed))
            self._questions = self._gym.create_dataset(task, size=1, seed=seed, **self._options)
        except (TypeError, ValueError, AssertionError) as error:
            raise UserError(
                f"reasoning-gym cannot make the task {task!r} with these env.args: {error}"
            ) from error
        self._entry = self._questions[0]
        system = [{"role": "system", "content": self._system}] if self._system else []
        return [*system, {"role": "user", "content": self._entry["question"]}]

    def step(self, reply: str) -> Step:
        spoken = after_thinking(reply)
        answer = self._utils.extract_answer(spoken) or spoken.strip()
        return Step(reward=self._questions.score_answer(answer, self._entry), done=True)
