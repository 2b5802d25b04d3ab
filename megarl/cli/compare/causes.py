"""Names the cause of a gap by planting likely faults in the trainer, and seeing which closes the gap.

The engine shows only its logprobs. But if the trainer gives the same logprobs once it has, say, another rope
base, then the two differ in their rope base, whichever of them is wrong.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor

from megarl.cli.compare.tokens import ComparedTokens
from megarl.models.blocks.rope import Rope
from megarl.samples import Floats
from megarl.trainer.picture_check import PICTURE_FAULTS
from megarl.workers.actor import Actor

_EXPLAINED = 0.5  # a fault explains a gap if at most this share of it remains
_PROMISING = 0.9  # a coarse value that leaves less than this share is refined
_REFINEMENTS = 6
_BASE_FACTORS = [10 ** (half_decades / 2) for half_decades in range(-6, 7) if half_decades]
_EPSILONS = [10.0**exponent for exponent in range(-8, -1)]
_SWAPS_TRIED = 32


@dataclass(frozen=True, order=True)
class Cause:
    """A difference between engine and trainer, and the gap that remains without it."""

    remaining: float
    description: str


def find_cause(tokens: ComparedTokens, gaps: Floats) -> Cause | None:
    """The fault that explains most of `gaps`, each token's with the engine's routes. All ranks call this."""
    gap = float(gaps.mean())
    tried = [*_rope_bases(tokens, gap), *_epsilons(tokens, gap), *_swapped_experts(tokens, gaps)]
    if tokens.follows_image.any():
        for fault, change in PICTURE_FAULTS.items():
            tried.append(Cause(tokens.gap(change), f"The engine behaves like a model that {fault}"))
    return min((cause for cause in tried if cause.remaining < _EXPLAINED * gap), default=None)


def expert_contrasts(tokens: ComparedTokens, gaps: Floats) -> Floats:
    """[layers, experts] By how many standard errors the gap is larger on the tokens that use each expert."""
    model, routes = tokens.actor.source.architecture, tokens.routes
    assert model.experts
    ranks = np.argsort(np.argsort(gaps)) / len(gaps)  # as gaps have heavy tails
    contrasts = np.full((len(model.layers), model.experts.count), -np.inf)
    for number in (number for number, layer in enumerate(model.layers) if layer.mlp == model.experts):
        chosen = routes[:, number].ravel()
        uses = np.bincount(chosen, minlength=model.experts.count)
        excess = np.bincount(chosen, np.repeat(ranks - ranks.mean(), routes.shape[2]), model.experts.count)
        contrasts[number] = excess / (ranks.std() * np.sqrt(np.maximum(uses * (1 - uses / len(gaps)), 1)))
    return contrasts


def _rope_bases(tokens: ComparedTokens, gap: float) -> Iterator[Cause]:
    model = tokens.actor.source.architecture
    for rope in dict.fromkeys(block.rope for block in model.attentions if block.rope):
        if len(rope.frequencies) > 1:
            remaining, factor = _search(tokens, gap, partial(_rope_base_times, rope), _BASE_FACTORS)
            base = rope.frequencies[1] ** -len(rope.frequencies)  # scaling leaves the highest frequencies
            found = f"the trainer matches the engine at {factor:.2g} times its base of {base:.3g}"
            yield Cause(remaining, f"They differ in their rope base: {found}")


def _epsilons(tokens: ComparedTokens, gap: float) -> Iterator[Cause]:
    remaining, epsilon = _search(tokens, gap, _epsilon_of, _EPSILONS)
    declared = tokens.actor.source.architecture.norm_eps
    found = f"the trainer matches the engine at {epsilon:.1e}, and config.json gives {declared:g}"
    yield Cause(remaining, f"They differ in their norms' epsilon: {found}")


def _swapped_experts(tokens: ComparedTokens, gaps: Floats) -> Iterator[Cause]:
    if not tokens.actor.source.architecture.experts:
        return
    contrasts, swaps = expert_contrasts(tokens, gaps), []
    for layer in np.flatnonzero(np.isfinite(contrasts[:, 0])).tolist():
        likeliest = sorted(np.argsort(-contrasts[layer])[:8].tolist())
        swaps += [(contrasts[layer, list(pair)].sum(), layer, pair) for pair in combinations(likeliest, 2)]
    for _, layer, pair in sorted(swaps, reverse=True)[:_SWAPS_TRIED]:
        with _experts_swapped(layer, pair, tokens.actor):
            remaining = tokens.gap()
        yield Cause(
            remaining, f"One of them has swapped the experts {pair[0]} and {pair[1]} of layer {layer}"
        )


def _search(
    tokens: ComparedTokens,
    gap: float,
    planted: Callable[[float, Actor], AbstractContextManager[None]],
    values: Sequence[float],
) -> tuple[float, float]:
    """The smallest gap, and the value that gives it. `values` are spaced by a constant factor."""

    def tried(value: float) -> tuple[float, float]:
        with planted(value, tokens.actor):
            return tokens.gap(), value

    best, step = min(map(tried, values)), values[1] / values[0]
    for _ in range(_REFINEMENTS if best[0] < _PROMISING * gap else 0):
        step = math.sqrt(step)
        best = min(best, tried(best[1] * step), tried(best[1] / step))
    return best


@contextmanager
def _replaced(holder: object, name: str, value: object) -> Iterator[None]:
    original = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, original)


@contextmanager
def _rope_base_times(rope: Rope, factor: float, actor: Actor) -> Iterator[None]:
    scales = factor ** -(np.arange(len(rope.frequencies)) / len(rope.frequencies))
    other, original = replace(rope, frequencies=tuple((scales * rope.frequencies).tolist())), Rope.cos_sin
    with _replaced(Rope, "cos_sin", lambda own, at: original(other if own == rope else own, at)):
        yield


@contextmanager
def _epsilon_of(epsilon: float, actor: Actor) -> Iterator[None]:
    modules = [module for stage in actor.stages for module in stage.decoder.modules()]
    configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}
    with ExitStack() as patches:
        for holder in (*modules, *configs.values()):
            for name in {"eps", "layernorm_epsilon"} & vars(holder).keys():
                patches.enter_context(_replaced(holder, name, epsilon))
        yield


@contextmanager
def _experts_swapped(layer: int, pair: tuple[int, int], actor: Actor) -> Iterator[None]:
    """Sends each expert's tokens to the other, which works wherever the experts are."""

    def swapped(router: Any, given: Any, by_expert: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        order = list(range(by_expert[0].shape[1]))
        order[pair[0]], order[pair[1]] = pair[1], pair[0]
        return tuple(each[:, order] for each in by_expert)

    with ExitStack() as hooks:
        for router in (router for stage in actor.stages for router in stage.routers if router.layer == layer):
            hooks.enter_context(router.register_forward_hook(swapped))
        yield
