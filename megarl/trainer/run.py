"""What surrounds a recipe's loop: process groups, inputs, outputs and clean-up."""

import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from types import TracebackType
from typing import Protocol, TypeVar

import torch

from megarl.checkpoints.state import Stateful, learners
from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.files import find_files
from megarl.distributed import Layout, check_shared, open_mesh, world_size
from megarl.envs.hosted import open_tasks
from megarl.kernels.selfcheck import check_kernels
from megarl.models.pretrained import Pretrained
from megarl.resharding.export import export_model
from megarl.rollout.store import open_store
from megarl.tracking.progress import Display
from megarl.tracking.resources import peak_memory, trace
from megarl.tracking.timing import Stopwatch
from megarl.tracking.tracker import Tracker, find_loggers
from megarl.trainer import directory
from megarl.trainer.gap import check_gap
from megarl.trainer.launch import fail, first_to_fail
from megarl.trainer.resolve import resolve
from megarl.trainer.resuming import Checkpoints, seed_step
from megarl.trainer.stopping import StopRequests
from megarl.trainer.watchdog import Watchdog
from megarl.workers.actor import Actor

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Evaluator(Stateful, Protocol):
    def evaluate(self, step: int) -> Mapping[str, float]: ...


class Run:
    """Entering it checks everything that can be checked before any weights load."""

    def __init__(self, config: Config) -> None:
        self.source = Pretrained(config.model.path)
        self.config = resolve(config, self.source, world_size(), torch.cuda.is_available())
        self.dir = Path(self.config.run.dir)
        self.clock = Stopwatch()
        self.tracker: Tracker | None = None  # on rank 0
        self.datasets: dict[str, Dataset] = {}
        self.stopped = False  # before its last step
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

    def steps(self, rollouts: Evaluator, **parts: Stateful | None) -> Iterator[int]:
        """Counts from 1, or on from the newest checkpoint, which holds `rollouts` and `parts`.

        Between steps it evaluates, writes the metrics, saves, and ends early if asked to.
        """
        kept: dict[str, Stateful] = {"rollouts": rollouts} | {
            name: part for name, part in parts.items() if part
        }
        last, every = self.config.train.steps, self.config.checkpoint.every
        self._checkpoints.restore(kept)
        if self._checkpoints.step == 0:
            self._conclude(0, rollouts)
        step, longest = self._checkpoints.step, 0.0
        while step < last:
            saving = self._checkpoints.seconds or longest  # a guess, until one has been timed
            if reason := self._stop.agreed(1.25 * (longest + saving)):
                break
            step, began = step + 1, time.monotonic()
            for learner in learners(kept).values():
                learner.optimizer.schedule(step)
            with self._measured(step):
                yield step
            self._conclude(step, rollouts)
            longest = max(longest, time.monotonic() - began)
            if every and step % every == 0:
                self._save(step, kept)
        if every and step > self._checkpoints.step:
            self._save(step, kept)
        self._checkpoints.wait()
        self.stopped = step < last
        if self.stopped and self.mesh.rank == 0:
            self._stop.granted()
            saved = self._checkpoints.step
            sequel = f"resumes after step {saved}" if saved else "starts over, as there is no checkpoint"
            logger.info(f"Stopped by {reason}. The same command {sequel}.")

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds to this step's metrics. Rank 0's are the ones written."""
        self._metrics |= metrics

    def finish(self, actor: Actor) -> None:
        """Unless the run was stopped, writes the model to `hf/` and marks the run as finished."""
        if self.stopped:
            return
        self._checkpoints.wait()  # the loop may have been left early
        self._stop.finishing()
        self.display.doing("writing the model")
        export_model(actor.weights(self.config.rollout.bucket_mb), self.source, self.dir / "hf", self.mesh)
        self.mesh.barrier()
        if self.mesh.rank == 0:
            directory.set_status(self.dir, "finished")
            logger.info(f"Finished. The model is in {self.dir / 'hf'}, beside its metrics and trajectories.")

    @contextmanager
    def _measured(self, step: int) -> Iterator[None]:
        self._watchdog.progressed()
        seed_step(self.config.run.seed, step)
        self.clock.take()
        traced = step in self.config.log.profile_steps
        with (
            trace(self.dir / "profile", step, self.mesh) if traced else nullcontext(),
            self.clock.time("step"),
        ):
            yield
        self.log({"time/rollout": 0.0, "time/sync": 0.0, **self.clock.take(), **peak_memory(self.mesh)})

    def _conclude(self, step: int, rollouts: Evaluator) -> None:
        every = self.config.eval.every
        if "eval" in self.datasets and (
            step in (0, self.config.train.steps) or (every and step % every == 0)
        ):
            with self.clock.time("eval"):
                self.log(rollouts.evaluate(step))
            self.log({"time/eval": self.clock.take()["time/eval"]})
        metrics, self._metrics = self._metrics, {}
        if metrics:
            if self.tracker:
                self.tracker.log_metrics(step, metrics)
            self.display.finished(step, metrics)
            if not self.config.rollout.replay:  # whose samples may come from another policy
                check_gap(
                    metrics.get("rollout/logprob_gap", 0), step, self.config.rollout, self.mesh.rank == 0
                )

    def _save(self, step: int, parts: Mapping[str, Stateful]) -> None:
        self.display.doing("saving")
        self._checkpoints.save(step, parts)

    def _abort(self, problem: str) -> None:
        """From the watchdog's thread. Servers and graders end with this process."""
        first_to_fail()
        with suppress(AttributeError):  # the run may not have got so far
            shutil.rmtree(self.store.root, ignore_errors=True)
            self._stop.retract()
        fail(f"error: {problem}", 1)

    def _open(self) -> None:
        config = self.config
        patterns = {} if config.rollout.replay else {"train": config.data.train, "eval": config.data.eval}
        files = {split: find_files(each, f"data.{split}") for split, each in patterns.items() if each}
        self.chat = Chat(self.source.tokenizer, config.data.chat_template, config.data.chat_template_kwargs)
        if not config.rollout.replay:
            self.new_task = self.own(open_tasks(config))
        self.mesh = mesh = self.own(open_mesh(Layout.of(config.parallel, world_size())))
        self.display = self.own(Display(config.train.steps, visible=mesh.rank == 0))
        self._watchdog = self.own(Watchdog(mesh, config.run, self._abort))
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
        check_shared(self.dir, "run.dir", mesh)
        self.store = self.own(open_store(config.rollout.store, self.dir, mesh))
        self.datasets = {split: Dataset(folder) for split, folder in mesh.broadcast(folders).items()}
        digest = self.datasets["train"].digest if "train" in self.datasets else None
        self._checkpoints = self.own(Checkpoints(config, self.source, digest, mesh))
        if mesh.rank == 0:
            if done := self._checkpoints.step:
                directory.rewind(self.dir, done)
            else:
                directory.start_afresh(config)
            directory.begin(config)
            self.tracker = self.own(closing(Tracker(config, done and done + 1)))
        mesh.barrier()
        self._stop = self.own(StopRequests(config.run, mesh))
        layout = mesh.layout
        engine = "replaying saved rollouts" if config.rollout.replay else f"{config.rollout.engine} engine"
        logger.info(
            f"{config.model.path} in {config.model.dtype} on {mesh.device.type}, "
            f"TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}, {engine}. Output: {self.dir}"
        )
