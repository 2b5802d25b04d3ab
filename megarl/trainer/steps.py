"""The work around each step of a loop: the LR schedule, evaluation, metrics, checkpoints and stopping."""

import logging
import random
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from megarl.checkpoints.identity import measurement, suite_identity
from megarl.checkpoints.models import BestModel
from megarl.checkpoints.parts import Parts, Stateful
from megarl.checkpoints.resuming import Checkpoints, Snapshot
from megarl.config import Config
from megarl.data.order import derive_seed
from megarl.errors import GapTooLarge, Interrupted, StepAbandoned, first_line
from megarl.samples import Rollout
from megarl.tracking.resources import peak_memory, trace
from megarl.trainer.reporter import Reporter
from megarl.trainer.startup import RankContext
from megarl.trainer.stopping import StopRequests
from megarl.workers.trainee import Trainee
from megarl.workers.trial import try_worst_micro_batch

logger = logging.getLogger(__name__)

TRIAL_DEVICES = ("cuda",)
"""The devices on which the worst-case micro-batch is tried at start-up. On a CPU it would take minutes."""

_SHORT_SAMPLE = 256  # tokens; the trial fills its micro-batch with such samples where no length is known


class Rollouts(Stateful, Protocol):
    """The source of each step's samples."""

    parts: Mapping[str, Stateful]  # the actor, critic and so on that it was opened with, by default name

    def collect(self, step: int) -> AbstractContextManager[Rollout]:
        """Yields the step's samples, and frees them when the block ends. The block is timed as training."""

    def evaluate(self, step: int, suite: str | None = None) -> Mapping[str, float]:
        """Evaluates the weights after `step` on `data.eval` or a suite. `run.steps` calls this when due."""


@dataclass
class _OpenStep:
    """A step that has been yielded to the loop, and that the loop has not finished."""

    began: float
    revisions: list[int]  # of the learners' weights when it began
    profiler: ExitStack


class Steps:
    """Counts a loop's steps, and does the work between them. All ranks call its methods together."""

    def __init__(
        self, context: RankContext, reporter: Reporter, checkpoints: Checkpoints, stop: StopRequests
    ) -> None:
        assert context.mesh
        self._context, self._config, self._mesh = context, context.config, context.mesh
        self._reporter, self._checkpoints, self._stop = reporter, checkpoints, stop
        self._best = None
        if self._config.checkpoint.best and self._config.train.steps:
            rows = context.rows.suites.get(
                self._config.suite_of(self._config.checkpoint.best) or "", context.rows
            )
            identity = (
                checkpoints.identity
                if rows is context.rows
                else suite_identity(rows.config, checkpoints.identity)
            )
            measured_by = measurement(rows.config, identity, rows.eval.digest if rows.eval else None)
            self._best = BestModel(self._config, self._mesh, context.folder, measured_by)
        # The steps between the evaluations of each suite. None stands for `data.eval`.
        self._intervals: dict[str | None, int] = (
            {None: self._config.eval.every} if self._config.data.eval else {}
        )
        self._intervals |= {name: rows.config.eval.every for name, rows in context.rows.suites.items()}
        self._rollouts: Rollouts | None = None  # until the loop asks for steps
        self._parts = Parts({})
        # The state after the last finished step. By the time an update fails, more prompts have been taken.
        self._snapshot: Snapshot | None = None
        self._snapshot_revisions: list[int] = []
        self._save_lock = threading.Lock()  # `rescue` never releases it
        self.done = self._resumed_at = checkpoints.step
        self.started = False  # the loop has asked for steps
        self.stopped = False  # on request, before the last step
        self._open: _OpenStep | None = None
        self._evaluated = self.done  # the last step that needs no evaluation any more
        self._longest_step = 0.0  # in seconds, with its evaluation

    def count(self, rollouts: Rollouts, named: Mapping[str, Stateful | None]) -> Iterator[int]:
        if self.stopped:
            return
        self.flush()
        self._rollouts, self._parts = rollouts, _all_parts(rollouts, named)
        if self._config.checkpoint.every and self._config.train.steps:
            _ = self._parts.states(), self._parts.slices  # fail now if a part cannot be saved
        if not self.started:
            self._start()
        while self.done < self._config.train.steps:
            self._take_snapshot()
            save_seconds = self._checkpoints.seconds or self._longest_step  # a guess until a save is timed
            if reason := self._stop.agree_on_reason(self._mesh, 1.25 * (self._longest_step + save_seconds)):
                self._stop_early(reason)
                return
            self._begin_step()
            yield self.done + 1
            self._end_step(is_last=self.done + 1 == self._config.train.steps)
        self.flush()

    def flush(self) -> None:
        """Reports and saves all work so far, including a step that the loop left with `break`."""
        if self._open and self._has_done_work(self._open):
            self._end_step(is_last=True)
        elif self._open:
            self.abandon()
            self._reporter.write(self.done + 1)
            if self._evaluated < self.done:
                self._save_before_evaluation()
                self._evaluate(list(self._intervals))
                self._report()
        if self.is_unsaved:
            self._save()
        self._checkpoints.wait()

    def stop_after_error(self, error: StepAbandoned) -> None:
        """Abandons the open step, which all ranks left at the same point, and saves the steps before it.

        If that step has already updated the weights, the earlier weights are gone, so it counts as done.
        """
        if self._open and self._revisions() != self._open.revisions:
            self._end_step(is_last=True, may_evaluate=False)
        elif isinstance(error, GapTooLarge) or not self._open:  # with no open step, an evaluation failed
            self._reporter.write(self.done + 1 if self._open else self.done)
        self.abandon()
        self._evaluated = self.done
        reason = self._stop.agree_on_reason(self._mesh, 0) if isinstance(error, Interrupted) else error.reason
        self._stop_early(reason or "a signal")
        self._mesh.barrier()  # as the first rank to exit ends the others

    def rescue(self) -> bool:
        """After a failure, waits for any save, then saves the finished steps if their weights are intact.

        Any thread may call this, even while the main thread is stuck. Returns False if saving failed.
        """
        if not self.started:
            return True
        is_free = self._save_lock.acquire(blocking=False)
        for learner in self._parts.learners.values() if self._config.train.steps else ():
            learner.optimizer.wait_for_readers = threading.Event().wait  # no further step can pass this
        is_intact = is_free and self.is_unsaved and self._snapshot_revisions == self._revisions()
        try:
            self._checkpoints.rescue(self._parts, self._snapshot if is_intact else None)
        except Exception as error:  # it must not hide the failure that ends the run
            logger.warning(f"the steps since the last whole checkpoint were not saved: {first_line(error)}")
            return False
        if self.done and self._mesh.rank == 0:
            logger.info(f"After {self.done} finished steps, a restart {self._describe_restart()}.")
        return True

    def abandon(self) -> None:
        """Closes the open step. It uses no collective, so it is safe after an exception."""
        if self._open:
            self._open.profiler.close()
        self._open = None

    def _start(self) -> None:
        self.started = True
        self._checkpoints.restore(self._parts)
        recorded = self._context.budget_record.load() if self._mesh.rank == 0 else None
        if recorded := self._mesh.broadcast(recorded):
            for actor in self._actors:
                actor.budget.lower(recorded)
        if self._mesh.device.type in TRIAL_DEVICES and self._actors and self.done < self._config.train.steps:
            self._try_worst_micro_batch(self._actors[0])
        if self.done == 0 or self._checkpoints.unreported:
            self._reporter.log(self._checkpoints.unreported or {})
            self._evaluate(self._due(self.done == self._config.train.steps) or list(self._intervals))
            self._report()

    def _try_worst_micro_batch(self, actor: Trainee) -> None:
        self._reporter.display.doing("trying the worst micro-batch")
        longest_prompt = self._context.rows.longest_prompt(self._context.inputs.chat)
        longest, most = worst_lengths(self._config, actor.source.architecture.context, longest_prompt)
        tokens = try_worst_micro_batch(actor, list(self._parts.learners.values()), longest, most)
        self._record_budget()
        peak = peak_memory(self._mesh).get("memory/reserved_gib")  # which also resets it for the first step
        size = f", in {peak:.1f} GiB" if peak else ""
        logger.info(f"A micro-batch of {tokens} tokens fits{size}. That covers samples of {longest} tokens.")

    @property
    def has_trained(self) -> bool:
        """Whether this job may have trained. A loop that does not use `run.steps` is assumed to have."""
        return self.done > self._resumed_at or not self.started

    @property
    def _actors(self) -> list[Trainee]:
        return [learner for learner in self._parts.learners.values() if isinstance(learner, Trainee)]

    @property
    def is_unsaved(self) -> bool:
        return self.started and self._config.checkpoint.every > 0 and self.done > self._checkpoints.step

    def _take_snapshot(self, unreported: dict[str, float] | None = None) -> None:
        self._checkpoints.mark_step()
        states = self._parts.states() if self.is_unsaved and self._mesh.rank == 0 else {}
        self._snapshot, self._snapshot_revisions = Snapshot(self.done, states, unreported), self._revisions()

    def _record_budget(self) -> dict[str, float]:
        """Saves a lowered token budget for the next start, and returns it as a metric."""
        configured = self._config.train.micro_batch_tokens
        lowered = [actor.budget.tokens for actor in self._actors if actor.budget.has_fallen]
        tokens = min(lowered, default=configured)
        if tokens >= configured:
            return {}
        if self._mesh.rank == 0:
            self._context.budget_record.lower(tokens)
        return {"memory/micro_batch_tokens": tokens}

    def _begin_step(self) -> None:
        step, profiler = self.done + 1, ExitStack()
        self._context.watchdog.note_progress()
        seed_step(self._config.run.seed, step)
        for learner in self._parts.learners.values():
            learner.optimizer.schedule(step)
        self._reporter.clock.take()
        if step in self._config.log.profile_steps:
            profiler.enter_context(trace(self._context.folder, step, self._mesh))
        self._open = _OpenStep(time.monotonic(), self._revisions(), profiler)

    def _has_done_work(self, step: _OpenStep) -> bool:
        """Whether the step has collected a rollout or changed any weights."""
        return self._reporter.clock.seconds("train") > 0 or self._revisions() != step.revisions

    def _end_step(self, is_last: bool, may_evaluate: bool = True) -> None:
        assert self._open, "the loop continued after run.finish"
        config, reporter, began = self._config, self._reporter, self._open.began
        seconds = {"time/rollout": 0.0, "time/sync": 0.0, "time/step": time.monotonic() - began}
        self.abandon()
        self.done += 1
        reporter.log({**seconds, **reporter.clock.take(), **peak_memory(self._mesh), **self._record_budget()})
        saves = is_last or _is_due(self.done, config.checkpoint.every)
        due = self._due(is_last) if may_evaluate else []
        self._take_snapshot(reporter.pending if due else None)
        if due and saves:
            self._save_before_evaluation()
        self._evaluate(due)
        self._report()
        self._longest_step = max(self._longest_step, time.monotonic() - began)
        if saves and self.is_unsaved:
            self._take_snapshot()
            self._save()

    def _save_before_evaluation(self) -> None:
        """Saves first, because an evaluation may take hours and a kill during it must not lose steps."""
        if self._config.evaluates and self.is_unsaved:
            self._save()
            self._checkpoints.wait()

    def _report(self) -> None:
        """Saves the best model, then the metrics: a resume repeats only an evaluation that has no metrics."""
        if self._best and self._actors:
            self._best.consider(self.done, self._reporter.pending, self._actors[0])
        self._reporter.write(self.done)

    def _due(self, is_last: bool) -> list[str | None]:
        is_an_end = is_last or self.done == 0
        return [name for name, every in self._intervals.items() if is_an_end or _is_due(self.done, every)]

    def _evaluate(self, suites: Sequence[str | None]) -> None:
        if len(suites) == len(self._intervals):
            self._evaluated = self.done
        if not suites or self._rollouts is None:
            return
        began = time.perf_counter()
        for suite in suites:
            if suite is None:
                self._reporter.log(self._rollouts.evaluate(self.done))
                continue
            metrics = self._rollouts.evaluate(self.done, suite)
            self._reporter.log(
                {f"eval/{suite}/{name.removeprefix('eval/')}": value for name, value in metrics.items()}
            )
        self._reporter.log({"time/eval": time.perf_counter() - began})

    def _save(self) -> None:
        self._reporter.display.doing("saving")
        assert self._snapshot
        with self._save_lock:
            self._checkpoints.save(self._parts, self._snapshot)

    def _stop_early(self, reason: str) -> None:
        self.flush()
        self.stopped = True
        if self._mesh.rank == 0:
            self._stop.record_stop(reason)
            logger.info(f"Stopped by {reason}. The same command {self._describe_restart()}.")

    def _describe_restart(self) -> str:
        saved = self._checkpoints.step
        return f"resumes after step {saved}" if saved else "starts over, as there is no checkpoint"

    def _revisions(self) -> list[int]:
        return [learner.revision for learner in self._parts.learners.values()]


def worst_lengths(config: Config, positions: int, longest_prompt: int) -> tuple[int, int | None]:
    """The longest sample that the settings allow for, and the most tokens in an update if that is known.

    The model's maximum `positions` must not stop a run whose samples are short. So only the data's
    `longest_prompt`, `rollout.max_new_tokens` and the limits that the user has set are taken into account.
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
    """Seeds the global generators, which only plug-ins use, so that checkpoints need not save their state."""
    derived = derive_seed(seed, "step", step) % 2**32
    random.seed(derived)
    np.random.seed(derived)
    torch.manual_seed(derived)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _all_parts(rollouts: Rollouts, named: Mapping[str, Stateful | None]) -> Parts:
    """The parts to save and schedule: those that the loop names, and those that `rollouts` was given."""
    parts: dict[str, Stateful] = {"rollouts": rollouts}
    parts |= {name: part for name, part in named.items() if part is not None}
    for name, part in getattr(rollouts, "parts", {}).items():
        if not any(part is other for other in parts.values()):
            parts[f"{name}_of_rollouts" if name in parts else name] = part
    # The earliest checkpoints hold only the parts that the loop named.
    return Parts(parts, optional=parts.keys() - named.keys() - {"actor", "reward_model"})
