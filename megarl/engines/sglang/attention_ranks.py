"""With `rollout.attention_dp`, chooses the attention DP rank of a replica that serves each episode."""

from collections import Counter

_SLACK = 8  # the episodes by which a rank may exceed the mean to keep a group together


class AttentionRanks:
    """Each has a prefix cache of its own, which SGLang's round robin would defeat.

    An episode stays where it began. It begins beside open episodes of the same prompt, unless that rank is
    far busier than another.
    """

    def __init__(self, count: int) -> None:
        self._open = dict.fromkeys(range(count), 0)  # episodes, by rank
        self._episodes: dict[int, tuple[int, int]] = {}  # the rank, and the hash of the first prompt
        self._prompts: Counter[tuple[int, int]] = Counter()

    def rank_of(self, episode: int, prompt: bytes) -> int:
        if episode not in self._episodes:
            key, mean = hash(prompt), len(self._episodes) / len(self._open)

            def cost(rank: int) -> tuple[bool, int]:
                is_welcome = (rank, key) in self._prompts and self._open[rank] <= mean + _SLACK
                return not is_welcome, self._open[rank]

            rank = min(self._open, key=cost)
            self._episodes[episode] = rank, key
            self._open[rank] += 1
            self._prompts[rank, key] += 1
        return self._episodes[episode][0]

    def close(self, episode: int) -> None:
        if place := self._episodes.pop(episode, None):
            self._open[place[0]] -= 1
            self._prompts -= Counter([place])
