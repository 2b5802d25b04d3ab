"""Where a step's samples come from: the engine, or an earlier run's files."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Protocol

import torch

from megarl.algorithms.algorithm import Algorithm
from megarl.checkpoints.parts import Stateful
from megarl.compat.cpu_matmul import has_fast_bf16
from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.order import PromptOrder, derive_seed
from megarl.data.rows import NO_ROWS
from megarl.data.sampling import SampledOrder
from megarl.engines.local.engine import LocalEngine
from megarl.engines.protocol import Generator, Sampling
from megarl.engines.sglang.engine import SGLangEngine
from megarl.engines.stopping import StopStrings
from megarl.errors import UserError
from megarl.models.routes import ROUTES, are_possible, routes_column
from megarl.rollout.collector import Collection, Collector
from megarl.rollout.groups import Acceptance
from megarl.rollout.metrics import evaluation_metrics, sampled_tokens, training_metrics
from megarl.rollout.runner import EpisodeRunner, EpisodeSettings
from megarl.rollout.saved import SavedRollout, load_rollout, save_rollout, step_file
from megarl.rollout.scoring import Scorer, StallingCheck
from megarl.samples import Rollout
from megarl.trainer.run import Run
from megarl.trainer.steps import RolloutSource
from megarl.workers.actor import Actor
from megarl.workers.critic import Critic
from megarl.workers.hybrid import HybridEngine
from megarl.workers.model import ShardedModel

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
    if run.config.rollout.replay:
        return _Replayed(run, parts)
    return _Live(run, parts, actor, models, algorithm.needs_groups)


class _Live:
    def __init__(
        self,
        run: Run,
        parts: dict[str, Stateful],
        actor: Actor,
        others: Sequence[ShardedModel],
        needs_groups: bool,
    ) -> None:
        self._run, self._actor = run, actor
        self.parts: Mapping[str, Stateful] = parts
        config, inputs, engine = run.config, run.inputs, _make_engine(run)
        run.own(closing(engine))
        self._hybrid = HybridEngine(engine, engine, config.rollout, actor, others, run.reporter.clock)
        run.reporter.display.doing("starting the engine")
        self._hybrid.start()

        self._stalling = StallingCheck()
        self._scorers = {
            split: Scorer(inputs.grader, scheme, config.train.steps)
            for split, scheme in inputs.schemes.items()
        }
        settings = _training_settings(config, inputs.chat, run.source.architecture.vocab)
        self._prompts = _training_order(run)
        if isinstance(self._prompts, SampledOrder):
            parts["data_sampler"] = self._prompts
        acceptance = Acceptance(complete=needs_groups, varied=config.rollout.filter_groups)
        self._training = self._collector("train", engine, settings, self._prompts, acceptance)
        if inputs.eval:
            seed, is_subset = derive_seed(config.run.seed, "eval"), config.eval.max_prompts is not None
            prompts = PromptOrder(inputs.eval, seed, shuffle=is_subset)
            self._evaluation = self._collector(
                "eval", engine, _for_evaluation(settings, config), prompts, Acceptance()
            )

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        run, config, reporter = self._run, self._run.config.rollout, self._run.reporter
        sampled_by, self._scorers["train"].steps_done = self._actor.revision, step - 1

        def guard(gap: float, revision: int) -> None:
            if revision == sampled_by:  # else the difference is the actor's own progress
                reporter.check_gap(step, gap)

        with run.store.files(f"train-{step}") as files:
            reporter.display.doing("generating")
            with self._hybrid.serving(step - 1), reporter.clock.time("rollout"):
                wanted = config.prompts_per_step
                collected = self._training.collect(wanted, wanted * config.max_refill, files)
            self._hybrid.give_back()
            speed = sampled_tokens(collected.own, run.job) / reporter.clock.seconds("rollout")
            reporter.log(
                {**training_metrics(collected.own, run.job), "speed/rollout_tokens_per_second": speed}
            )
            self._log_trajectories(step, "train", collected)
            self._stalling.observe([episode for group in collected.own for episode in group.episodes])
            if isinstance(self._prompts, SampledOrder):
                scores = {
                    group.group_id: [episode.score for episode in group.episodes] for group in collected.own
                }
                self._prompts.observe(scores)
            rollout = replace(files.rollout(collected.infos, config.temperature), guard=guard)
            with _training_on(rollout, step, run):
                yield rollout

    def evaluate(self, step: int) -> Mapping[str, float]:
        """The engine keeps its weights afterwards, so the next rollout needs no sync."""
        run, config = self._run, self._run.config.eval
        if not run.inputs.eval:
            return {}
        count = min(len(run.inputs.eval), config.max_prompts or len(run.inputs.eval))
        run.reporter.display.doing("evaluating")
        self._scorers["eval"].steps_done = step
        with self._hybrid.serving(step):
            collected = self._evaluation.run(range(count), files=None)
        self._log_trajectories(step, "eval", collected)
        if step == 0:  # later, an evaluation that fails shows in `eval/scored`, and training goes on
            self._scorers["eval"].check_outage(run.job)
        return evaluation_metrics(collected.own, config.group_size, config.ks, run.job)

    def state_dict(self) -> dict[str, int]:
        return {"next_prompt": self._training.cursor}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._training.cursor = state.get("next_prompt", 0)

    def _collector(
        self,
        split: str,
        engine: Generator,
        settings: EpisodeSettings,
        prompts: PromptOrder,
        acceptance: Acceptance,
    ) -> Collector:
        inputs, concurrency = self._run.inputs, self._run.config.rollout.max_concurrency
        assert concurrency
        runner, scorer = EpisodeRunner(engine, inputs.chat, inputs.tasks, settings), self._scorers[split]
        return Collector(
            runner, scorer, prompts, acceptance, concurrency, self._run.job, self._hybrid.recover
        )

    def _log_trajectories(self, step: int, split: str, collected: Collection) -> None:
        own = [trajectory for group in collected.own for trajectory in group.trajectories()]
        self._run.reporter.trajectories.log(step, split, own)


class _Replayed:
    """Its samples may come from another policy, so their logprob gap is logged and not judged."""

    def __init__(self, run: Run, parts: Mapping[str, Stateful]) -> None:
        self._run, self.parts = run, parts

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        run, config = self._run, self._run.config.rollout
        with run.store.files(f"replay-{step}") as files:
            loaded = None
            if run.job.rank == 0:
                saved = self._load(step_file(Path(str(config.replay)), step))
                infos = [info for group in files.write("saved", saved.groups) for info in group]
                loaded = infos, saved.temperature or config.temperature
            rollout = files.rollout(*run.job.broadcast(loaded))
            run.log({"reward/mean": float(rollout.index.returns.mean())})
            with _training_on(rollout, step, run):
                yield rollout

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


@contextmanager
def _training_on(rollout: Rollout, step: int, run: Run) -> Iterator[None]:
    if run.config.rollout.save and run.job.rank == 0:
        save_rollout(rollout, step_file(run.dir / "rollouts", step))
    run.reporter.display.doing("training")
    with run.reporter.clock.time("train"):
        yield


def _training_order(run: Run) -> PromptOrder:
    rows, data, seed = run.inputs.train, run.config.data, run.config.run.seed
    if rows is None:
        return PromptOrder(NO_ROWS, seed, data.shuffle)
    return (
        SampledOrder(rows, seed, data, run.job)
        if data.sampler
        else PromptOrder(rows, seed, data.shuffle, data.weights)
    )


def _training_settings(config: Config, chat: Chat, vocab: int) -> EpisodeSettings:
    rollout = config.rollout
    assert rollout.max_context
    return EpisodeSettings(
        group_size=rollout.group_size,
        sampling=Sampling(
            rollout.temperature,
            rollout.top_p,
            rollout.most_kept,
            returns_kept=rollout.most_kept is not None,
            returns_routes=config.train.replay_routing,
        ),
        max_new_tokens=rollout.max_new_tokens,
        max_prompt_tokens=config.prompt_limit,
        max_context=rollout.max_context,
        vocab=vocab,
        max_turns=config.env.max_turns,
        on_limit=config.env.on_limit,
        stop=StopStrings(rollout.stop, chat) if rollout.stop else None,
    )


def _for_evaluation(training: EpisodeSettings, config: Config) -> EpisodeSettings:
    return replace(
        training,
        group_size=config.eval.group_size,
        sampling=Sampling(config.eval.temperature, config.eval.top_p, config.eval.top_k),
        max_new_tokens=config.eval.max_new_tokens or training.max_new_tokens,
    )


def _make_engine(run: Run) -> LocalEngine | SGLangEngine:
    job, config = run.job, run.config.rollout
    dtype, replicas = config.dtype or run.config.model.dtype, job.replicas(range(job.size), config.tp)
    assert replicas
    if config.engine == "sglang":
        logger.info(f"Starting SGLang, which takes a minute or so. Its logs are in {run.dir / 'logs'}.")
        if (difference := run.source.architecture.sglang.differs) and job.rank == 0:
            logger.warning(
                f"SGLang {difference}. That adds to rollout/logprob_gap; "
                "algorithm.importance=truncate corrects for it"
            )
        returns_routes = run.config.train.replay_routing
        return SGLangEngine(run.source, dtype, config, run.dir / "logs", replicas, returns_routes)
    if config.dtype == "bfloat16" and job.device.type == "cpu" and not has_fast_bf16() and job.rank == 0:
        logger.warning("this processor has no bf16 instructions, so rollout.dtype=bfloat16 slows generation")
    return LocalEngine(run.source, getattr(torch, dtype), replicas, borrows=not config.offload)
