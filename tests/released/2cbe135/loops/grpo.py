"""GRPO: sample a group of replies to each prompt, and move towards those that beat their group."""

import megarl


def choose_algorithm(config: megarl.Config) -> megarl.Algorithm:
    algorithm = megarl.Algorithm(config)
    if algorithm.needs_critic:
        raise megarl.UserError(
            f"algorithm.estimator={config.algorithm.estimator} needs the ppo recipe's critic"
        )
    return algorithm


def train(config: megarl.Config) -> None:
    algorithm = choose_algorithm(config)
    with megarl.Run(config) as run:
        config = run.config  # with every `auto` resolved
        actor = megarl.Actor(run.source, config.model, config.train, run.mesh)
        reference = megarl.Policy(run.source, config.model, run.mesh) if algorithm.needs_reference else None
        rollouts = megarl.open_rollouts(run, algorithm, actor, reference)

        for step in run.steps(rollouts, actor=actor, algorithm=algorithm):  # what checkpoints hold
            # The trainer sleeps, the engine gets its weights and generates, the trainer wakes.
            with rollouts.collect(step) as rollout:
                experience = algorithm.observe(actor.prepare(rollout, algorithm), actor, reference)
                run.log(actor.update(experience, algorithm.advantages(experience), algorithm))

        run.finish(actor)


if __name__ == "__main__":
    megarl.launch(train)
