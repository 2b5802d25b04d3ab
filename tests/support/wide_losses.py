"""Losses that look beyond the sampled token, as a user would write them, and oracles on whole logits."""

import statistics
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.nn.functional as F

import megarl
from tests.support import oracle


def of_episodes(tokens, config):
    """Each token's loss depends on the sum over its episode."""
    total = tokens.episode_sum(tokens.logprobs)
    metrics = {"most": megarl.Maximum(total), "least": megarl.Minimum(total)}
    return tokens.advantages * (total / 50).square()[tokens.episode], metrics


def of_groups(tokens, config):
    """Each episode's share of its group, by mean logprob and by the likeliest tokens' logprobs."""
    scores = tokens.episode_mean(tokens.logprobs + tokens.logprobs_at["sampler_tokens"].mean(1))
    return -tokens.advantages * tokens.by_group(scores).log_softmax(1).flatten()[tokens.episode]


vars(of_episodes).update(whole_episodes=True)
vars(of_groups).update(whole_groups=True, logprobs_at=["sampler_tokens"], has_importance_weight=False)


@dataclass
class Episode:
    group: int
    log_p: torch.Tensor  # [trained, vocabulary]
    labels: torch.Tensor
    sampled: torch.Tensor  # the engine's logprob of the label
    listed: list  # for each token, the engine's logprob by id
    reward: float
    advantage: float = 0.0

    @property
    def logprobs(self):
        return self.log_p.gather(1, self.labels[:, None])[:, 0]


def read_episodes(model, rows, temperature):
    episodes = []
    for samples in oracle.by_episode(rows):
        trained = [(row, n) for row in samples for n, label in enumerate(row["labels"]) if label != -100]
        logits = torch.cat([oracle.trained_logits(model, row) for row in samples]) / temperature
        if "kept_tokens" in samples[0]:
            pairs = [(row["kept_tokens"][n], row["kept_logprobs"][n]) for row, n in trained]
            allowed = torch.stack([F.one_hot(torch.tensor(ids), logits.shape[1]).any(0) for ids, _ in pairs])
            logits = logits.masked_fill(~allowed, -1e4)
        else:
            pairs = [
                [row[name][8 * n : 8 * n + 8] for name in ("top_tokens", "top_logprobs")]
                for row, n in trained
            ]
        labels, sampled, rewards = (
            torch.tensor([row[name][n] for row, n in trained])
            for name in ("labels", "rollout_logprobs", "rewards")
        )
        listed = [dict(zip(*pair, strict=True)) for pair in pairs]
        episodes.append(
            Episode(
                samples[0]["group_id"], logits.log_softmax(1), labels, sampled, listed, float(rewards.sum())
            )
        )
    for group in groups_of(episodes):
        rewards = [each.reward for each in group]
        for each in group:
            each.advantage = (each.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
    return episodes


def groups_of(episodes):
    return [list(same) for _, same in groupby(episodes, lambda each: each.group)]


def weight(ratio):
    return ratio if 0.5 <= ratio <= 2 else 0


def exact_centered(episode):
    """Sums over the whole vocabulary, with `q` proportional to `p` where the engine has not given it."""
    losses = []
    for log_p, label, sampled, listed in zip(
        episode.log_p, episode.labels, episode.sampled, episode.listed, strict=True
    ):
        p, ids = log_p.detach().exp(), list(listed)
        known = torch.tensor(list(listed.values())).exp()
        q = p * (1 - known.sum()) / (1 - p[ids].sum()) if p[ids].sum() < 1 - 1e-9 else 0 * p
        q[ids] = known
        expected = sum(q[v] * weight(p[v] / q[v]) * log_p[v] for v in range(len(p)) if q[v] > 0)
        losses.append(-episode.advantage * (weight(p[label] / sampled.exp()) * log_p[label] - expected))
    return torch.stack(losses)


def exact_dppo(episode, bound=0.01):
    p, q = episode.logprobs.exp(), episode.sampled.exp()
    is_inside = p - q <= bound if episode.advantage > 0 else q - p <= bound
    return -episode.advantage * (p / q) * is_inside


def exact_of_episodes(episode):
    return (episode.advantage * (episode.logprobs.sum() / 50) ** 2).expand(len(episode.labels))


def exact_of_group(group):
    def score(each):
        return (
            each.logprobs + each.log_p.gather(1, torch.tensor(list(map(list, each.listed)))).mean(1)
        ).mean()

    shares = torch.stack(list(map(score, group))).log_softmax(0)
    return [
        (-each.advantage * share).expand(len(each.labels)) for each, share in zip(group, shares, strict=True)
    ]


def exact_distillation(episode, teacher, top_k):
    """The reverse KL on the teacher's likeliest tokens, and the sampled token's estimate of the rest."""
    ids = teacher.log_p.topk(top_k).indices
    gaps = (episode.log_p - teacher.log_p).detach()
    exact = (episode.log_p.exp() * gaps).gather(1, ids).sum(1)
    is_listed = (ids == episode.labels[:, None]).any(1)
    return exact + ~is_listed * gaps.gather(1, episode.labels[:, None])[:, 0] * episode.logprobs
