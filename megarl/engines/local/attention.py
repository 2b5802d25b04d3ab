"""Attention and recurrent states over the local engine's cache. Each object serves one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.attention import TreeAttention, additive_mask, dot_product_attention
from megarl.batching.images import pack_images
from megarl.batching.prefix_trees import Partition, build_prefix_trees, to_device
from megarl.batching.recurrence import Recurrence, earlier_tokens
from megarl.engines.local.cache import KVCache
from megarl.images import PromptImages
from megarl.kernels import ops_for
from megarl.kernels.cpu import LANES, CpuKernels
from megarl.models.architecture import Architecture
from megarl.models.blocks.local_base import RecurrentInputs
from megarl.samples import Integers

# If a prompt's uncached tokens would need a mask of more elements, it is recomputed whole without a mask.
_LARGEST_MASK = 1 << 26


@dataclass(frozen=True)
class SlotPrompt:
    """A prompt to prefill, and its cache slot."""

    slot: int
    tokens: Integers
    cached: int  # leading tokens that the slot holds already

    @property
    def continues(self) -> bool:
        return self.cached > 0 and (len(self.tokens) - self.cached) * len(self.tokens) <= _LARGEST_MASK


class Prefill:
    """A prefill pass: the prefix trees of new prompts, then the uncached tokens of continued prompts."""

    def __init__(self, cache: KVCache, prompts: Sequence[SlotPrompt], images: PromptImages | None) -> None:
        self._cache, device = cache, cache.device
        fresh = [prompt.tokens for prompt in prompts if not prompt.continues]
        input_ids, positions = [], []
        paths: list[Integers] = []
        self._attend_trees: dict[int | None, TreeAttention] = {}  # by window
        self._new_states, self._tree_tokens = None, 0
        if fresh:
            trees, paths = build_prefix_trees(fresh, True, Partition(), device)
            self._tree_tokens = len(trees.input_ids)
            self._attend_trees = {size: TreeAttention(trees, size) for size in (None, *cache.model.windows)}
            if cache.states:
                new_slots = [prompt.slot for prompt in prompts if not prompt.continues]
                self._new_states = _NewStates(cache, trees.parents, new_slots, [path[-1] for path in paths])
            input_ids, positions = [trees.input_ids], [trees.positions]

        self._continuations: list[tuple[SlotPrompt, slice]] = []  # each with its rows in the pass
        sources, targets = [], []  # of each prompt's computed tokens: rows in the pass, positions in its slot
        remaining_paths, filled = iter(paths), self._tree_tokens
        for prompt in prompts:
            length = len(prompt.tokens)
            targets.append(np.arange(prompt.cached if prompt.continues else 0, length))
            if not prompt.continues:
                sources.append(next(remaining_paths))
                continue
            added = slice(filled, filled + length - prompt.cached)
            sources.append(np.arange(added.start, added.stop))
            input_ids.append(to_device(prompt.tokens[prompt.cached :], device))
            positions.append(to_device(targets[-1], device))
            self._continuations.append((prompt, added))
            filled = added.stop

        self.input_ids, self.positions = torch.cat(input_ids), torch.cat(positions)
        self.images = None
        if images:
            places = [
                np.append(np.full(len(prompt.tokens) - len(rows), -1), rows)
                for prompt, rows in zip(prompts, sources, strict=True)
            ]
            self.images = pack_images([prompt.tokens for prompt in prompts], places, images, filled, device)
            self.input_ids = self.input_ids.where(self.input_ids >= 0, images.layout.placeholder_id)
        self.last_tokens = to_device(np.array([source[-1] for source in sources]), device)
        self._sources = to_device(np.concatenate(sources), device)
        slots = np.repeat([prompt.slot for prompt in prompts], list(map(len, sources)))
        self._targets = to_device(slots, device), to_device(np.concatenate(targets), device)
        self._cache_rows = cache.rows_for(*self._targets)

    def __call__(
        self, layer: int, query: Tensor, key_value: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        self._cache.write(layer, self._cache_rows, key_value[self._sources])
        outputs = [
            self._continue(layer, query, prompt, rows, window, sinks) for prompt, rows in self._continuations
        ]
        if self._attend_trees:
            size = self._tree_tokens
            key, value = key_value[:size].chunk(2, 1)
            outputs.insert(0, self._attend_trees[window](query[:size], key, value, sinks))
        return torch.cat(outputs)

    def recur(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        outputs = [self._new_states(layer, inputs.of(slice(self._tree_tokens)))] if self._new_states else []
        for prompt, rows in self._continuations:
            outputs.append(_continue_state(self._cache, layer, prompt.slot, inputs.of(rows)))
        return torch.cat(outputs)

    def note_routes(self, layer: int, chosen: Tensor) -> None:
        self._cache.routes[*self._targets, layer] = chosen[self._sources].short()

    def _continue(
        self,
        layer: int,
        query: Tensor,
        prompt: SlotPrompt,
        rows: slice,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Attends to a slot's cache. KV heads act as the batch, so GQA needs no copy of the keys."""
        slot, length = prompt.slot, len(prompt.tokens)
        # Rebuilt for each layer, as all episodes' masks together could take gigabytes.
        mask = additive_mask(self.positions[rows], length, query.dtype, window)
        cached = self._cache.layers[layer][:, slot, :, None, :length]  # [2, kv heads, 1, length, head_dim]
        grouped = query[rows].transpose(0, 1).unflatten(0, (cached.shape[1], -1))
        keys, values = cached.expand(-1, -1, grouped.shape[1], -1, -1)
        sinks = None if sinks is None else sinks.view(len(grouped), -1, 1)
        output = dot_product_attention(grouped, keys, values, mask, sinks)
        return output.flatten(0, 1).transpose(0, 1)


@dataclass(frozen=True)
class _SlotRun:
    slots: slice
    rows: slice  # of these consecutive slots' tokens in the pass
    masks: dict[int | None, Tensor]  # by window: [slots, 1, 1, longest length]
    layers: dict[int, tuple[Tensor, ...]]  # by layer: views of these slots' keys and values


class DecodeSome:
    """A decode pass for the given slots, in ascending order. Consecutive slots share one cache view.

    All views are made up front: between a layer's matmuls, with the CPU's caches full of weights, each would
    take several times as long. The CPU kernel needs no views and no masks.
    """

    def __init__(
        self, cache: KVCache, slots: Integers, positions: Integers, kernels: CpuKernels | None
    ) -> None:
        assert slots[-1] < cache.slots and positions.max() < cache.max_tokens
        self._cache = cache
        suits_kernel = all(b.shape(tp=1)[2] % LANES == 0 and not b.sinks for b in cache.model.attentions)
        self._kernels = kernels if suits_kernel else None
        self._slots_and_positions = to_device(np.stack([slots, positions]), cache.device)
        self._slots, self.positions = self._slots_and_positions
        self._cache_rows = cache.rows_for(self._slots, self.positions)
        self._runs: list[_SlotRun] = []
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(slots) > 1) + 1), len(slots)]):
            span, length = slice(slots[start], slots[stop - 1] + 1), positions[start:stop].max() + 1
            if self._kernels:
                self._runs.append(_SlotRun(span, slice(start, stop), {}, {}))
                continue
            masks = {
                window: additive_mask(self.positions[start:stop, None, None], length, cache.dtype, window)
                for window in (None, *cache.model.windows)
            }
            views = {layer: cached[:, span, :, :length].unbind() for layer, cached in cache.layers.items()}
            self._runs.append(_SlotRun(span, slice(start, stop), masks, views))
        self._sizes = [run.rows.stop - run.rows.start for run in self._runs]

    def __call__(
        self, layer: int, query: Tensor, key_value: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        if self._kernels:
            cached = self._cache.layers[layer]
            return self._kernels.attend(query, key_value, cached, self._slots_and_positions, window)
        self._cache.write(layer, self._cache_rows, key_value)
        # Query heads that share a KV head are treated as several queries of that head, so it is read once.
        grouped = query.view(len(query), key_value.shape[1] // 2, -1, query.shape[2])
        outputs, sinks = [], None if sinks is None else sinks.view(grouped.shape[1:3])
        for queries, run in zip(grouped.split_with_sizes(self._sizes), self._runs, strict=True):
            keys, values = run.layers[layer]
            outputs.append(dot_product_attention(queries, keys, values, run.masks[window], sinks))
        return torch.cat(outputs)

    def recur(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        outputs = [_step_states(self._cache, layer, run.slots, inputs.of(run.rows)) for run in self._runs]
        return torch.cat(outputs)

    def note_routes(self, layer: int, chosen: Tensor) -> None:
        self._cache.routes[self._slots, self.positions, layer] = chosen.short()


class DecodeAll:
    """A decode pass for every slot, with the fixed shapes that a CUDA graph needs.

    `positions` and `lengths` are [slots]: where each token is written, and how many tokens it attends to.
    """

    def __init__(self, cache: KVCache, positions: Tensor, lengths: Tensor) -> None:
        assert self.supports(cache.model)
        self._cache, self._lengths = cache, lengths
        self._targets = torch.arange(cache.slots, device=cache.device), positions
        self._cache_rows = cache.rows_for(*self._targets)

    @staticmethod
    def supports(model: Architecture) -> bool:
        """The kernel has no window or sinks, and stepping an idle slot would corrupt a recurrent state."""
        return not (model.recurrent_blocks or any(block.window or block.sinks for block in model.attentions))

    def __call__(
        self, layer: int, query: Tensor, key_value: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        self._cache.write(layer, self._cache_rows, key_value)
        keys, values = self._cache.layers[layer]
        return ops_for(query).attend_to_cache(query, keys, values, self._lengths)

    def recur(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        raise AssertionError("a model with recurrent blocks is decoded without a graph")

    def note_routes(self, layer: int, chosen: Tensor) -> None:
        self._cache.routes[*self._targets, layer] = chosen.short()


class _NewStates:
    """Runs recurrent blocks over new prompts' prefix trees, and stores each final state in its slot."""

    def __init__(self, cache: KVCache, parents: Integers, slots: Sequence[int], ends: Sequence[int]) -> None:
        device, taps = cache.device, {block.taps for block in cache.model.recurrent_blocks}
        self._cache, self._slots = cache, to_device(np.array(slots), device)
        self._recurrences = {n: Recurrence(parents, n, device, kept=ends) for n in taps}
        self._tails = {n: to_device(earlier_tokens(parents, np.array(ends), n - 1), device) for n in taps}

    def __call__(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        taps = inputs.convolution.shape[2]
        output, self._cache.states[layer][self._slots] = _scan(inputs, self._recurrences[taps])
        rows = self._tails[taps]
        tails = inputs.channels[rows.clamp(min=0)]
        self._cache.tails[layer][self._slots] = tails.masked_fill(rows[..., None] < 0, 0)
        return output


def _continue_state(cache: KVCache, layer: int, slot: int, inputs: RecurrentInputs) -> Tensor:
    """Advances one slot's recurrent state over several new tokens."""
    count, tail, state = len(inputs.channels), cache.tails[layer][slot], cache.states[layer][slot : slot + 1]
    recurrence = Recurrence(np.arange(count) - 1, len(tail) + 1, cache.device, kept=[count - 1])
    output, state[:] = _scan(inputs, recurrence, tail, state)
    tail.copy_(torch.cat([tail, inputs.channels])[count:])
    return output


def _step_states(cache: KVCache, layer: int, slots: slice, inputs: RecurrentInputs) -> Tensor:
    """Advances each slot's recurrent state by one token."""
    tails = cache.tails[layer][slots]
    window = torch.cat([tails, inputs.channels[:, None]], 1)
    tails.copy_(window[:, 1:])
    convolved = (window.float() * inputs.convolution[:, 0].T).sum(1)
    convolved = convolved if inputs.bias is None else convolved + inputs.bias
    return inputs.step(F.silu(convolved.to(window.dtype)), inputs.gates, cache.states[layer][slots])


def _scan(
    inputs: RecurrentInputs, recurrence: Recurrence, tail: Tensor | None = None, states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    convolved = recurrence.convolve(inputs.channels, inputs.convolution, inputs.bias, tail)
    return recurrence.scan(inputs.scan, convolved, inputs.gates, states)
