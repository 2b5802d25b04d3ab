"""What a run reads beside its model: prompts, the chat template, and the reward or environment."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.files import find_files
from megarl.envs.hosted import open_tasks
from megarl.envs.task import Task
from megarl.models.pretrained import Pretrained


@dataclass
class Inputs:
    config: Config
    chat: Chat
    new_task: Callable[[], Task] | None  # None in a replay
    files: Mapping[str, list[Path]]  # by split: `train` or `eval`
    train: Dataset | None = None  # once `use_rows` is called, and if there are files
    eval: Dataset | None = None

    def check_rows(self, cache: Path) -> None:
        """One rank copies the files' rows to `cache`, checking each."""
        for split, files in self.files.items():
            folder = build_dataset(
                files, self.config.data, cache / split, needs_prompt=not self.config.env.cls
            )
            if messages := Dataset(folder)[0].messages:
                self.chat.render(messages)  # a broken template fails here

    def use_rows(self, cache: Path) -> None:
        self.train = Dataset(cache / "train") if "train" in self.files else None
        self.eval = Dataset(cache / "eval") if "eval" in self.files else None


@contextmanager
def open_inputs(config: Config, source: Pretrained) -> Iterator[Inputs]:
    """It involves no other rank."""
    data, replays = config.data, bool(config.rollout.replay)
    patterns = {} if replays else {"train": data.train, "eval": data.eval}
    files = {split: find_files(each, f"data.{split}") for split, each in patterns.items() if each}
    chat = Chat(source.tokenizer, data.chat_template, data.chat_template_kwargs)
    tasks = open_tasks(config.env, config.reward, config.rollout.max_new_tokens, has_prompts=bool(data.train))
    with nullcontext() if replays else tasks as new_task:
        yield Inputs(config, chat, new_task, files)
