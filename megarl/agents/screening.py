"""Keeps an episode from training on what the policy was not meant to be asked."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from megarl.agents.apis.common import Ask, Refusal
from megarl.errors import UserError

SECOND_MODEL = "second_model"


@dataclass
class Screen:
    """One for each episode."""

    train_models: Sequence[str] = ()  # globs
    serve_models: Sequence[str] = ()
    piped_row: str = ""  # the JSON that a command has got on its standard input
    _unlisted_name: str | None = None  # which neither list has
    _listed_name: str | None = None  # which `train_models` has

    def is_trained(self, model: str | None) -> bool:
        """Raises `Refusal` for a second name, under which the agent may expect another model."""
        if not model or any(fnmatchcase(model, each) for each in self.train_models):
            self._listed_name = model or self._listed_name
            return True
        if any(fnmatchcase(model, each) for each in self.serve_models):
            return False
        earlier = self._unlisted_name or (self._listed_name if model != "policy" else None)
        if earlier and model != earlier:
            raise Refusal(
                f"this episode calls {model[:100]!r} as well as {earlier[:100]!r}, "
                "and the policy would answer both. Give the other model a client with its own URL and key, "
                "or name it in agent.train_models or, to leave its replies untrained, in agent.serve_models",
                "model",
                code=SECOND_MODEL,
            )
        self._unlisted_name = model
        return True

    def check_for_row(self, ask: Ask) -> None:
        """Raises `UserError`, which ends the run."""
        if not self.piped_row:
            return
        as_a_string = json.dumps(self.piped_row)[1:-1]
        texts = [each.text for each in (*ask.instructions, *ask.messages) if each.role != "assistant"]
        if any(self.piped_row in text or as_a_string in text for text in texts):
            raise UserError(
                "agent.command has shown the model the whole row from its standard input, "
                "with any answer in it. Set agent.input=prompt to give the command only the prompt's text"
            )
