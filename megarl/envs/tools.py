"""Tool calling, with plain Python functions as the tools."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import PIL.Image

from megarl.chat.dialects import is_image_part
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
        return as_content(result)


def as_content(result: Any) -> str | list[Any]:
    """A result as a message's content: text, or parts if it has images anywhere in it."""
    items = result if isinstance(result, list | tuple) else [result]
    parts = [part for item in items for part in _as_parts(item)]
    return parts if any(map(is_image_part, parts)) else _as_text(result)


def _as_parts(value: Any) -> list[Any]:
    """An image inside other data is numbered there, and follows the data's text."""
    images: list[Any] = []

    def without_images(item: Any) -> Any:
        is_raw = isinstance(item, PIL.Image.Image) or (isinstance(item, bytes) and suffix_of(item))
        if is_raw or is_image_part(item):
            images.append({"type": "image", "image": item} if is_raw else item)
            return f"(image {len(images)} below)"
        if isinstance(item, dict):
            return {name: without_images(each) for name, each in item.items()}
        return list(map(without_images, item)) if isinstance(item, list | tuple) else item

    if isinstance(value, dict) and value.keys() == {"type", "text"}:
        return [value]
    rest = without_images(value)
    is_one_image = images and isinstance(rest, str)
    return images if is_one_image else [{"type": "text", "text": _as_text(rest)}, *images]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
