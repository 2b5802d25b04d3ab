"""Tool calling, with plain Python functions as the tools."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from megarl.envs.step import Step
from megarl.errors import UserError
from megarl.plugins import load_plugin

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)  # Qwen and Hermes
# Llama and Mistral. Without their marker, JSON is a call only if it has a name and arguments.
_BARE = re.compile(
    r'(?:<\|python_tag\|>|\[TOOL_CALLS\]|(?=.*"(?:arguments|parameters)"))\s*(\[?\s*\{.*"name".*)', re.DOTALL
)


class ToolEnv:
    """Runs the calls in each reply. A reply without one is final, and `reward.fn` grades that alone.

    A tool needs type hints and a docstring with an `Args:` section, from which the chat template
    describes it to the model.
    """

    needs_reward = needs_prompt = True

    def __init__(self, tools: Sequence[str | Callable[..., Any]]) -> None:
        from transformers.utils import get_json_schema

        named = [tools] if isinstance(tools, str) else tools
        functions = [
            load_plugin(tool, "env.args.tools", {}) if isinstance(tool, str) else tool for tool in named
        ]
        self._functions = {function.__name__: function for function in functions}
        try:
            self.tools = [get_json_schema(function) for function in functions]
        except Exception as error:  # its errors share no base class
            raise UserError(f"env.args.tools: {error}") from error

    def reset(self, row: dict[str, Any], seed: int) -> list[dict[str, Any]]:
        return list(row["messages"])

    async def step(self, reply: str) -> Step:
        results = [{"role": "tool", "content": await self._run(call)} for call in find_calls(reply)]
        return Step(results, done=not results)

    async def _run(self, call: Any) -> str:
        """Whatever the model got wrong comes back to it as text."""
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return 'Error: a tool call must be JSON with "name" and "arguments".'
        if call["name"] not in self._functions:
            return f"Error: there is no tool {call['name']!r}. The tools are: {', '.join(self._functions)}."
        try:
            arguments: Any = call.get("arguments", call.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            result = await asyncio.to_thread(partial(self._functions[call["name"]], **arguments))
            result = await result if inspect.isawaitable(result) else result
        except Exception as error:
            return f"Error: {type(error).__name__}: {error}"
        return result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False)


def find_calls(reply: str) -> list[Any]:
    """The parsed calls; None for one that is not JSON."""
    spoken = reply.rpartition("</think>")[2].strip()
    bare = _BARE.fullmatch(spoken)
    calls = []
    for text in _TAGGED.findall(spoken) or ([bare[1]] if bare else []):
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            parsed = None
        calls += parsed if isinstance(parsed, list) and parsed else [parsed]
    return calls
