"""The sources of a step's samples: the generation service, or saved rollouts."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from megarl.algorithms.algorithm import Algorithm
from megarl.checkpoints.parts import Stateful
from megarl.errors import UserError
from megarl.generation.engine_choice import describe_merged, make_engine
from megarl.generation.group_runner import evaluation_split
from megarl.generation.hosts import ColocatedHost
from megarl.generation.remote import GenerationClient
from megarl.generation.service import SAMPLER, SCHEDULER, Generation
from megarl.models.routes import ROUTES, are_possible, routes_column
from megarl.rollout.metrics import staleness_metrics
from megarl.rollout.saved import SavedRollout, load_rollout, save_rollout, step_file
from megarl.samples import GapLimit, Rollout
from megarl.trainer.picture_check import check_picture
from megarl.trainer.resolve import engine_may_differ
from megarl.trainer.roles import Trainer
from megarl.trainer.run import Run, trainer_of
from megarl.trainer.steps import Rollouts
from megarl.workers.actor import Actor
from megarl.workers.critic import Critic
from megarl.workers.model import ShardedModel

logger = logging.getLogger(__name__)


def open_rollouts(run: Run, algorithm: Algorithm, actor: Actor, *others: ShardedModel | None) -> Rollouts:
    """Starts the engine, or opens the files of `rollout.replay`.

    `others` are the loop's other models, such as the reference and the critic. They are offloaded while a
    colocated engine generates.
    """
    if run.config.is_supervised:
        raise UserError(
            "with sft.enabled or preference.trains there is no engine; use open_conversations or open_pairs"
        )
    trainer, models = trainer_of(run), [other for other in (*others, actor.teacher) if other is not None]
    parts: dict[str, Stateful] = {"actor": actor, "algorithm": algorithm}
    for number, critic in enumerate(model for model in models if isinstance(model, Critic)):
        parts[f"critic_{number}" if number else "critic"] = critic
    if run.config.rollout.replay:
        return ReplayedRollouts(trainer, parts)
    generation = start_generation(trainer, actor, models, algorithm.needs_groups)
    context = trainer.context
    # The local engine shares the trainer's code for images, so it is checked only if images are certain.
    if context.rows.has_images or (context.largest_image and run.config.rollout.engine == "sglang"):
        check_picture(context, generation, actor)
    if SAMPLER in generation.states:
        parts[SAMPLER] = generation.states[SAMPLER]
    return GeneratedRollouts(trainer, parts, actor, generation)


def start_generation(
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
                with training_on(rollout, step, self._trainer):
                    yield rollout
            finally:  # also if the gap has ended the run, or the loop logs nothing
                if (measured := actor.measured_gap(rollout)) is not None:
                    reporter.report_gap(measured, limit)

    def evaluate(self, step: int, suite: str | None = None) -> Mapping[str, float]:
        """Evaluates the actor. The engine keeps the weights afterwards, so the next rollout needs no sync."""
        if not (suite or self._trainer.context.rows.eval):
            return {}
        self._trainer.reporter.display.doing("evaluating")
        generated = self._generation.evaluate(step, self._actor.revision, evaluation_split(suite))
        self._trainer.reporter.trajectories.log(step, evaluation_split(suite), generated.trajectories)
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
            with training_on(rollout, step, self._trainer):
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

    def evaluate(self, step: int, suite: str | None = None) -> Mapping[str, float]:
        return {}

    def state_dict(self) -> dict[str, int]:
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """There is no state, because the step number determines the next file."""


@contextmanager
def training_on(rollout: Rollout, step: int, trainer: Trainer) -> Iterator[None]:
    """Saves the rollout if `rollout.save` is set, and times the block as training."""
    config, reporter = trainer.context.config, trainer.reporter
    if config.rollout.save:
        if trainer.mesh.rank == 0:
            save_rollout(rollout, trainer.context.folder.claim(str(step_file(Path("rollouts"), step)), step))
        trainer.mesh.barrier()  # DeepEP's kernels would wait for rank 0 for only 100 seconds
    if not config.is_supervised:
        reporter.log(staleness_metrics(rollout.index, step))
    reporter.display.doing("training")
    with reporter.clock.time("train"):
        yield
