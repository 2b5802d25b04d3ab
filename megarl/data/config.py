"""The `data` section."""

from dataclasses import dataclass
from typing import Any

from megarl.keys import POSITIVE, fixed_key, key


@dataclass
class DataConfig:
    train: list[str] = key([], "Prompt files or globs, one or a list. An environment or a replay needs none.")
    eval: list[str] = key([], "Prompt files or globs to evaluate on.")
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
