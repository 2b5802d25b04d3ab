"""Decodes a batch that requests join and leave. Those that join share one prefill of what is not cached."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from megarl.batching.prefix_trees import to_device
from megarl.columns import SAMPLING_SUPPORT
from megarl.engines.local.attention import DecodeAll, DecodeSome, Prefill, SlotPrompt
from megarl.engines.local.cache import KVCache
from megarl.engines.local.graph import Feed, GraphedStep
from megarl.engines.local.network import Network
from megarl.engines.local.sampling import Drawn, draw
from megarl.engines.protocol import Completion, Request, Sampling
from megarl.errors import failure_of
from megarl.models.pretrained import Pretrained
from megarl.models.routes import as_column
from megarl.samples import Floats, Integers

logger = logging.getLogger(__name__)

Order = tuple[int, ...]  # which names a request
FinishedReply = dict[Order, Completion]


@dataclass(frozen=True)
class _Token:
    id: int
    logprob: float
    kept: Integers | None  # the ids that it was drawn from, if the sampling returns them


@dataclass
class _Sequence:
    request: Request
    slot: int
    randomness: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    kept: list[Integers] = field(default_factory=list)

    def append(self, token: _Token) -> None:
        self.tokens.append(token.id)
        self.logprobs.append(token.logprob)
        if token.kept is not None:
            self.kept.append(token.kept)

    def completion(self, stop_ids: frozenset[int], interrupted: bool) -> Completion | None:
        """None if it goes on."""
        on_stop_token = self.tokens[-1] in stop_ids
        string = None if on_stop_token else self._stop_string()
        finished = on_stop_token or string is not None
        is_whole = finished or len(self.tokens) == self.request.max_new_tokens
        if not (is_whole or interrupted):
            return None
        columns = {SAMPLING_SUPPORT: np.fromiter(self.kept, object)} if self.kept else {}
        return Completion(
            self.tokens,
            self.logprobs,
            finished,
            interrupted=not is_whole,
            columns=columns,
            stop_string=string,
        )

    def _stop_string(self) -> str | None:
        request = self.request
        if not request.stop:
            return None
        sampled = request.sampled + self.tokens if request.continued else self.tokens
        return request.stop.completed(sampled, len(sampled))


class Decoder:
    """Between batches it keeps each episode's keys and values, until `forget`."""

    def __init__(self, source: Pretrained, dtype: torch.dtype, device: torch.device) -> None:
        self.network = Network(source, dtype, device)
        self._source, self._dtype, self._device = source, dtype, device
        self.uses_graphs = device.type == "cuda" and DecodeAll.serves(source.architecture)
        self._graphs_checked = False
        self.forget()

    def forget(self) -> None:
        """Frees all that was derived from the weights, which may then change."""
        self.network.forget()
        self.cache = KVCache(self._source.architecture, self._dtype, self._device)
        self._graph: GraphedStep | None = None
        self._running: list[_Sequence] = []  # in order of slot

    @torch.no_grad()
    def start(self, requests: Sequence[Request], ended_episodes: Collection[int] = ()) -> FinishedReply:
        """Samples each one's first token. They join the running requests, whose sampling they must share."""
        self.cache.release(set(ended_episodes) - {sequence.request.episode for sequence in self._running})
        busy, slots = set(map(_slot_of, self._running)), []
        for request in requests:
            slots.append(self.cache.assign(request.episode, request.prompt, busy))
            busy.add(slots[-1])
        joining = sorted(map(_Sequence, requests, slots, map(_randomness, requests)), key=_slot_of)
        self._running = sorted([*self._running, *joining], key=_slot_of)
        (self._sampling,) = {sequence.request.sampling for sequence in self._running}
        return self._append(joining, self._prefill(joining, self._sampling))

    @torch.no_grad()
    def advance(self) -> FinishedReply:
        """Samples one more token for each running request."""
        return self._append(self._running, self._advance(self._running, self._sampling))

    def interrupt(self, orders: Collection[Order]) -> FinishedReply:
        return self._end([each for each in self._running if each.request.order in orders], interrupted=True)

    def _append(self, sequences: Sequence[_Sequence], drawn: Sequence[_Token]) -> FinishedReply:
        for sequence, token in zip(sequences, drawn, strict=True):
            sequence.append(token)
        return self._end(sequences, interrupted=False)

    def _end(self, sequences: Sequence[_Sequence], interrupted: bool) -> FinishedReply:
        ended = {}
        for sequence in sequences:
            if completion := sequence.completion(self._source.stop_ids, interrupted):
                request = sequence.request
                ended[request.order] = self._with_routes(completion, sequence)
                self.cache.remember(sequence.slot, np.append(request.prompt, sequence.tokens)[:-1])
        self._running = [sequence for sequence in self._running if sequence.request.order not in ended]
        return ended

    def _with_routes(self, completion: Completion, sequence: _Sequence) -> Completion:
        if not sequence.request.sampling.returns_routes:
            return completion
        computed = len(sequence.request.prompt) + len(sequence.tokens) - 1
        routes = as_column(
            self._source.architecture, self.cache.routes[sequence.slot, :computed].cpu().numpy()
        )
        return replace(completion, columns={**completion.columns, **routes})

    def _prefill(self, running: Sequence[_Sequence], sampling: Sampling) -> list[_Token]:
        cache, requests = self.cache, [sequence.request for sequence in running]
        # A graph cannot follow a cache that grows, so it gets all the room at once.
        lengths = [len(each.prompt) + (each.max_new_tokens if self.uses_graphs else 0) for each in requests]
        cache.reserve(running[-1].slot + 1, max(lengths))
        prompts = [
            SlotPrompt(sequence.slot, request.prompt, cache.take_prefix(sequence.slot, request.prompt))
            for sequence, request in zip(running, requests, strict=True)
        ]
        prefill = Prefill(cache, prompts)
        hidden = self.network.hidden(prefill.input_ids, prefill.positions, prefill)
        return _listed(self._draw(hidden[prefill.last_tokens], sampling, _draws(running)))

    def _advance(self, running: Sequence[_Sequence], sampling: Sampling) -> list[_Token]:
        feed = Feed(
            slots=np.array([sequence.slot for sequence in running]),
            tokens=np.array([sequence.tokens[-1] for sequence in running]),
            positions=np.array([len(each.request.prompt) + len(each.tokens) - 1 for each in running]),
            draws=_draws(running),
        )
        self.cache.reserve(0, int(feed.positions.max()) + 1)
        if self.uses_graphs and not self._graphs_checked:
            self._check_graphs(feed, sampling)
        if not self.uses_graphs:
            return _listed(self._step(feed, sampling))
        every_slot = _listed(self._graphed_step(feed, sampling))
        return [every_slot[slot] for slot in feed.slots]

    def _step(self, feed: Feed, sampling: Sampling) -> Drawn:
        attend = DecodeSome(self.cache, feed.slots, feed.positions, self.network.kernels)
        hidden = self.network.hidden(to_device(feed.tokens, self._device), attend.positions, attend)
        return self._draw(hidden, sampling, feed.draws)

    def _graphed_step(self, feed: Feed, sampling: Sampling) -> Drawn:
        if not (self._graph and self._graph.serves(self.cache, sampling)):
            self._graph = GraphedStep(self.network, self.cache, sampling)
        return self._graph(feed)

    def _check_graphs(self, feed: Feed, sampling: Sampling) -> None:
        """Takes one step both ways. The plain way comes last, so that its keys and values stand."""

        def compare() -> None:
            found = self._graphed_step(feed, sampling).logits[to_device(feed.slots, self._device)]
            expected = self._step(feed, sampling).logits
            error = float((found - expected).norm() / expected.norm())
            if not error < max(1e-4, 8 * torch.finfo(self._dtype).eps):
                raise ValueError(f"its logits are off by {error:.1e}")

        self._graphs_checked = True
        if problem := failure_of(compare):
            self.uses_graphs, self._graph = False, None
            logger.warning(f"the local engine decodes without a CUDA graph, which is slower: {problem}")

    def _draw(self, hidden: torch.Tensor, sampling: Sampling, draws: Floats) -> Drawn:
        return draw(self.network.logits(hidden), sampling, torch.tensor(draws, device=self._device))


def _slot_of(sequence: _Sequence) -> int:
    return sequence.slot


def _randomness(request: Request) -> np.random.Generator:
    """A continued turn has used a draw for each of its tokens."""
    randomness = np.random.default_rng(request.seed)
    randomness.random(request.continued)
    return randomness


def _draws(running: Sequence[_Sequence]) -> Floats:
    return np.array([sequence.randomness.random() for sequence in running])


def _listed(drawn: Drawn) -> list[_Token]:
    tokens, logprobs = drawn.tokens.tolist(), drawn.logprobs.tolist()
    kept = [None] * len(tokens) if drawn.kept is None else [row[row >= 0] for row in drawn.kept.cpu().numpy()]
    return list(map(_Token, tokens, logprobs, kept))
