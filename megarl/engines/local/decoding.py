"""Continuous batching for the local engine. Requests that join together share one prefill pass."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np
import torch

from megarl.batching.images import three_axis_positions
from megarl.batching.prefix_trees import to_device
from megarl.engines.likeliest import distribution_columns
from megarl.engines.local.attention import DecodeAll, DecodeSome, Prefill, SlotPrompt
from megarl.engines.local.cache import KVCache
from megarl.engines.local.graph import DecodeInputs, GraphedStep
from megarl.engines.local.network import Network
from megarl.engines.local.sampling import SampledBatch, draw
from megarl.engines.protocol import Completion, Request, Sampling
from megarl.errors import failure_of
from megarl.images import PromptImages
from megarl.models.pretrained import Pretrained
from megarl.models.routes import as_column
from megarl.samples import Floats, Integers

logger = logging.getLogger(__name__)

Order = tuple[int, ...]  # a request's `order`, which identifies it
Completions = dict[Order, Completion]


@dataclass
class _Sequence:
    request: Request
    slot: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    listed: list[Integers] = field(default_factory=list)  # for each token, as in `SampledBatch`
    listed_logprobs: list[Floats] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.request.seed)
        self.rng.random(self.request.continued)  # skips the draws that the turn's earlier requests used
        prompt, images, grammar = self.request.prompt, self.request.images, self.request.grammar
        self.matcher = grammar.matcher_after(self.request.sampled) if grammar else None
        # Under three-axis rope an image takes fewer positions than tokens, which shifts all later positions.
        self.rope_shift = int(three_axis_positions(prompt, images)[-1, 0]) - len(prompt) if images else 0

    def completion(self, stop_ids: frozenset[int], interrupted: bool) -> Completion | None:
        """The completion, or None if sampling continues."""
        on_stop_token = self.tokens[-1] in stop_ids
        string = None if on_stop_token else self._stop_string()
        finished = on_stop_token or string is not None
        is_whole = finished or len(self.tokens) == self.request.max_new_tokens
        if not (is_whole or interrupted):
            return None
        columns = (
            distribution_columns(self.request.sampling, self.listed, self.listed_logprobs)
            if self.listed
            else {}
        )
        interrupted = not is_whole
        return Completion(self.tokens, self.logprobs, finished, interrupted, columns, stop_string=string)

    def _stop_string(self) -> str | None:
        request = self.request
        if not request.stop:
            return None
        sampled = request.sampled + self.tokens if request.continued else self.tokens
        return request.stop.completed(sampled, len(sampled))


class Decoder:
    """Decodes the running batch. Each episode's keys and values stay cached until `clear_cache`."""

    def __init__(
        self,
        source: Pretrained,
        dtype: torch.dtype,
        device: torch.device,
        trainer_dtype: torch.dtype | None = None,
    ) -> None:
        self.network = Network(source, dtype, device, trainer_dtype)
        self._source, self._dtype, self._device = source, dtype, device
        self.uses_graphs = device.type == "cuda" and DecodeAll.supports(source.architecture)
        self._graphs_checked = False
        self.clear_cache()

    def clear_cache(self) -> None:
        """Frees all that was derived from the weights, which may then change."""
        self.network.clear_derived()
        self.cache = KVCache(self._source.architecture, self._dtype, self._device)
        self._graph: GraphedStep | None = None
        self._running: list[_Sequence] = []  # in order of slot

    @torch.no_grad()
    def start(self, requests: Sequence[Request], ended_episodes: Collection[int] = ()) -> Completions:
        """Adds requests to the batch, and samples their first tokens."""
        self.cache.release(set(ended_episodes) - {sequence.request.episode for sequence in self._running})
        busy, joining = {sequence.slot for sequence in self._running}, []
        for request in requests:
            slot = self.cache.assign(request.episode, request.prompt, busy)
            busy.add(slot)
            joining.append(_Sequence(request, slot))
        joining.sort(key=attrgetter("slot"))
        self._running = sorted([*self._running, *joining], key=attrgetter("slot"))
        _sample(joining, self._prefill(joining), _draws(joining))
        return self._end(joining, interrupted=False)

    @torch.no_grad()
    def advance(self) -> Completions:
        """Samples one more token for each running request."""
        running = self._running
        inputs = DecodeInputs(
            slots=np.array([sequence.slot for sequence in running]),
            tokens=np.array([sequence.tokens[-1] for sequence in running]),
            positions=np.array([len(seq.request.prompt) + len(seq.tokens) - 1 for seq in running]),
            draws=_draws(running),
            rope_shifts=np.array([sequence.rope_shift for sequence in running]),
        )
        self.cache.reserve(0, int(inputs.positions.max()) + 1)
        if self.uses_graphs and not self._graphs_checked:
            self._check_graphs(inputs)
        if not self.uses_graphs:
            _sample(running, self._step(inputs), inputs.draws)
        elif all(seq.request.sampling == running[0].request.sampling and not seq.matcher for seq in running):
            _append(running, self._graphed_step(inputs, running[0].request.sampling), by_slot=True)
        else:
            _sample(running, self._graphed_logits(inputs), inputs.draws)
        return self._end(running, interrupted=False)

    def interrupt(self, orders: Collection[Order]) -> Completions:
        return self._end([seq for seq in self._running if seq.request.order in orders], interrupted=True)

    def _end(self, sequences: Sequence[_Sequence], interrupted: bool) -> Completions:
        ended = {}
        for sequence in sequences:
            if completion := sequence.completion(self._source.stop_ids, interrupted):
                request = sequence.request
                cached = np.append(request.prompt, sequence.tokens)[:-1]
                self.cache.set_tokens(sequence.slot, cached)
                if request.sampling.returns_routes:
                    experts = self.cache.routes[sequence.slot, : len(cached)].cpu().numpy()
                    routes = as_column(self._source.architecture, experts)
                    completion = replace(completion, columns={**completion.columns, **routes})
                ended[request.order] = completion
        self._running = [sequence for sequence in self._running if sequence.request.order not in ended]
        return ended

    def _prefill(self, running: Sequence[_Sequence]) -> torch.Tensor:
        cache, requests = self.cache, [sequence.request for sequence in running]
        # A graph cannot follow a cache that grows, so reserve the full length now.
        lengths = [len(r.prompt) + (r.max_new_tokens if self.uses_graphs else 0) for r in requests]
        cache.reserve(running[-1].slot + 1, max(lengths))
        prompts = [
            SlotPrompt(sequence.slot, request.prompt, cache.take_prefix(sequence.slot, request.prompt))
            for sequence, request in zip(running, requests, strict=True)
        ]
        given = [request.images for request in requests if request.images]
        images = PromptImages.merged(given) if given else None
        prefill = Prefill(cache, prompts, images)
        features = self.network.features(prefill.images) if prefill.images else None
        hidden = self.network.hidden(prefill.input_ids, prefill.positions, prefill, features)
        return self.network.logits(hidden[prefill.last_tokens])

    def _step(self, inputs: DecodeInputs) -> torch.Tensor:
        attend = DecodeSome(self.cache, inputs.slots, inputs.positions, self.network.kernels)
        tokens, positions = to_device(np.stack([inputs.tokens, inputs.rope_positions]), self._device)
        return self.network.logits(self.network.hidden(tokens, positions, attend))

    def _graphed_step(self, inputs: DecodeInputs, sampling: Sampling) -> SampledBatch:
        if not (self._graph and self._graph.is_valid_for(self.cache, sampling)):
            self._graph = GraphedStep(self.network, self.cache, sampling)
        return self._graph(inputs)

    def _graphed_logits(self, inputs: DecodeInputs) -> torch.Tensor:
        """The graph's own samples go unused, so the graph that exists will do."""
        sampling = self._graph.sampling if self._graph else self._running[0].request.sampling
        return self._graphed_step(inputs, sampling).logits[to_device(inputs.slots, self._device)]

    def _check_graphs(self, inputs: DecodeInputs) -> None:
        """Compares a graphed step with an eager one, which runs last so that its keys and values stay."""

        def compare() -> None:
            graphed, expected = self._graphed_logits(inputs), self._step(inputs)
            error = float((graphed - expected).norm() / expected.norm())
            if not error < max(1e-4, 8 * torch.finfo(self._dtype).eps):
                raise ValueError(f"its logits are off by {error:.1e}")

        self._graphs_checked = True
        if problem := failure_of(compare):
            self.uses_graphs, self._graph = False, None
            logger.warning(f"the local engine decodes without a CUDA graph, which is slower: {problem}")


def _sample(sequences: Sequence[_Sequence], logits: torch.Tensor, draws: Floats) -> None:
    """Appends a token to each sequence, from its row of `logits`, under its own grammar and `Sampling`."""
    rows_of: dict[Sampling, list[int]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        rows_of[sequence.request.sampling].append(row)
        if sequence.matcher:
            is_masked = np.frombuffer(sequence.matcher.compute_logit_bias(), np.uint8) == 0
            logits[row].masked_fill_(torch.from_numpy(is_masked).to(logits.device), -torch.inf)
    for sampling, rows in rows_of.items():
        own = logits if len(rows_of) == 1 else logits[rows]
        sampled = draw(own, sampling, torch.tensor(draws[rows], device=logits.device))
        _append([sequences[row] for row in rows], sampled)


def _draws(running: Sequence[_Sequence]) -> Floats:
    return np.array([sequence.rng.random() for sequence in running])


def _append(sequences: Sequence[_Sequence], sampled: SampledBatch, by_slot: bool = False) -> None:
    """Appends each sequence's token. `sampled` has a row for each sequence, or else one for each slot."""
    tokens, logprobs = sampled.tokens.tolist(), sampled.logprobs.tolist()
    ids, of_ids = (
        None if each is None else each.cpu().numpy() for each in (sampled.listed, sampled.listed_logprobs)
    )
    for number, sequence in enumerate(sequences):
        row = sequence.slot if by_slot else number
        sequence.tokens.append(tokens[row])
        sequence.logprobs.append(logprobs[row])
        if sequence.matcher:
            sequence.matcher.consume_token(tokens[row])
        if ids is not None:
            sequence.listed.append(ids[row][ids[row] >= 0])
            if of_ids is not None:
                sequence.listed_logprobs.append(of_ids[row][ids[row] >= 0])
