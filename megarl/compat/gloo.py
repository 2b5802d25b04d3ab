"""All-gather and reduce-scatter over gloo, each as one all-to-all, for Megatron's tensor parallelism on CPU.

In torch 2.13 and 2.15, gloo's `all_gather` rejects the uneven sizes that expert tensor parallelism sends.
Its `reduce_scatter_tensor` takes as long as an all-reduce, and its `reduce_scatter` takes about as long as
one all-reduce for each rank.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def all_gather(outputs: Sequence[torch.Tensor], tensor: torch.Tensor, group: Any) -> None:
    sizes = [output.numel() for output in outputs]
    received = _exchange([tensor] * len(outputs), sizes, group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part.view_as(output))


def all_gather_into_tensor(output: torch.Tensor, tensor: torch.Tensor, group: Any) -> None:
    all_gather(output.tensor_split(group.size()), tensor, group)


def reduce_scatter(output: torch.Tensor, parts: Sequence[torch.Tensor], group: Any) -> None:
    received = _exchange(parts, [output.numel()] * len(parts), group)
    output.copy_(received.view(len(parts), *output.shape).sum(0))


def reduce_scatter_tensor(output: torch.Tensor, tensor: torch.Tensor, group: Any) -> None:
    reduce_scatter(output, tensor.tensor_split(group.size()), group)


def _exchange(parts: Sequence[torch.Tensor], sizes: list[int], group: Any) -> torch.Tensor:
    """An all-to-all: sends `parts[r]` to rank r, and receives `sizes[r]` elements from it, concatenated."""
    sent = torch.cat([part.flatten() for part in parts])
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [part.numel() for part in parts], group=group)
    return received
