"""`env.cls=reasoning_gym`. Several of its tasks evaluate the answer as Python, so scoring is sandboxed."""

import builtins
import dis
import importlib
import sys
from collections.abc import Collection
from contextlib import closing
from types import CodeType
from typing import Any

from megarl.chat.reasoning import after_thinking
from megarl.envs.step import Step
from megarl.errors import UserError
from megarl.plugins import import_extra
from megarl.processes.confinement import ResourceLimits
from megarl.processes.sandbox import ConfinedObject, retry_if_killed

_SECONDS = 30
_EVALUATORS = ("reasoning_gym.", "sympy.parsing.")
_HARMLESS_BUILT_INS = {"abs", "min", "max", "pow", "round", "sum", "True", "False", "None"}


class ReasoningGymEnv:
    """One generated question, scored by its task. The answer is in `<answer>` tags, or is the whole reply."""

    def __init__(self, task: str | None = None, system_prompt: str = "default", **options: Any) -> None:
        """`task` defaults to each row's `task`. `system_prompt` is text, or names one of the library's."""
        self._gym, self._task, self._options = import_extra("reasoning_gym", "reasoning-gym"), task, options
        self._utils = importlib.import_module("reasoning_gym.utils")
        self._system = self._utils.SYSTEM_PROMPTS.get(system_prompt, system_prompt)

    def reset(self, row: dict[str, Any], seed: int) -> list[dict[str, Any]]:
        if not (task := self._task or row.get("task")):
            raise UserError("env.cls=reasoning_gym needs env.args.task, or a `task` in each row")
        try:
            self._settings = {"name": task, "size": 1, "seed": int(row.get("seed", seed)), **self._options}
            questions = self._gym.create_dataset(**self._settings)
        except (TypeError, ValueError, AssertionError) as error:
            problem = f"reasoning-gym cannot make the task {task!r} with these env.args: {error}"
            raise UserError(problem) from error
        self._entry = questions[0]
        self._modules = dict.fromkeys([__name__, "reasoning_gym", type(questions).__module__])
        if type(questions).__module__.startswith("reasoning_gym."):
            self._modules.popitem()  # so that all built-in tasks share one sandbox
        system = [{"role": "system", "content": self._system}] if self._system else []
        return [*system, {"role": "user", "content": self._entry["question"]}]

    def step(self, reply: str) -> Step:
        visible = after_thinking(reply)
        answer = self._utils.extract_answer(visible) or visible.strip()
        return Step(reward=retry_if_killed(self._score, answer), done=True)

    def _score(self, answer: str) -> float:
        """Scores in a new process, so that no answer can change how the next is scored."""
        question = ConfinedObject([*self._modules], ResourceLimits(), _Question, self._settings, self._entry)
        with closing(question):
            return float(question.call("score", answer, seconds=_SECONDS))


class _Question:
    def __init__(self, settings: dict[str, Any], entry: dict[str, Any]) -> None:
        self._questions, self._entry = sys.modules["reasoning_gym"].create_dataset(**settings), entry

    def score(self, answer: str) -> float:
        sys.addaudithook(_allow_only_arithmetic)
        return float(self._questions.score_answer(answer, self._entry))


def _allow_only_arithmetic(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. Without it, an evaluated answer could read the right answer or set its own score."""
    if event == "exec" and sys._getframe(1).f_globals.get("__name__", "").startswith(_EVALUATORS):
        _check_arithmetic(arguments[0], sys._getframe(1).f_locals)


def _check_arithmetic(code: CodeType, callers_names: Collection[str]) -> None:
    uses_attributes = any("ATTR" in op.opname or "METHOD" in op.opname for op in dis.get_instructions(code))
    names = {name for name in code.co_names if name in vars(builtins) or name.startswith("_")}
    forbidden = {"lambdify", "var", *callers_names} & set(code.co_names)
    if uses_attributes or names - _HARMLESS_BUILT_INS or forbidden:
        raise ValueError("the answer is a program, not an expression")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _check_arithmetic(constant, callers_names)
