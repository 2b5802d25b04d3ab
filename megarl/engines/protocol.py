"""The interface of an inference engine: generating, receiving weights, and sharing devices."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Protocol

from megarl.columns import Columns, join_requests
from megarl.engines.grammar import Grammar
from megarl.engines.stopping import StopStrings
from megarl.errors import RunError
from megarl.images import PromptImages, token_array
from megarl.resharding.transfer import ShardedWeights
from megarl.samples import Integers


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of a request."""

    temperature: float  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    # Adds the column `SAMPLING_SUPPORT` to the completion, to train on truncated samples. Needs `top_k`.
    returns_support: bool = False
    returns_routes: bool = False  # adds the column of each token's experts to the completion
    top_logprobs: int = 0  # adds the columns `SAMPLER_TOP`, with this many ids for each token
    returns_support_logprobs: bool = False  # adds the column `SUPPORT_LOGPROBS`


@dataclass(frozen=True)
class Request:
    """A request to sample one turn, or the rest of an interrupted turn."""

    order: tuple[int, ...]  # (episode, turn): identifies the request, and sorts it within a batch
    prompt: Integers
    max_new_tokens: int
    sampling: Sampling
    seed: int  # one for the whole turn, so an interruption changes no token while the weights stay equal
    shared_prompt: bool = False  # other requests are about to send the same prompt
    stop: StopStrings | None = None
    continued: int = 0  # the number of tokens at the end of `prompt` that were sampled in this turn
    images: PromptImages | None = None  # that the negative ids in `prompt` stand for
    grammar: Grammar | None = None  # masks the logits, before temperature, top-k and top-p

    @property
    def episode(self) -> int:
        return self.order[0]

    @property
    def sampled(self) -> list[int]:
        """The turn's tokens so far, in which a stop string may have begun."""
        return self.prompt[len(self.prompt) - self.continued :].tolist()

    def after(self, tokens: Sequence[int]) -> "Request":
        """The request for the rest of the turn, after this one has sampled `tokens`."""
        return replace(
            self,
            prompt=token_array(self.prompt, tokens),
            max_new_tokens=self.max_new_tokens - len(tokens),
            shared_prompt=self.shared_prompt and not tokens,
            continued=self.continued + len(tokens),
        )


@dataclass(frozen=True)
class Completion:
    """The engine's reply to a `Request`."""

    token_ids: Sequence[int]  # with the stop token, if there was one
    logprobs: Sequence[float]  # after temperature; after top-p and top-k only with `returns_support`
    finished: bool  # ended on a stop token, or on the token that completed `stop_string`
    interrupted: bool = False  # ended by `interrupt`, perhaps with no token; the turn can be continued
    # A trained column has a value for each sampled token. An input column has one for each token of the
    # prompt and for each sampled token but the last. In a continued turn, the values that earlier
    # requests returned may be zeros.
    columns: Columns = field(default_factory=dict)
    stop_string: str | None = None

    def followed_by(self, rest: "Completion") -> "Completion":
        """Appends `rest`, the completion of `request.after(self.token_ids)`."""
        return replace(
            rest,
            token_ids=[*self.token_ids, *rest.token_ids],
            logprobs=[*self.logprobs, *rest.logprobs],
            columns=join_requests([part.columns for part in (self, rest) if part.token_ids]),
        )


class EngineLost(RunError):
    """A replica is dead or stalled."""


class Memory(Enum):
    """The parts of an engine's device memory that can be released separately."""

    WEIGHTS = "weights"
    CACHE = "cache"  # the KV cache and CUDA graphs


class Generator(Protocol):
    """The generating side of an engine. Only a replica's leader calls it, on the event loop."""

    leaders: range  # one rank of each replica
    lockstep: bool  # waits until every open episode has a request, and runs those as one batch

    @property
    def cache_tokens(self) -> int | None:
        """The KV cache's size in tokens. None before the start, off the leader, or if it can grow."""

    def episode(self, episode_id: int) -> AbstractContextManager[None]:
        """A context that spans an episode. In lockstep, the episode sends one request at a time."""

    async def generate(self, request: Request) -> Completion: ...

    async def interrupt(self, request: Request) -> None:
        """Makes the request's `generate` return soon with the tokens so far, unless it has ended."""

    def rest(self) -> None:
        """Tells the engine that it will be idle for a while, so it may free its cache."""


class Engine(Generator, Protocol):
    """An inference engine, with its processes, device memory and weights: SGLang, or the local engine.

    All ranks call these methods together. They sync weights only while no request is running.
    """

    received_share: float  # bytes that this rank received in the latest `load` / bytes of its weights

    @property
    def lost(self) -> str | None:
        """Why the replica that this rank leads is lost, or None. Calls skip it until it restarts."""

    def start(self) -> None:
        """Starts all replicas, or restarts the lost ones, with all their memory but no weights yet."""

    def close(self) -> None:
        """Stops the engine. No other rank is involved, so this is safe after an exception."""

    def release(self, memory: Memory) -> None:
        """Frees device memory. Released weights are lost."""

    def resume(self, memory: Memory) -> None: ...

    def prove_sync(self, initial: ShardedWeights) -> None:
        """Checks that `load` works, given the weights that the run starts from."""

    def load(self, weights: ShardedWeights, version: int) -> None:
        """Loads the weights after step `version`, and drops all that was cached under the old ones."""
