"""With `rollout.attention_dp`, chooses the attention DP rank of a replica that serves each episode."""

from collections import Counter

_SLACK = 8  # the episodes by which a rank may exceed the mean to keep a group together


class AttentionRanks:
    """Pins episodes to attention DP ranks, as SGLang's round robin would defeat their prefix caches.

    An episode stays on the rank where it began. It begins on a rank with open episodes of the same prompt,
    unless that rank is far busier than the mean.
    """

    def __init__(self, count: int) -> None:
        self._open = [Counter[int]() for _ in range(count)]  # by rank: its open episodes, by prompt hash
        self._episodes: dict[int, tuple[int, int]] = {}  # by episode: its rank, and its first prompt's hash

    def rank_of(self, episode: int, prompt: bytes) -> int:
        if episode not in self._episodes:
            key, mean = hash(prompt), len(self._episodes) / len(self._open)
            loads = {rank: prompts.total() for rank, prompts in enumerate(self._open)}
            sharing = [rank for rank in loads if key in self._open[rank] and loads[rank] <= mean + _SLACK]
            rank = min(sharing or loads, key=loads.__getitem__)
            self._episodes[episode] = rank, key
            self._open[rank][key] += 1
        return self._episodes[episode][0]

    def close(self, episode: int) -> None:
        if episode in self._episodes:
            rank, key = self._episodes.pop(episode)
            self._open[rank] -= Counter([key])
