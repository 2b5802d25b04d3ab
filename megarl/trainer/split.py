"""`rollout.ranks`: the trainers run the loop, and ask the ranks that only generate for each rollout.

- The trainers send a command and then listen. Until they have the reply, they send any weights asked for.
- Between commands, the others generate what admission allows, under the version that they last got.
- A reply carries the state of the prompts, so the trainers save a checkpoint by themselves.
- Samples go through the store. Messages hold ids, lengths and scores.
"""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from megarl.checkpoints.parts import Stateful
from megarl.concurrency import DaemonThreads
from megarl.data.sampling import SampledOrder
from megarl.engines.dedicated import DedicatedEngine
from megarl.errors import StepAbandoned, UserError
from megarl.models.placement import Placement
from megarl.resharding.remote import RemoteWeights, StreamRequest, WeightFeed
from megarl.rollout.store import SampleFiles
from megarl.trainer.balance import Balance
from megarl.trainer.generation import SAMPLER, Generated, Generation, make_engine
from megarl.trainer.link import Link
from megarl.trainer.watchdog import Watchdog
from megarl.workers.actor import Actor

if TYPE_CHECKING:
    from megarl.trainer.run import Run

States = Mapping[str, dict[str, Any]]


@dataclass(frozen=True)
class _Opening:
    placement: Placement  # of the actor's weights
    dtype: torch.dtype
    needs_groups: bool


@dataclass(frozen=True)
class _Command:
    split: str  # `train` or `eval`
    step: int
    revision: int  # of the actor's weights
    resumed: States  # from a checkpoint, to be loaded first


@dataclass(frozen=True)
class _Reply:
    outcome: Generated | StepAbandoned | None  # None answers the opening
    states: States  # those that the trainers should keep from now on
    signal: str | None = None  # that asked a generating rank to stop


def step_files(step: int) -> str:
    return f"train-{step}"


class _RemoteState:
    """The trainers' copy of a part that lives on the generating ranks."""

    def __init__(self, state: dict[str, Any], restarts_with: tuple[str, ...]) -> None:
        self.state, self.restarts_with, self.is_unsent = state, restarts_with, False

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state, self.is_unsent = state, True


class RemoteGeneration:
    """`Generation`, as the trainers see it. They call its methods together."""

    def __init__(self, run: "Run", link: Link, actor: Actor, needs_groups: bool) -> None:
        if link.is_used:
            raise UserError("with rollout.ranks, a loop may call open_rollouts only once")
        link.is_used = True
        self._link, self._actor, self._clock = link, actor, run.reporter.clock
        self._feed = WeightFeed(actor.weights(run.config.rollout.bucket_mb))
        self._balance = Balance(run.config, run.source.architecture, run.job)
        reply = self._ask(_Opening(actor.placement, actor.dtype, needs_groups))
        self._copies = {
            name: _RemoteState(state, SampledOrder.restarts_with if name == SAMPLER else ())
            for name, state in reply.states.items()
        }
        self.states: Mapping[str, Stateful] = self._copies

    def collect(self, step: int, files: SampleFiles) -> Generated:
        began, synced = time.perf_counter(), self._clock.seconds("sync")
        generated = self._command("train", step)
        waited = time.perf_counter() - began
        self._clock.add("rollout", waited - (self._clock.seconds("sync") - synced))
        idle = self._balance.observe(step, waited, generated.busy_seconds)
        return replace(generated, metrics={**generated.metrics, **idle})

    def evaluate(self, step: int) -> Generated:
        with self._balance.leaving_out():
            return self._command("eval", step)

    def _command(self, split: str, step: int) -> Generated:
        resumed = {name: copy.state for name, copy in self._copies.items() if copy.is_unsent}
        reply = self._ask(_Command(split, step, self._actor.revision, resumed))
        for name, copy in self._copies.items():
            copy.state, copy.is_unsent = reply.states.get(name, copy.state), False
        self._link.stop.signal = self._link.stop.signal or reply.signal
        if isinstance(reply.outcome, StepAbandoned):
            raise reply.outcome
        assert reply.outcome
        return reply.outcome

    def _ask(self, message: _Opening | _Command) -> _Reply:
        self._link.from_trainers(message)
        while isinstance(answer := self._link.from_generators(), StreamRequest):
            with self._clock.time("sync"):
                self._feed.send(answer)
        assert isinstance(answer, _Reply)
        return answer


def serve(run: "Run", link: Link, watchdog: Watchdog) -> None:
    """On the ranks that only generate, until the trainers dismiss them."""
    assert run.replicas
    config, engine = run.config.rollout, run.own(closing(make_engine(run)))
    engine.start()  # while the trainers load their models
    if not (opening := link.from_trainers()):
        return
    bucket_bytes = int(config.bucket_mb * 2**20)
    weights = RemoteWeights(opening.placement, opening.dtype, run.job, bucket_bytes, link.from_generators)
    host = DedicatedEngine(engine, engine, weights, run.replicas, config.max_restarts)
    generation, listener = Generation(run, engine, host, opening.needs_groups), DaemonThreads(limit=1)
    link.from_generators(_Reply(None, _states(generation)))
    collected_under = host.revision
    while True:
        incoming = listener.submit(link.from_trainers)
        generation.carry_on(until=incoming, has_update=host.revision != collected_under)
        if not (command := incoming.result()):
            return
        watchdog.progressed()
        host.revision = command.revision
        if command.split == "train":
            collected_under = command.revision
        _obey(command, generation, run, link)


def _obey(command: _Command, generation: Generation, run: "Run", link: Link) -> None:
    assert run.replicas
    for name, state in command.resumed.items():
        generation.states[name].load_state_dict(state)
    try:
        if command.split == "train":
            generated = generation.collect(command.step, run.store.files_to_write(step_files(command.step)))
        else:
            generated = generation.evaluate(command.step)
    except StepAbandoned as abandoned:
        link.from_generators(_Reply(abandoned, {}, run.replicas.first(link.stop.signal)))
        return
    states = _states(generation) if command.split == "train" else {}
    link.from_generators(
        _Reply(replace(generated, trajectories=()), states, run.replicas.first(link.stop.signal))
    )
    run.reporter.trajectories.log(command.step, command.split, generated.trajectories)


def _states(generation: Generation) -> States:
    return {name: part.state_dict() for name, part in generation.states.items()}
