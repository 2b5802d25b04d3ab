"""Finds a tensor that a weight sync fails to update, by changing the weights and halving the changed set."""

import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megarl.workers.actor import Actor

_RELATIVE_CHANGE, _CHANGE_OF_ZERO = 0.05, 0.003


def stale_tensor(
    actor: Actor, gap_after_sync: Callable[[], float], too_large: float
) -> tuple[float, str | None]:
    """The gap after all weights have changed, and a tensor whose change alone gives a gap over `too_large`.

    All training ranks call this together. The actor has its own weights again afterwards.
    """

    def gap_with(changed: Collection[str]) -> float:
        with _changed(actor, set(changed)):
            return gap_after_sync()

    suspects = sorted(actor.mesh.reduce({name for name, _ in _trained_tensors(actor)}, operator.or_) or ())
    if (gap := gap_with(suspects)) <= too_large:
        return gap, None
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = first if gap_with(first) > too_large else second
    return gap, suspects[0] if gap_with(suspects) > too_large else None


def _trained_tensors(actor: Actor) -> Iterator[tuple[str, Tensor]]:
    """This rank's parts of the language model's trained tensors, under the checkpoint's names."""
    for shard in actor.placement.shards(actor.mesh.rank):
        parameter = actor.parameters.get(shard.name)  # an adapter's merged shards are none
        if parameter is not None and parameter.requires_grad and ".tower." not in shard.name:
            yield from ((piece.tensor, shard.view_of(piece, parameter.detach())) for piece in shard.pieces)


@contextmanager
def _changed(actor: Actor, names: set[str]) -> Iterator[None]:
    """A weight's new value depends only on its old one, so that copies on other ranks stay equal."""
    actor.mesh.claim_device()
    saved = [(part, part.to("cpu", copy=True)) for name, part in _trained_tensors(actor) if name in names]
    for part, _ in saved:
        signs = torch.sin(part.float() * 1e5).sign()
        part.copy_(part * (1 + _RELATIVE_CHANGE * signs) + _CHANGE_OF_ZERO * (part == 0))
    yield
    actor.mesh.claim_device()
    for part, original in saved:
        part.copy_(original)
