"""Refuses, before any weights load, prompts that would be trained wrongly."""

import json
import logging
from collections.abc import Sequence

from megarl.chat.reasoning import between_tags
from megarl.chat.template import Chat
from megarl.config import Config
from megarl.data.dataset import Dataset
from megarl.data.rows import Example
from megarl.errors import UserError
from megarl.rollout.runner import shape_opening
from megarl.rollout.task import FirstMessages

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


def check_fields(dataset: Dataset, chat: Chat, config: Config) -> None:
    """A message's field that neither megarl nor the chat template reads might have been meant to matter."""
    for name, row in dataset.template_fields.items() if "unread_fields" not in config.data.allow else ():
        if not chat.reads_field(name):
            raise UserError(
                f"a message of the row {row} has the field {name[:60]!r}, which neither megarl nor the chat "
                "template reads. Remove it, or if it does not matter, set data.allow=unread_fields"
            )


def check_markers(examples: Sequence[Example], chat: Chat) -> None:
    texts = [(example.id, message.text) for example in examples for message in example.messages]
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


def _left_out_by_template(example: Example, chat: Chat) -> str | None:
    chat, opening = shape_opening(chat, example, FirstMessages(example.messages))
    try:
        text = chat.render(opening.messages, opening.tools)
    except UserError as error:
        raise UserError(f"the row {example.id}: {error}") from error
    calls = [call.name for each in opening.messages for call in each.calls]
    said = [between_tags(message.text)[-1].strip() for message in opening.messages]
    lost = [each for each in said if each not in text and json.dumps(each, ensure_ascii=False) not in text]
    return next(iter(lost or [name for name in calls if text.count(name) < calls.count(name)]), None)
