"""Trains a reward model to score each chosen conversation above its rejected one. There is no engine."""

import torch.nn.functional as F
from torch import Tensor

import megarl
from megarl.objective import Values

DEFAULTS = ["preference.trains=reward_model", "train.lr=1e-5"]


def bradley_terry(tokens: Values) -> tuple[Tensor, dict[str, Tensor]]:
    """`-log sigmoid(chosen - rejected)` for each pair (Ouyang et al., InstructGPT, 2022)."""
    chosen, rejected = tokens.by_group(tokens.values).T  # a conversation has one value, at its last token
    return -F.logsigmoid(chosen - rejected), {"accuracy": chosen > rejected, "margin": chosen - rejected}


def train(config: megarl.Config) -> None:
    with megarl.Run(config) as run:
        config = run.config  # with every `auto` resolved
        model = megarl.RewardModel(run.source, config.model, config.train, run.mesh)
        objective = megarl.Objective(group_terms=[bradley_terry])

        # Between steps, the run measures the objective on data.eval, writes the metrics, and saves.
        pairs = megarl.open_pairs(run, model, lambda batch: objective)
        for step in run.steps(pairs, reward_model=model):
            with pairs.collect(step) as rows:
                batch = model.prepare(rows)  # this rank's pairs, with each prompt computed once
                run.log(model.learn(batch, objective))

        run.finish(model)


if __name__ == "__main__":
    megarl.launch(train, DEFAULTS)
