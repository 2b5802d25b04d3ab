from dataclasses import dataclass
from typing import Any

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, Constraint, fixed_key, key
from megarl.errors import UserError

_ALLOWABLE = (
    *("empty_answers", "prefills", "dropped_text", "multiline_cells", "unread_fields"),
    *("image_marks", "unseen_images"),
)
_ALLOW_LIST = Constraint(f"a list of any of {', '.join(_ALLOWABLE)}", set(_ALLOWABLE).issuperset)


@dataclass
class DataConfig:
    """The `data` section: the datasets, and how their rows become prompts."""

    train: list[str] = key(
        [], "Training data: one or more files, globs or hub datasets. Optional with an environment or replay."
    )
    eval: list[str] = key([], "Evaluation data, in the same forms as `train`.")
    weights: list[float] = fixed_key(
        [], "Sampling weight of each entry of `train`. By default, all rows form one pool."
    )
    sampler: str | None = fixed_key(
        None, "Plug-in that picks rows by their earlier scores: `unsolved` or `file.py:name`."
    )
    sampler_args: dict[str, Any] = fixed_key({}, "Keyword arguments for the sampler's constructor.")
    prompt_key: str | None = fixed_key(None, "Column of the prompt. Common names are detected.")
    answer_key: str | None = fixed_key(None, "Column of the reference answer. Common names are detected.")
    image_key: str | None = fixed_key(None, "Column of the row's images. Common names are detected.")
    image_kwargs: dict[str, Any] = fixed_key(
        {}, "[Settings](images.md#image-size) of the model's image processor, such as `max_pixels`."
    )
    system_prompt: str | None = fixed_key(None, "System message for every prompt that has none.")
    prompt_template: str | None = fixed_key(
        None, "Template for the prompt's last message, in which `{prompt}` is the original text."
    )
    chat_template: str | None = key(
        None, "Replaces the model's chat template: a Jinja file, Jinja text, or `none` for raw text."
    )
    chat_template_kwargs: dict[str, Any] = fixed_key({}, "Variables for the chat template.")
    shuffle: bool = fixed_key(True, "Reshuffle the rows each epoch, seeded by `run.seed`.")
    max_prompt_tokens: int | None = key(
        None, "Skip longer prompts. The default is `rollout.max_context - rollout.max_new_tokens`.", POSITIVE
    )
    allow: list[str] = key(
        [],
        "Accept these kinds of rows, which are [normally rejected](data.md#rows-that-are-refused).",
        _ALLOW_LIST,
    )

    def validate(self) -> None:
        is_valid = len(self.weights) == len(self.train) and all(map(NOT_NEGATIVE.accepts, self.weights))
        if self.weights and not (is_valid and any(self.weights)):
            wanted = f"{len(self.train)} numbers of 0 or more and not all 0"
            raise UserError(f"data.weights must be {wanted}, one for each entry of data.train")
        if self.sampler and not self.train:
            raise UserError("data.sampler picks rows of data.train, which is not set")
        if self.sampler_args and not self.sampler:
            raise UserError("data.sampler_args needs data.sampler")
