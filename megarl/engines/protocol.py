"""The three things that megarl asks of an engine: to generate, to take weights, and to share its devices."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Protocol

import numpy as np

from megarl.columns import Columns, join_requests
from megarl.engines.stopping import StopStrings
from megarl.errors import RunError
from megarl.resharding.transfer import ShardedWeights
from megarl.samples import Integers


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    # For training on truncated samples: a completion has the column `SAMPLING_SUPPORT`. It needs a `top_k`.
    returns_support: bool = False
    returns_routes: bool = False  # a completion has the column of the experts that each token passed


@dataclass(frozen=True)
class Request:
    order: tuple[int, ...]  # the episode and the turn, which name the request and place it in a batch
    prompt: Integers
    max_new_tokens: int
    sampling: Sampling
    seed: int  # of the whole turn, so under equal weights an interruption changes no token
    shared_prompt: bool = False  # other requests are about to send the same prompt
    stop: StopStrings | None = None
    continued: int = 0  # so many of the prompt's last tokens were sampled in this turn

    @property
    def episode(self) -> int:
        return self.order[0]

    @property
    def sampled(self) -> list[int]:
        """The turn's tokens so far, in which a stop string may have begun."""
        return self.prompt[len(self.prompt) - self.continued :].tolist()

    def after(self, tokens: Sequence[int]) -> "Request":
        """The request for the rest of the turn, once this one has given `tokens`."""
        return replace(
            self,
            prompt=np.append(self.prompt, tokens).astype(np.int32),
            max_new_tokens=self.max_new_tokens - len(tokens),
            shared_prompt=self.shared_prompt and not tokens,
            continued=self.continued + len(tokens),
        )


@dataclass(frozen=True)
class Completion:
    token_ids: Sequence[int]  # with the stop token, if there was one
    logprobs: Sequence[float]  # after temperature; after top-p and top-k only with `returns_support`
    finished: bool  # it ended on a stop token, or on the token that completed `stop_string`
    interrupted: bool = False  # it ended on request, perhaps with no token, and can be continued
    # A trained column has a value for each sampled token. An input column has one for each token of the
    # prompt and for each sampled token but the last. In a continued turn, those that the earlier requests
    # gave may be zeros.
    columns: Columns = field(default_factory=dict)
    stop_string: str | None = None

    def followed_by(self, rest: "Completion") -> "Completion":
        """`rest` answers the request `after` this one's tokens."""
        return replace(
            rest,
            token_ids=[*self.token_ids, *rest.token_ids],
            logprobs=[*self.logprobs, *rest.logprobs],
            columns=join_requests([part.columns for part in (self, rest) if part.token_ids]),
        )


class EngineLost(RunError):
    """A replica is dead or stalled."""


class Memory(Enum):
    WEIGHTS = "weights"
    CACHE = "cache"  # the KV cache and CUDA graphs


class Generator(Protocol):
    """Generating. Only a replica's leader calls these, on the event loop."""

    leaders: range  # one rank of each replica
    lockstep: bool  # it waits until every open episode has a request, and runs them as one batch

    @property
    def cache_tokens(self) -> int | None:
        """The tokens that the replica's KV cache holds, on its leader once it has started.

        None on other ranks, and for a cache that grows as needed.
        """

    def episode(self, episode_id: int) -> AbstractContextManager[None]:
        """Held open for the length of an episode. In lockstep, that makes its requests one at a time."""

    async def generate(self, request: Request) -> Completion: ...

    async def interrupt(self, request: Request) -> None:
        """Makes its `generate` return soon with the tokens so far. A request that has ended is left alone."""

    def rest(self) -> None:
        """No request runs, and none will for a while. It may free what it has cached."""


class WeightReceiver(Protocol):
    """Taking weights. All ranks call these together, while no request is running."""

    received_share: float  # the bytes that this rank was handed in the latest `load`, over those it holds

    def prove_sync(self, initial: ShardedWeights) -> None:
        """Checks that `load` works, given the weights that the run starts from."""

    def load(self, weights: ShardedWeights, version: int) -> None:
        """Replaces the weights, and forgets all that was cached under the old ones.

        Version `v` is the weights after step `v`.
        """


class Deployment(Protocol):
    """Processes and device memory. All ranks call these together."""

    @property
    def lost(self) -> str | None:
        """Why the replica that this rank leads is lost. Until it restarts, other calls do nothing to it."""

    def start(self) -> None:
        """Starts the replicas, or those that are lost, with all their memory and no weights yet."""

    def close(self) -> None:
        """Involves no other rank, so it is safe after an exception."""

    def release(self, memory: Memory) -> None:
        """Frees device memory. Released weights are lost."""

    def resume(self, memory: Memory) -> None: ...


class Engine(Generator, WeightReceiver, Deployment, Protocol):
    """An inference engine: SGLang, or the local one."""
