"""The formats in which models write tool calls. Each module here is one, and satisfies `CallFormat`."""

import re
from collections.abc import Sequence
from typing import Protocol

from megarl.chat.formats import deepseek, gemma, glm, harmony, hermes, kimi, llama, mistral, qwen_xml
from megarl.chat.formats.values import ParsedCalls
from megarl.chat.message import Json


class CallFormat(Protocol):
    """The parser for one model family's syntax of tool calls."""

    OPENING: re.Pattern[str]  # what a call begins with

    def read(self, text: str, opening: re.Match[str], tools: Sequence[Json]) -> ParsedCalls | None:
        """The calls after `opening`, or None if they are malformed. `tools` gives the argument types."""


FORMATS: tuple[CallFormat, ...] = (hermes, qwen_xml, glm, llama, mistral, deepseek, kimi, gemma, harmony)
