"""The generation service on dedicated ranks (`rollout.ranks`): the trainers' client, and its server.

- The trainers send a command and then listen. Until they have the reply, they send any weights asked for.
- Between commands, the server generates what the scheduler admits, under the version that it last got.
- A reply carries the state of the prompts, so the trainers can save a checkpoint by themselves.
- Samples go through the store. Messages hold ids, lengths and scores.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from megarl.checkpoints.parts import Stateful
from megarl.concurrency import DaemonThreads
from megarl.config import Config
from megarl.data.sampling import SampledOrder
from megarl.distributed.ranks import Replicas
from megarl.engines.protocol import Engine
from megarl.errors import StepAbandoned, UserError
from megarl.generation.balance import Balance
from megarl.generation.channel import ControlChannel
from megarl.generation.hosts import EngineHost
from megarl.generation.service import SAMPLER, Generated, Generation
from megarl.generation.splits import DataSplits
from megarl.models.placement import Placement
from megarl.resharding.remote import RemoteWeights, StreamRequest, WeightFeed
from megarl.rollout.store import SampleFiles
from megarl.tracking.timing import Stopwatch
from megarl.workers.actor import Actor

States = Mapping[str, dict[str, Any]]


class StopRequest(Protocol):
    signal: str | None  # the name of a stop signal that this rank has received, or has heard of


@dataclass(frozen=True)
class _Handshake:
    """The trainers' first message."""

    placement: Placement  # of the actor's weights
    dtype: torch.dtype
    needs_groups: bool


@dataclass(frozen=True)
class Command:
    """Asks the server for one rollout or one evaluation."""

    step: int
    revision: int  # of the actor's weights
    files: SampleFiles | None  # for a rollout's samples; None asks for an evaluation
    resumed: States  # from a checkpoint, to be loaded first


@dataclass(frozen=True)
class _Response:
    outcome: Generated | StepAbandoned | None  # None answers the handshake
    states: States  # those that the trainers should keep from now on
    signal: str | None = None  # that asked a generating rank to stop


class _StateCopy:
    """The trainers' copy of a state that lives on the generating ranks."""

    def __init__(self, state: dict[str, Any], restarts_with: tuple[str, ...]) -> None:
        self.state, self.restarts_with, self.is_unsent = state, restarts_with, False

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state, self.is_unsent = state, True


class GenerationClient:
    """Gives the trainers the interface of `Generation`. They call its methods together."""

    def __init__(
        self,
        config: Config,
        channel: ControlChannel,
        actor: Actor,
        needs_groups: bool,
        clock: Stopwatch,
        stop: StopRequest,
    ) -> None:
        if channel.is_used:
            raise UserError("with rollout.ranks, a loop may call open_rollouts only once")
        channel.is_used = True
        self._channel, self._clock, self._stop = channel, clock, stop
        self._feed = WeightFeed(actor.weights(config.rollout.bucket_mb))
        self._balance = Balance(config, actor.source.architecture, actor.mesh.job)
        response = self._ask(_Handshake(actor.placement, actor.dtype, needs_groups))
        self._copies = {
            name: _StateCopy(state, SampledOrder.restarts_with if name == SAMPLER else ())
            for name, state in response.states.items()
        }
        self.states: Mapping[str, Stateful] = self._copies

    def collect(self, step: int, revision: int, files: SampleFiles) -> Generated:
        began, synced = time.perf_counter(), self._clock.seconds("sync")
        generated = self._command(step, revision, files)
        waited = time.perf_counter() - began
        self._clock.add("rollout", waited - (self._clock.seconds("sync") - synced))
        idle = self._balance.observe(step, waited, generated.busy_seconds)
        return replace(generated, metrics={**generated.metrics, **idle})

    def evaluate(self, step: int, revision: int) -> Generated:
        with self._balance.leaving_out():
            return self._command(step, revision, files=None)

    def _command(self, step: int, revision: int, files: SampleFiles | None) -> Generated:
        resumed = {name: copy.state for name, copy in self._copies.items() if copy.is_unsent}
        response = self._ask(Command(step, revision, files, resumed))
        for name, copy in self._copies.items():
            copy.state, copy.is_unsent = response.states.get(name, copy.state), False
        self._stop.signal = self._stop.signal or response.signal
        if isinstance(response.outcome, StepAbandoned):
            raise response.outcome
        assert response.outcome
        return response.outcome

    def _ask(self, message: _Handshake | Command) -> _Response:
        self._channel.from_trainers(message)
        while isinstance(answer := self._channel.from_generators(), StreamRequest):
            with self._clock.time("sync"):
                self._feed.send(answer)
        assert isinstance(answer, _Response)
        return answer


class GenerationServer:
    """Runs the trainers' commands on the ranks that only generate, which call its methods together."""

    def __init__(
        self, generation: Generation, channel: ControlChannel, ranks: Replicas, stop: StopRequest
    ) -> None:
        self._generation, self._channel, self._ranks, self._stop = generation, channel, ranks, stop
        self._listener = DaemonThreads(limit=1)

    def next_command(self) -> Command | None:
        """Generates ahead while it waits. Returns None when the trainers have finished."""
        incoming = self._listener.submit(self._channel.from_trainers)
        self._generation.generate_ahead(until=incoming)
        command: Command | None = incoming.result()
        return command

    def execute(self, command: Command) -> Generated | None:
        """Sends the result to the trainers, and returns it. Returns None if the step was abandoned."""
        for name, state in command.resumed.items():
            self._generation.states[name].load_state_dict(state)
        try:
            if command.files:
                generated = self._generation.collect(command.step, command.revision, command.files)
            else:
                generated = self._generation.evaluate(command.step, command.revision)
        except StepAbandoned as abandoned:
            self._respond(abandoned, {})
            return None
        self._respond(replace(generated, trajectories=()), _states(self._generation) if command.files else {})
        return generated

    def _respond(self, outcome: Generated | StepAbandoned, states: States) -> None:
        self._channel.from_generators(_Response(outcome, states, self._ranks.first(self._stop.signal)))


@contextmanager
def open_server(
    config: Config, engine: Engine, ranks: Replicas, splits: DataSplits, stop: StopRequest
) -> Iterator[GenerationServer | None]:
    """Starts the engine, and waits for the trainers. It gives None if they never ask for a rollout."""
    channel, rollout = ControlChannel(ranks.job, config.rollout.ranks), config.rollout
    engine.start()  # while the trainers load their models
    if not (handshake := channel.from_trainers()):
        yield None
        return
    bucket_bytes = int(rollout.bucket_mb * 2**20)
    weights = RemoteWeights(
        handshake.placement, handshake.dtype, ranks.job, bucket_bytes, channel.from_generators
    )
    engine.prove_sync(weights)
    host = EngineHost(engine, weights, ranks, rollout, Stopwatch())
    with Generation(config, ranks, host, splits, handshake.needs_groups) as generation:
        channel.from_generators(_Response(None, _states(generation)))
        yield GenerationServer(generation, channel, ranks, stop)


def _states(generation: Generation) -> States:
    return {name: part.state_dict() for name, part in generation.states.items()}
