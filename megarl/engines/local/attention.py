"""What a forward pass reads from and writes to the cache. Each class here is made once for a pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.attention import TreeAttention, additive_mask
from megarl.batching.prefix_trees import Partition, build_prefix_trees, to_device
from megarl.engines.local.cache import KVCache
from megarl.engines.local.recurrent import NewStates, continue_state, step_states
from megarl.kernels import ops_for
from megarl.kernels.cpu import LANES, CpuKernels
from megarl.models.architecture import Architecture
from megarl.models.blocks.local_base import RecurrentInputs
from megarl.samples import Integers

# A prompt whose new tokens would need a larger mask than this is computed from its start, with none.
_LARGEST_MASK = 1 << 26


@dataclass(frozen=True)
class SlotPrompt:
    slot: int
    tokens: Integers
    cached: int  # leading tokens that the slot holds already

    @property
    def continues(self) -> bool:
        return self.cached > 0 and (len(self.tokens) - self.cached) * len(self.tokens) <= _LARGEST_MASK


@dataclass(frozen=True)
class _Continuation:
    slot: int
    tokens: slice  # in the pass
    length: int  # with the cached ones


class Prefill:
    """A pass over a forest of the new prompts, followed by the new tokens of those that continue a slot."""

    def __init__(self, cache: KVCache, prompts: Sequence[SlotPrompt]) -> None:
        self._cache, device = cache, cache.device
        fresh = [prompt.tokens for prompt in prompts if not prompt.continues]
        input_ids, positions = [], []
        paths: list[Integers] = []
        self._attend_trees: dict[int | None, TreeAttention] = {}  # by window
        self._new_states, self._tree_tokens = None, 0
        if fresh:
            trees, paths = build_prefix_trees(fresh, True, Partition(), device)
            self._tree_tokens = len(trees.input_ids)
            self._attend_trees = {each: TreeAttention(trees, each) for each in (None, *cache.model.windows)}
            if cache.states:
                new = [prompt.slot for prompt in prompts if not prompt.continues]
                self._new_states = NewStates(cache, trees.parents, new, [path[-1] for path in paths])
            input_ids, positions = [trees.input_ids], [trees.positions]

        self._continuations: list[_Continuation] = []
        sources, targets = [], []  # each prompt's computed tokens: in the pass, and in its slot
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
            self._continuations.append(_Continuation(prompt.slot, added, length))
            filled = added.stop

        self.input_ids, self.positions = torch.cat(input_ids), torch.cat(positions)
        self.last_tokens = to_device(np.array([source[-1] for source in sources]), device)
        self._sources = to_device(np.concatenate(sources), device)
        slots = np.repeat([prompt.slot for prompt in prompts], list(map(len, sources)))
        self._targets = to_device(slots, device), to_device(np.concatenate(targets), device)
        self._places = cache.places(*self._targets)

    def __call__(self, layer: int, query: Tensor, key_value: Tensor, window: int | None) -> Tensor:
        self._cache.write(layer, self._places, key_value[self._sources])
        outputs = [self._continue(layer, query[each.tokens], each, window) for each in self._continuations]
        if self._attend_trees:
            size = self._tree_tokens
            outputs.insert(0, self._attend_trees[window](query[:size], *key_value[:size].chunk(2, 1)))
        return torch.cat(outputs)

    def recur(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        outputs = [self._new_states(layer, inputs.of(slice(self._tree_tokens)))] if self._new_states else []
        for each in self._continuations:
            outputs.append(continue_state(self._cache, layer, each.slot, inputs.of(each.tokens)))
        return torch.cat(outputs)

    def note_routes(self, layer: int, chosen: Tensor) -> None:
        self._cache.routes[*self._targets, layer] = chosen[self._sources].short()

    def _continue(self, layer: int, query: Tensor, continuation: _Continuation, window: int | None) -> Tensor:
        """KV heads serve as the batch, so that those of a group are views of one."""
        slot, length = continuation.slot, continuation.length
        # Made anew for each layer, as all episodes' masks together could take gigabytes.
        mask = additive_mask(self.positions[continuation.tokens], length, query.dtype, window)
        keys, values = self._cache.layers[layer]
        grouped = query.transpose(0, 1).unflatten(0, (keys.shape[1], -1))
        keys, values = (
            x[slot, :, None, :length].expand(-1, grouped.shape[1], -1, -1) for x in (keys, values)
        )
        output = F.scaled_dot_product_attention(grouped, keys, values, mask)
        return output.flatten(0, 1).transpose(0, 1)


@dataclass(frozen=True)
class _Neighbours:
    slots: slice
    rows: slice  # in the pass
    masks: dict[int | None, Tensor]  # by window: [slots, 1, 1, the longest's tokens]
    layers: dict[int, tuple[Tensor, ...]]  # views of their keys and values


class DecodeSome:
    """One token for each of some slots, in rising order. Each run of neighbours is one view of the cache.

    All views are made here at once. Between a layer's products, with the processor's caches full of
    weights, each would take several times as long. The CPU kernel needs no views and no masks.
    """

    def __init__(
        self, cache: KVCache, slots: Integers, positions: Integers, kernels: CpuKernels | None
    ) -> None:
        assert slots[-1] < cache.slots and positions.max() < cache.room
        self._cache = cache
        self._kernels = kernels if all(held.shape[4] % LANES == 0 for held in cache.layers.values()) else None
        self._slots_and_positions = to_device(np.stack([slots, positions]), cache.device)
        self._slots, self.positions = self._slots_and_positions
        self._places = cache.places(self._slots, self.positions)
        self._runs: list[_Neighbours] = []
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(slots) > 1) + 1), len(slots)]):
            own, length = slice(slots[start], slots[stop - 1] + 1), positions[start:stop].max() + 1
            if self._kernels:
                self._runs.append(_Neighbours(own, slice(start, stop), {}, {}))
                continue
            masks = {
                window: additive_mask(self.positions[start:stop, None, None], length, cache.dtype, window)
                for window in (None, *cache.model.windows)
            }
            views = {layer: held[:, own, :, :length].unbind() for layer, held in cache.layers.items()}
            self._runs.append(_Neighbours(own, slice(start, stop), masks, views))
        self._sizes = [run.rows.stop - run.rows.start for run in self._runs]

    def __call__(self, layer: int, query: Tensor, key_value: Tensor, window: int | None) -> Tensor:
        if self._kernels:
            held = self._cache.layers[layer]
            return self._kernels.attend(query, key_value, held, self._slots_and_positions, window)
        self._cache.write(layer, self._places, key_value)
        # Heads that share a KV head act as its several queries, so the cache is read once.
        grouped = query.view(len(query), key_value.shape[1] // 2, -1, query.shape[2])
        outputs = []
        for own, run in zip(grouped.split_with_sizes(self._sizes), self._runs, strict=True):
            keys, values = run.layers[layer]
            outputs.append(F.scaled_dot_product_attention(own, keys, values, run.masks[window]))
        return torch.cat(outputs)

    def recur(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        return torch.cat(
            [step_states(self._cache, layer, run.slots, inputs.of(run.rows)) for run in self._runs]
        )

    def note_routes(self, layer: int, chosen: Tensor) -> None:
        self._cache.routes[self._slots, self.positions, layer] = chosen.short()


class DecodeAll:
    """One token for every slot, with shapes that never change, as a CUDA graph needs.

    `positions` and `lengths` are [slots]: where a token is written, and how many it attends to.
    """

    def __init__(self, cache: KVCache, positions: Tensor, lengths: Tensor) -> None:
        assert self.serves(cache.model)
        self._cache, self._lengths = cache, lengths
        self._targets = torch.arange(cache.slots, device=cache.device), positions
        self._places = cache.places(*self._targets)

    @staticmethod
    def serves(model: Architecture) -> bool:
        """Its kernel has no window, and a step for an idle slot would spoil a recurrent state."""
        return not (model.windows or model.recurrent_blocks)

    def __call__(self, layer: int, query: Tensor, key_value: Tensor, window: int | None) -> Tensor:
        self._cache.write(layer, self._places, key_value)
        keys, values = self._cache.layers[layer]
        return ops_for(query).attend_to_cache(query, keys, values, self._lengths)

    def recur(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        raise AssertionError("a model with recurrent blocks is decoded without a graph")

    def note_routes(self, layer: int, chosen: Tensor) -> None:
        self._cache.routes[*self._targets, layer] = chosen.short()
