"""What the rest of megarl asks of an engine."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from megarl.errors import RunError
from megarl.resharding.transfer import ShardedWeights
from megarl.samples import Integers


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Request:
    order: tuple[int, ...]  # the episode and the turn, which fix the request's place in a lockstep batch
    prompt: Integers
    max_new_tokens: int
    sampling: Sampling
    seed: int
    shared_prompt: bool = False  # other requests are about to send the same prompt

    @property
    def episode(self) -> int:
        return self.order[0]


@dataclass(frozen=True)
class Completion:
    token_ids: Sequence[int]  # with the stop token, if there was one
    logprobs: Sequence[float]  # after temperature, and before top-p and top-k
    finished: bool


class EngineLost(RunError):
    """A replica is dead or stalled."""


class Memory(Enum):
    WEIGHTS = "weights"
    CACHE = "cache"  # the KV cache and CUDA graphs


class Generator(Protocol):
    """The side of an engine that rollout uses. Only a replica's leader generates."""

    leaders: range  # one rank of each replica
    lockstep: bool  # it waits until every open lane has a request, and runs them as one batch

    def lane(self) -> AbstractContextManager[None]:
        """Held for the length of an episode, which makes its requests one at a time."""

    async def generate(self, request: Request) -> Completion: ...


class Engine(Generator, Protocol):
    """The side that the hand-over uses. All ranks call these methods together."""

    @property
    def lost(self) -> str | None:
        """Why the replica that this rank leads is lost. Until it restarts, the hand-over passes it by."""

    def start(self) -> None:
        """Starts the replicas, or those that are lost, with the initial weights and all their memory."""

    def close(self) -> None:
        """Involves no other rank, so it is safe after an exception."""

    def release(self, memory: Memory) -> None:
        """Frees device memory. Released weights are lost."""

    def resume(self, memory: Memory) -> None: ...

    def prove_sync(self, initial: ShardedWeights) -> None:
        """Checks that `load` works, given the weights of the checkpoint that the engine started from."""

    def load(self, weights: ShardedWeights, version: int) -> None:
        """Replaces the weights, and forgets all that was cached under the old ones."""
