"""The rows of `data.train` and `data.eval`, and the order in which a run takes them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megarl.chat.template import Chat
from megarl.config import Config
from megarl.data.dataset import Dataset
from megarl.data.order import BalancedSubset, PromptOrder, derive_seed
from megarl.data.rows import NO_ROWS
from megarl.data.sampling import SampledOrder
from megarl.distributed.groups import HostGroup
from megarl.errors import UserError
from megarl.rollout.runner import shape_opening
from megarl.rollout.task import FirstMessages

_LARGEST_ROWS = 64  # by their bytes, among which the longest prompt is sought


def data_entries(config: Config) -> dict[str, list[str]]:
    """The entries of `data.train` and of `data.eval`, by split, for the splits that the run reads."""
    given = {"train": config.data.train if config.train.steps else [], "eval": config.data.eval}
    return {} if config.rollout.replay else {split: entries for split, entries in given.items() if entries}


@dataclass(frozen=True)
class RunRows:
    """The checked rows of both splits. A split without files is None."""

    config: Config
    train: Dataset | None
    eval: Dataset | None

    @classmethod
    def open(cls, config: Config, cache: Path) -> "RunRows":
        """`Inputs.check_rows` has copied the rows to `cache`."""
        datasets = {split: Dataset(cache / split) for split in data_entries(config)}
        return cls(config, datasets.get("train"), datasets.get("eval"))

    def training_order(self, ranks: HostGroup | None = None) -> PromptOrder:
        """`data.sampler` applies if there are `ranks`, over which it shares the scores that it sees."""
        data, seed = self.config.data, self.config.run.seed
        if self.train is None:
            return PromptOrder(NO_ROWS, seed, data.shuffle)
        if data.sampler and ranks:
            return SampledOrder(self.train, seed, data, ranks)
        return PromptOrder(self.train, seed, data.shuffle, data.weights)

    def evaluation_order(self) -> tuple[PromptOrder, int]:
        """The order, and how many of its first positions an evaluation takes."""
        rows, limit = self.eval, self.config.eval.max_prompts
        assert rows
        seed = derive_seed(self.config.run.seed, "eval")
        order = BalancedSubset(rows, seed, limit) if limit else PromptOrder(rows, seed, shuffle=False)
        return order, min(len(rows), limit or len(rows))

    def longest_prompt(self, chat: Chat) -> int:
        """In tokens, among the largest training rows that are not skipped. It is 1 without such prompts."""
        if not (self.train and self.config.generates) or self.config.is_interactive:
            return 1
        lengths = []
        for example in self.train.largest(_LARGEST_ROWS):
            own, opening = shape_opening(chat, example, FirstMessages(example.messages))
            with suppress(UserError):  # the episode that draws this row reports it
                lengths.append(len(own.encode(own.render(opening.messages, opening.tools), opening=True)))
        return max((length for length in lengths if length <= self.config.prompt_limit), default=1)

    def describe(self) -> Iterator[str]:
        """Says how many rows there are, and which columns were chosen."""
        for split, dataset in (("train", self.train), ("eval", self.eval)):
            if dataset and self.config.sft.enabled:
                yield f"data.{split}: {len(dataset):,} conversations."
                continue
            rows: dict[tuple[str | None, str | None], int] = {}
            for file in dataset.files if dataset else ():
                rows[file.prompt, file.answer] = rows.get((file.prompt, file.answer), 0) + file.rows
            for (prompt, answer), count in rows.items():
                prompts = f"the prompt in {prompt!r}" if prompt else "no prompt"
                answers = f"the reference answer in {answer!r}" if answer else "no reference answer"
                yield f"data.{split}: {count:,} rows with {prompts} and {answers}."
