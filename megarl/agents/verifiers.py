"""`agent.fn=verifiers`: an environment of the verifiers library, with its own harness, tools and rewards."""

import re
from contextlib import nullcontext
from statistics import fmean
from typing import Any

from filelock import FileLock

from megarl.agents.endpoint import Endpoint
from megarl.errors import UserError
from megarl.outcomes import Unscorable
from megarl.plugins import import_extra

# Harbor's tests write their verdict to /logs. Without a container, episodes would read one another's.
_HOST_PATHS_LOCK = "/tmp/megarl-harbor.lock"
# What OpenEnv's task format and its servers say of a reply that is no action, or that makes `step` raise.
_INVALID_ACTION = re.compile(
    r"non-object actions require|\(code: (VALIDATION_ERROR|INVALID_JSON|EXECUTION_ERROR)\)"
)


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
        is_harbor = any(kind.__name__ == "HarborTask" for kind in type(self._tasks[0]).__mro__)
        self._uses_host_paths = is_harbor and self._environment.config.agent.runtime.type == "subprocess"

    async def __call__(self, row: dict[str, Any], endpoint: Endpoint) -> dict[str, float]:
        task = self._tasks[int(row.get("task", endpoint.seed % len(self._tasks)))]
        client = self._library.EvalClientConfig(base_url=endpoint.base_url, api_key_var="OPENAI_API_KEY")
        context = self._library.ModelContext("policy", client)
        with FileLock(_HOST_PATHS_LOCK) if self._uses_host_paths else nullcontext():
            async with self._environment.serving():
                episode = await self._environment.run_episode(task, context)
        if not self._environment.complete(episode):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            if invalid := [error.message for error in errors if _INVALID_ACTION.search(error.message)]:
                raise ValueError(f"the model's reply is no valid action: {invalid[0]}")
            # The library scores the model's other mistakes, so these are its runtime's or its graders'.
            raise Unscorable(errors)
        for agent in (trace.agent for trace in episode.traces):
            if not agent.trainable and agent.config.client.base_url == endpoint.base_url:
                raise UserError(
                    f"the {agent.name} is not to be trained, but it calls the policy, whose every reply is. "
                    f"Give it another model in agent.args.{agent.name}.client"
                )
        traces = [trace for trace in episode.traces if trace.agent.trainable]
        metrics = {name: value for trace in traces for name, value in trace.metrics.items()}
        return metrics | {"score": fmean(trace.reward for trace in traces)}
