"""Trains an unmodified agent: `agent.fn` or `agent.command` plays episodes by calling the policy over HTTP.

Each call becomes a turn, so this recipe uses the stepwise recipe's loop.
"""

import megarl
from megarl.recipes.stepwise.__main__ import train as train_on_turns


def train(config: megarl.Config) -> None:
    if not (config.agent.fn or config.agent.command or config.rollout.replay):
        raise megarl.UserError("agent.fn or agent.command is required")
    train_on_turns(config)


if __name__ == "__main__":
    megarl.launch(train)
