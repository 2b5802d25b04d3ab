"""Reward models, which transformers calls sequence classifiers: their config, and the tokens they score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from megarl.chat.message import Json, Message
from megarl.chat.template import Chat
from megarl.errors import UserError
from megarl.images import token_array
from megarl.models.pretrained import Pretrained
from megarl.samples import Integers

RAW_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}{{ '\\n\\n' if loop.revindex > 2 }}{% endfor %}"
    "{{ eos_token }}"
)
"""Renders as `ScoredText` does without a template. It is exported with a reward model that was trained so."""


@dataclass(frozen=True)
class ScoredText:
    """Turns a conversation into the tokens whose last a reward model scores."""

    chat: Chat
    source: Pretrained

    def tokens(
        self, messages: Sequence[Message], tools: Sequence[Json] = (), variables: Mapping[str, Any] = {}
    ) -> Integers:
        """Final padding tokens are left out, as transformers scores the token before them."""
        ids = self.rendered(messages, tools, variables)
        while len(ids) > 1 and ids[-1] == self.source.config.pad_token_id:
            ids.pop()
        if (highest := max(ids)) >= self.source.architecture.vocab:
            raise UserError(
                f"it has the token {self.chat.decode([highest])!r}, which the model's embedding lacks"
            )
        return token_array(ids)

    def rendered(
        self, messages: Sequence[Message], tools: Sequence[Json] = (), variables: Mapping[str, Any] = {}
    ) -> list[int]:
        """Without a template, the texts are joined and end with the end of sequence, as in TRL."""
        chat, end = self.chat.with_variables(variables), self.source.tokenizer.eos_token or ""
        if chat.is_raw:
            text = chat.render(messages[:-1], tools) + chat.render(messages[-1:])
            return chat.encode(text.removesuffix(end) + end, opening=True)
        text = chat.render_whole([chat.in_parts(message, tools) for message in messages], tools)
        return chat.encode(text, opening=True)


def turn_into_classifier(source: Pretrained, chat: Chat) -> None:
    """Replaces a language model's head by a score, in the description that runs and exports use."""
    model_type, tokenizer = source.raw_config["model_type"], source.tokenizer
    if not (name := MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type)):
        raise UserError(
            f"transformers has no sequence classifier for {model_type}, so it cannot be a reward model"
        )
    # SGLang scores the last token, and transformers the last that is not padding. They must be the same.
    last = ScoredText(chat, source).rendered([Message.of("user", "?"), Message.of("assistant", "!")])[-1]
    padding = {"pad_token_id": None if tokenizer.pad_token_id == last else tokenizer.pad_token_id}
    config: dict[str, Any] = (
        source.raw_config
        | padding
        | {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    )
    if "text_config" in config:
        config["text_config"] = config["text_config"] | padding
    source.describe(config)


def open_reward_model(path: str) -> Pretrained:
    try:
        source = Pretrained(path)
        if not source.architecture.scores:
            raise UserError(
                f"model.path: {path} is a language model; "
                "megarl.recipes.reward_model trains a reward model from one"
            )
    except UserError as error:
        problem = str(error).replace("model.path", "reward.model")
        raise UserError(problem if "reward.model" in problem else f"reward.model: {problem}") from error
    return source
