"""Guards against training on requests that were meant for another model, or that leak the row's answer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from megarl.agents.apis.common import ApiError, ApiRequest
from megarl.errors import UserError

SECOND_MODEL = "second_model"


@dataclass
class RequestFilter:
    """Decides which of one episode's requests are trained on, and which are rejected."""

    train_models: Sequence[str] = ()  # globs
    serve_models: Sequence[str] = ()
    stdin_row: str = ""  # the row's JSON, if a command got that on its standard input
    _unlisted_name: str | None = None  # a model name that was used, and is in neither list
    _listed_name: str | None = None  # the last model name that matched `train_models`

    def is_trained(self, model: str | None) -> bool:
        """Raises `ApiError` for a second, unlisted name, by which the agent may mean another model."""
        if not model or any(fnmatchcase(model, pattern) for pattern in self.train_models):
            self._listed_name = model or self._listed_name
            return True
        if any(fnmatchcase(model, pattern) for pattern in self.serve_models):
            return False
        earlier = self._unlisted_name or (self._listed_name if model != "policy" else None)
        if earlier and model != earlier:
            raise ApiError(
                f"this episode calls {model[:100]!r} as well as {earlier[:100]!r}, "
                "and the policy would answer both. Give the other model a client with its own URL and key, "
                "or name it in agent.train_models or, to leave its replies untrained, in agent.serve_models",
                "model",
                code=SECOND_MODEL,
            )
        self._unlisted_name = model
        return True

    def check_for_row(self, request: ApiRequest) -> None:
        """Raises `UserError`, which ends the run, if the request shows the model the whole row."""
        if not self.stdin_row:
            return
        escaped = json.dumps(self.stdin_row)[1:-1]
        texts = [m.text for m in (*request.instructions, *request.messages) if m.role != "assistant"]
        if any(self.stdin_row in text or escaped in text for text in texts):
            raise UserError(
                "agent.command has shown the model the whole row from its standard input, "
                "with any answer in it. Set agent.input=prompt to give the command only the prompt's text"
            )
