"""DPO: make each chosen reply likelier than its rejected one, relative to the initial model."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

import megarl
from megarl.batching.batch import Batch
from megarl.objective import Tokens

DEFAULTS = ["preference.trains=policy"]


def dpo(beta: float, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
    """`-log sigmoid(beta (d(chosen) - d(rejected)))` for each pair (Rafailov et al., DPO, 2023).

    `d` is the sum of `log p - log reference` over a reply.
    """
    rewards = beta * tokens.episode_sum(tokens.logprobs - tokens.columns["reference"])
    chosen, rejected = tokens.by_group(rewards).T
    metrics = {"accuracy": chosen > rejected, "chosen_reward": chosen, "rejected_reward": rejected}
    return -F.logsigmoid(chosen - rejected), metrics


def train(config: megarl.Config) -> None:
    with megarl.Run(config) as run:
        config = run.config  # with every `auto` resolved
        actor = megarl.Actor(run.source, config.model, config.train, run.mesh)
        reference = megarl.Policy(run.source, config.model, run.mesh)  # with LoRA, it takes no memory

        def objective(batch: Batch) -> megarl.Objective:
            columns = {"reference": reference.logprobs(batch)}
            return megarl.Objective(group_terms=[partial(dpo, config.preference.beta)], columns=columns)

        # Between steps, the run measures the objective on data.eval, writes the metrics, and saves.
        pairs = megarl.open_pairs(run, actor, objective)
        for step in run.steps(pairs, actor=actor):
            with pairs.collect(step) as rows:
                batch = actor.prepare(rows)  # this rank's pairs, with each prompt computed once
                run.log(actor.learn(batch, objective(batch)))

        run.finish(actor)


if __name__ == "__main__":
    megarl.launch(train, DEFAULTS)
