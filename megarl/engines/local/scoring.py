"""Runs a reward model on one device. A prefix that several conversations share is computed once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megarl.batching.attention import TreeAttention
from megarl.batching.prefix_trees import Partition, PrefixTrees, build_prefix_trees, to_device
from megarl.batching.recurrence import Recurrence
from megarl.engines.local.network import Network
from megarl.images import PromptImages
from megarl.models.architecture import Architecture
from megarl.models.blocks.local_base import RecurrentInputs
from megarl.models.placement import transformers_placement
from megarl.models.pretrained import Pretrained
from megarl.samples import Integers, common_prefix


class SequenceScorer:
    """A whole reward model, with its weights loaded."""

    def __init__(
        self, source: Pretrained, dtype: torch.dtype, device: torch.device, batch_tokens: int
    ) -> None:
        self.network = Network(source, dtype, device, None)
        self._model, self._device, self._batch_tokens = source.architecture, device, batch_tokens
        shards = transformers_placement(source.architecture, [0]).shards(0)
        source.load(shards, dict(self.network.model.named_parameters()))

    @torch.inference_mode()
    def scores(self, sequences: Sequence[Integers], images: PromptImages | None) -> list[float]:
        """The score at each sequence's last token."""
        batches: list[list[Integers]] = []
        tokens = self._batch_tokens
        for ids in sequences:
            tokens += len(ids) - (common_prefix(batches[-1][-1], ids) if batches else 0)
            if tokens > self._batch_tokens:
                batches.append([])
                tokens = len(ids)
            batches[-1].append(ids)
        return [score for batch in batches for score in self._scores_at_once(batch, images)]

    def _scores_at_once(self, sequences: Sequence[Integers], images: PromptImages | None) -> list[float]:
        network = self.network
        trees, paths = build_prefix_trees(sequences, True, Partition(), self._device, images=images)
        features = network.features(trees.images) if trees.images else None
        hidden = network.hidden(trees.input_ids, trees.positions, _WithoutCache(self._model, trees), features)
        last = to_device(np.array([path[-1] for path in paths]), self._device)
        return (hidden[last].float() @ network.model.score.weight[0].float()).tolist()


class _WithoutCache:
    """An `Attend` for one pass over prefix trees, after which nothing is decoded."""

    def __init__(self, model: Architecture, trees: PrefixTrees) -> None:
        self._attentions = {window: TreeAttention(trees, window) for window in (None, *model.windows)}
        taps = {block.taps for block in model.recurrent_blocks}
        self._recurrences = {size: Recurrence(trees.parents, size, trees.input_ids.device) for size in taps}

    def __call__(
        self, layer: int, query: Tensor, key_value: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        key, value = key_value.chunk(2, 1)
        return self._attentions[window](query, key, value, sinks)

    def recur(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        recurrence = self._recurrences[inputs.convolution.shape[2]]
        convolved = recurrence.convolve(inputs.channels, inputs.convolution, inputs.bias, None)
        return recurrence.scan(inputs.scan, convolved, inputs.gates, None)[0]

    def note_routes(self, layer: int, chosen: Tensor) -> None:
        """Nothing replays them."""
