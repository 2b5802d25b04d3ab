"""What the ranks that generate do for a step or an evaluation, whether or not they also train."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import torch

from megarl.algorithms.algorithm import Algorithm
from megarl.checkpoints.parts import Stateful
from megarl.compat.cpu_matmul import has_fast_bf16
from megarl.concurrency import event_loop, loop_in_background, run_to_end
from megarl.config import Config
from megarl.data.order import PromptOrder, derive_seed
from megarl.data.rows import NO_ROWS
from megarl.data.sampling import SampledOrder
from megarl.distributed.layout import Layout
from megarl.engines.local.engine import LocalEngine
from megarl.engines.protocol import Sampling
from megarl.engines.sglang.capacity import Workload
from megarl.engines.sglang.engine import SGLangEngine
from megarl.estimates.memory import MemoryModel, longest_episode
from megarl.rollout.collector import Collection, Collector
from megarl.rollout.floor import SourceFloors
from megarl.rollout.gap_probe import ENOUGH_TOKENS, sample_probe, tokens_of_version
from megarl.rollout.groups import Acceptance, Group
from megarl.rollout.metrics import evaluation_metrics, sampled_tokens, training_metrics
from megarl.rollout.runner import EpisodeSettings
from megarl.rollout.scheduler import Demand, Scheduler
from megarl.rollout.scoring import Scorer
from megarl.rollout.store import SampleFiles
from megarl.samples import SampleInfo, Trajectory

if TYPE_CHECKING:
    from megarl.trainer.run import Run

logger = logging.getLogger(__name__)

SCHEDULER, SAMPLER = "rollouts", "data_sampler"  # their states' names in a checkpoint


class EngineHost(Protocol):
    """`HybridEngine` or `DedicatedEngine`."""

    def serving(self, version: int) -> AbstractContextManager[None]: ...

    def recover(self) -> None: ...


@dataclass(frozen=True)
class Generated:
    """Equal on all ranks, but for the trajectories."""

    metrics: Mapping[str, float]
    trajectories: Sequence[Trajectory]  # that this rank played
    infos: Sequence[SampleInfo] = ()
    probe: Sequence[SampleInfo] = ()  # if the gap cannot be measured on the step's own tokens
    busy_seconds: float = 0.0  # since the step before, for which the average replica had a request


@dataclass(frozen=True)
class _RolloutState:
    """What a checkpoint keeps: the prompts that are still to come, and the floors of each split."""

    scheduler: Scheduler
    floors: Mapping[str, SourceFloors]

    def state_dict(self) -> dict[str, Any]:
        floors = {split: dict(each.by_source) for split, each in self.floors.items() if each.by_source}
        return self.scheduler.state_dict() | ({"floors": floors} if floors else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state)
        for split, each in self.floors.items():
            each.by_source = dict(state.get("floors", {}).get(split, {}))


class Generation:
    """All generating ranks call its methods together."""

    def __init__(
        self, run: "Run", engine: LocalEngine | SGLangEngine, host: EngineHost, needs_groups: bool
    ) -> None:
        assert run.replicas
        self._run, self._ranks, self._engine, self._host = run, run.replicas, engine, host
        config, inputs = run.config, run.inputs
        rollout = config.rollout
        # The engine goes on while the trainers work. Otherwise only tools and graders may.
        self._overlaps = rollout.ranks > 0 and rollout.max_staleness > 0
        if rollout.max_staleness:
            run.own(loop_in_background())
            if self._ranks.device.type == "cuda":  # each thread has its own current device
                event_loop().call_soon_threadsafe(torch.cuda.set_device, self._ranks.device)
        self._step = 0  # that has last collected
        player = config.agent.key or ("env.cls" if config.env.cls else None)
        self._scorers = {
            split: Scorer(
                inputs.grader,
                scheme,
                config.train.steps,
                inputs.teacher if split == "train" else None,
                player,
            )
            for split, scheme in inputs.schemes.items()
        }
        self._settings = inputs.training_settings()
        self._prompts = self._training_order()
        demand = Demand(
            rollout.prompts_per_step,
            rollout.max_staleness,
            config.train.steps,
            rollout.max_refill,
            # A sampler's picks depend on how many prompts had started when it last saw scores.
            in_waves=isinstance(self._prompts, SampledOrder) and not rollout.max_staleness,
        )
        acceptance = Acceptance(complete=needs_groups, varied=rollout.filter_groups)
        self._training = self._collector("train", self._settings, self._prompts, acceptance, demand)
        floors = {"train": self._training.floors}
        self.states: dict[str, Stateful] = {SCHEDULER: _RolloutState(self._training.scheduler, floors)}
        if isinstance(self._prompts, SampledOrder):
            self.states[SAMPLER] = self._prompts
        if inputs.eval:
            prompts, count = inputs.evaluation_order()
            settings = _for_evaluation(self._settings, config)
            self._evaluation = self._collector("eval", settings, prompts, Acceptance(), Demand(count))
            floors["eval"] = self._evaluation.floors

    def collect(self, step: int, files: SampleFiles) -> Generated:
        self._scorers["train"].steps_done, self._step = step - 1, step
        self._training.pause()
        clock = self._run.reporter.clock
        earlier = clock.seconds("rollout")
        with self._host.serving(step - 1), clock.time("rollout"):
            collected = self._training.collect(step, files, pause=not self._overlaps)
            probe = self._probe(step, collected, files)
        seconds = clock.seconds("rollout") - earlier
        if isinstance(self._prompts, SampledOrder):
            self._prompts.observe(
                {group.group_id: [episode.score for episode in group.episodes] for group in collected.own}
            )
        usage = self._ranks.add_up(vars(run_to_end(self._training.gate.take_usage())))
        tokens, busy_seconds = usage["tokens"], usage["busy_seconds"] / len(self._engine.leaders)
        if self._run.config.rollout.max_staleness:  # the step's groups were sampled at other times too
            seconds = busy_seconds
        else:
            tokens = sampled_tokens(collected.own, self._ranks)
        metrics = training_metrics(collected.own, self._ranks, self._run.config.is_interactive)
        if tokens:
            metrics["speed/rollout_tokens_per_second"] = tokens / seconds
        metrics["sync/received_share"] = self._ranks.reduce(self._engine.received_share, max) or 0.0
        return Generated(metrics, _trajectories(collected.own), collected.infos, probe, busy_seconds)

    def evaluate(self, step: int) -> Generated:
        """Training's turns wait meanwhile, and the engine has version `step` throughout."""
        config, scorer = self._run.config.eval, self._scorers["eval"]
        scorer.steps_done = step
        self._training.pause()
        with self._host.serving(step):
            groups = self._evaluation.run_once()
            self._evaluation.pause()
        if step == 0:  # later, an evaluation that fails shows in `eval/scored`, and training goes on
            scorer.check_outage(self._ranks)
        metrics = evaluation_metrics(groups, config.group_size, config.ks, self._ranks)
        return Generated(metrics, _trajectories(groups))

    def carry_on(self, until: Future[Any], has_update: bool) -> None:
        """On ranks that only generate, while the trainers work. An evaluation may have brought the update."""
        if self._overlaps:
            self._training.carry_on(self._step if has_update else self._step - 1, until)

    def _probe(self, step: int, collected: Collection, files: SampleFiles) -> list[SampleInfo]:
        """Samples from each replica, unless the step has enough tokens that can show the gap."""
        config, infos, rank = self._run.config, collected.infos, self._ranks.job.rank
        if not config.rollout.max_staleness:
            return []
        fresh = self._ranks.add_up({"tokens": tokens_of_version(collected.own, step - 1)})["tokens"]
        if fresh >= ENOUGH_TOKENS and not config.train.replay_routing:
            return []
        while True:
            samples = []
            if rank in self._engine.leaders:
                (first,) = files.rollout(infos[:1], config.rollout.temperature).read(infos[:1])
                seed = derive_seed(config.run.seed, "probe", step, rank)
                samples = run_to_end(sample_probe(self._engine, self._settings, first.input_ids, seed, rank))
            own = {rank: files.write(f"probe-{rank}", [samples])[0]} if samples else {}
            if probe := self._ranks.merge(own):
                if not self._overlaps:
                    self._engine.rest()
                return [info for each in probe.values() for info in each]
            self._training.pause()
            self._host.recover()

    def _collector(
        self,
        split: str,
        settings: EpisodeSettings,
        prompts: PromptOrder,
        acceptance: Acceptance,
        demand: Demand,
    ) -> Collector:
        inputs, concurrency = self._run.inputs, self._run.config.rollout.max_concurrency
        assert concurrency
        runner, scorer = inputs.runner(split, self._engine, settings), self._scorers[split]
        return self._run.own(
            Collector(
                runner, scorer, prompts, acceptance, demand, concurrency, self._ranks, self._host.recover
            )
        )

    def _training_order(self) -> PromptOrder:
        rows, data, seed = self._run.inputs.train, self._run.config.data, self._run.config.run.seed
        if rows is None:
            return PromptOrder(NO_ROWS, seed, data.shuffle)
        if data.sampler:
            return SampledOrder(rows, seed, data, self._ranks)
        return PromptOrder(rows, seed, data.shuffle, data.weights)


def _trajectories(groups: Sequence[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories()]


def _for_evaluation(training: EpisodeSettings, config: Config) -> EpisodeSettings:
    return replace(
        training,
        group_size=config.eval.group_size,
        sampling=Sampling(config.eval.temperature, config.eval.top_p, config.eval.top_k),
        max_new_tokens=config.eval.max_new_tokens or training.max_new_tokens,
    )


def make_engine(run: "Run") -> LocalEngine | SGLangEngine:
    config, replicas = run.config.rollout, run.replicas
    dtype = config.dtype or run.config.model.dtype
    assert replicas
    if config.engine == "sglang":
        if (difference := run.source.architecture.sglang.differs) and replicas.rank == 0:
            logger.info(
                f"SGLang {difference}. That adds to rollout/logprob_gap, and algorithm.importance "
                "corrects for it."
            )
        returns_routes = run.config.train.replay_routing
        workload = _workload(run) if replicas.device.type == "cuda" else None
        return SGLangEngine(run.source, dtype, config, run.dir / "logs", replicas, returns_routes, workload)
    if (
        config.dtype == "bfloat16"
        and replicas.device.type == "cpu"
        and not has_fast_bf16()
        and replicas.rank == 0
    ):
        logger.warning("this processor has no bf16 instructions, so rollout.dtype=bfloat16 slows generation")
    return LocalEngine(
        run.source,
        getattr(torch, dtype),
        replicas,
        borrows=not config.offload,
        lockstep=not (config.max_staleness or run.config.agent.key),
    )


def _workload(run: "Run") -> Workload:
    config, source = run.config, run.source
    memory = MemoryModel(
        source.architecture,
        config,
        torch.cuda.get_device_properties(run.job.device).total_memory,
        longest_episode(config),
        Algorithm(config).needs_critic,
        source.adapter,
        source.teacher.architecture if source.teacher else None,
    )
    return memory.workload(Layout.of(config.parallel, run.job.size - config.rollout.ranks))
