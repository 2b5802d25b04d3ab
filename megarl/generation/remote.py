"""The generation service on dedicated ranks (`rollout.ranks`): the trainers' client, and its server.

- The trainers send a command and wait for the response. Meanwhile they send any weights that are requested.
- Between commands, the server generates what the scheduler admits, with the last weights that it received.
- A response carries the scheduler's and sampler's state, so the trainers can save a checkpoint alone.
- Samples go through the store. Messages hold only ids, lengths and scores.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from megarl.concurrency import DaemonThreads
from megarl.config import Config
from megarl.data.sampling import SampledOrder
from megarl.distributed.ranks import Job, Replicas
from megarl.engines.protocol import Engine
from megarl.errors import StepAbandoned, UserError
from megarl.generation.balance import BalanceMonitor
from megarl.generation.gap_sample import GapPrompt
from megarl.generation.group_runner import DataSplits
from megarl.generation.hosts import EngineHost
from megarl.generation.service import SAMPLER, Generation, GenerationResult
from megarl.models.placement import Placement
from megarl.resharding.remote import RemoteWeights, StreamRequest, WeightProvider
from megarl.rollout.store import SampleFiles
from megarl.tracking.timing import Stopwatch
from megarl.workers.actor import Actor

States = Mapping[str, dict[str, Any]]


class ControlChannel(AbstractContextManager["ControlChannel"]):
    """Broadcasts small messages between the two sides of a job, which take turns to send.

    All ranks of a side call its methods together, and the side's first rank is the sender.
    """

    def __init__(self, job: Job, generating_ranks: int) -> None:
        self._job, self._first_generating = job, job.size - generating_ranks
        self.is_used = False

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Tells the generating ranks to exit. After a failure, the watchdog or torchrun ends them instead."""
        if error is None:
            self.from_trainers(None)

    def from_trainers(self, message: object = None) -> Any:
        """Returns the trainers' message on both sides."""
        return self._job.broadcast(message)

    def from_generators(self, message: object = None) -> Any:
        """Returns the generating ranks' message on both sides."""
        return self._job.broadcast(message, self._first_generating)


class StopRequest(Protocol):
    """The part of the trainer's `StopRequests` that passes a stop signal between the two sides."""

    signal: str | None  # the name of a stop signal that this rank or the other side has received


@dataclass(frozen=True)
class _Handshake:
    """The trainers' first message."""

    placement: Placement  # of the actor's weights
    dtype: torch.dtype
    needs_groups: bool


@dataclass(frozen=True)
class Command:
    """Asks the server for one rollout, one evaluation, or a sample for the logprob gap."""

    step: int
    revision: int  # of the actor's weights
    files: SampleFiles | None  # for a rollout's samples; None asks for an evaluation
    resumed: States  # from a checkpoint, to be loaded first
    split: str | None  # None asks for a sample on `gap_prompt`
    gap_prompt: GapPrompt | None


@dataclass(frozen=True)
class _Response:
    outcome: GenerationResult | StepAbandoned | None  # None answers the handshake
    states: States  # replace the trainers' copies
    signal: str | None = None  # that asked a generating rank to stop


class _StateCopy:
    """The trainers' copy of a state that lives on the generating ranks."""

    def __init__(self, state: dict[str, Any], restarts_with: tuple[str, ...]) -> None:
        self.state, self.restarts_with, self.needs_sending = state, restarts_with, False

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state, self.needs_sending = state, True


class GenerationClient:
    """The trainers' proxy for the `Generation` on the dedicated ranks. All trainers call it together."""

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
        self._weight_sender = WeightProvider(actor.weights(config.rollout.bucket_mb))
        self._balance = BalanceMonitor(config, actor.source.architecture, actor.mesh.job)
        response = self._round_trip(_Handshake(actor.placement, actor.dtype, needs_groups))
        self.states = {
            name: _StateCopy(state, SampledOrder.restarts_with if name == SAMPLER else ())
            for name, state in response.states.items()
        }

    def collect(self, step: int, revision: int, files: SampleFiles) -> GenerationResult:
        began, synced = time.perf_counter(), self._clock.seconds("sync")
        generated = self._command(step, revision, files)
        waited = time.perf_counter() - began
        self._clock.add("rollout", waited - (self._clock.seconds("sync") - synced))
        idle = self._balance.observe(step, waited, generated.busy_seconds)
        return replace(generated, metrics={**generated.metrics, **idle})

    def evaluate(self, step: int, revision: int, name: str) -> GenerationResult:
        with self._balance.excluded():
            return self._command(step, revision, files=None, split=name)

    def sample_on(self, prompt: GapPrompt | None, revision: int, files: SampleFiles) -> GenerationResult:
        with self._balance.excluded():
            return self._command(0, revision, files, split=None, gap_prompt=prompt)

    def _command(
        self,
        step: int,
        revision: int,
        files: SampleFiles | None,
        split: str | None = "train",
        gap_prompt: GapPrompt | None = None,
    ) -> GenerationResult:
        resumed = {name: copy.state for name, copy in self.states.items() if copy.needs_sending}
        response = self._round_trip(Command(step, revision, files, resumed, split, gap_prompt))
        for name, copy in self.states.items():
            copy.state, copy.needs_sending = response.states.get(name, copy.state), False
        self._stop.signal = self._stop.signal or response.signal
        if isinstance(response.outcome, StepAbandoned):
            raise response.outcome
        assert response.outcome
        return response.outcome

    def _round_trip(self, message: _Handshake | Command) -> _Response:
        self._channel.from_trainers(message)
        while isinstance(reply := self._channel.from_generators(), StreamRequest):
            with self._clock.time("sync"):
                self._weight_sender.send(reply)
        assert isinstance(reply, _Response)
        return reply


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
        return incoming.result()

    def execute(self, command: Command) -> GenerationResult | None:
        """Sends the result to the trainers, and returns it, unless it has no episodes to log."""
        for name, state in command.resumed.items():
            self._generation.states[name].load_state_dict(state)
        try:
            if command.split is None:
                assert command.files
                generated = self._generation.sample_on(command.gap_prompt, command.revision, command.files)
            elif command.files:
                generated = self._generation.collect(command.step, command.revision, command.files)
            else:
                generated = self._generation.evaluate(command.step, command.revision, command.split)
        except StepAbandoned as abandoned:
            self._respond(abandoned, {})
            return None
        self._respond(replace(generated, trajectories=()), _states(self._generation) if command.files else {})
        return None if command.split is None else generated

    def _respond(self, outcome: GenerationResult | StepAbandoned, states: States) -> None:
        self._channel.from_generators(_Response(outcome, states, self._ranks.first(self._stop.signal)))


@contextmanager
def open_server(
    config: Config, engine: Engine, ranks: Replicas, splits: DataSplits, stop: StopRequest
) -> Iterator[GenerationServer | None]:
    """Starts the engine and waits for the trainers. Yields None if they never call `open_rollouts`."""
    channel, rollout = ControlChannel(ranks.job, config.rollout.ranks), config.rollout
    engine.start()  # while the trainers load their models
    if not (handshake := channel.from_trainers()):
        yield None
        return
    bucket_bytes = int(rollout.bucket_mb * 2**20)
    placement, dtype = handshake.placement, handshake.dtype
    weights = RemoteWeights(placement, {}, dtype, ranks.job, bucket_bytes, ask=channel.from_generators)
    engine.prove_sync(weights)
    host = EngineHost(engine, weights, ranks, rollout, Stopwatch())
    with Generation(config, ranks, host, splits, handshake.needs_groups).running() as generation:
        channel.from_generators(_Response(None, _states(generation)))
        yield GenerationServer(generation, channel, ranks, stop)


def _states(generation: Generation) -> States:
    return {name: part.state_dict() for name, part in generation.states.items()}
