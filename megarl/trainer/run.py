"""What surrounds a recipe's loop: process groups, inputs, outputs and clean-up."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TypeVar

import torch

from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.files import find_files
from megarl.distributed import Layout, open_mesh, world_size
from megarl.envs.hosted import Environments
from megarl.envs.task import GradedReply, Task
from megarl.errors import UserError
from megarl.kernels.selfcheck import check_kernels
from megarl.models.pretrained import Pretrained
from megarl.resharding.export import export_model
from megarl.rewards.grader import Grader
from megarl.rollout.store import open_store
from megarl.tracking.progress import Display
from megarl.tracking.resources import peak_memory, trace
from megarl.tracking.timing import Stopwatch
from megarl.tracking.tracker import Tracker, find_loggers
from megarl.trainer import directory
from megarl.trainer.gap import check_gap
from megarl.trainer.launch import first_to_fail
from megarl.trainer.resolve import resolve
from megarl.workers.actor import Actor

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Run:
    """Entering it checks everything that can be checked before any weights load."""

    def __init__(self, config: Config) -> None:
        self.source = Pretrained(config.model.path)
        self.config = resolve(config, self.source, world_size(), torch.cuda.is_available())
        self.dir = Path(self.config.run.dir)
        self.clock = Stopwatch()
        self.tracker: Tracker | None = None  # on rank 0
        self.datasets: dict[str, Dataset] = {}
        self._metrics: dict[str, float] = {}
        self._resources = ExitStack()

    def __enter__(self) -> "Run":
        with self._resources:  # closes what was opened, if opening the rest fails
            self._open()
            self._resources = self._resources.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error:
            first_to_fail()  # decided now, because cleaning up can make other ranks fail too
        self._resources.__exit__(kind, error, traceback)

    def own(self, resource: AbstractContextManager[T]) -> T:
        """Enters `resource`, and leaves it when the run ends."""
        return self._resources.enter_context(resource)

    def steps(self, evaluate: Callable[[int], Mapping[str, float]]) -> Iterator[int]:
        """Counts from 1. Between steps it evaluates when that is due, and writes the metrics."""
        last, every = self.config.train.steps, self.config.eval.every
        for step in range(last + 1):
            self.clock.take()
            if step:
                traced = step in self.config.log.profile_steps
                with (
                    trace(self.dir / "profile", step, self.mesh) if traced else nullcontext(),
                    self.clock.time("step"),
                ):
                    yield step
                self.log(
                    {"time/rollout": 0.0, "time/sync": 0.0, **self.clock.take(), **peak_memory(self.mesh)}
                )
            if "eval" in self.datasets and (step in (0, last) or (every and step % every == 0)):
                with self.clock.time("eval"):
                    self.log(evaluate(step))
                self.log({"time/eval": self.clock.take()["time/eval"]})
            if self._metrics:
                if self.tracker:
                    self.tracker.log_metrics(step, self._metrics)
                self.display.finished(step, self._metrics)
                if not self.config.rollout.replay:  # whose samples may come from another policy
                    gap = self._metrics.get("rollout/logprob_gap", 0)
                    check_gap(gap, step, self.config.rollout, warn=self.mesh.rank == 0)
                self._metrics = {}

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds to this step's metrics. Rank 0's are the ones written."""
        self._metrics |= metrics

    def finish(self, actor: Actor) -> None:
        """Writes the model to `hf/`, and marks the run as finished."""
        self.display.doing("writing the model")
        export_model(actor.weights(self.config.rollout.bucket_mb), self.source, self.dir / "hf", self.mesh)
        if self.mesh.rank == 0:
            directory.set_status(self.dir, "finished")
            logger.info(f"Finished. The model is in {self.dir / 'hf'}, beside its metrics and trajectories.")

    def _open_tasks(self) -> Callable[[], Task]:
        config = self.config
        grader = (
            self.own(closing(Grader(config.reward, config.rollout.max_new_tokens)))
            if config.reward.fn
            else None
        )
        if grader and not config.env.cls:
            return partial(GradedReply, grader)
        environments = Environments(config.env, grader)
        if getattr(environments.cls, "needs_prompt", False) and not config.data.train:
            raise UserError(f"env.cls={config.env.cls} takes its prompts from data.train, which is not set")
        return environments

    def _open(self) -> None:
        config = self.config
        patterns = {} if config.rollout.replay else {"train": config.data.train, "eval": config.data.eval}
        files = {split: find_files(each, f"data.{split}") for split, each in patterns.items() if each}
        self.chat = Chat(self.source.tokenizer, config.data.chat_template, config.data.chat_template_kwargs)
        if not config.rollout.replay:
            self.new_task = self._open_tasks()
        self.mesh = mesh = self.own(open_mesh(Layout.of(config.parallel, world_size())))
        self.display = self.own(Display(config.train.steps, visible=mesh.rank == 0))
        check_kernels(mesh.device, getattr(torch, config.model.dtype))
        folders = None
        if mesh.rank == 0:
            self.own(directory.lock_directory(self.dir))
            cache = self.dir / ".data"
            folders = {
                split: build_dataset(each, config.data, cache / split, needs_prompt=not config.env.cls)
                for split, each in files.items()
            }
            for folder in folders.values():
                if messages := Dataset(folder)[0].messages:
                    self.chat.render(messages)  # a broken template fails here
            find_loggers(config.log)
            directory.begin(config)
            self.tracker = self.own(closing(Tracker(config)))
        self.store = self.own(open_store(config.rollout.store, self.dir, mesh))
        self.datasets = {split: Dataset(folder) for split, folder in mesh.broadcast(folders).items()}
        layout = mesh.layout
        engine = "replaying saved rollouts" if config.rollout.replay else f"{config.rollout.engine} engine"
        logger.info(
            f"{config.model.path} in {config.model.dtype} on {mesh.device.type}, "
            f"TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}, {engine}. Output: {self.dir}"
        )
