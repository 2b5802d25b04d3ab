"""Trajectory loggers. One is a single method, `log(step, prompts, responses, rewards)`.

A logger that also takes `split` gets evaluation episodes too. It may take the lists `group_id`,
`episode_id`, `source` and `dropped` as well.
"""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from textwrap import indent
from typing import Any

from torch.utils.tensorboard import SummaryWriter

Rewards = list[float | None]


def _rows(
    step: int, prompts: list[str], responses: list[str], rewards: Rewards, more: Any
) -> Iterator[dict[str, Any]]:
    columns = {**more, "reward": rewards, "prompt": prompts, "response": responses}
    return (
        {"step": step, **dict(zip(columns, cells, strict=True))}
        for cells in zip(*columns.values(), strict=True)
    )


def _file(folder: Path, split: str, step: int, suffix: str) -> Path:
    folder.mkdir(exist_ok=True)
    return folder / f"{split}_{step:06}.{suffix}"


class CsvLogger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def log(
        self, step: int, prompts: list[str], responses: list[str], rewards: Rewards, split: str, **more: Any
    ) -> None:
        rows = list(_rows(step, prompts, responses, rewards, more))
        # The byte-order mark tells Excel that this is UTF-8.
        with _file(self._folder, split, step, "csv").open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(rows[0])
            writer.writerows(map(_inert, row.values()) for row in rows)


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running model text as a formula."""
    risky = isinstance(cell, str) and (
        cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    )
    return f"'{cell}" if risky else cell


class JsonlLogger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def log(
        self, step: int, prompts: list[str], responses: list[str], rewards: Rewards, split: str, **more: Any
    ) -> None:
        with _file(self._folder, split, step, "jsonl").open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in _rows(step, prompts, responses, rewards, more))


class TensorBoardLogger:
    def __init__(self, writer: SummaryWriter) -> None:
        self._writer = writer

    def log(self, step: int, prompts: list[str], responses: list[str], rewards: Rewards, split: str) -> None:
        # TensorBoard renders Markdown, which leaves indented text as it is.
        parts = [
            f"**Reward {reward}**\n\n{indent(prompt, '    ')}\n\nResponse:\n\n{indent(response, '    ')}"
            for prompt, response, reward in zip(prompts, responses, rewards, strict=True)
        ]
        self._writer.add_text(f"trajectories/{split}", "\n\n".join(parts), step)


class WandbLogger:
    def __init__(self, run: Any) -> None:
        self._run = run

    def log(
        self, step: int, prompts: list[str], responses: list[str], rewards: Rewards, split: str, **more: Any
    ) -> None:
        import wandb

        rows = list(_rows(step, prompts, responses, rewards, more))
        table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        self._run.log({f"trajectories/{split}": table}, step=step, commit=False)
