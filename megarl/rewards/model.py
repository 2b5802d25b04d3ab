"""`reward.model`: a reward model that scores each group's episodes on the rank that generated them."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from megarl.chat.dialects import read_messages
from megarl.chat.message import Json, Message, image_sources, with_images
from megarl.chat.reasoning import THINK, closes_reasoning
from megarl.chat.replies import is_in_channels, read_reply
from megarl.chat.template import Chat
from megarl.compat.device_memory import return_to_driver
from megarl.concurrency import event_loop, on_main_thread
from megarl.config import Config
from megarl.engines.local.scoring import SequenceScorer
from megarl.errors import UserError
from megarl.images import PromptImages
from megarl.models.classifier import ScoredText
from megarl.models.pretrained import Pretrained
from megarl.outcomes import Cause, Failure
from megarl.rollout.episode import Episode
from megarl.samples import Integers
from megarl.workers.offload import Offloadable


class ModelReward:
    """Scores a group in one batch, so that the scores do not depend on timing.

    Its weights load at the first call, after the engine has started. With `rollout.offload`, they are on the
    device only while the engine generates, and a group that ends in between waits.
    """

    def __init__(self, source: Pretrained, config: Config, device: torch.device) -> None:
        self._source, self._device, self._offloads = source, device, bool(config.rollout.offload)
        self._text = ScoredText(Chat(source.tokenizer, image_layout=source.vision), source)
        self._load = partial(
            SequenceScorer,
            source,
            getattr(torch, config.model.dtype),
            device,
            config.train.micro_batch_tokens,
        )
        self._scorer: SequenceScorer | None = None
        self.memory = Offloadable(lambda: self._scorer.network.model.parameters() if self._scorer else ())
        self._has_device, self._got_device = not self._offloads, asyncio.Event()

    @property
    def context(self) -> int:
        return self._source.architecture.context

    @contextmanager
    def on_device(self) -> Iterator[None]:
        self.memory.restore()
        self._has_device = True
        event_loop().call_soon_threadsafe(self._got_device.set)
        yield
        if self._offloads:
            self._has_device = False
            if self._scorer:
                self._scorer.network.clear_derived()
            self.memory.offload()
            return_to_driver(self._device)

    async def score(self, episodes: Sequence[Episode]) -> list[float | None]:
        """The scores, with None for an episode that is longer than the model's context. Raises `Failure`."""
        conversations = list(map(self._conversation, episodes))
        try:
            sequences = [
                self._text.tokens(messages, e.tools)
                for messages, e in zip(conversations, episodes, strict=True)
            ]
        except UserError as error:
            raise Failure(Cause.RAISED, str(error)) from error
        images, vision = (
            [i for each in conversations for message in each for i in message.images],
            self._source.vision,
        )
        fitting = [ids for ids in sequences if len(ids) <= self.context]
        compute = partial(
            self._compute, fitting, PromptImages.of(vision, images) if vision and images else None
        )
        while True:
            self._got_device.clear()
            if (scores := await on_main_thread(compute)) is not None:
                return [scores.pop(0) if len(ids) <= self.context else None for ids in sequences]
            await self._got_device.wait()

    def _compute(self, sequences: Sequence[Integers], images: PromptImages | None) -> list[float] | None:
        if not self._has_device:
            return None
        self._scorer = self._scorer or self._load()
        return self._scorer.scores(sequences, images)

    def _as_in_a_row(self, reply: str, tools: Sequence[Json]) -> Message:
        """A reply without the policy's own notation: its calls parsed, its reasoning in `<think>` tags."""
        parsed = read_reply(reply, closes_reasoning(reply), tools)
        if self._text.chat.needs_parts or not parsed.reasoning:
            return parsed
        if not (parsed.calls or is_in_channels(reply)):
            return Message.of("assistant", reply if THINK.open in reply else THINK.open + reply)
        return Message.of(
            "assistant", f"{THINK.open}{parsed.reasoning}{THINK.close}{parsed.text}", calls=parsed.calls
        )

    def _conversation(self, episode: Episode) -> list[Message]:
        """The episode up to its last reply."""
        assert episode.attempt
        messages, later = read_messages(episode.attempt.messages), read_messages(episode.attempt.continuation)
        if messages and messages[-1].role == later[0].role == "assistant":  # the prompt began the reply
            later[0] = later[0].with_text(messages.pop().text + later[0].text)
        for message in later:
            is_raw = message.role == "assistant" and not (message.calls or message.reasoning)
            messages.append(self._as_in_a_row(message.text, episode.tools) if is_raw else message)
        while messages[-1].role != "assistant":
            messages.pop()
        if vision := self._source.vision:
            return with_images(messages, vision.open_image)
        if image_sources(messages):
            raise UserError("an episode has an image, which reward.model cannot see")
        return messages
