"""GRPO: sample a group of replies to each prompt, and move towards those that beat their group."""

import megarl


def train(config: megarl.Config) -> None:
    estimator = megarl.load_estimator(config)
    loss = megarl.load_loss(config.algorithm)
    with megarl.Run(config) as run:
        config = run.config  # with every `auto` resolved
        actor = megarl.Actor(run.source, config.model, config.train, run.mesh)
        reference = megarl.Policy(run.source, config.model, run.mesh) if config.algorithm.kl_coef else None
        rollouts = megarl.open_rollouts(run, actor, estimator, reference)

        for step in run.steps(rollouts.evaluate):
            # The trainer sleeps, the engine gets its weights and generates, the trainer wakes.
            with rollouts.collect(step) as rollout:
                batch = actor.prepare(rollout)
                advantages = estimator.advantages(batch)
                reference_logprobs = reference.logprobs(batch) if reference else None
                run.log(actor.update(batch, advantages, loss, reference_logprobs))

        run.finish(actor)


if __name__ == "__main__":
    megarl.launch(train)
