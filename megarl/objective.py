"""`Objective`, the loss that an actor or a critic minimises. Algorithms build it for the workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.batching.batch import Batch
from megarl.errors import UserError

OLD_LOGPROBS = "old_logprobs"
"""The name of the column with the actor's logprobs from before the step's first update."""

_MEANS = ("token_mean", "episode_mean")
_LOGGED_ALREADY = ("entropy", "grad_norm", "logprob_gap", "loss", "lr", "skipped_updates")


@dataclass(frozen=True)
class Tokens:
    """The input of a term of the actor's loss: a chunk of a micro-batch's trained tokens, each [tokens]."""

    logprobs: Tensor  # of the labels, with a gradient
    entropy: Tensor  # with a gradient
    columns: Mapping[str, Tensor]  # the batch's and the objective's; [tokens, ...]
    turn: Tensor | None  # consecutive turn numbers; None unless the objective has `whole_turns`

    def turn_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of `values` over its turn."""
        if self.turn is None:
            raise UserError("turn_mean needs an objective with whole_turns=True")
        turn = self.turn - self.turn[:1]
        sums = torch.zeros_like(values).index_add(0, turn, values)
        counts = torch.zeros_like(values).index_add(0, turn, torch.ones_like(values))
        return sums[turn] / counts[turn]


@dataclass(frozen=True)
class Values:
    """The input of a term of the critic's loss: a chunk of a micro-batch's trained tokens."""

    values: Tensor  # [tokens], with a gradient
    columns: Mapping[str, Tensor]


@dataclass(frozen=True)
class TokenLosses:
    """The output of a loss term: a loss and metrics for each token."""

    loss: Tensor  # [tokens]
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # [tokens] each, logged as means


Term = Callable[[Any], Tensor | tuple[Tensor, Mapping[str, Tensor]] | TokenLosses]
"""Takes `Tokens` or `Values`. Returns each token's loss, alone or in a pair with metrics."""


@dataclass(frozen=True)
class Objective:
    """A loss for `actor.learn(batch, objective)`. This one is plain cross-entropy:

        Objective(terms=[lambda tokens: -tokens.logprobs])

    The terms are summed for each token. The tokens of an optimizer step, on all ranks, are then averaged
    as `denominator` says, so the result does not depend on the layout.
    """

    terms: Sequence[Term]
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # added to the batch's
    # `token_mean`, `episode_mean`, or a fixed number of tokens by which each episode's loss is divided.
    denominator: str | int = "token_mean"
    # Set this if a token's loss depends on the rest of its turn. It costs a second output projection.
    whole_turns: bool = False
    skippable: np.ndarray | None = None  # [episodes] true where the loss and gradient are known to be 0
    metrics: Mapping[str, float] = field(default_factory=dict)  # added to those that `learn` returns

    def check(self, batch: Batch) -> None:
        if not self.terms:
            raise UserError("an objective needs at least one term")
        is_length = isinstance(self.denominator, int) and self.denominator > 0
        if not (is_length or self.denominator in _MEANS):
            raise UserError(
                f"an objective's denominator must be {', '.join(_MEANS)} or a number of tokens, "
                f"not {self.denominator!r}"
            )
        for name, values in self.columns.items():
            if not isinstance(values, Tensor) or values.shape[:1] != batch.episode.shape:
                raise UserError(
                    f"{name} must be a tensor with an entry for each of the batch's trained tokens"
                )
        needed = batch.skipped if self.skippable is None else batch.skipped & ~self.skippable
        if needed.any():
            raise UserError(
                "episodes without an advantage were left out of the batch, but this loop changes the "
                "estimator's advantages or the loss, and needs them; set train.skip_zero_advantage=false"
            )

    def weights(self, batch: Batch) -> Tensor:
        """[trained] Each token's weight in the loss of its update. Skipped episodes count in denominators."""
        index = batch.index
        tokens = np.bincount(index.episode, index.trained)
        weights = np.empty(len(tokens))
        for update in batch.updates:
            episodes = np.unique(index.episode[update.samples])
            if self.denominator == "token_mean":
                weights[episodes] = 1 / tokens[episodes].sum()
            elif self.denominator == "episode_mean":
                weights[episodes] = 1 / (len(episodes) * tokens[episodes])
            else:
                weights[episodes] = 1 / (len(episodes) * int(self.denominator))
        return torch.tensor(weights, dtype=torch.float32, device=batch.mesh.device)[batch.episode]

    def losses(self, tokens: Tokens | Values) -> TokenLosses:
        like = tokens.logprobs if isinstance(tokens, Tokens) else tokens.values
        results = [read_losses(term(tokens), like, "a term of the objective") for term in self.terms]
        loss = sum((result.loss for result in results[1:]), results[0].loss)
        metrics: dict[str, Tensor] = {}
        for result in results:
            if repeated := sorted(metrics.keys() & result.metrics.keys()):
                raise UserError(f"two terms of the objective return a metric named {repeated[0]}; rename one")
            metrics |= result.metrics
        return TokenLosses(loss, metrics)


def read_losses(result: object, like: Tensor, origin: str) -> TokenLosses:
    """Checks a term's result against the shape of `like`. Errors name `origin` as the culprit."""
    metrics: Mapping[str, Any] = {}
    loss = result
    if isinstance(result, TokenLosses):
        loss, metrics = result.loss, result.metrics
    elif isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        loss, metrics = result
    if not isinstance(loss, Tensor):
        raise UserError(
            f"{origin} must return a tensor, or a tensor and a dict of metrics, not {type(loss).__name__}"
        )
    if loss.shape != like.shape:
        raise UserError(f"{origin} must return one loss for each token, not the shape {tuple(loss.shape)}")
    return TokenLosses(loss, {name: _per_token(name, value, like, origin) for name, value in metrics.items()})


def _per_token(name: str, value: object, like: Tensor, origin: str) -> Tensor:
    """Converts a metric to [tokens], broadcasting a scalar."""
    if name in _LOGGED_ALREADY:
        raise UserError(f"{origin} returns a metric named {name}, which megarl logs itself; rename it")
    if isinstance(value, int | float):
        return torch.full_like(like, value)
    if not isinstance(value, Tensor) or value.shape not in ((), like.shape):
        raise UserError(f"{origin} must give the metric {name} as one number, or as one for each token")
    return value.float().expand_as(like)
