"""The same tasks, in an environment with a second agent that is not to be trained."""

import verifiers.v1 as vf
from spelling_tasks import Spellings, Twice


class Seats(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()
    onlooker: vf.AgentConfig = vf.AgentConfig(runtime={"type": "subprocess"})


class Watched(vf.Env[Seats]):
    async def setup(self, agents):
        agents.onlooker.trainable = False

    async def run(self, task, agents):
        await agents.agent.run(task)
        await agents.onlooker.run(task)


__all__ = ["Spellings", "Twice", "Watched"]
