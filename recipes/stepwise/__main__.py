"""Step-wise training: episodes of several turns in `env.cls`, with credit assigned across the turns.

Rollouts and estimators handle multi-turn episodes just as they do single turns. So this recipe only picks a
loop: PPO's if the estimator needs a critic, and GRPO's otherwise.
"""

import megarl
from megarl.recipes.grpo.__main__ import train as train_without_critic
from megarl.recipes.ppo.__main__ import train as train_with_critic


def choose_algorithm(config: megarl.Config) -> megarl.Algorithm:
    if not (config.is_interactive or config.rollout.replay):
        raise megarl.UserError("env.cls is required: a built-in name, file.py:name or package.module:name")
    return megarl.Algorithm(config)


def train(config: megarl.Config) -> None:
    if choose_algorithm(config).needs_critic:
        train_with_critic(config)
    else:
        train_without_critic(config)


if __name__ == "__main__":
    megarl.launch(train)
