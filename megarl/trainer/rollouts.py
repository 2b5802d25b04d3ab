"""The sources of a step's samples: the generation service, saved rollouts, or supervised conversations."""

import logging
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from megarl.algorithms.algorithm import Algorithm
from megarl.checkpoints.parts import Stateful
from megarl.data.order import PromptOrder
from megarl.errors import TooFewGroups, UserError
from megarl.generation.engine_choice import describe_merged, make_engine
from megarl.generation.hosts import ColocatedHost
from megarl.generation.remote import GenerationClient
from megarl.generation.service import SAMPLER, SCHEDULER, Generation
from megarl.models.routes import ROUTES, are_possible, routes_column
from megarl.rollout.metrics import staleness_metrics
from megarl.rollout.saved import SavedRollout, load_rollout, save_rollout, step_file
from megarl.rollout.store import SampleFiles
from megarl.samples import GapLimit, Rollout, SampleInfo
from megarl.trainer.picture_check import check_picture
from megarl.trainer.resolve import engine_may_differ
from megarl.trainer.roles import Trainer
from megarl.trainer.run import Run, trainer_of
from megarl.trainer.steps import Rollouts
from megarl.workers.actor import Actor
from megarl.workers.critic import Critic
from megarl.workers.model import ShardedModel

logger = logging.getLogger(__name__)

_RowInfos = tuple[SampleInfo, ...]  # the samples of one supervised row


def open_rollouts(run: Run, algorithm: Algorithm, actor: Actor, *others: ShardedModel | None) -> Rollouts:
    """Starts the engine, or opens the files of `rollout.replay`.

    `others` are the loop's other models, such as the reference and the critic. They are offloaded while a
    colocated engine generates.
    """
    if run.config.sft.enabled:
        raise UserError("with sft.enabled there is no engine; use open_conversations")
    trainer, models = trainer_of(run), [other for other in (*others, actor.teacher) if other is not None]
    parts: dict[str, Stateful] = {"actor": actor, "algorithm": algorithm}
    for number, critic in enumerate(model for model in models if isinstance(model, Critic)):
        parts[f"critic_{number}" if number else "critic"] = critic
    if run.config.rollout.replay:
        return ReplayedRollouts(trainer, parts)
    generation = _start_generation(trainer, actor, models, algorithm.needs_groups)
    context = trainer.context
    # The local engine shares the trainer's code for images, so it is checked only if images are certain.
    if context.rows.has_images or (context.largest_image and run.config.rollout.engine == "sglang"):
        check_picture(context, generation, actor)
    if SAMPLER in generation.states:
        parts[SAMPLER] = generation.states[SAMPLER]
    return GeneratedRollouts(trainer, parts, actor, generation)


def open_conversations(run: Run, actor: Actor) -> Rollouts:
    """Opens the rows for supervised training. Use it like `open_rollouts`; each step gets the next rows."""
    if not run.config.sft.enabled:
        raise UserError("open_conversations needs sft.enabled=true")
    return SupervisedRows(trainer_of(run), actor)


def _start_generation(
    trainer: Trainer, actor: Actor, others: Sequence[ShardedModel], needs_groups: bool
) -> Generation | GenerationClient:
    context, config, clock = trainer.context, trainer.context.config, trainer.reporter.clock
    trainer.reporter.display.doing("starting the engine")
    if config.rollout.engine == "sglang":
        logs = context.folder.path / "logs"
        logger.info(f"Starting SGLang, which takes a minute or so. Its logs are in {logs}.")
    if context.source.adapter and (merged := describe_merged(context.source.adapter, config.rollout)):
        logger.info(merged)
    if trainer.channel:
        return GenerationClient(config, trainer.channel, actor, needs_groups, clock, trainer.stop)
    assert context.replicas
    engine = make_engine(config, context.source, context.replicas, context.largest_image)
    context.resources.enter_context(closing(engine))
    host = ColocatedHost(engine, actor, others, config.rollout, clock)
    host.start()
    generation = Generation(config, context.replicas, host, context.splits(), needs_groups)
    return context.resources.enter_context(generation.running())


@dataclass(eq=False, repr=False)
class GeneratedRollouts:
    """Rollouts that the engine samples with the actor's current weights."""

    _trainer: Trainer
    parts: Mapping[str, Stateful]
    _actor: Actor
    _generation: Generation | GenerationClient
    _last_step: int | None = None

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        context, reporter, actor = self._trainer.context, self._trainer.reporter, self._actor
        config = context.config.rollout
        self._check_order(step)
        assert config.max_logprob_gap
        limit = GapLimit(step, config.max_logprob_gap, config.stop_on_gap, actor.revision)
        with context.store.files(f"train-{step}") as files:
            reporter.display.doing("generating")
            generated = self._generation.collect(step, actor.revision, files)
            actor.mesh.claim_device()
            reporter.log(generated.metrics)
            reporter.trajectories.log(step, "train", generated.trajectories)
            if generated.gap_sample:
                gap = actor.logprob_gap(files.rollout(generated.gap_sample, config.temperature))
                reporter.report_gap(gap, limit)
                limit.enforce(gap)
            rollout = replace(
                files.rollout(generated.infos, config.temperature),
                gap_limit=limit,
                fresh_version=None if generated.gap_sample else step - 1,
                may_be_off_policy=engine_may_differ(context.config, context.source),
            )
            try:
                with _training_on(rollout, step, self._trainer):
                    yield rollout
            finally:  # also if the gap has ended the run, or the loop logs nothing
                if (measured := actor.measured_gap(rollout)) is not None:
                    reporter.report_gap(measured, limit)

    def evaluate(self, step: int) -> Mapping[str, float]:
        """Evaluates the actor. The engine keeps the weights afterwards, so the next rollout needs no sync."""
        if not self._trainer.context.rows.eval:
            return {}
        self._trainer.reporter.display.doing("evaluating")
        generated = self._generation.evaluate(step, self._actor.revision)
        self._trainer.reporter.trajectories.log(step, "eval", generated.trajectories)
        return generated.metrics

    def state_dict(self) -> dict[str, Any]:
        return self._generation.states[SCHEDULER].state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generation.states[SCHEDULER].load_state_dict(state)

    def _check_order(self, step: int) -> None:
        last, self._last_step = self._last_step, step
        if self._trainer.context.config.rollout.max_staleness and last is not None and step != last + 1:
            raise UserError(
                f"rollout.max_staleness needs one rollout in each step, but this loop asks for "
                f"that of step {step} after that of step {last}"
            )


class ReplayedRollouts:
    """Rollouts that an earlier run saved. Another policy may have sampled them, so their gap has no limit."""

    def __init__(self, trainer: Trainer, parts: Mapping[str, Stateful]) -> None:
        self._trainer, self._context, self.parts = trainer, trainer.context, parts

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        context, mesh, config = self._context, self._trainer.mesh, self._context.config.rollout
        with context.store.files(f"replay-{step}") as files:
            loaded = None
            if mesh.rank == 0:
                saved = self._load(step_file(Path(str(config.replay)), step))
                infos = [info for group in files.write("saved", saved.groups) for info in group]
                loaded = infos, saved.temperature or config.temperature
            rollout = replace(
                files.rollout(*mesh.broadcast(loaded)),
                fresh_version=step - 1,
                may_be_off_policy=engine_may_differ(context.config, context.source),
            )
            self._trainer.reporter.log({"reward/mean": float(rollout.index.returns.mean())})
            with _training_on(rollout, step, self._trainer):
                yield rollout

    def _load(self, path: Path) -> SavedRollout:
        model = self._context.source.architecture
        saved = load_rollout(path, model.vocab, self._context.source.vision)
        if self._context.config.train.replay_routing:
            for sample in chain.from_iterable(saved.groups):
                if not are_possible(model, sample.columns[routes_column(model)]):
                    raise UserError(
                        f"{path}, episode {sample.episode_id}: it has {ROUTES} that this model does not have"
                    )
        return saved

    def evaluate(self, step: int) -> Mapping[str, float]:
        return {}

    def state_dict(self) -> dict[str, int]:
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """There is no state, because the step number determines the next file."""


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
            with _training_on(rollout, step, self._trainer):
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


@contextmanager
def _training_on(rollout: Rollout, step: int, trainer: Trainer) -> Iterator[None]:
    """Saves the rollout if `rollout.save` is set, and times the block as training."""
    config, reporter = trainer.context.config, trainer.reporter
    if config.rollout.save:
        if trainer.mesh.rank == 0:
            save_rollout(rollout, trainer.context.folder.claim(str(step_file(Path("rollouts"), step)), step))
        trainer.mesh.barrier()  # DeepEP's kernels would wait for rank 0 for only 100 seconds
    if not config.sft.enabled:
        reporter.log(staleness_metrics(rollout.index, step))
    reporter.display.doing("training")
    with reporter.clock.time("train"):
        yield
