"""The sampled tokens that are compared, with the engine's logprobs and a way to get the trainer's."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from megarl.batching.batch import Batch
from megarl.batching.prefix_trees import PrefixTrees
from megarl.columns import ROLLOUT_LOGPROBS
from megarl.models.routes import routes_column
from megarl.samples import Floats, Integers, Rollout
from megarl.workers.actor import Actor

TreeChange = Callable[[PrefixTrees], PrefixTrees]


def unchanged(trees: PrefixTrees) -> PrefixTrees:
    return trees


def with_own_routes(trees: PrefixTrees) -> PrefixTrees:
    """Drops the engine's routes, so that the trainer's routers choose."""
    return replace(trees, columns={})


def mean_gap(first: Floats, second: Floats) -> float:
    """A logprob that is not a number counts as infinitely far off."""
    return float(np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf).mean())


class ComparedTokens:
    """The trained tokens of some rollouts. Arrays are [tokens], in the order of `samples`, on all ranks."""

    def __init__(self, actor: Actor, rollouts: Sequence[Rollout]) -> None:
        self.actor, self.rollouts = actor, rollouts
        self.samples = [each for rollout in rollouts for each in rollout.samples.read(rollout.index.infos)]
        self.engine: Floats = np.concatenate([sample.columns[ROLLOUT_LOGPROBS] for sample in self.samples])
        self._batches = list(map(actor.prepare, rollouts))

    @property
    def positions(self) -> Integers:
        return np.concatenate([np.flatnonzero(sample.trained) for sample in self.samples])

    @property
    def temperatures(self) -> list[float]:
        """[samples]"""
        return [rollout.temperature for rollout in self.rollouts for _ in rollout.index.infos]

    @property
    def follows_image(self) -> NDArray[np.bool_]:
        starts = [min((at.offset for at in sample.images), default=np.inf) for sample in self.samples]
        return self.positions >= np.repeat(starts, [sample.trained.sum() for sample in self.samples])

    @property
    def routes(self) -> Integers:
        """[tokens, layers, active] The engine's experts for the input token that each label follows."""
        column = routes_column(self.actor.source.architecture)
        return np.concatenate([sample.columns[column][sample.trained] for sample in self.samples])

    def trainer(self, change: TreeChange = unchanged) -> Floats:
        """The trainer's logprobs, on the engine's routes unless `change` drops them. All ranks call it."""
        return np.concatenate([self._score(batch, change) for batch in self._batches])

    def gap(self, change: TreeChange = unchanged) -> float:
        return mean_gap(self.trainer(change), self.engine)

    def _score(self, batch: Batch, change: TreeChange) -> Floats:
        logprobs, episodes = self.actor.logprobs_with(batch, change).cpu().numpy(), batch.episode_on_host
        own = {int(episode): logprobs[episodes == episode] for episode in np.unique(episodes)}
        by_episode = batch.reduce(own, operator.or_)
        return np.concatenate([by_episode[episode] for episode in sorted(by_episode)])
