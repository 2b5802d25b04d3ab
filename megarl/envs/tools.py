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
            return "Error: the tool call is malformed, so its name and arguments could not be read."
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
    separated = list(map(_without_images, items))
    if not any(images for _, images in separated):
        return _as_text(result)
    return [part for rest, images in separated for part in (*_text_parts(rest, images), *images)]


def _without_images(value: Any) -> tuple[Any, list[Any]]:
    """Returns the value with a numbered mention in place of each image, and the images as parts."""
    images: list[Any] = []

    def replaced(item: Any) -> Any:
        is_raw = isinstance(item, PIL.Image.Image) or (isinstance(item, bytes) and suffix_of(item))
        if is_raw or is_image_part(item):
            images.append({"type": "image", "image": item} if is_raw else item)
            return f"(image {len(images)} below)"
        if isinstance(item, dict):
            return {name: replaced(each) for name, each in item.items()}
        return list(map(replaced, item)) if isinstance(item, list | tuple) else item

    is_text_part = isinstance(value, dict) and value.keys() == {"type", "text"}
    return value if is_text_part else replaced(value), images


def _text_parts(rest: Any, images: list[Any]) -> list[Any]:
    """The text that goes before a value's images. A value that was only an image has none."""
    if isinstance(rest, dict) and rest.keys() == {"type", "text"}:
        return [rest]
    return [] if images and isinstance(rest, str) else [{"type": "text", "text": _as_text(rest)}]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
