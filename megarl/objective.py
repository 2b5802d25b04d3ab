"""`Objective`, the loss that an actor or a critic minimises. Algorithms build it for the workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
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
class Maximum:
    """A metric that is logged as the largest of its values, over all ranks."""

    values: Tensor


@dataclass(frozen=True)
class Minimum:
    """A metric that is logged as the smallest of its values, over all ranks."""

    values: Tensor


Metric = Tensor | Maximum | Minimum


@dataclass(frozen=True)
class WholeEpisodes:
    """The episodes that some tokens make up."""

    numbers: Tensor  # [tokens] from 0
    count: int
    group_sizes: Sequence[int] | None  # None unless the episodes make up whole groups


@dataclass(frozen=True, kw_only=True)
class _OfEpisodes:
    """The sums over episodes and groups that both kinds of a term's input offer."""

    whole: WholeEpisodes | None = None

    @property
    def episode(self) -> Tensor:
        """[tokens] Each token's episode, which indexes the result of `episode_sum`."""
        return self._whole_episodes().numbers

    def episode_sum(self, values: Tensor) -> Tensor:
        """[episodes] The sum of `values` [tokens] over each episode, in all its turns."""
        whole = self._whole_episodes()
        sums = values.new_zeros(whole.count, *values.shape[1:], dtype=torch.float64)
        return sums.index_add(0, whole.numbers, values.double()).float()

    def episode_mean(self, values: Tensor) -> Tensor:
        """[episodes] The mean of `values` [tokens] over each episode."""
        return self.episode_sum(values) / self.episode_sum(torch.ones_like(values))

    def by_group(self, values: Tensor) -> Tensor:
        """Reshapes `values` [episodes] to a row for each group. A pair's chosen episode is first."""
        if not (self.whole and self.whole.group_sizes):
            raise UserError(
                "by_group needs a term in group_terms, or whole_groups=True on the objective or loss"
            )
        sizes = self.whole.group_sizes
        if len(values) != self.whole.count:
            raise UserError("by_group takes one value for each episode, as episode_sum gives")
        return values.unflatten(0, (len(sizes), sizes[0]))

    def _whole_episodes(self) -> WholeEpisodes:
        if self.whole is None:
            raise UserError("a sum over an episode needs whole_episodes=True on the objective or loss")
        return self.whole


@dataclass(frozen=True)
class Tokens(_OfEpisodes):
    """The input of a term of the actor's loss: some of this rank's trained tokens, each [tokens]."""

    logprobs: Tensor  # of the labels, with a gradient
    entropy: Tensor  # with a gradient
    columns: Mapping[str, Tensor]  # the batch's and the objective's; [tokens, ...]
    turn: Tensor | None  # consecutive turn numbers; None unless the objective has whole turns
    # [tokens, n] with a gradient, for each column of ids in the objective's `logprobs_at`
    logprobs_at: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)

    def turn_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of `values` over its turn."""
        if self.turn is None:
            raise UserError("turn_mean needs an objective with whole_turns=True")
        turn = self.turn - self.turn[:1]
        sums = torch.zeros_like(values).index_add(0, turn, values)
        counts = torch.zeros_like(values).index_add(0, turn, torch.ones_like(values))
        return sums[turn] / counts[turn]


@dataclass(frozen=True)
class Values(_OfEpisodes):
    """The input of a term of a critic's or a reward model's loss: some of this rank's trained tokens."""

    values: Tensor  # [tokens], with a gradient
    columns: Mapping[str, Tensor]


@dataclass(frozen=True)
class TokenLosses:
    """The output of a loss term: a loss and metrics for each token, or from a group term for each group."""

    loss: Tensor
    metrics: Mapping[str, Metric] = field(default_factory=dict)  # a plain tensor is logged as its mean


Term = Callable[[Any], Tensor | tuple[Tensor, Mapping[str, Metric]] | TokenLosses]
"""Takes `Tokens` or `Values`. Returns each token's loss, alone or in a pair with metrics."""


class Unit(IntEnum):
    """The stretches of tokens within which a loss may look."""

    TOKEN = auto()
    TURN = auto()
    EPISODE = auto()
    GROUP = auto()


@dataclass(frozen=True)
class Objective:
    """A loss for `actor.learn(batch, objective)`. This one is plain cross-entropy:

        Objective(terms=[lambda tokens: -tokens.logprobs])

    The terms are summed for each token. The tokens of an optimizer step, on all ranks, are then averaged
    as `denominator` says, so the result does not depend on the layout. `group_terms` return a loss for each
    group or pair, and their mean over the step's groups is added.
    """

    terms: Sequence[Term] = ()
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # added to the batch's
    # `token_mean`, `episode_mean`, or a fixed number of tokens by which each episode's loss is divided.
    denominator: str | int = "token_mean"
    # Set this if a token's loss depends on the rest of its turn. It costs a second output projection.
    whole_turns: bool = False
    skippable: np.ndarray | None = None  # [episodes] true where the loss and gradient are known to be 0
    metrics: Mapping[str, float] = field(default_factory=dict)  # added to those that `learn` returns
    group_terms: Sequence[Term] = ()  # they imply `whole_groups`
    # As `whole_turns`. If an episode or a group spans micro-batches, they also cost a second forward pass.
    whole_episodes: bool = False
    whole_groups: bool = False
    logprobs_at: Sequence[str] = ()  # names of columns of ids, whose logprobs the terms get

    @property
    def unit(self) -> Unit:
        """What a term always gets whole."""
        if self.whole_groups or self.group_terms:
            return Unit.GROUP
        return Unit.EPISODE if self.whole_episodes else Unit.TURN if self.whole_turns else Unit.TOKEN

    def check(self, batch: Batch) -> None:
        if not (self.terms or self.group_terms):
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
        if self.unit is Unit.GROUP and not batch.whole_groups:
            raise UserError(
                "this objective compares the episodes of a group, which the batch may have divided among "
                "ranks; use actor.prepare(rollout, whole_groups=True)"
            )
        if self.unit is Unit.GROUP and len(sizes := np.unique(np.diff(batch.index.group_offsets))) > 1:
            raise UserError(
                f"this objective compares the episodes of a group, but groups have {sizes[0]} to "
                f"{sizes[-1]}; an estimator that needs groups, such as grpo, keeps only complete ones"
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
        """The sum of `terms`, for each token."""
        like = tokens.logprobs if isinstance(tokens, Tokens) else tokens.values
        return _added(
            [read_losses(term(tokens), like, "a term of the objective") for term in self.terms], like
        )

    def group_losses(self, tokens: Tokens | Values) -> TokenLosses:
        """The sum of `group_terms`, for each group."""
        assert tokens.whole and tokens.whole.group_sizes
        like = torch.zeros(len(tokens.whole.group_sizes), device=tokens.episode.device)
        return _added(
            [read_losses(term(tokens), like, "a group term", "group") for term in self.group_terms], like
        )


def merged_metrics(results: Sequence[TokenLosses]) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for result in results:
        if repeated := sorted(metrics.keys() & result.metrics.keys()):
            raise UserError(f"two terms of the objective return a metric named {repeated[0]}; rename one")
        metrics |= result.metrics
    return metrics


def _added(results: Sequence[TokenLosses], like: Tensor) -> TokenLosses:
    first, *others = [result.loss for result in results] or [torch.zeros_like(like)]
    return TokenLosses(sum(others, first), merged_metrics(results))


def read_losses(result: object, like: Tensor, origin: str, each: str = "token") -> TokenLosses:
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
        hint = (
            ". A loss for each pair or group belongs in an objective's group_terms" if each == "token" else ""
        )
        raise UserError(
            f"{origin} must return one loss for each {each}, not the shape {tuple(loss.shape)}{hint}"
        )
    return TokenLosses(
        loss, {name: _checked_metric(name, value, like, origin, each) for name, value in metrics.items()}
    )


def _checked_metric(name: str, value: object, like: Tensor, origin: str, each: str) -> Metric:
    """Gives a mean's values the shape of `like`, broadcasting a scalar."""
    if name in _LOGGED_ALREADY:
        raise UserError(f"{origin} returns a metric named {name}, which megarl logs itself; rename it")
    if isinstance(value, Maximum | Minimum) and isinstance(value.values, Tensor):
        return value
    if isinstance(value, int | float):
        return torch.full_like(like, value)
    if not isinstance(value, Tensor) or value.shape not in ((), like.shape):
        raise UserError(f"{origin} must give the metric {name} as one number, or as one for each {each}")
    return value.float().expand_as(like)
