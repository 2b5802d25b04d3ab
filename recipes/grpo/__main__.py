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

        # Between steps, the run evaluates, writes the metrics, and saves the parts named here.
        for step in run.steps(rollouts, actor=actor, algorithm=algorithm):
            # The engine gets the actor's weights, and samples and scores a group for each prompt.
            with rollouts.collect(step) as rollout:
                batch = actor.prepare(rollout, algorithm)  # this rank's share, packed
                experience = algorithm.observe(batch, actor, reference)  # rewards, and logprobs for the KL
                advantages = algorithm.advantages(experience)
                objective = algorithm.policy_objective(experience, advantages)
                run.log(actor.learn(batch, objective))

        run.finish(actor)


if __name__ == "__main__":
    megarl.launch(train)
