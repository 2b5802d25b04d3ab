"""`agent.fn=verifiers`: an environment of the verifiers library, with its own harness, tools and rewards."""

from statistics import fmean
from typing import Any

from megarl.agents.endpoint import Endpoint
from megarl.errors import UserError
from megarl.outcomes import Unscorable
from megarl.plugins import import_extra


class Verifiers:
    """An agent that runs one verifiers task. A row's `task` is its index, or else the seed picks one."""

    def __init__(self, max_tasks: int | None = None, **environment: Any) -> None:
        """`environment` holds the keys that the library's configuration has under `env`."""
        self._library = import_extra("verifiers.v1", "'megarl[verifiers]'")
        self._environment = self._library.load_environment(self._library.resolve_env_config(environment))
        taskset = self._environment.taskset
        taskset = taskset if max_tasks is None else taskset.take(max_tasks)
        if not taskset.bounded:
            raise UserError("this verifiers taskset never ends; set agent.args.max_tasks")
        self._tasks = list(taskset)
        if not self._tasks:
            raise UserError("this verifiers taskset has no tasks")

    async def __call__(self, row: dict[str, Any], endpoint: Endpoint) -> dict[str, float]:
        task = self._tasks[int(row.get("task", endpoint.seed % len(self._tasks)))]
        client = self._library.EvalClientConfig(base_url=endpoint.base_url, api_key_var="OPENAI_API_KEY")
        async with self._environment.serving():
            episode = await self._environment.run_episode(task, self._library.ModelContext("policy", client))
        if not self._environment.complete(episode):
            # The library scores the model's mistakes, so these errors are its runtime's or its graders'.
            raise Unscorable([*episode.errors, *(e for trace in episode.traces for e in trace.errors)])
        for agent in (trace.agent for trace in episode.traces):
            if not agent.trainable and agent.config.client.base_url == endpoint.base_url:
                raise UserError(
                    f"the {agent.name} is not to be trained, but it calls the policy, whose every reply is. "
                    f"Give it another model in agent.args.{agent.name}.client"
                )
        traces = [trace for trace in episode.traces if trace.agent.trainable]
        metrics = {name: value for trace in traces for name, value in trace.metrics.items()}
        return metrics | {"score": fmean(trace.reward for trace in traces)}
