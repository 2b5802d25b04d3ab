"""With `rollout.attention_dp`, chooses the attention DP rank of a replica that serves each episode."""

from collections import Counter

_SLACK = 8  # the episodes by which a rank may exceed the mean to keep a group together


class AttentionRanks:
    """Pins episodes to attention DP ranks, as SGLang's round robin would defeat their prefix caches.

    An episode stays on the rank where it began. It begins on a rank with open episodes of the same prompt,
    unless that rank is far busier than the mean.
    """

    def __init__(self, count: int) -> None:
        self._open = dict.fromkeys(range(count), 0)  # the number of open episodes, by rank
        self._episodes: dict[int, tuple[int, int]] = {}  # by episode: its rank, and its first prompt's hash
        self._prompts: Counter[tuple[int, int]] = Counter()

    def rank_of(self, episode: int, prompt: bytes) -> int:
        if episode not in self._episodes:
            key, mean = hash(prompt), len(self._episodes) / len(self._open)

            def cost(rank: int) -> tuple[bool, int]:
                shares_prompt = (rank, key) in self._prompts and self._open[rank] <= mean + _SLACK
                return not shares_prompt, self._open[rank]

            rank = min(self._open, key=cost)
            self._episodes[episode] = rank, key
            self._open[rank] += 1
            self._prompts[rank, key] += 1
        return self._episodes[episode][0]

    def close(self, episode: int) -> None:
        if assignment := self._episodes.pop(episode, None):
            self._open[assignment[0]] -= 1
            self._prompts -= Counter([assignment])
