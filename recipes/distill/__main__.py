"""On-policy distillation: the student samples, and moves towards the tokens that a teacher finds likelier.

Any recipe can add a teacher's term to its loss. This one runs GRPO's loop with the reward advantages off.
"""

import megarl
from megarl.recipes.grpo.__main__ import train as train_without_critic

DEFAULTS = ["algorithm.estimator=none", "rollout.group_size=4"]


def train(config: megarl.Config) -> None:
    if not (config.teacher.path or config.teacher.url):
        raise megarl.UserError("teacher.path or teacher.url is required")
    train_without_critic(config)


if __name__ == "__main__":
    megarl.launch(train, DEFAULTS)
