"""Where environments run: in the trainer's process, or in `env.processes` workers.

- A worker whose call has timed out takes no new episode, as a thread may still spin in it. It is killed once
  its episodes have ended.
- When a worker is lost, its episodes are played again. Those that were in a call get a process each, so that
  the culprit fails alone.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from megarl.config.env import EnvConfig
from megarl.envs.instances import Instances
from megarl.envs.stalls import StallGuard
from megarl.outcomes import Cause, Failure
from megarl.processes import stop_signals
from megarl.processes.fork_server import ForkServer, import_modules
from megarl.processes.worker import Worker


class Host(Protocol):
    async def call(self, method: str, *arguments: Any) -> Any:
        """A method of `Instances`, within `env.timeout`. Raises `Failure`."""


class OwnProcess:
    def __init__(self, instances: Instances, config: EnvConfig) -> None:
        self._instances, self._seconds, self._guard = instances, config.timeout, StallGuard(config.timeout)

    @asynccontextmanager
    async def host(self, alone: bool) -> AsyncIterator[Host]:
        yield self

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            with self._guard.watching():
                async with asyncio.timeout(self._seconds):
                    return await getattr(self._instances, method)(*arguments)
        except TimeoutError:
            raise Failure(Cause.TIMED_OUT, f"it gave no answer within {self._seconds:g} s") from None
        finally:
            if stop_signals.was_signalled():  # so were the processes that the environment has started
                stop_signals.note_failure()

    def close(self) -> None:
        self._guard.close()


@dataclass(eq=False)
class _WorkerHost:
    worker: Worker
    seconds: float
    alone: bool
    episodes: int = 0
    retired: bool = False

    async def call(self, method: str, *arguments: Any) -> Any:
        was_alive = self.worker.alive
        try:
            return await self.worker.call(method, *arguments, seconds=self.seconds)
        except Failure as failure:
            self.retired |= failure.cause is Cause.TIMED_OUT
            if was_alive and not (self.worker.alive or self.alone):
                raise Failure(Cause.KILLED, failure.detail) from failure  # by this call, or by a neighbour's
            raise


class Workers:
    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._server = ForkServer(partial(import_modules, Instances.__module__))
        self._hosts: list[_WorkerHost] = []

    @asynccontextmanager
    async def host(self, alone: bool) -> AsyncIterator[Host]:
        host = self._start(alone) if alone else self._least_busy()
        host.episodes += 1
        try:
            yield host
        finally:
            host.episodes -= 1
            if not host.episodes and (host.alone or host.retired or not host.worker.alive):
                host.worker.kill()
                self._hosts.remove(host)

    def close(self) -> None:
        self._server.close()

    def _least_busy(self) -> _WorkerHost:
        usable = [host for host in self._hosts if host.worker.alive and not (host.alone or host.retired)]
        if len(usable) < self._config.processes and all(host.episodes for host in usable):
            return self._start(alone=False)
        return min(usable, key=lambda host: host.episodes)

    def _start(self, alone: bool) -> _WorkerHost:
        worker = Worker(self._server, Instances, (self._config,), side_by_side=True)
        self._hosts.append(_WorkerHost(worker, self._config.timeout, alone))
        return self._hosts[-1]
