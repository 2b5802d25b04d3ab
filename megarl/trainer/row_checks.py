"""Refuses, before any weights load, rows that would be trained or scored wrongly."""

import json
import logging
from collections.abc import Sequence

from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.dataset import Dataset
from megarl.data.rows import Example
from megarl.envs.task import Opening
from megarl.errors import UserError
from megarl.rewards.attempt import Attempt
from megarl.rewards.code.cases import BadTests, read_cases
from megarl.rewards.grader import Grader
from megarl.rewards.scheme import Scheme
from megarl.rollout.runner import shape_opening

logger = logging.getLogger(__name__)


def check_prompts(dataset: Dataset, chat: Chat, config: Config) -> None:
    for file in dataset.files if "prefills" not in config.data.allow else ():
        if file.answered:
            raise UserError(
                f"{file.path}: {file.answered:,} prompts, such as that of the row "
                f"{file.first_answered}, end in what "
                "looks like the assistant's whole answer. Remove it, or if the model is meant to go "
                "on from those words, set data.allow=prefills"
            )
    for example in (example for example in dataset.kinds() if example.messages):
        if (lost := _left_out_by_template(example, chat)) and "dropped_text" not in config.data.allow:
            raise UserError(
                f"the chat template leaves {lost[:60]!r} out of the prompt of the row {example.id}. "
                "Give another in data.chat_template, or if that is meant, set data.allow=dropped_text"
            )


def check_markers(examples: Sequence[Example], chat: Chat) -> None:
    texts = [(example.id, message["content"]) for example in examples for message in example.messages]
    for row, text in texts:
        if chat.is_rendered(text):
            raise UserError(
                f"the prompt of the row {row} has been through the chat template already; "
                "set data.chat_template=none to use the prompts as they are"
            )
    if held := [(row, marker) for row, text in texts for marker in chat.markers if marker in text]:
        logger.warning(
            f"the prompt of the row {held[0][0]} holds the chat template's {held[0][1]!r}, "
            "and is wrapped in the template all the same. If the prompts are formatted already, "
            "set data.chat_template=none"
        )


def check_for_rewards(dataset: Dataset, grader: Grader, scheme: Scheme, config: Config) -> None:
    first = dataset[0]
    attempt = Attempt(first.row, first.messages, "", as_written=first.as_written)
    for part in scheme.parts:
        grader.check_columns(part.function, attempt)
        name = f"{part.name} in {part.key}"
        if grader.traits[part.function].needs_reference:
            _check_references(dataset, name, part.function.is_built_in, config)
        if part.function.spec == "code":
            _check_tests(dataset, config.reward.args.get("tests_column"))


def _check_references(dataset: Dataset, reward: str, is_built_in: bool, config: Config) -> None:
    for file in dataset.files:
        if not file.answer and is_built_in and not config.agent.key:  # which may give its own score
            raise UserError(
                f"{file.path} has no reference answer, which {reward} needs; name its column in "
                "data.answer_key"
            )
        if file.answer and file.without_answer and "empty_answers" not in config.data.allow:
            raise UserError(
                f"{file.path}: {file.without_answer:,} of {file.rows:,} rows have an empty "
                f"{file.answer!r}, which "
                f"{reward} needs. Fill them in, or if that is meant, set data.allow=empty_answers"
            )
        if file.rivals_differ:
            raise UserError(
                f"{file.path}: the reference for {reward} could be in {file.answer!r} or in "
                f"{file.rivals[0]!r}; choose with data.answer_key"
            )


def _check_tests(dataset: Dataset, column: str | None) -> None:
    for example in map(dataset.__getitem__, range(len(dataset))):
        try:
            next(read_cases(example.row, column))
        except BadTests as problem:
            raise UserError(f"the code reward cannot grade the row {example.id}: {problem}") from problem


def _left_out_by_template(example: Example, chat: Chat) -> str | None:
    chat, opening = shape_opening(chat, example, Opening(example.messages))
    try:
        text = chat.render(opening.messages, opening.tools)
    except UserError as error:
        raise UserError(f"the row {example.id}: {error}") from error
    calls = [call["function"]["name"] for each in opening.messages for call in each.get("tool_calls", [])]
    said = [message["content"].rpartition("think>")[2].strip() for message in opening.messages]
    lost = [each for each in said if each not in text and json.dumps(each, ensure_ascii=False) not in text]
    return next(iter(lost or [name for name in calls if text.count(name) < calls.count(name)]), None)
