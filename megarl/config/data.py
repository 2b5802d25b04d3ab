"""The `data` section."""

from dataclasses import dataclass
from typing import Any

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, Constraint, fixed_key, key
from megarl.errors import UserError

_ALLOWABLE = ("empty_answers", "prefills", "dropped_text", "multiline_cells", "unread_fields")
_ALLOWANCES = Constraint(
    f"a list of any of {', '.join(_ALLOWABLE)}", lambda names: set(names) <= set(_ALLOWABLE)
)


@dataclass
class DataConfig:
    train: list[str] = key(
        [], "Prompt files, globs or hub datasets, one or a list. An environment or a replay needs none."
    )
    eval: list[str] = key([], "The same, to evaluate on.")
    weights: list[float] = fixed_key(
        [], "Each entry of `train`'s share of the prompts drawn. Without, all rows are one pool."
    )
    sampler: str | None = fixed_key(None, "Picks rows by their earlier scores: `unsolved` or `file.py:name`.")
    sampler_args: dict[str, Any] = fixed_key({}, "Keyword arguments for the sampler's constructor.")
    prompt_key: str | None = fixed_key(None, "Column that holds the prompt; the usual names by default.")
    answer_key: str | None = fixed_key(
        None, "Column that holds the reference answer; the usual names by default."
    )
    system_prompt: str | None = fixed_key(None, "Put before each prompt that has no system message.")
    prompt_template: str | None = fixed_key(
        None, "Rewrites the last message; `{prompt}` stands for its text."
    )
    chat_template: str | None = key(
        None, "A Jinja file or text to replace the model's, or `none` for raw text."
    )
    chat_template_kwargs: dict[str, Any] = fixed_key({}, "Variables for the chat template.")
    shuffle: bool = fixed_key(True, "Visit the rows in a new seeded order each epoch.")
    max_prompt_tokens: int | None = key(
        None, "Longer prompts are skipped. By default, the context less `rollout.max_new_tokens`.", POSITIVE
    )
    allow: list[str] = key(
        [], "What is [usually a mistake](data.md#rows-that-are-refused), and is meant here.", _ALLOWANCES
    )

    def validate(self) -> None:
        one_each = len(self.weights) == len(self.train) and all(map(NOT_NEGATIVE.accepts, self.weights))
        if self.weights and not (one_each and any(self.weights)):
            raise UserError(
                f"data.weights must be {len(self.train)} numbers of 0 or more and not all 0, "
                "one for each entry of data.train"
            )
        if self.sampler and not self.train:
            raise UserError("data.sampler picks rows of data.train, which is not set")
        if self.sampler_args and not self.sampler:
            raise UserError("data.sampler_args needs data.sampler")
