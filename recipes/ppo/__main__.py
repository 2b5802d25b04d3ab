"""PPO: a critic estimates each position's value, and the actor moves towards tokens that beat it."""

import megarl

DEFAULTS = ["algorithm.estimator=gae"]


def choose_algorithm(config: megarl.Config) -> megarl.Algorithm:
    algorithm = megarl.Algorithm(config)
    if not algorithm.needs_critic:
        raise megarl.UserError(
            f"algorithm.estimator={config.algorithm.estimator} has no use for a critic; see grpo"
        )
    return algorithm


def train(config: megarl.Config) -> None:
    algorithm = choose_algorithm(config)
    with megarl.Run(config) as run:
        config = run.config  # with every `auto` resolved
        critic = megarl.Critic(run.source, config.model, config.train, config.critic, run.mesh)
        actor = megarl.Actor(run.source, config.model, config.train, run.mesh)
        reference = megarl.Policy(run.source, config.model, run.mesh) if algorithm.needs_reference else None
        rollouts = megarl.open_rollouts(run, algorithm, actor, reference, critic)

        # Between steps, the run evaluates, writes the metrics, and saves the parts named here.
        for step in run.steps(rollouts, actor=actor, critic=critic, algorithm=algorithm):
            # The engine gets the actor's weights, and samples and scores replies to each prompt.
            with rollouts.collect(step) as rollout:
                batch = actor.prepare(rollout, algorithm)  # this rank's share, packed
                values = critic.values(batch)
                experience = algorithm.observe(batch, actor, reference, values)  # adds rewards and the KL

                if step > config.critic.warmup_steps:
                    advantages = algorithm.advantages(experience)
                    policy_objective = algorithm.policy_objective(experience, advantages)
                    run.log(actor.learn(batch, policy_objective))

                value_objective = algorithm.value_objective(experience, config.critic.clip)
                run.log(critic.learn(batch, value_objective))

        run.finish(actor)


if __name__ == "__main__":
    megarl.launch(train, DEFAULTS)
