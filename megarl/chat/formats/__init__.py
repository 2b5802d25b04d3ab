"""The formats in which models write tool calls. Each module here is one, and satisfies `CallFormat`."""

import re
from collections.abc import Sequence
from typing import Protocol

from megarl.chat.formats import deepseek, gemma, glm, harmony, hermes, kimi, llama, minimax, mistral, qwen_xml
from megarl.chat.formats.patterns import CallPattern
from megarl.chat.formats.values import ParsedCalls


class CallFormat(Protocol):
    """The parser for one model family's syntax of tool calls."""

    OPENING: re.Pattern[str]  # what a call begins with

    @property
    def PATTERNS(self) -> Sequence[CallPattern]:
        """The ways in which a call of a `strict` tool may go on. `read` must parse each of them."""

    def read(self, text: str, start: int) -> ParsedCalls | None:
        """The calls whose opening ends at `start`, or None if they are malformed."""


FORMATS: tuple[CallFormat, ...] = (
    hermes,
    qwen_xml,
    glm,
    llama,
    mistral,
    deepseek,
    kimi,
    gemma,
    harmony,
    minimax,
)
