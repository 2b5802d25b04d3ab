"""A row of preferences as a group of two episodes, the chosen and then the rejected."""

from dataclasses import replace

import numpy as np

from megarl.data.rows import Example
from megarl.errors import UserError
from megarl.images import PromptImages
from megarl.models.classifier import ScoredText
from megarl.samples import IGNORED, Sample, Scoring
from megarl.supervised.turns import Conversations


def policy_samples(conversations: Conversations, example: Example, number: int) -> list[Sample]:
    """Each side has the samples that supervised training would make of it."""
    return [
        replace(sample, episode_id=2 * number + side)
        for side, conversation in enumerate(example.sides)
        for sample in conversations.samples(conversation, number)
    ]


def scored_samples(text: ScoredText, example: Example, number: int) -> list[Sample]:
    """For a reward model, each side is one sample, of which only the last position is trained."""
    samples, layout = [], text.chat.image_layout
    for side, conversation in enumerate(example.sides):
        try:
            ids = text.tokens(conversation.messages, example.tools, example.template_variables)
        except UserError as error:
            raise UserError(f"the row {example.id}: {error}") from error
        images = [image for message in conversation.messages for image in message.images]
        ids, placed = PromptImages.of(layout, images).placed(ids) if layout and images else (ids, ())
        labels = np.append(np.full(len(ids) - 1, IGNORED), 0).astype(np.int32)
        samples.append(Sample(number, 2 * number + side, 0, ids, labels, {}, Scoring(example.source), placed))
    return samples
