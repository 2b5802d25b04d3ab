"""Supervised fine-tuning: make the assistant's turns in `data.train` likelier. There is no engine."""

import megarl

DEFAULTS = ["sft.enabled=true", "train.lr=2e-5"]


def train(config: megarl.Config) -> None:
    with megarl.Run(config) as run:
        config = run.config  # with every `auto` resolved
        actor = megarl.Actor(run.source, config.model, config.train, run.mesh)
        conversations = megarl.open_conversations(run, actor)
        cross_entropy = megarl.Objective(terms=[lambda tokens: -tokens.logprobs])

        # Between steps, the run computes the evaluation loss, writes the metrics, and saves.
        for step in run.steps(conversations, actor=actor):
            with conversations.collect(step) as rows:
                batch = actor.prepare(rows)  # this rank's share, with shared prefixes computed once
                run.log(actor.learn(batch, cross_entropy))

        run.finish(actor)


if __name__ == "__main__":
    megarl.launch(train, DEFAULTS)
