"""Finds a tensor that a weight sync fails to update, by changing the weights and halving the changed set."""

import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from megarl.cli.compare.tokens import ComparedTokens
from megarl.workers.actor import Actor

_RELATIVE_CHANGE, _CHANGE_OF_ZERO = 0.05, 0.003


def stale_tensors(
    actor: Actor, sample_after_sync: Callable[[], AbstractContextManager[ComparedTokens]], too_large: float
) -> tuple[float, list[str]]:
    """The gap after all weights have changed, and tensors whose change does not reach the engine.

    Those are one tensor, or else all of them, or none. A gap over `too_large` only guides the search, as
    rounding may cause it too. All training ranks call this together, and the actor keeps its weights.
    """

    def trial(names: Collection[str]) -> tuple[float, bool]:
        """The gap with these tensors changed, and whether their old values fit the engine far better."""
        restore = _change(actor, set(names))
        with sample_after_sync() as tokens:
            gap = tokens.gap()
            restore()
            return gap, gap > too_large and tokens.gap() < gap / 2

    suspects = every = sorted(
        actor.mesh.reduce({name for name, _ in _trained_tensors(actor)}, operator.or_) or ()
    )
    gap, are_all_stale = trial(every)
    if gap <= too_large or are_all_stale:
        return gap, every if are_all_stale else []
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = max(first, second, key=lambda half: trial(half)[0])
    return gap, suspects if trial(suspects)[1] else []


def _trained_tensors(actor: Actor) -> Iterator[tuple[str, Tensor]]:
    """This rank's parts of the language model's trained tensors, under the checkpoint's names."""
    for shard in actor.placement.shards(actor.mesh.rank):
        parameter = actor.parameters.get(shard.name)  # an adapter's merged shards are none
        if parameter is not None and parameter.requires_grad and ".tower." not in shard.name:
            yield from ((piece.tensor, shard.view_of(piece, parameter.detach())) for piece in shard.pieces)


def _change(actor: Actor, names: set[str]) -> Callable[[], None]:
    """Perturbs the named tensors in place, and returns a function that restores them.

    A weight's new value depends only on its old one, so its copies on other ranks stay equal.
    """
    actor.mesh.claim_device()
    saved = [(part, part.to("cpu", copy=True)) for name, part in _trained_tensors(actor) if name in names]
    for part, _ in saved:
        signs = torch.sin(part.float() * 1e5).sign()
        part.copy_(part * (1 + _RELATIVE_CHANGE * signs) + _CHANGE_OF_ZERO * (part == 0))

    def restore() -> None:
        for part, original in saved:
            part.copy_(original)

    return restore
