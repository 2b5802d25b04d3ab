"""Runs Claude Code or Codex CLI, unmodified, against an episode's endpoint.

Each episode has a new home, so no login, history or setting of the user's is read or changed.
"""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megarl.agents.endpoint import Endpoint
from megarl.chat.dialects import read_messages
from megarl.errors import UserError


class _CodingAgent:
    """An agent that runs a command-line program on the row's prompt. `reward.fn` grades the last reply."""

    usual_program: str
    variables: Mapping[str, str] = {}

    def __init__(
        self, program: str | None = None, arguments: Sequence[str] = (), folder: str | None = None
    ) -> None:
        """`arguments` extend its command line. An episode works in a copy of `folder`, or an empty one."""
        if not (found := shutil.which(program or self.usual_program)):
            raise UserError(
                f"there is no program {program or self.usual_program!r}; name it in agent.args.program"
            )
        if isinstance(arguments, str):
            raise UserError("agent.args.arguments must be a list")
        if folder and not os.path.isdir(folder):
            raise UserError(f"agent.args.folder: no such folder: {folder}")
        self._program, self._arguments, self._folder = (
            os.path.abspath(found),
            list(map(str, arguments)),
            folder,
        )

    def __call__(self, row: Mapping[str, Any], endpoint: Endpoint) -> None:
        if not (messages := read_messages(row.get("messages") or [])):
            raise UserError("a coding agent needs a prompt in each row of data.train")
        if any(not isinstance(message.get("content"), str) for message in row["messages"]):
            raise UserError("a coding agent gets only text, and a row's prompt has other parts")
        with tempfile.TemporaryDirectory(prefix="megarl-home-", ignore_cleanup_errors=True) as home:
            work = Path(home, "work")
            shutil.copytree(self._folder, work, symlinks=True) if self._folder else work.mkdir()
            own = ("XDG_", "CODEX_HOME", "CLAUDE_CONFIG_DIR")
            inherited = {name: value for name, value in os.environ.items() if not name.startswith(own)}
            subprocess.run(
                [self._program, *self._options(endpoint), *self._arguments],
                input="\n\n".join(message.text for message in messages).encode(errors="backslashreplace"),
                cwd=work,
                env={**inherited, **self.variables, "HOME": home, "PWD": str(work)},
                check=True,
            )

    def _options(self, endpoint: Endpoint) -> list[str]:
        raise NotImplementedError


class ClaudeCode(_CodingAgent):
    """Claude Code, as `agent.fn=claude_code`. It finds the endpoint in `ANTHROPIC_BASE_URL`."""

    usual_program = "claude"
    variables: Mapping[str, str] = {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",  # telemetry, error reports and updates
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "policy" for size in ("HAIKU", "SONNET", "OPUS")},
    }

    def _options(self, endpoint: Endpoint) -> list[str]:
        return ["--print", "--model", "policy"]


class Codex(_CodingAgent):
    """Codex CLI, as `agent.fn=codex`. It ignores `OPENAI_BASE_URL`, so it is given a provider."""

    usual_program = "codex"

    def _options(self, endpoint: Endpoint) -> list[str]:
        provider = {"name": "megarl", "base_url": endpoint.base_url, "env_key": "OPENAI_API_KEY"}
        settings: dict[str, Any] = {
            f"model_providers.megarl.{name}": value for name, value in provider.items()
        }
        settings["model_providers.megarl.stream_idle_timeout_ms"] = (
            86_400_000  # a turn may wait for an update
        )
        settings |= {"model_provider": "megarl", "web_search": "disabled", "analytics.enabled": False}
        settings |= {"feedback.enabled": False, "check_for_update_on_startup": False}
        options = [word for name, value in settings.items() for word in ("-c", f"{name}={json.dumps(value)}")]
        return ["exec", "--skip-git-repo-check", *options]
