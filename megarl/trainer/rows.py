"""The rows of `data.train` and `data.eval`, and the order in which a run takes them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from megarl.chat.template import Chat
from megarl.config import Config
from megarl.config.loading import suites_of
from megarl.data.dataset import Dataset
from megarl.data.order import BalancedSubset, PromptOrder, derive_seed
from megarl.data.pairs import SIDES
from megarl.data.rows import NO_ROWS, unread_columns
from megarl.data.sampling import SampledOrder
from megarl.distributed.groups import HostGroup
from megarl.errors import UserError
from megarl.models.vision import Vision
from megarl.rollout.runner import shape_opening
from megarl.rollout.task import FirstMessages

_LARGEST_ROWS = 64  # the longest prompt is looked for among this many rows, the largest in bytes


def data_entries(config: Config) -> dict[str, list[str]]:
    """The entries of `data.train` and of `data.eval`, by split, for the splits that the run reads."""
    splits = {"train": config.data.train if config.train.steps else [], "eval": config.data.eval}
    return {} if config.rollout.replay else {split: entries for split, entries in splits.items() if entries}


def suite_cache(cache: Path, name: str) -> Path:
    return cache / f"suite-{name}"


@dataclass(frozen=True)
class RunRows:
    """The checked rows of both splits. A split without files is None."""

    config: Config
    train: Dataset | None
    eval: Dataset | None
    suites: Mapping[str, "RunRows"] = field(default_factory=dict)  # each has only `eval`

    @classmethod
    def open(cls, config: Config, cache: Path) -> "RunRows":
        """Opens the rows that `Inputs.check_rows` has copied to `cache`."""
        datasets = {split: Dataset(cache / split) for split in data_entries(config)}
        suites = {
            name: cls.open(suite, suite_cache(cache, name)) for name, suite in suites_of(config).items()
        }
        return cls(config, datasets.get("train"), datasets.get("eval"), suites)

    @property
    def datasets(self) -> list[Dataset]:
        return [
            data for data in (self.train, self.eval, *(suite.eval for suite in self.suites.values())) if data
        ]

    def training_order(self, ranks: HostGroup | None = None) -> PromptOrder:
        """The order of the training rows. `data.sampler` applies only with `ranks` to share scores over."""
        data, seed = self.config.data, self.config.run.seed
        if self.train is None:
            return PromptOrder(NO_ROWS, seed, data.shuffle)
        if data.sampler and ranks:
            return SampledOrder(self.train, seed, data, ranks)
        return PromptOrder(self.train, seed, data.shuffle, data.weights)

    def evaluation_order(self) -> tuple[PromptOrder, int]:
        """The order of the evaluation rows, and how many of them an evaluation takes."""
        rows, limit = self.eval, self.config.eval.max_prompts
        assert rows
        seed = derive_seed(self.config.run.seed, "eval")
        order = BalancedSubset(rows, seed, limit) if limit else PromptOrder(rows, seed, shuffle=False)
        return order, min(len(rows), limit or len(rows))

    @property
    def has_images(self) -> bool:
        return any(dataset.images for dataset in self.datasets)

    def largest_image(self, vision: Vision | None) -> int:
        """The most tokens that one image of the run can have, or 0 if the run can have no image."""
        config = self.config
        if vision and (config.is_interactive or config.rollout.replay):
            return min(vision.most_tokens, config.rollout.max_context or vision.most_tokens)
        largest = max((dataset.largest_image for dataset in self.datasets), default=0)
        return max(
            largest,
            *(suite.largest_image(vision) for suite in self.suites.values()),
            int(not config.train.freeze_vision),
        )

    def longest_prompt(self, chat: Chat) -> int:
        """The token count of the longest prompt that fits, among the largest training rows. Defaults to 1."""
        if not (self.train and self.config.generates) or self.config.is_interactive:
            return 1
        lengths = []
        for example in self.train.largest(_LARGEST_ROWS):
            row_chat, first = shape_opening(chat, example, FirstMessages(example.messages))
            with suppress(UserError):  # the episode that uses this row reports the error
                text = row_chat.render(first.messages, first.tools)
                lengths.append(len(row_chat.encode(text, opening=True)))
        return max((length for length in lengths if length <= self.config.prompt_limit), default=1)

    def describe(self) -> Iterator[str]:
        """Lines for the start-up log: how many rows there are, and which columns were chosen."""
        for split, dataset in (("train", self.train), ("eval", self.eval)):
            if not dataset:
                continue
            is_supervised = self.config.is_supervised
            rows: Counter[tuple[str | None, str | None]] = Counter()
            for file in dataset.files:
                rows[file.prompt, file.answer] += file.rows
            if is_supervised:
                kind = "pairs" if self.config.preference.trains else "conversations"
                yield f"data.{split}: {len(dataset):,} {kind}."
            for (prompt, answer), count in () if is_supervised else rows.items():
                prompts = f"the prompt in {prompt!r}" if prompt else "no prompt"
                answers = f"the reference answer in {answer!r}" if answer else "no reference answer"
                yield f"data.{split}: {count:,} rows with {prompts} and {answers}."
            if dataset.images:
                mean, most = dataset.image_tokens / dataset.images, dataset.largest_image
                sizes = f"{mean:,.0f} tokens on average, and {most:,} at most"
                yield f"data.{split}: {dataset.images:,} images, of {sizes}."
            chosen = [name for pair in rows for name in pair[: 1 if is_supervised else 2]]
            chosen += [file.image_column for file in dataset.files]
            chosen += SIDES if self.config.preference.trains else ()
            if unread := unread_columns(dataset.columns, chosen, self.config.data, is_supervised):
                use = "are not used" if is_supervised else "reach only rewards, environments and agents"
                yield f"data.{split}: these columns {use}: {', '.join(map(repr, unread)):.300}."
