"""Sends each step's episodes to the loggers in `log.trajectories`.

All ranks write `csv` and `jsonl` together. Any other logger runs on rank 0, which gathers the text, and is
called as `log(step, prompts, responses, rewards)`. A logger that also takes `split` gets evaluation episodes
too. It may take the files' other columns as keyword arguments, each a list.
"""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate, groupby
from pathlib import Path
from textwrap import indent
from typing import Any

from megarl.config.log import LogConfig
from megarl.distributed.groups import HostGroup
from megarl.errors import RunError, UserError
from megarl.masking import redacted
from megarl.plugins import accepted_keywords, load_plugin
from megarl.samples import Trajectory
from megarl.tracking.files import FIELDS, FORMATS, write_trajectories
from megarl.tracking.tracker import Tracker, check_wandb

Rewards = list[float | None]

_ALWAYS_PASSED = ("group_id", "episode_id", "source", "dropped")
# These can be large, so a logger gets one only by naming it, and not through `**more`.
_ON_REQUEST = [name for name in FIELDS[1:] if name not in (*_ALWAYS_PASSED, "prompt", "response", "reward")]


class TensorBoardLogger:
    """Logs a step's episodes as one TensorBoard text entry."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def log(self, step: int, prompts: list[str], responses: list[str], rewards: Rewards, split: str) -> None:
        # TensorBoard renders Markdown, which leaves indented text as it is.
        parts = [
            f"**Reward {reward}**\n\n{indent(prompt, '    ')}\n\nResponse:\n\n{indent(response, '    ')}"
            for prompt, response, reward in zip(prompts, responses, rewards, strict=True)
        ]
        self._writer.add_text(f"trajectories/{split}", "\n\n".join(parts), step)


class WandbLogger:
    """Logs a step's episodes as a W&B table."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def log(
        self,
        step: int,
        prompts: list[str],
        responses: list[str],
        rewards: Rewards,
        split: str,
        row_id: list[str],
        answer: list[Any],
        extracted: list[str | None],
        scores: list[Any],
        ending: list[str],
        **more: Any,
    ) -> None:
        import wandb

        columns = {
            "step": [step] * len(prompts),
            **more,
            "row_id": row_id,
            "answer": [None if value is None else str(value) for value in answer],
            "extracted": extracted,
            "scores": list(map(json.dumps, scores)),
            "ending": list(map(str, ending)),
            "reward": rewards,
            "prompt": prompts,
            "response": responses,
        }
        rows = [list(cells) for cells in zip(*columns.values(), strict=True)]
        table = wandb.Table(list(columns), rows)
        self._tracker.send_to_wandb({f"trajectories/{split}": table}, step, commit=False)


def find_loggers(config: LogConfig) -> dict[str, Any]:
    """Loads the class or function of each logger that runs on rank 0, by its name."""
    check_wandb(config)
    built_in = {**FORMATS, "tensorboard": TensorBoardLogger, "wandb": WandbLogger}
    names = [name for name in config.trajectories if name not in FORMATS]
    plugins = {name: load_plugin(name, "log.trajectories", built_in) for name in names}
    for name, plugin in plugins.items():
        if inspect.isclass(plugin) and not hasattr(plugin, "log"):
            raise UserError(f"log.trajectories: {name} has no method log(step, prompts, responses, rewards)")
    return plugins


class TrajectoryLog:
    """Logs episodes, on every rank. A failure of `csv` or `jsonl` stops the run, and any other only warns."""

    def __init__(
        self,
        config: LogConfig,
        folder: Path,
        ranks: HostGroup,
        tracker: Tracker | None,
        secrets: Collection[str] = (),
    ) -> None:
        """Only rank 0 has a `tracker`. `secrets` are masked in notes, which hold agent output and errors."""
        self._secrets = secrets
        self._config, self._folder, self._ranks, self._tracker = config, folder, ranks, tracker
        self._loggers: dict[str, Callable[..., None]] = {}
        if tracker:
            destinations = {"tensorboard": tracker.tensorboard, "wandb": tracker if tracker.wandb else None}
            for name, plugin in find_loggers(config).items():
                destination = destinations.get(name, folder)
                with tracker.warn_on_failure(name), self._recording(name):
                    if destination is not None:  # W&B may have failed to start
                        self._loggers[name] = _log_method(plugin, destination)

    def log(self, step: int, split: str, local: Sequence[Trajectory]) -> None:
        """All ranks call this together, each with the episodes that it ran, in order."""
        local = [self._redact(episode) for episode in self._within_limit(local)]
        for name in dict.fromkeys(self._config.trajectories):
            if name in FORMATS:
                path = self._folder / f"{split}_{step:06}.{name}"
                if self._tracker:
                    self._tracker.folder.claim(f"{self._folder.name}/{path.name}", step)
                if problem := write_trajectories(path, step, local, self._ranks):
                    raise RunError(f"cannot write {path}: {problem}")
        if set(self._config.trajectories) - FORMATS.keys():
            gathered = [episode for part in self._ranks.gather_on_first(local) for episode in part]
            if gathered:
                self._call_loggers(step, split, sorted(gathered, key=lambda episode: episode.episode_id))

    def _redact(self, episode: Trajectory) -> Trajectory:
        notes = {name: redacted(text, self._secrets) for name, text in episode.notes.items()}
        return replace(episode, notes=notes)

    def _recording(self, logger: str) -> AbstractContextManager[None]:
        """Records the files that a user's logger writes, so that a rerun moves them along with megarl's."""
        assert self._tracker
        return self._tracker.folder.recording(self._folder.name) if ":" in logger else nullcontext()

    def _within_limit(self, local: Sequence[Trajectory]) -> Sequence[Trajectory]:
        """Returns this rank's episodes that are among the first `log.max_trajectories` over all ranks."""
        limit = self._config.max_trajectories
        if limit is None:
            return local
        sizes = self._ranks.merge(Counter(episode.group_id for episode in local))
        offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        kept = []
        for group_id, members in groupby(local, lambda episode: episode.group_id):
            kept += list(members)[: max(0, limit - offsets[group_id])]
        return kept

    def _call_loggers(self, step: int, split: str, trajectories: Sequence[Trajectory]) -> None:
        def column(field: str) -> list[Any]:
            return [getattr(episode, field) for episode in trajectories]

        assert self._tracker
        for name, log in self._loggers.items():
            named = inspect.signature(log).parameters
            offered = [*_ALWAYS_PASSED, *(field for field in _ON_REQUEST if field in named)]
            optional = {field: column(field) for field in offered}
            with self._tracker.warn_on_failure(name), self._recording(name):
                more = accepted_keywords(log, {"split": split, **optional})
                if split == "train" or "split" in more:
                    log(step, column("prompt"), column("response"), column("reward"), **more)


def _log_method(plugin: Any, destination: Any) -> Callable[..., None]:
    arguments = [destination] if inspect.signature(plugin).parameters else []
    return plugin(*arguments).log if isinstance(plugin, type) else plugin
