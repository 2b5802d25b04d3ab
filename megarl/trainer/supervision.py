"""The source of a supervised step's samples, which are the tokenised rows of the data."""

import logging
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from megarl.checkpoints.parts import Stateful
from megarl.data.order import PromptOrder
from megarl.errors import TooFewGroups, UserError
from megarl.rollout.store import SampleFiles
from megarl.samples import Rollout, SampleInfo
from megarl.trainer.roles import Trainer
from megarl.trainer.rollouts import training_on
from megarl.trainer.run import Run, trainer_of
from megarl.trainer.steps import Rollouts
from megarl.workers.actor import Actor

logger = logging.getLogger(__name__)

_RowInfos = tuple[SampleInfo, ...]  # the samples of one row


def open_conversations(run: Run, actor: Actor) -> Rollouts:
    """Opens the rows for supervised training. Use it like `open_rollouts`; each step gets the next rows."""
    if not run.config.sft.enabled:
        raise UserError("open_conversations needs sft.enabled=true")
    return SupervisedRows(trainer_of(run), actor)


class SupervisedRows:
    """Gives each step the next rows. All ranks call its methods together, and each tokenises a share."""

    def __init__(self, trainer: Trainer, actor: Actor) -> None:
        self._trainer, self._context, self._actor = trainer, trainer.context, actor
        self._next, self._has_warned = 0, False
        self.parts: Mapping[str, Stateful] = {"actor": actor}

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        order, log = self._context.rows.training_order(), self._trainer.reporter.log
        with self._context.store.files(f"train-{step}") as files:
            rows, next_row = self._next_rows(order, files)
            self._next, too_long = next_row, next_row - self._next - len(rows)
            rollout = files.rollout(list(chain.from_iterable(rows)), temperature=1.0)
            log({"sft/too_long": too_long, "sft/tokens": int(rollout.index.trained.sum())})
            log({"sft/epoch": next_row / len(order.dataset)})
            with training_on(rollout, step, self._trainer):
                yield rollout

    def evaluate(self, step: int) -> Mapping[str, float]:
        """Computes the evaluation loss, as the mean over the trained tokens of all rows."""
        self._trainer.reporter.display.doing("evaluating")
        size, (order, count) = self._context.config.sft.rows_per_step, self._context.rows.evaluation_order()
        total, tokens, scored = 0.0, 0, 0
        for first in range(0, count, size):
            with self._context.store.files(f"eval-{step}-{first}") as files:
                if rows := self._write(order, range(first, min(first + size, count)), files):
                    rollout = files.rollout(list(chain.from_iterable(rows)), temperature=1.0)
                    batch = self._actor.prepare(rollout)
                    total -= batch.reduce(float(self._actor.logprobs(batch).double().sum()), operator.add)
                    tokens, scored = tokens + batch.trained, scored + len(rows)
        loss = {"eval/loss": total / tokens} if tokens else {}
        return {"eval/prompts": count, "eval/scored": scored / count, **loss}

    def state_dict(self) -> dict[str, Any]:
        return {"next_row": self._next}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._next = state["next_row"]

    def _next_rows(self, order: PromptOrder, files: SampleFiles) -> tuple[list[_RowInfos], int]:
        """A step's rows, and the position after them. Later rows replace those that are too long."""
        config, position = self._context.config, self._next
        rows: list[_RowInfos] = []
        while missing := config.sft.rows_per_step - len(rows):
            if position - self._next >= config.rollout.max_refill * config.sft.rows_per_step:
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
            samples = self._context.inputs.conversations.samples(order[position].example, position)
            if all(len(sample.input_ids) < limit for sample in samples):
                fitting[position] = samples
        written = files.write(f"{positions.start}-{mesh.rank}", list(fitting.values())) if fitting else []
        rows = mesh.merge(dict(zip(fitting, written, strict=True)))
        skipped = [position for position in positions if position not in rows]
        if skipped and mesh.rank == 0 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"the row {order[skipped[0]].example.id} has over rollout.max_context={limit} tokens. "
                "Such rows are left out, and show in sft/too_long and eval/scored"
            )
        return list(rows.values())
