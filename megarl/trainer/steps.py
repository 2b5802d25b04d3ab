"""What happens around each step of a loop: the schedule, evaluation, metrics, checkpoints and stopping."""

import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from megarl.checkpoints.parts import Parts, Stateful
from megarl.config import Config
from megarl.data.order import derive_seed
from megarl.distributed.ranks import Mesh
from megarl.errors import first_line
from megarl.tracking.resources import peak_memory, trace
from megarl.trainer.best import BestModel
from megarl.trainer.out_of_memory import BudgetRecord
from megarl.trainer.reporter import Reporter
from megarl.trainer.resuming import Checkpoints
from megarl.trainer.stopping import StopRequests
from megarl.trainer.watchdog import Watchdog
from megarl.workers.actor import Actor
from megarl.workers.trial import try_worst_micro_batch

logger = logging.getLogger(__name__)

TRIAL_DEVICES = ("cuda",)
"""Where the worst micro-batch is tried first. On a CPU that would take minutes."""

_SHORT_SAMPLE = 256  # tokens; the trial fills its micro-batch with such samples where no length is known


class RolloutSource(Stateful, Protocol):
    """What the steps need of `Rollouts`."""

    parts: Mapping[str, Stateful]  # that it was opened with, under their usual names

    def evaluate(self, step: int) -> Mapping[str, float]: ...


@dataclass
class _OpenStep:
    """One that the loop has been given, and has not come back from."""

    began: float
    revisions: list[int]  # of the learners' weights when it began
    profiler: ExitStack


class Steps:
    """All ranks call its methods together."""

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        reporter: Reporter,
        checkpoints: Checkpoints,
        stop: StopRequests,
        watchdog: Watchdog,
        record: BudgetRecord,
        longest_prompt: Callable[[], int],
    ) -> None:
        self._config, self._mesh, self._reporter = config, mesh, reporter
        self._checkpoints, self._stop, self._watchdog = checkpoints, stop, watchdog
        self._record, self._longest_prompt = record, longest_prompt
        self._states: dict[str, Any] = {}  # on rank 0, the parts' from before the open step, if it is unsaved
        self.done = checkpoints.step
        self.started = False  # the loop has asked for steps
        self.stopped = False  # on request, before the last
        self._open: _OpenStep | None = None
        self._evaluated = self.done  # the last step that needs no evaluation any more
        self._best = BestModel(config, mesh) if config.checkpoint.best and config.train.steps else None
        self._longest = 0.0  # seconds of a step with its evaluation

    def count(self, rollouts: RolloutSource, named: Mapping[str, Stateful | None]) -> Iterator[int]:
        if self.stopped:
            return
        self.settle()
        self._rollouts, self._parts = rollouts, _all_parts(rollouts, named)
        if (
            self._config.checkpoint.every and self._config.train.steps
        ):  # what cannot be saved is found now, not at the first save
            _ = self._parts.states(), self._parts.slices
        if not self.started:
            self._start()
        while self.done < self._config.train.steps:
            self._keep_states()
            saving = self._checkpoints.seconds or self._longest  # a guess, until one has been timed
            if reason := self._stop.agreed(self._mesh, 1.25 * (self._longest + saving)):
                self._stop_early(reason)
                return
            self._begin_step()
            yield self.done + 1
            self._end_step(is_last=self.done + 1 == self._config.train.steps)
        self.settle()

    def settle(self) -> None:
        """Keeps all that has been done, also of a step that the loop left with `break`."""
        if self._open and self._has_done_work(self._open):
            self._end_step(is_last=True)
        elif self._open:
            self.abandon()
            self._reporter.write(self.done + 1)
            if self._evaluated < self.done:
                self._evaluate()
                self._report()
        if self._is_unsaved:
            self._save()
        self._checkpoints.wait()

    def stop_for(self, cause: str) -> None:
        """Gives up the open step, which all ranks have left at one point, and saves those before it."""
        is_untouched = self._open is not None and self._revisions() == self._open.revisions
        self.abandon()
        if is_untouched:
            self._evaluated = self.done
            self._stop_early(cause)
            self._mesh.barrier()  # as the first rank to exit ends the others

    @property
    def can_rescue(self) -> bool:
        """Whether there are unsaved steps, and the open step has not changed their weights yet."""
        return self._is_unsaved and self._open is not None and self._revisions() == self._open.revisions

    def rescue(self, saves: bool) -> bool:
        """As the run fails, waits for a save in progress, and perhaps saves the finished steps.

        Any thread may call this, while the main one is stuck. Returns whether it worked.
        """
        try:
            if saves:
                self._checkpoints.rescue(self.done, self._parts, self._states)
            else:
                self._checkpoints.finish_writing()
        except Exception as error:  # it must not take the place of the failure that ends the run
            logger.warning(f"the steps since the last whole checkpoint were not saved: {first_line(error)}")
            return False
        if self.done:
            saved = self._checkpoints.step
            sequel = f"resumes after step {saved}" if saved else "starts over, as there is no checkpoint"
            logger.info(f"After {self.done} finished steps, a restart {sequel}.")
        return True

    def abandon(self) -> None:
        """It involves no other rank, so it is safe after an exception."""
        if self._open:
            self._open.profiler.close()
        self._open = None

    def _start(self) -> None:
        self.started = True
        self._checkpoints.restore(self._parts)
        if recorded := self._mesh.broadcast(self._record.load() if self._mesh.rank == 0 else None):
            for actor in self._actors:
                actor.budget.lower(recorded)
        if self._mesh.device.type in TRIAL_DEVICES and self._actors and self.done < self._config.train.steps:
            self._try_worst_micro_batch(self._actors[0])
        if self.done == 0:
            self._evaluate()
            self._report()

    def _try_worst_micro_batch(self, actor: Actor) -> None:
        self._reporter.display.doing("trying the worst micro-batch")
        longest, most = worst_lengths(self._config, actor.source.architecture.context, self._longest_prompt())
        tokens = try_worst_micro_batch(actor, list(self._parts.learners.values()), longest, most)
        self._record_budget()
        peak = peak_memory(self._mesh).get("memory/reserved_gib")  # which also resets it for the first step
        size = f", in {peak:.1f} GiB" if peak else ""
        logger.info(f"A micro-batch of {tokens} tokens fits{size}. That covers samples of {longest} tokens.")

    @property
    def _actors(self) -> list[Actor]:
        return [learner for learner in self._parts.learners.values() if isinstance(learner, Actor)]

    @property
    def _is_unsaved(self) -> bool:
        return self.started and self._config.checkpoint.every > 0 and self.done > self._checkpoints.step

    def _keep_states(self) -> None:
        """For `rescue`: by the time that a step's update fails, the step has taken its prompts."""
        self._checkpoints.mark_step()
        self._states = self._parts.states() if self._is_unsaved and self._mesh.rank == 0 else {}

    def _record_budget(self) -> dict[str, float]:
        """Keeps a budget that has fallen for the next start, and returns it as a metric."""
        configured = self._config.train.micro_batch_tokens
        tokens = min(
            (actor.budget.tokens for actor in self._actors if actor.budget.has_fallen), default=configured
        )
        if tokens >= configured:
            return {}
        if self._mesh.rank == 0:
            self._record.lower(tokens)
        return {"memory/micro_batch_tokens": tokens}

    def _begin_step(self) -> None:
        step, profiler = self.done + 1, ExitStack()
        self._watchdog.progressed()
        seed_step(self._config.run.seed, step)
        for learner in self._parts.learners.values():
            learner.optimizer.schedule(step)
        self._reporter.clock.take()
        if step in self._config.log.profile_steps:
            profiler.enter_context(trace(Path(self._config.run.dir, "profile"), step, self._mesh))
        self._open = _OpenStep(time.monotonic(), self._revisions(), profiler)

    def _has_done_work(self, step: _OpenStep) -> bool:
        """It has taken a rollout or changed weights."""
        return self._reporter.clock.seconds("train") > 0 or self._revisions() != step.revisions

    def _end_step(self, is_last: bool) -> None:
        assert self._open, "the loop has gone on after run.finish"
        config, reporter, began = self._config, self._reporter, self._open.began
        seconds = {"time/rollout": 0.0, "time/sync": 0.0, "time/step": time.monotonic() - began}
        self.abandon()
        self.done += 1
        reporter.log({**seconds, **reporter.clock.take(), **peak_memory(self._mesh), **self._record_budget()})
        if is_last or _is_due(self.done, config.eval.every):
            self._evaluate()
        self._report()
        self._longest = max(self._longest, time.monotonic() - began)
        if _is_due(self.done, config.checkpoint.every):
            self._save()

    def _report(self) -> None:
        metrics = self._reporter.write(self.done)
        if self._best and self._actors:
            self._best.consider(self.done, metrics, self._actors[0])

    def _evaluate(self) -> None:
        self._evaluated = self.done
        if self._config.data.eval:
            began = time.perf_counter()
            self._reporter.log(self._rollouts.evaluate(self.done))
            self._reporter.log({"time/eval": time.perf_counter() - began})

    def _save(self) -> None:
        self._reporter.display.doing("saving")
        self._checkpoints.save(self.done, self._parts)

    def _stop_early(self, reason: str) -> None:
        self.settle()
        self.stopped = True
        if self._mesh.rank == 0:
            self._stop.granted(reason)
            saved = self._checkpoints.step
            sequel = f"resumes after step {saved}" if saved else "starts over, as there is no checkpoint"
            logger.info(f"Stopped by {reason}. The same command {sequel}.")

    def _revisions(self) -> list[int]:
        return [learner.revision for learner in self._parts.learners.values()]


def worst_lengths(config: Config, positions: int, longest_prompt: int) -> tuple[int, int | None]:
    """The longest sample that the settings provide for, and the most tokens in an update if that is known.

    The model's own `positions` say nothing of the samples, and must not stop a run whose samples are short.
    So only the data's `longest_prompt`, `rollout.max_new_tokens` and the limits that the user has set count.
    """
    rollout, context = config.rollout, config.rollout.max_context or positions
    if config.generates and not config.is_interactive:
        longest = min((config.data.max_prompt_tokens or longest_prompt) + rollout.max_new_tokens, context) - 1
        episodes = (config.train.prompts_per_update or rollout.prompts_per_step) * rollout.group_size
        return max(longest, 1), episodes * min(config.prompt_limit + rollout.max_new_tokens, context)
    if context < positions and not rollout.replay:
        return max(context - 1, 1), None
    one_reply = rollout.max_new_tokens if config.generates else _SHORT_SAMPLE
    return min(one_reply, context), None


def seed_step(seed: int, step: int) -> None:
    """megarl draws nothing from the global generators, but a plug-in may. So they need no saving."""
    derived = derive_seed(seed, "step", step) % 2**32
    random.seed(derived)
    np.random.seed(derived)
    torch.manual_seed(derived)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _all_parts(rollouts: RolloutSource, named: Mapping[str, Stateful | None]) -> Parts:
    """The actor, the critic and the algorithm are saved and scheduled, even if the loop omits them."""
    parts: dict[str, Stateful] = {"rollouts": rollouts}
    parts |= {name: part for name, part in named.items() if part is not None}
    for name, part in getattr(rollouts, "parts", {}).items():
        if not any(part is other for other in parts.values()):
            parts[f"{name}_of_rollouts" if name in parts else name] = part
    # Commit 2cbe135 saved only the parts that the loop named.
    return Parts(parts, optional=parts.keys() - named.keys() - {"actor"})
