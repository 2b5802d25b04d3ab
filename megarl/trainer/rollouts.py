"""Where a step's samples come from: the engine, or an earlier run's files."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

import torch

from megarl.algorithms.algorithm import Algorithm
from megarl.compat.cpu_matmul import has_fast_bf16
from megarl.data.order import PromptOrder, derive_seed
from megarl.data.rows import NO_ROWS
from megarl.engines.local.engine import LocalEngine
from megarl.engines.protocol import Engine, Sampling
from megarl.engines.sglang.engine import SGLangEngine
from megarl.rollout.collector import Collector
from megarl.rollout.episode import Player, Rules
from megarl.rollout.groups import Acceptance, GroupReport, evaluation_metrics, training_metrics
from megarl.rollout.saved import load_rollout, save_rollout, step_file
from megarl.rollout.store import Rollout, Shelf
from megarl.samples import SampleIndex
from megarl.trainer.run import Evaluator, Run
from megarl.workers.actor import Actor
from megarl.workers.hybrid import HybridEngine
from megarl.workers.model import ShardedModel

logger = logging.getLogger(__name__)


class Rollouts(Evaluator, Protocol):
    def collect(self, step: int) -> AbstractContextManager[Rollout]:
        """The step's samples, which are released when the block ends. The block is timed as training."""


def open_rollouts(run: Run, algorithm: Algorithm, actor: Actor, *others: ShardedModel | None) -> Rollouts:
    """Starts the engine, unless the run replays. `others` leave the device while it generates."""
    if run.config.rollout.replay:
        return _Replayed(run, Path(run.config.rollout.replay))
    return _Live(run, algorithm, actor, [other for other in others if other])


class _Live:
    def __init__(self, run: Run, algorithm: Algorithm, actor: Actor, others: Sequence[ShardedModel]) -> None:
        self._run, config = run, run.config
        engine = run.own(closing(_make_engine(run)))
        self._hybrid = HybridEngine(
            engine,
            config.rollout,
            actor,
            [memory for other in others for memory in other.memories],
            run.clock,
        )
        run.display.doing("starting the engine")
        if config.rollout.engine == "sglang":
            logger.info(f"Starting SGLang, which takes a minute or so. Its logs are in {run.dir / 'logs'}.")
        self._hybrid.start()

        rollout, evaluation = config.rollout, config.eval
        assert rollout.max_context and rollout.max_concurrency
        rules = Rules(
            rollout.group_size,
            Sampling(rollout.temperature),
            rollout.max_new_tokens,
            config.prompt_limit,
            rollout.max_context,
            run.source.architecture.vocab,
            config.env.max_turns,
        )
        player = Player(engine, run.chat, run.new_task, rules)
        prompts = PromptOrder(run.datasets.get("train") or NO_ROWS, config.run.seed, config.data.shuffle)
        acceptance = Acceptance(complete=algorithm.needs_groups, varied=rollout.filter_groups)
        collector = partial(
            Collector, concurrency=rollout.max_concurrency, mesh=run.mesh, recover=self._hybrid.recover
        )
        self._training = collector(player, prompts, acceptance)
        if "eval" in run.datasets:
            rules = replace(
                rules,
                group_size=evaluation.group_size,
                sampling=Sampling(evaluation.temperature, evaluation.top_p, evaluation.top_k),
                max_new_tokens=evaluation.max_new_tokens or rollout.max_new_tokens,
            )
            seed = derive_seed(config.run.seed, "eval")
            prompts = PromptOrder(run.datasets["eval"], seed, shuffle=evaluation.max_prompts is not None)
            player = replace(player, rules=rules)
            self._evaluation = collector(player, prompts, Acceptance())

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        run, config = self._run, self._run.config.rollout
        with run.store.shelf(f"train-{step}") as shelf:
            run.display.doing("generating")
            with self._hybrid.serving(), run.clock.time("rollout"):
                wanted = config.prompts_per_step
                groups = self._training.collect(wanted, wanted * config.max_refill, shelf)
            sampled = sum(episode.response_tokens for group in groups for episode in group.episodes)
            run.log(training_metrics(groups))
            run.log({"speed/rollout_tokens_per_second": sampled / run.clock.seconds("rollout")})
            self._log_trajectories(step, "train", groups, shelf)
            index = SampleIndex([info for group in groups for info in group.samples])
            yield from _train_on(Rollout(index, shelf, config.temperature), step, run)

    def evaluate(self, step: int) -> Mapping[str, float]:
        run, config = self._run, self._run.config.eval
        available = len(run.datasets["eval"])
        with run.store.shelf(f"eval-{step}") as shelf:
            run.display.doing("evaluating")
            with self._hybrid.serving():
                groups = self._evaluation.play(range(min(available, config.max_prompts or available)), shelf)
            self._log_trajectories(step, "eval", groups, shelf)
        return evaluation_metrics(groups, config.group_size)

    def state_dict(self) -> dict[str, int]:
        return {"next_prompt": self._training.cursor}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._training.cursor = state.get("next_prompt", 0)

    def _log_trajectories(self, step: int, split: str, groups: Sequence[GroupReport], shelf: Shelf) -> None:
        if self._run.tracker:
            counted = {group.group_id for group in groups}
            stored = (t for file in {g.trajectories for g in groups} for t in shelf.read_trajectories(file))
            ordered = sorted((t for t in stored if t.group_id in counted), key=lambda t: t.episode_id)
            self._run.tracker.log_trajectories(step, split, ordered)


class _Replayed:
    def __init__(self, run: Run, folder: Path) -> None:
        self._run, self._folder = run, folder

    @contextmanager
    def collect(self, step: int) -> Iterator[Rollout]:
        run = self._run
        with run.store.shelf(f"replay-{step}") as shelf:
            loaded = None
            if run.mesh.rank == 0:
                groups, temperature = load_rollout(
                    step_file(self._folder, step), run.source.architecture.vocab
                )
                loaded = (
                    [info for infos in shelf.write_samples("saved", groups) for info in infos],
                    temperature,
                )
            infos, temperature = run.mesh.broadcast(loaded)
            index = SampleIndex(infos)
            run.log({"reward/mean": float(index.returns.mean())})
            yield from _train_on(
                Rollout(index, shelf, temperature or run.config.rollout.temperature), step, run
            )

    def evaluate(self, step: int) -> Mapping[str, float]:
        return {}

    def state_dict(self) -> dict[str, int]:
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The step alone says which file comes next."""


def _train_on(rollout: Rollout, step: int, run: Run) -> Iterator[Rollout]:
    if run.config.rollout.save and run.mesh.rank == 0:
        save_rollout(rollout, step_file(run.dir / "rollouts", step))
    run.display.doing("training")
    with run.clock.time("train"):
        yield rollout


def _make_engine(run: Run) -> Engine:
    dtype = run.config.rollout.dtype or run.config.model.dtype
    if run.config.rollout.engine == "sglang":
        return SGLangEngine(run.source, dtype, run.config.rollout, run.dir / "logs", run.mesh)
    is_slower = (
        run.config.rollout.dtype == "bfloat16" and run.mesh.device.type == "cpu" and not has_fast_bf16()
    )
    if is_slower and run.mesh.rank == 0:
        logger.warning("this processor has no bf16 instructions, so rollout.dtype=bfloat16 slows generation")
    return LocalEngine(run.source, getattr(torch, dtype), run.mesh, borrows=not run.config.rollout.offload)
