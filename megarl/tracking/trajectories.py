"""Sends each step's episodes to the loggers in `log.trajectories`.

All ranks write `csv` and `jsonl` together. Any other logger runs on rank 0, which gathers the text, and is
called as `log(step, prompts, responses, rewards)`. A logger that also takes `split` gets evaluation episodes
too. It may take the files' other columns as keyword arguments, each a list.
"""

import importlib.util
import inspect
import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from textwrap import indent
from typing import Any

from megarl.config.run import LogConfig
from megarl.distributed.groups import HostGroup
from megarl.errors import RunError, UserError
from megarl.images import KEPT_IMAGES, image_parts, keep_file, with_image_parts
from megarl.masking import redacted
from megarl.plugins import accepted_keywords, load_plugin
from megarl.samples import Trajectory
from megarl.tracking.files import FIELDS, FORMATS, write_trajectories
from megarl.tracking.tracker import Tracker

_ESSENTIAL = ("reward", "prompt", "response")
_ALWAYS_PASSED = ("group_id", "episode_id", "source", "dropped")
# These can be large, so a logger gets one only by naming it, and not through `**more`.
_ON_REQUEST = [name for name in FIELDS[1:] if name not in (*_ALWAYS_PASSED, *_ESSENTIAL)]


def _log_to_tensorboard(tracker: Tracker, step: int, split: str, episodes: Sequence[Trajectory]) -> None:
    """Logs one text entry. TensorBoard renders Markdown, which leaves indented text as it is."""
    parts = []
    for episode in episodes:
        prompt, response = indent(episode.prompt, "    "), indent(episode.response, "    ")
        parts.append(f"**Reward {episode.reward}**\n\n{prompt}\n\nResponse:\n\n{response}")
    tracker.tensorboard.add_text(f"trajectories/{split}", "\n\n".join(parts), step)


def _log_to_wandb(tracker: Tracker, step: int, split: str, episodes: Sequence[Trajectory]) -> None:
    """Logs one table, unless W&B has failed to start."""
    if not tracker.wandb:
        return
    import wandb

    fields = [*_ALWAYS_PASSED, "row_id", "answer", "extracted", "scores", "ending", *_ESSENTIAL]
    rows = []
    for episode in episodes:
        cells = {name: getattr(episode, name) for name in fields}
        cells["answer"] = None if episode.answer is None else str(episode.answer)
        cells["scores"], cells["ending"] = json.dumps(episode.scores), str(episode.ending)
        rows.append([step, *cells.values()])
    tracker.send_to_wandb({f"trajectories/{split}": wandb.Table(["step", *fields], rows)}, step, commit=False)


def _log_to_plugin(log: Callable[..., None], step: int, split: str, episodes: Sequence[Trajectory]) -> None:
    def column(name: str) -> list[Any]:
        return [getattr(episode, name) for episode in episodes]

    named = inspect.signature(log).parameters
    offered = [*_ALWAYS_PASSED, *(name for name in _ON_REQUEST if name in named)]
    more = accepted_keywords(log, {"split": split} | {name: column(name) for name in offered})
    if split == "train" or "split" in more:
        log(step, column("prompt"), column("response"), column("reward"), **more)


_BUILT_IN = {"tensorboard": _log_to_tensorboard, "wandb": _log_to_wandb}


def find_loggers(config: LogConfig) -> dict[str, Any]:
    """Loads the class or function of each logger that runs on rank 0, by its name."""
    if "wandb" in config.trajectories and not config.wandb_project:
        raise UserError("log.trajectories=wandb needs log.wandb_project")
    if config.wandb_project and not importlib.util.find_spec("wandb"):
        raise UserError("log.wandb_project needs the wandb package: install megarl's `wandb` extra")
    names = [name for name in config.trajectories if name not in FORMATS]
    plugins = {name: load_plugin(name, "log.trajectories", {**FORMATS, **_BUILT_IN}) for name in names}
    for name, plugin in plugins.items():
        if inspect.isclass(plugin) and not hasattr(plugin, "log"):
            raise UserError(f"log.trajectories: {name} has no method log(step, prompts, responses, rewards)")
    return plugins


@dataclass
class TrajectoryLog:
    """Logs episodes, on every rank. A failure of `csv` or `jsonl` stops the run, and any other only warns."""

    config: LogConfig
    folder: Path
    ranks: HostGroup
    tracker: Tracker | None  # only rank 0 has one
    secrets: Collection[str] = field(default=(), repr=False)  # masked in notes: agent output and errors

    def __post_init__(self) -> None:
        self._loggers: dict[str, Callable[[int, str, Sequence[Trajectory]], None]] = {}
        if self.tracker:
            for name, plugin in find_loggers(self.config).items():
                if name in _BUILT_IN:
                    self._loggers[name] = partial(plugin, self.tracker)
                    continue
                with self.tracker.warn_on_failure(name), self._recording(name):
                    arguments = [self.folder] if inspect.signature(plugin).parameters else []
                    log = plugin(*arguments).log if isinstance(plugin, type) else plugin
                    self._loggers[name] = partial(_log_to_plugin, log)

    def log(self, step: int, split: str, local: Sequence[Trajectory]) -> None:
        """All ranks call this together, each with the episodes that it ran, in order."""
        local = [self._redact(episode) for episode in self._within_limit(local)]
        local = list(map(self._keep_images, local)) if self.config.trajectories else local
        for name in dict.fromkeys(self.config.trajectories):
            if name in FORMATS:
                path = self.folder / f"{split}_{step:06}.{name}"
                if self.tracker:
                    self.tracker.folder.claim(f"{self.folder.name}/{path.name}", step)
                if problem := write_trajectories(path, step, local, self.ranks):
                    raise RunError(f"cannot write {path}: {problem}")
        if set(self.config.trajectories) - FORMATS.keys():
            gathered = [episode for part in self.ranks.gather_on_first(local) for episode in part]
            gathered.sort(key=lambda episode: episode.episode_id)
            if gathered and self.tracker:
                for name, log in self._loggers.items():
                    with self.tracker.warn_on_failure(name), self._recording(name):
                        log(step, split, gathered)

    def _redact(self, episode: Trajectory) -> Trajectory:
        notes = {name: redacted(text, self.secrets) for name, text in episode.notes.items()}
        return replace(episode, notes=notes)

    def _keep_images(self, episode: Trajectory) -> Trajectory:
        """Copies the episode's images into the run folder. Their paths become relative to `folder`."""
        if not (paths := {part["image"] for part in image_parts(episode.messages)}):
            return episode
        kept = self.folder.parent / KEPT_IMAGES
        try:
            parts = {
                path: {"type": "image", "image": f"../{kept.name}/{keep_file(path, kept)}"} for path in paths
            }
        except OSError as error:
            raise RunError(f"cannot copy an image to {kept}: {error}") from error
        return replace(episode, messages=with_image_parts(episode.messages, parts))

    def _recording(self, logger: str) -> AbstractContextManager[None]:
        """Records the files that a user's logger writes, so that a rerun moves them along with megarl's."""
        assert self.tracker
        return self.tracker.folder.recording(self.folder.name) if ":" in logger else nullcontext()

    def _within_limit(self, local: Sequence[Trajectory]) -> Sequence[Trajectory]:
        """Returns this rank's episodes that are among the first `log.max_trajectories` over all ranks."""
        limit = self.config.max_trajectories
        if limit is None:
            return local
        sizes = self.ranks.merge(Counter(episode.group_id for episode in local))
        offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        groups = groupby(local, lambda episode: episode.group_id)
        return [episode for key, group in groups for episode in islice(group, max(0, limit - offsets[key]))]
