"""Collects a step's rollout or an evaluation, on the ranks that generate, whether or not they also train."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from megarl.checkpoints.parts import Stateful
from megarl.concurrency import event_loop, loop_in_background, run_to_end
from megarl.config import Config
from megarl.data.order import derive_seed
from megarl.data.sampling import SampledOrder
from megarl.distributed.ranks import Replicas
from megarl.generation.collector import Collection, Collector
from megarl.generation.gap_sample import ENOUGH_TOKENS, GapPrompt, sample_for_gap, tokens_of_version
from megarl.generation.group_runner import DataSplit, DataSplits
from megarl.generation.hosts import EngineHost
from megarl.generation.scheduler import Scheduler, StepDemand
from megarl.rollout.endings import SourceFloors
from megarl.rollout.groups import Acceptance, Group
from megarl.rollout.metrics import evaluation_metrics, sampled_tokens, training_metrics
from megarl.rollout.store import SampleFiles
from megarl.samples import SampleInfo, Trajectory

SCHEDULER, SAMPLER = "rollouts", "data_sampler"  # their states' names in a checkpoint


@dataclass(frozen=True)
class GenerationResult:
    """The result of a rollout or an evaluation. It is equal on all ranks, except for the trajectories."""

    metrics: Mapping[str, float]
    trajectories: Sequence[Trajectory]  # that this rank played
    infos: Sequence[SampleInfo] = ()
    gap_sample: Sequence[SampleInfo] = ()  # if the logprob gap cannot be measured on the step's own tokens
    busy_seconds: float = 0.0  # for which the average replica had a request, since the previous step


@dataclass(frozen=True)
class _RolloutState:
    """The checkpointed state: the prompts that no step has taken yet, and the reward floors of each split."""

    scheduler: Scheduler
    floors: Mapping[str, SourceFloors]

    def state_dict(self) -> dict[str, Any]:
        floors = {split: dict(floor.by_source) for split, floor in self.floors.items() if floor.by_source}
        return self.scheduler.state_dict() | ({"floors": floors} if floors else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state)
        for split, floor in self.floors.items():
            floor.by_source = dict(state.get("floors", {}).get(split, {}))


class Generation:
    """The generation service. All generating ranks call its methods together, inside `running`.

    The methods take the `revision` of the actor's weights. The host syncs the weights if that has changed.
    """

    def __init__(
        self, config: Config, ranks: Replicas, host: EngineHost, splits: DataSplits, needs_groups: bool
    ) -> None:
        """With `needs_groups`, the estimator compares a group's episodes, so only whole groups are kept."""
        self._config, self._ranks, self._host, self._splits = config, ranks, host, splits
        self._engine = host.engine
        rollout, prompts = config.rollout, splits["train"].prompts
        # Whether the engine keeps generating during training. Otherwise only tools and graders keep running.
        self._overlaps_training = rollout.ranks > 0 and rollout.max_staleness > 0
        self._version = 0  # of the weights that the engine holds
        self._collected_step = self._collected_revision = 0  # of the latest rollout
        self._sampler = prompts if isinstance(prompts, SampledOrder) else None
        # A sampler's picks depend on how many prompts had started when it last saw scores.
        in_waves = self._sampler is not None and not rollout.max_staleness
        per_step, last_step = splits["train"].groups, config.train.steps
        demand = StepDemand(per_step, rollout.max_staleness, last_step, rollout.max_refill, in_waves)
        acceptance = Acceptance(complete=needs_groups, varied=rollout.filter_groups)
        self._training = self._collector(splits["train"], acceptance, demand)
        self._collectors = {"train": self._training}
        for name, split in splits.items():
            if name != "train":
                self._collectors[name] = self._collector(split, Acceptance(), StepDemand(split.groups))
        floors = {name: collector.floors for name, collector in self._collectors.items()}
        self.states: dict[str, Stateful] = {SCHEDULER: _RolloutState(self._training.scheduler, floors)}
        if self._sampler is not None:
            self.states[SAMPLER] = self._sampler

    @contextmanager
    def running(self) -> Iterator["Generation"]:
        """Lets episodes outlast a step, and ends those that remain when the block ends."""
        with ExitStack() as stack:
            if self._config.rollout.max_staleness:
                stack.enter_context(loop_in_background())
                if self._ranks.device.type == "cuda":  # each thread has its own current device
                    event_loop().call_soon_threadsafe(torch.cuda.set_device, self._ranks.device)
            for collector in self._collectors.values():
                stack.enter_context(collector)
            yield self

    def collect(self, step: int, revision: int, files: SampleFiles) -> GenerationResult:
        """Writes the samples of `step` to `files`."""
        self._splits["train"].scorer.steps_done = self._version = step - 1
        self._collected_step, self._collected_revision = step, revision
        self._training.pause()
        clock = self._host.clock
        earlier = clock.seconds("rollout")
        with (
            self._host.serving(step - 1, revision),
            self._splits["train"].scorer.on_device(),
            clock.time("rollout"),
        ):
            collected = self._training.collect(step, files, pause=not self._overlaps_training)
            gap_sample = self._sample_for_gap(step, collected, files)
        seconds = clock.seconds("rollout") - earlier
        groups = collected.local_groups
        if self._sampler is not None:
            scores = {group.group_id: [episode.score for episode in group.episodes] for group in groups}
            self._sampler.observe(scores)
        usage = self._ranks.add_up(run_to_end(self._training.engine.take_usage()))
        tokens, busy_seconds = usage["tokens"], usage["busy_seconds"] / len(self._engine.leaders)
        if self._config.rollout.max_staleness:  # the step's groups were partly sampled during earlier steps
            seconds = busy_seconds
        else:
            tokens = sampled_tokens(groups, self._ranks)
        metrics = training_metrics(groups, self._ranks, self._config.is_interactive)
        if tokens:
            metrics["speed/rollout_tokens_per_second"] = tokens / seconds
        metrics["sync/received_share"] = self._ranks.reduce(self._engine.received_share, max) or 0.0
        return GenerationResult(metrics, _trajectories(groups), collected.infos, gap_sample, busy_seconds)

    def evaluate(self, step: int, revision: int, name: str) -> GenerationResult:
        """Plays the split `name` with the weights after `step`. Training episodes pause meanwhile."""
        split, scorer, collector = self._splits[name], self._splits[name].scorer, self._collectors[name]
        scorer.steps_done = step
        has_trained = revision != self._collected_revision  # since the latest rollout
        self._version = self._collected_step if has_trained else self._collected_step - 1
        self._training.pause()
        with self._host.serving(step, revision), scorer.on_device():
            groups = collector.run_once()
            collector.pause()
        if step == 0:  # later, an evaluation that fails shows in `eval/scored`, and training goes on
            scorer.check_outage(self._ranks)
        metrics = evaluation_metrics(groups, split.settings.group_size, split.pass_at, self._ranks)
        return GenerationResult(metrics, _trajectories(groups))

    def sample_on(self, prompt: GapPrompt | None, revision: int, files: SampleFiles) -> GenerationResult:
        """Samples a `gap_sample` on each replica, outside any step. None stands for the test picture."""
        if prompt is None:
            make_prompt = self._splits["train"].picture_prompt
            assert make_prompt
            prompt = make_prompt()
        self._training.pause()
        with self._host.serving(0, revision):
            return GenerationResult({}, (), gap_sample=self._sample_on_each_replica(prompt, 0, files))

    def generate_ahead(self, until: Future[Any]) -> None:
        """On ranks that only generate, plays later steps' prompts while the trainers work."""
        if self._overlaps_training and self._collected_step:
            self._training.generate_ahead(self._version, until)

    def _sample_for_gap(self, step: int, collected: Collection, files: SampleFiles) -> list[SampleInfo]:
        """Takes a short sample on each replica, if the step has too few on-policy tokens to show the gap."""
        config = self._config
        if not config.rollout.max_staleness:
            return []
        local_tokens = tokens_of_version(collected.local_groups, step - 1)
        fresh = self._ranks.add_up({"tokens": local_tokens})["tokens"]
        if fresh >= ENOUGH_TOKENS and not config.train.replay_routing:
            return []
        return self._sample_on_each_replica(
            GapPrompt.opening_of(*files.read(collected.infos[:1])), step, files
        )

    def _sample_on_each_replica(self, prompt: GapPrompt, step: int, files: SampleFiles) -> list[SampleInfo]:
        rank, settings = self._ranks.job.rank, self._splits["train"].settings
        while True:
            samples = []
            if rank in self._engine.leaders:
                seed = derive_seed(self._config.run.seed, "probe", step, rank)
                samples = run_to_end(sample_for_gap(self._engine, settings, prompt, seed, rank))
            written = {rank: files.write(f"gap-{rank}", [samples])[0]} if samples else {}
            if sampled := self._ranks.merge(written):
                if not self._overlaps_training:
                    self._engine.rest()
                return [info for replica_infos in sampled.values() for info in replica_infos]
            self._training.pause()
            self._host.recover()

    def _collector(self, split: DataSplit, acceptance: Acceptance, demand: StepDemand) -> Collector:
        runner = split.make_runner(self._engine, split.settings)
        concurrency, recover = self._config.rollout.max_concurrency, self._host.recover
        assert concurrency
        return Collector(
            runner, split.scorer, split.prompts, acceptance, demand, concurrency, self._ranks, recover
        )


def _trajectories(groups: Sequence[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories()]
