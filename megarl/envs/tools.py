"""Tool calling, with plain Python functions as the tools."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import PIL.Image

from megarl.chat.message import ToolCall
from megarl.chat.replies import find_calls
from megarl.envs.step import Step
from megarl.errors import UserError
from megarl.images import suffix_of
from megarl.outcomes import Unscorable
from megarl.plugins import load_plugin


class ToolEnv:
    """An environment that runs each reply's tool calls. `reward.fn` grades the first reply without one.

    A tool needs type hints and a docstring with an `Args:` section, from which the chat template
    describes it to the model. It may return an image, or a list of images and texts.
    """

    needs_reward = needs_prompt = True

    def __init__(self, tools: Sequence[str | Callable[..., Any]]) -> None:
        from transformers.utils import get_json_schema

        named = [tools] if isinstance(tools, str) else tools
        functions = [load_plugin(f, "env.args.tools", {}) if isinstance(f, str) else f for f in named]
        self._functions = {function.__name__: function for function in functions}
        try:
            self.tools = [get_json_schema(function) for function in functions]
        except Exception as error:  # its errors share no base class
            raise UserError(f"env.args.tools: {error}") from error

    def reset(self, row: dict[str, Any], seed: int) -> list[dict[str, Any]]:
        return list(row["messages"])

    async def step(self, reply: str) -> Step:
        calls = find_calls(reply, self.tools)
        results = [{"role": "tool", "content": await self._run(call)} for call in calls]
        return Step(results, done=not results, metrics={"tool_calls": len(calls)})

    async def _run(self, call: ToolCall | None) -> str | list[Any]:
        """Runs one call. The model's mistakes are returned to it as error text."""
        if call is None:
            return 'Error: a tool call must be JSON with "name" and "arguments".'
        if call.name not in self._functions:
            return f"Error: there is no tool {call.name!r}. The tools are: {', '.join(self._functions)}."
        try:
            result = await asyncio.to_thread(partial(self._functions[call.name], **call.arguments))
            result = await result if inspect.isawaitable(result) else result
        except Unscorable:  # the tool says that the fault is not the model's
            raise
        except Exception as error:
            return f"Error: {type(error).__name__}: {error}"
        items = result if isinstance(result, list | tuple) else [result]
        return list(map(_as_part, items)) if any(map(_is_image, items)) else _as_text(result)


def _is_image(value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("type") in ("image", "image_url") and value["type"] in value
    return isinstance(value, PIL.Image.Image) or (isinstance(value, bytes) and bool(suffix_of(value)))


def _as_part(value: Any) -> Any:
    if isinstance(value, dict) and (_is_image(value) or value.keys() == {"type", "text"}):
        return value
    return (
        {"type": "image", "image": value} if _is_image(value) else {"type": "text", "text": _as_text(value)}
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
