"""Truncated sampling and GRPO on its samples, in plain transformers. It shares no code with megarl."""

import statistics
from itertools import groupby

import pyarrow.parquet as pq
import torch

from tests.support.oracle import as_checkpoint, load_model


def read_rows(run_dir, step=1):
    return pq.read_table(run_dir / f"rollouts/step_{step:06}.parquet").to_pylist()


def trained(row, name):
    return [value for value, label in zip(row[name], row["labels"], strict=True) if label != -100]


def tempered_logits(model, row, temperature):
    logits = model(torch.tensor([row["input_ids"]])).logits[0]
    return logits[torch.tensor(row["labels"]) != -100] / temperature


def sampling_supports(model, row, temperature, top_p, top_k):
    """For each trained position, the top-k tokens that are in the smallest set with a mass of top-p."""
    sets = []
    for probabilities in tempered_logits(model, row, temperature).softmax(-1).tolist():
        ranked = sorted(range(len(probabilities)), key=lambda token: -probabilities[token])
        nucleus, mass = set(), 0
        for token in ranked:
            if mass <= top_p:
                nucleus.add(token)
            mass += probabilities[token]
        sets.append(nucleus & set(ranked[:top_k]))
    return sets


def scores(model, row, temperature):
    """The logprobs and entropies of the trained positions, renormalised over the row's `kept_tokens`."""
    logprobs, entropies = [], []
    positions = tempered_logits(model, row, temperature), trained(row, "kept_tokens"), trained(row, "labels")
    for logits, kept, label in zip(*positions, strict=True):
        log_p = logits[kept].log_softmax(-1)
        logprobs.append(log_p[kept.index(label)])
        entropies.append(-(log_p.exp() * log_p).sum())
    return torch.stack(logprobs), torch.stack(entropies)


def advantages(rows):
    """For episodes of one sample each."""
    for _, group in groupby(rows, lambda row: row["group_id"]):
        returns = [sum(row["rewards"]) for row in group]
        yield from (
            (each - statistics.mean(returns)) / (statistics.stdev(returns) + 1e-6) for each in returns
        )


def gradient(folder, rows, temperature, weights=None, kl=0.0, entropy=0.0):
    """At `weights`, with the folder's as the reference. On policy, GSPO and the clipped loss both give it."""
    model, reference, losses = load_model(folder), load_model(folder), []
    if weights:
        model.load_state_dict(weights)
    for row, advantage in zip(rows, advantages(rows), strict=True):
        logprobs, entropies = scores(model, row, temperature)
        gap = scores(reference, row, temperature)[0].detach() - logprobs
        losses.append(-advantage * logprobs + kl * (gap.exp() - gap - 1) - entropy * entropies)
    torch.cat(losses).mean().backward()
    return as_checkpoint(model, [parameter.grad for parameter in model.parameters()])
