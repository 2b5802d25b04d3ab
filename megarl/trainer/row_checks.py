"""Rejects prompts that would be trained wrongly, before any weights load."""

import json
import logging
from collections.abc import Sequence

from megarl.chat.message import Text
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
    for file in dataset.files:
        if file.answered and "prefills" not in config.data.allow:
            raise UserError(
                f"{file.path}: {file.answered:,} prompts, such as that of the row {file.first_answered}, "
                "end in what looks like the assistant's whole answer. Remove it, or if the model is meant "
                "to go on from those words, set data.allow=prefills"
            )
    for example in dataset.kinds():
        lost = _left_out_by_template(example, chat) if example.messages else None
        if lost and "dropped_text" not in config.data.allow:
            raise UserError(
                f"the chat template leaves {lost[:60]!r} out of the prompt of the row {example.id}. "
                "Give another in data.chat_template, or if that is meant, set data.allow=dropped_text"
            )


def check_fields(dataset: Dataset, chat: Chat, config: Config) -> None:
    """Rejects a message field that neither megarl nor the template reads, as the user may rely on it."""
    for name, row in dataset.template_fields.items():
        if "unread_fields" not in config.data.allow and not chat.reads_field(name):
            raise UserError(
                f"a message of the row {row} has the field {name[:60]!r}, which neither megarl nor the chat "
                "template reads. Remove it, or if it does not matter, set data.allow=unread_fields"
            )


def check_markers(examples: Sequence[Example], chat: Chat) -> None:
    """Rejects prompts that the chat template has already rendered, and warns of its markers in others."""
    texts = [(example.id, message.text) for example in examples for message in example.messages]
    for row, text in texts:
        if chat.is_rendered(text):
            raise UserError(
                f"the prompt of the row {row} has been through the chat template already; "
                "set data.chat_template=none to use the prompts as they are"
            )
    if hits := [(row, marker) for row, text in texts for marker in chat.markers if marker in text]:
        logger.warning(
            f"the prompt of the row {hits[0][0]} holds the chat template's {hits[0][1]!r}, "
            "and is wrapped in the template anyway. If the prompts are formatted already, "
            "set data.chat_template=none"
        )


def _left_out_by_template(example: Example, chat: Chat) -> str | None:
    """The first message text or tool call name that is missing from the rendered prompt, if any."""
    chat, first = shape_opening(chat, example, FirstMessages(example.messages))
    try:
        text = chat.render(first.messages, first.tools)
    except UserError as error:
        raise UserError(f"the row {example.id}: {error}") from error
    calls = [call.name for message in first.messages for call in message.calls]
    texts = [part.text for message in first.messages for part in message.parts if isinstance(part, Text)]
    contents = [between_tags(each)[-1].strip() for each in texts]
    lost = [c for c in contents if c not in text and json.dumps(c, ensure_ascii=False) not in text]
    return next(iter(lost or [name for name in calls if text.count(name) < calls.count(name)]), None)
