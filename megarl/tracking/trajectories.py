"""Sends each step's episodes to the loggers in `log.trajectories`.

All ranks write `csv` and `jsonl` together. Any other logger runs on rank 0, which is sent the text. It is one
call, `log(step, prompts, responses, rewards)`. If it also takes `split`, it gets evaluation episodes too. It
may take the files' other columns as well, each as a list.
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

_ALWAYS_OFFERED = ("group_id", "episode_id", "source", "dropped")
# These can be large, so a logger gets one only by naming it, and not through `**more`.
_IF_NAMED = tuple(
    field for field in FIELDS[1:] if field not in (*_ALWAYS_OFFERED, "prompt", "response", "reward")
)


class TensorBoardLogger:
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
            "answer": [None if each is None else str(each) for each in answer],
            "extracted": extracted,
            "scores": list(map(json.dumps, scores)),
            "ending": list(map(str, ending)),
            "reward": rewards,
            "prompt": prompts,
            "response": responses,
        }
        rows = [list(cells) for cells in zip(*columns.values(), strict=True)]
        self._tracker.send_to_wandb(
            {f"trajectories/{split}": wandb.Table(list(columns), rows)}, step, commit=False
        )


def find_loggers(config: LogConfig) -> dict[str, Any]:
    """The class or function of each one that runs on rank 0."""
    check_wandb(config)
    built_in = {**FORMATS, "tensorboard": TensorBoardLogger, "wandb": WandbLogger}
    names = [name for name in config.trajectories if name not in FORMATS]
    found = {name: load_plugin(name, "log.trajectories", built_in) for name in names}
    for name, plugin in found.items():
        if inspect.isclass(plugin) and not hasattr(plugin, "log"):
            raise UserError(f"log.trajectories: {name} has no method log(step, prompts, responses, rewards)")
    return found


class TrajectoryLog:
    """All ranks have one, and rank 0 alone has a `tracker`. Only `csv` and `jsonl` may not fail."""

    def __init__(
        self,
        config: LogConfig,
        folder: Path,
        ranks: HostGroup,
        tracker: Tracker | None,
        secrets: Collection[str] = (),
    ) -> None:
        """The `secrets` are masked in an episode's notes, which hold an agent's output and tracebacks."""
        self._secrets = secrets
        self._config, self._folder, self._ranks, self._tracker = config, folder, ranks, tracker
        self._loggers: dict[str, Callable[..., None]] = {}
        if tracker:
            destinations = {"tensorboard": tracker.tensorboard, "wandb": tracker if tracker.wandb else None}
            for name, plugin in find_loggers(config).items():
                destination = destinations.get(name, folder)
                with tracker.tolerating(name), self._recording(name):
                    if destination is not None:  # W&B may have failed to start
                        self._loggers[name] = _log_method(plugin, destination)

    def log(self, step: int, split: str, own: Sequence[Trajectory]) -> None:
        """All ranks call this together, each with the episodes that it ran, in order."""
        own = [
            replace(each, notes={name: redacted(text, self._secrets) for name, text in each.notes.items()})
            for each in self._within_limit(own)
        ]
        for name in dict.fromkeys(self._config.trajectories):
            if name in FORMATS:
                path = self._folder / f"{split}_{step:06}.{name}"
                if self._tracker:
                    self._tracker.folder.claim(f"{self._folder.name}/{path.name}", step)
                if problem := write_trajectories(path, step, own, self._ranks):
                    raise RunError(f"cannot write {path}: {problem}")
        if set(self._config.trajectories) - FORMATS.keys():
            everyones = [each for theirs in self._ranks.gather_on_first(own) for each in theirs]
            if everyones:
                self._call_loggers(step, split, sorted(everyones, key=lambda each: each.episode_id))

    def _recording(self, logger: str) -> AbstractContextManager[None]:
        """A user's logger writes into the folder, and a rerun must move its files along with ours."""
        assert self._tracker
        return self._tracker.folder.recording(self._folder.name) if ":" in logger else nullcontext()

    def _within_limit(self, own: Sequence[Trajectory]) -> Sequence[Trajectory]:
        """Those among the first `log.max_trajectories` of all ranks'."""
        limit = self._config.max_trajectories
        if limit is None:
            return own
        sizes = self._ranks.merge(Counter(each.group_id for each in own))
        earlier = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        kept = []
        for group_id, members in groupby(own, lambda each: each.group_id):
            kept += list(members)[: max(0, limit - earlier[group_id])]
        return kept

    def _call_loggers(self, step: int, split: str, trajectories: Sequence[Trajectory]) -> None:
        def listed(field: str) -> list[Any]:
            return [getattr(each, field) for each in trajectories]

        assert self._tracker
        for name, log in self._loggers.items():
            named = inspect.signature(log).parameters
            offered = [*_ALWAYS_OFFERED, *(field for field in _IF_NAMED if field in named)]
            optional = {field: listed(field) for field in offered}
            with self._tracker.tolerating(name), self._recording(name):
                more = accepted_keywords(log, {"split": split, **optional})
                if split == "train" or "split" in more:
                    log(step, listed("prompt"), listed("response"), listed("reward"), **more)


def _log_method(plugin: Any, destination: Any) -> Callable[..., None]:
    arguments = [destination] if inspect.signature(plugin).parameters else []
    return plugin(*arguments).log if isinstance(plugin, type) else plugin
