"""The `agent` section."""

import os
import shlex
from dataclasses import dataclass
from typing import Any

from megarl.config.keys import POSITIVE, fixed_key, key, one_of
from megarl.errors import UserError

ENDPOINT_VARIABLES = (
    *("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_KEY"),
    *("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "MEGARL_SEED"),
)
"""The environment variables that `Endpoint.variables` sets for each episode."""


@dataclass
class AgentConfig:
    fn: str | None = fixed_key(
        None,
        "A function that plays an episode over HTTP: `file.py:name`, `package.module:name` or `verifiers`.",
    )
    command: list[str] = fixed_key([], "A program that does, as a list or as one string. No shell runs it.")
    args: dict[str, Any] = fixed_key(
        {}, "Keyword arguments for `fn`, or for its constructor if it is a class."
    )
    timeout: float = key(1800.0, "Seconds for an episode, apart from waiting for the policy.", POSITIVE)
    max_calls: int = key(256, "Replies that an episode may ask for.", POSITIVE)
    host: str = key("127.0.0.1", "The address to listen on; `0.0.0.0` lets remote sandboxes connect.")
    pass_env: list[str] = key(
        [], "Names or globs of variables that the agent inherits, beside paths and the locale."
    )
    input: str = fixed_key(
        "row",
        "What a command gets on standard input: the `row` as JSON, or the `prompt`'s text.",
        one_of("row", "prompt"),
    )
    train_models: list[str] = fixed_key(
        [], "Further model names or globs that an episode may call, whose replies are trained too."
    )
    serve_models: list[str] = fixed_key(
        [], "Model names or globs that the policy answers without being trained."
    )

    @property
    def key(self) -> str | None:
        """The key that names the agent, if there is one."""
        return "agent.fn" if self.fn else "agent.command" if self.command else None

    @property
    def words(self) -> list[str]:
        """The command. One string is split as a shell would, unless it is a file's name."""
        if len(self.command) != 1 or os.path.isfile(self.command[0]):
            return self.command
        try:
            return shlex.split(self.command[0])
        except ValueError as error:
            raise UserError(f"agent.command cannot be split into words: {error}") from error

    def validate(self) -> None:
        if self.fn and self.command:
            raise UserError("set agent.fn or agent.command, not both")
        if self.args and not self.fn:
            raise UserError("agent.args are for agent.fn; a command's arguments are part of agent.command")
        if self.input != "row" and not self.command:
            raise UserError("agent.input is for agent.command; a function gets the row as an argument")
        if self.command and not self.words:
            raise UserError("agent.command names no program")
        if ours := [name for name in self.pass_env if name in ENDPOINT_VARIABLES]:
            raise UserError(
                f"agent.pass_env: {ours[0]} is set to each episode's own. Pass a real one under another name"
            )
