"""The sources of a step's samples in a run without an engine: conversations, or preference pairs."""

import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from megarl.batching.batch import Batch
from megarl.checkpoints.parts import Stateful
from megarl.data.order import PromptOrder
from megarl.errors import TooFewGroups, UserError
from megarl.objective import Objective
from megarl.rollout.store import SampleFiles
from megarl.samples import Rollout, SampleInfo
from megarl.trainer.roles import Trainer
from megarl.trainer.rollouts import training_on
from megarl.trainer.run import Run, trainer_of
from megarl.trainer.steps import Rollouts
from megarl.workers.actor import Actor
from megarl.workers.trainee import Trainee

logger = logging.getLogger(__name__)

_RowInfos = tuple[SampleInfo, ...]  # the samples of one row
_Measure = Callable[[Batch], tuple[int, Mapping[str, float]]]  # gives means, after what they are means over


def open_conversations(run: Run, actor: Actor) -> Rollouts:
    """Opens the rows for supervised training. Use it like `open_rollouts`; each step gets the next rows."""
    if not run.config.sft.enabled:
        raise UserError("open_conversations needs sft.enabled=true")

    def measure(batch: Batch) -> tuple[int, Mapping[str, float]]:
        total = batch.reduce(float(actor.logprobs(batch).double().sum()), operator.add)
        return batch.trained, {"loss": -total / batch.trained}

    return SupervisedRows(trainer_of(run), actor, measure, "sft")


def open_pairs(run: Run, model: Trainee, objective: Callable[[Batch], Objective]) -> Rollouts:
    """Opens rows of preferences. Each is a group of two episodes, the chosen and then the rejected.

    An evaluation logs the loss and the metrics of the `objective` for each batch, as means over pairs.
    """
    if not run.config.preference.trains:
        raise UserError("open_pairs needs preference.trains=policy or preference.trains=reward_model")

    def measure(batch: Batch) -> tuple[int, Mapping[str, float]]:
        return len(batch.index.group_offsets) - 1, model.measure(batch, objective(batch))

    return SupervisedRows(trainer_of(run), model, measure, "preference")


class SupervisedRows:
    """Gives each step the next rows. All ranks call its methods together, and each tokenises a share."""

    def __init__(self, trainer: Trainer, model: Trainee, measure: _Measure, section: str) -> None:
        """`section` is the prefix of the steps' metrics."""
        self._trainer, self._context, self._model = trainer, trainer.context, model
        self._measure, self._section = measure, section
        self._next, self._has_warned = 0, False
        self.parts: Mapping[str, Stateful] = {"actor" if isinstance(model, Actor) else "reward_model": model}

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        order, log = self._context.rows.training_order(), self._trainer.reporter.log
        with self._context.store.files(f"train-{step}") as files:
            rows, next_row = self._next_rows(order, files)
            self._next, too_long = next_row, next_row - self._next - len(rows)
            rollout = self._rollout(rows, files)
            metrics = {
                "too_long": too_long,
                "tokens": int(rollout.index.trained.sum()),
                "epoch": next_row / len(order.dataset),
            }
            log({f"{self._section}/{name}": value for name, value in metrics.items()})
            with training_on(rollout, step, self._trainer):
                yield rollout

    def evaluate(self, step: int, suite: str | None = None) -> Mapping[str, float]:
        """Measures all evaluation rows, a step's worth at a time."""
        self._trainer.reporter.display.doing("evaluating")
        evaluated = self._context.rows.suites[suite] if suite else self._context.rows
        size, (order, count) = self._context.config.rows_per_step, evaluated.evaluation_order()
        totals, weights, scored = dict[str, float](), 0, 0
        for first in range(0, count, size):
            with self._context.store.files(f"eval-{suite}-{step}-{first}") as files:
                if rows := self._write(order, range(first, min(first + size, count)), files):
                    weight, means = self._measure(
                        self._model.packer.pack(self._rollout(rows, files), None, None)
                    )
                    totals = {name: totals.get(name, 0) + weight * mean for name, mean in means.items()}
                    weights, scored = weights + weight, scored + len(rows)
        measured = {f"eval/{name}": total / weights for name, total in totals.items()}
        return {"eval/prompts": count, "eval/scored": scored / count, **measured}

    def state_dict(self) -> dict[str, Any]:
        return {"next_row": self._next}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._next = state["next_row"]

    def _rollout(self, rows: list[_RowInfos], files: SampleFiles) -> Rollout:
        rollout = files.rollout(list(chain.from_iterable(rows)), temperature=1.0)
        return replace(rollout, whole_groups=bool(self._context.config.preference.trains))

    def _next_rows(self, order: PromptOrder, files: SampleFiles) -> tuple[list[_RowInfos], int]:
        """A step's rows, and the position after them. Later rows replace those that are too long."""
        config, position = self._context.config, self._next
        rows: list[_RowInfos] = []
        while missing := config.rows_per_step - len(rows):
            if position - self._next >= config.rollout.max_refill * config.rows_per_step:
                raise TooFewGroups(
                    f"only {len(rows)} of {position - self._next} rows fit into "
                    f"rollout.max_context={config.rollout.max_context} tokens"
                )
            rows += self._write(order, range(position, position + missing), files)
            position += missing
        return rows, position

    def _write(self, order: PromptOrder, positions: range, files: SampleFiles) -> list[_RowInfos]:
        """Writes the rows at `positions` that fit the context, and returns those of all ranks in order."""
        mesh, limit = self._trainer.mesh, self._context.config.rollout.max_context
        assert limit
        fitting = {}
        for position in positions[mesh.rank :: mesh.size]:
            samples = self._context.inputs.samples_of(order[position].example, position)
            if all(len(sample.input_ids) < limit for sample in samples):
                fitting[position] = samples
        written = files.write(f"{positions.start}-{mesh.rank}", list(fitting.values())) if fitting else []
        rows = mesh.merge(dict(zip(fitting, written, strict=True)))
        skipped = [position for position in positions if position not in rows]
        if skipped and mesh.rank == 0 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"the row {order[skipped[0]].example.id} has over rollout.max_context={limit} tokens. "
                f"Such rows are left out, and show in {self._section}/too_long and eval/scored"
            )
        return list(rows.values())
