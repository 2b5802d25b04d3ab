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
    """The `agent` section: a user's program that plays episodes by calling the policy over HTTP."""

    fn: str | None = fixed_key(
        None, "The agent: `file.py:name`, `package.module:name`, `claude_code`, `codex` or `verifiers`."
    )
    command: list[str] = fixed_key(
        [], "The agent, as a command: a list of arguments or one string. It is run without a shell."
    )
    args: dict[str, Any] = fixed_key(
        {}, "Keyword arguments for `fn`, or for its constructor if it is a class."
    )
    timeout: float = key(
        1800.0, "Time limit for an episode in seconds, not counting waits for the policy.", POSITIVE
    )
    max_calls: int = key(256, "Maximum number of model calls in an episode.", POSITIVE)
    host: str = key(
        "127.0.0.1", "Address of the agents' endpoint. Use `0.0.0.0` to let remote sandboxes connect."
    )
    pass_env: list[str] = key(
        [], "Environment variables (names or globs) that the agent inherits, besides paths and locale."
    )
    input: str = fixed_key(
        "row",
        "What `command` gets on standard input: the `row` as JSON, or the `prompt` as text.",
        one_of("row", "prompt"),
    )
    train_models: list[str] = fixed_key(
        [], "Further model names or globs that the agent may request. These replies are trained on."
    )
    serve_models: list[str] = fixed_key(
        [], "Model names or globs that the policy also serves. These replies are not trained on."
    )

    @property
    def key(self) -> str | None:
        """The config key that names the agent, or None if there is no agent."""
        if self.fn:
            return "agent.fn"
        return "agent.command" if self.command else None

    @property
    def words(self) -> list[str]:
        """The command's argv. A single string is split as a shell would, unless it names a file."""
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
        if self.command and os.path.basename(self.words[0]) == "codex":
            raise UserError(
                "Codex would send the prompts to OpenAI, and not to the policy; use agent.fn=codex"
            )
        if reserved := [name for name in self.pass_env if name in ENDPOINT_VARIABLES]:
            raise UserError(
                f"agent.pass_env: {reserved[0]} is set to each episode's own value. Rename yours to pass it"
            )
