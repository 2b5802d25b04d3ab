"""Where a step's samples come from: the engine, or an earlier run's files."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from megarl.algorithms.algorithm import Algorithm
from megarl.checkpoints.parts import Stateful
from megarl.engines.merging import describe_merged
from megarl.errors import UserError
from megarl.models.routes import ROUTES, are_possible, routes_column
from megarl.rollout.metrics import staleness_metrics
from megarl.rollout.saved import SavedRollout, load_rollout, save_rollout, step_file
from megarl.samples import Rollout
from megarl.trainer.generation import SAMPLER, SCHEDULER, Generation, make_engine
from megarl.trainer.resolve import engine_may_differ
from megarl.trainer.run import Run
from megarl.trainer.split import RemoteGeneration, step_files
from megarl.trainer.steps import RolloutSource
from megarl.workers.actor import Actor
from megarl.workers.critic import Critic
from megarl.workers.hybrid import HybridEngine
from megarl.workers.model import ShardedModel
from megarl.workers.teacher import Teacher

logger = logging.getLogger(__name__)


class Rollouts(RolloutSource, Protocol):
    def collect(self, step: int) -> AbstractContextManager[Rollout]:
        """The step's samples, which are released when the block ends. The block is timed as training."""


def open_rollouts(run: Run, algorithm: Algorithm, actor: Actor, *others: ShardedModel | None) -> Rollouts:
    """Starts the engine, unless the run replays. `others` leave the device while it generates."""
    models = [other for other in others if other is not None]
    parts: dict[str, Stateful] = {"actor": actor, "algorithm": algorithm}
    critics = [model for model in models if isinstance(model, Critic)]
    for number, critic in enumerate(critics):
        parts[f"critic_{number}" if number else "critic"] = critic
    if run.config.sft.enabled:
        raise UserError("with sft.enabled there is no engine; use open_conversations")
    teacher = None
    if run.source.teacher and run.config.train.steps:
        teacher = Teacher(run.source.teacher, run.config.model, run.mesh, run.source.stop_ids)
        models.append(teacher)
    if run.config.rollout.replay:
        return _Replayed(run, parts, teacher)
    return _Live(run, parts, actor, models, algorithm.needs_groups, teacher)


class _Live:
    def __init__(
        self,
        run: Run,
        parts: dict[str, Stateful],
        actor: Actor,
        others: Sequence[ShardedModel],
        needs_groups: bool,
        teacher: Teacher | None,
    ) -> None:
        self._run, self._actor, self._teacher = run, actor, teacher
        self.parts: Mapping[str, Stateful] = parts
        self._last_step: int | None = None
        run.reporter.display.doing("starting the engine")
        if run.config.rollout.engine == "sglang":
            logger.info(f"Starting SGLang, which takes a minute or so. Its logs are in {run.dir / 'logs'}.")
        if run.source.adapter and (merged := describe_merged(run.source.adapter, run.config.rollout)):
            logger.info(merged)
        self._generation: Generation | RemoteGeneration
        if run.link:
            self._generation = RemoteGeneration(run, run.link, actor, needs_groups)
        else:
            engine = run.own(closing(make_engine(run)))
            hybrid = HybridEngine(engine, engine, run.config.rollout, actor, others, run.reporter.clock)
            hybrid.start()
            self._generation = Generation(run, engine, hybrid, needs_groups)
        if SAMPLER in self._generation.states:
            parts[SAMPLER] = self._generation.states[SAMPLER]

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        run, config, reporter = self._run, self._run.config.rollout, self._run.reporter
        self._check_order(step)
        fresh_revision = self._actor.revision

        def guard(gap: float, revision: int) -> None:
            if revision == fresh_revision:  # else the difference is the actor's own progress
                reporter.check_gap(step, gap)

        with run.store.files(step_files(step)) as files:
            reporter.display.doing("generating")
            generated = self._generation.collect(step, files)
            self._actor.claim_device()
            reporter.log(generated.metrics)
            reporter.trajectories.log(step, "train", generated.trajectories)
            if generated.probe:
                probe = files.rollout(generated.probe, config.temperature)
                reporter.check_gap(step, self._actor.logprob_gap(probe))
            rollout = files.rollout(generated.infos, config.temperature)
            rollout = replace(rollout, guard=guard, fresh_version=None if generated.probe else step - 1)
            with training_on(rollout, step, run):
                yield _for_algorithm(rollout, run, self._teacher)

    def evaluate(self, step: int) -> Mapping[str, float]:
        """The engine keeps its weights afterwards, so the next rollout needs no sync."""
        run = self._run
        if not run.inputs.eval:
            return {}
        run.reporter.display.doing("evaluating")
        generated = self._generation.evaluate(step)
        run.reporter.trajectories.log(step, "eval", generated.trajectories)
        return generated.metrics

    def state_dict(self) -> dict[str, Any]:
        return self._generation.states[SCHEDULER].state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generation.states[SCHEDULER].load_state_dict(state)

    def _check_order(self, step: int) -> None:
        last, self._last_step = self._last_step, step
        if self._run.config.rollout.max_staleness and last is not None and step != last + 1:
            raise UserError(
                f"rollout.max_staleness needs one rollout in each step, but this loop asks for "
                f"that of step {step} after that of step {last}"
            )


class _Replayed:
    """Its samples may come from another policy, so their logprob gap is logged and not judged."""

    def __init__(self, run: Run, parts: Mapping[str, Stateful], teacher: Teacher | None) -> None:
        self._run, self.parts, self._teacher = run, parts, teacher

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        run, config = self._run, self._run.config.rollout
        with run.store.files(f"replay-{step}") as files:
            loaded = None
            if run.mesh.rank == 0:
                saved = self._load(step_file(Path(str(config.replay)), step))
                infos = [info for group in files.write("saved", saved.groups) for info in group]
                loaded = infos, saved.temperature or config.temperature
            rollout = replace(files.rollout(*run.mesh.broadcast(loaded)), fresh_version=step - 1)
            run.log({"reward/mean": float(rollout.index.returns.mean())})
            with training_on(rollout, step, run):
                yield _for_algorithm(rollout, run, self._teacher)

    def _load(self, path: Path) -> SavedRollout:
        model = self._run.source.architecture
        saved = load_rollout(path, model.vocab)
        if self._run.config.train.replay_routing:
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
        """The step alone says which file comes next."""


def _for_algorithm(rollout: Rollout, run: Run, teacher: Teacher | None) -> Rollout:
    return replace(rollout, teacher=teacher, may_be_off_policy=engine_may_differ(run.config, run.source))


@contextmanager
def training_on(rollout: Rollout, step: int, run: Run) -> Iterator[None]:
    if run.config.rollout.save:
        if run.mesh.rank == 0:
            save_rollout(rollout, run.folder.claim(str(step_file(Path("rollouts"), step)), step))
        run.mesh.barrier()  # DeepEP's kernels would wait for rank 0 for only 100 seconds
    if not run.config.sft.enabled:
        run.log(staleness_metrics(rollout.index, step))
    run.reporter.display.doing("training")
    with run.reporter.clock.time("train"):
        yield
