"""Where a supervised step's samples come from: the rows themselves."""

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
from megarl.trainer.rollouts import Rollouts, training_on
from megarl.trainer.run import Run
from megarl.workers.actor import Actor

logger = logging.getLogger(__name__)


def open_conversations(run: Run, actor: Actor) -> Rollouts:
    """As `open_rollouts`, but each step's samples are the next rows of `data.train`."""
    if not run.config.sft.enabled:
        raise UserError("open_conversations needs sft.enabled=true")
    return _Rows(run, actor)


class _Rows:
    """All ranks call its methods together, and each tokenises a share of the rows."""

    def __init__(self, run: Run, actor: Actor) -> None:
        self._run, self._actor, self._next, self._has_warned = run, actor, 0, False
        self.parts: Mapping[str, Stateful] = {"actor": actor}

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        run, config = self._run, self._run.config
        assert run.inputs.train
        order = PromptOrder(run.inputs.train, config.run.seed, config.data.shuffle, config.data.weights)
        with run.store.files(f"train-{step}") as files:
            rows, following = self._fill(order, files)
            self._next, too_long = following, following - self._next - len(rows)
            rollout = files.rollout(list(chain.from_iterable(rows)), temperature=1.0)
            run.log({"sft/too_long": too_long, "sft/tokens": int(rollout.index.trained.sum())})
            run.log({"sft/epoch": following / len(run.inputs.train)})
            with training_on(rollout, step, run):
                yield rollout

    def evaluate(self, step: int) -> Mapping[str, float]:
        """The mean is over all the rows' trained tokens."""
        run, size = self._run, self._run.config.sft.rows_per_step
        run.reporter.display.doing("evaluating")
        order, count = run.inputs.evaluation_order()
        total, tokens, scored = 0.0, 0, 0
        for first in range(0, count, size):
            with run.store.files(f"eval-{step}-{first}") as files:
                if rows := self._write(order, range(first, min(first + size, count)), files):
                    batch = self._actor.prepare(
                        files.rollout(list(chain.from_iterable(rows)), temperature=1.0)
                    )
                    total -= batch.reduce(float(self._actor.logprobs(batch).double().sum()), operator.add)
                    tokens, scored = tokens + batch.trained, scored + len(rows)
        return {
            "eval/prompts": count,
            "eval/scored": scored / count,
            **({"eval/loss": total / tokens} if tokens else {}),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"next_row": self._next}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._next = state["next_row"]

    def _fill(self, order: PromptOrder, files: SampleFiles) -> tuple[list[tuple[SampleInfo, ...]], int]:
        """A step's rows, and the position after them. Later rows replace those that are too long."""
        config, position = self._run.config, self._next
        rows: list[tuple[SampleInfo, ...]] = []
        while missing := config.sft.rows_per_step - len(rows):
            if position - self._next >= config.rollout.max_refill * config.sft.rows_per_step:
                raise TooFewGroups(
                    f"only {len(rows)} of {position - self._next} rows fit into "
                    f"rollout.max_context={config.rollout.max_context} tokens"
                )
            rows += self._write(order, range(position, position + missing), files)
            position += missing
        return rows, position

    def _write(
        self, order: PromptOrder, positions: range, files: SampleFiles
    ) -> list[tuple[SampleInfo, ...]]:
        """Those of the rows that fit, in order."""
        mesh, limit = self._run.mesh, self._run.config.rollout.max_context
        assert limit
        fitting = {}
        for position in positions[mesh.rank :: mesh.size]:
            samples = self._run.inputs.conversations.samples(order[position].example, position)
            if all(len(sample.input_ids) < limit for sample in samples):
                fitting[position] = samples
        written = files.write(f"{positions.start}-{mesh.rank}", list(fitting.values())) if fitting else []
        rows = mesh.merge(dict(zip(fitting, written, strict=True)))
        if (
            (skipped := [each for each in positions if each not in rows])
            and mesh.rank == 0
            and not self._has_warned
        ):
            self._has_warned = True
            logger.warning(
                f"the row {order[skipped[0]].example.id} has over rollout.max_context={limit} tokens. "
                "Such rows are left out, and show in sft/too_long and eval/scored"
            )
        return list(rows.values())
