"""GRPO in plain transformers and autograd: one process, one sample at a time, whole logits.

It shares no code with megarl, and reads only the documented format of saved rollouts.
"""

import copy
import random
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.tiny import VOCAB


def load_model(folder):
    options = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def read_tensors(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def as_checkpoint(model, tensors):
    """Tensors for a model's parameters, under the names that transformers saves them by."""
    holder = copy.deepcopy(model)
    for parameter, tensor in zip(holder.parameters(), tensors, strict=True):
        parameter.data = torch.zeros_like(parameter) if tensor is None else tensor.detach().clone()
    with tempfile.TemporaryDirectory() as folder:
        holder.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in read_tensors(folder).items()}


def trained_logits(model, row):
    return model(torch.tensor([row["input_ids"]])).logits[0, torch.tensor(row["labels"]) != -100]


def token_scores(model, row, temperature):
    """The logprobs and entropies of a sample's trained positions."""
    labels = torch.tensor(row["labels"])
    log_p = (trained_logits(model, row) / temperature).log_softmax(-1)
    return log_p.gather(1, labels[labels != -100, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def grpo_advantages(rows):
    returns = defaultdict(lambda: defaultdict(float))
    for row in rows:
        trained = zip(row["rewards"], row["labels"], strict=True)
        returns[row["group_id"]][row["episode_id"]] += sum(r for r, label in trained if label != -100)

    def advantage(row):
        group = list(returns[row["group_id"]].values())
        spread = statistics.stdev(group) if len(group) > 1 else 0
        return (returns[row["group_id"]][row["episode_id"]] - statistics.mean(group)) / (spread + 1e-6)

    return [advantage(row) for row in rows]


@dataclass
class Trace:
    gradients: list = field(default_factory=list)  # of each optimizer step, before clipping
    metrics: list = field(default_factory=list)  # of each rollout
    logprobs: list = field(default_factory=list)  # of each rollout's samples, before it is trained on
    logits: torch.Tensor | None = None  # of the first rollout's trained positions
    weights: dict = field(default_factory=dict)


def train(folder, rollouts, temperature, lr, eps, max_norm=1.0, decay=0.0, kl=0.0, groups=None, epochs=1):
    model, reference, trace = load_model(folder), load_model(folder), Trace()
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    adam = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0}], lr=lr, eps=eps
    )
    for path in rollouts:
        rows = pq.read_table(path).to_pylist()
        with torch.no_grad():
            if trace.logits is None:
                trace.logits = torch.cat([trained_logits(model, row) for row in rows])
            for row, advantage in zip(rows, grpo_advantages(rows), strict=True):
                row["advantage"] = advantage
                row["old"] = token_scores(model, row, temperature)[0]
                row["reference"] = token_scores(reference, row, temperature)[0]
        trace.logprobs.append([row["old"] for row in rows])
        ids = sorted({row["group_id"] for row in rows})
        size = groups or len(ids)
        seen, norms = defaultdict(list), []
        for start in list(range(0, len(ids), size)) * epochs:
            adam.zero_grad()
            chosen = [row for row in rows if row["group_id"] in ids[start : start + size]]
            torch.cat([_token_losses(model, row, temperature, kl, seen) for row in chosen]).mean().backward()
            trace.gradients.append(as_checkpoint(model, [p.grad for p in model.parameters()]))
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm).item())
            adam.step()
        means = {f"actor/{name}": torch.cat(values).mean().item() for name, values in seen.items()}
        trace.metrics.append({**means, "actor/grad_norm": statistics.mean(norms)})
    trace.weights = as_checkpoint(model, model.parameters())
    return trace


def _token_losses(model, row, temperature, kl, seen):
    logprobs, entropy = token_scores(model, row, temperature)
    ratio = (logprobs - row["old"]).exp()
    plain, clipped = ratio * row["advantage"], ratio.clamp(0.8, 1.2) * row["advantage"]
    gap = row["reference"] - logprobs
    losses = -torch.min(plain, clipped) + kl * (gap.exp() - gap - 1)
    measured = {"loss": losses, "entropy": entropy, "clip_fraction": (clipped < plain).float()}
    for name, values in (measured | ({"kl": gap.exp() - gap - 1} if kl else {})).items():
        seen[name].append(values.detach())
    return losses


def make_row(group, episode, prompt, response, reward, first_turn=0):
    """What must not matter is set to NaN and infinity."""
    context = len(prompt) - 1
    return dict(
        group_id=group,
        episode_id=episode,
        first_turn=first_turn,
        input_ids=(prompt + response)[:-1],
        labels=[-100] * context + response,
        rollout_logprobs=[float("nan")] * context + [-1.0] * len(response),
        rewards=[float("inf")] * context + [0.0] * (len(response) - 1) + [float(reward)],
    )


def random_rows(seed, groups=4, size=3):
    """Groups behind one system prompt, with replies that sometimes begin alike."""
    rng = random.Random(seed)

    def tokens(low, high):
        return [rng.randrange(VOCAB) for _ in range(rng.randint(low, high))]

    system, rows = tokens(3, 3), []
    for group in range(groups):
        prompt, opening = system + tokens(1, 9), tokens(2, 2)
        for _ in range(size):
            response = opening * rng.randint(0, 1) + tokens(1, 12)
            rows.append(make_row(group, len(rows), prompt, response, rng.random()))
    return rows


def write_rollouts(folder, *steps):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"step_{number:06}.parquet" for number in range(1, len(steps) + 1)]
    for path, rows in zip(paths, steps, strict=True):
        pq.write_table(pa.Table.from_pylist(rows), path)
    return paths


def worst_error(actual, expected):
    """The largest relative error of any tensor, and its name. The two must have the same names."""
    assert actual.keys() == expected.keys()
    errors = [
        (((actual[name].double() - want).norm() / want.norm().clamp(min=1e-20)).nan_to_num(9e9).item(), name)
        for name, want in expected.items()
    ]
    return max(errors)
