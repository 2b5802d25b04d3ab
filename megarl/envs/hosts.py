"""Where environments run: in the trainer's process, or in `env.processes` children.

- A child whose call has timed out takes no new episode, as a thread may still spin in it. It is killed once
  its episodes have ended.
- When a child is lost, its episodes are played again. Those that were in a call get a process each, so that
  the culprit fails alone.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from megarl.children.child import Child, ChildLost
from megarl.children.serving import CallFailed
from megarl.envs.config import EnvConfig
from megarl.envs.instances import Instances
from megarl.envs.stalls import StallGuard
from megarl.envs.task import PlayAgain


class Host(Protocol):
    async def call(self, method: str, *arguments: Any) -> Any:
        """A method of `Instances`, within `env.timeout`. Raises `CallFailed` or `PlayAgain`."""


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
            raise CallFailed(f"it gave no answer within {self._seconds:g} s", timed_out=True) from None

    def close(self) -> None:
        self._guard.close()


@dataclass(eq=False)
class _ChildHost:
    child: Child
    seconds: float
    alone: bool
    episodes: int = 0
    retired: bool = False

    async def call(self, method: str, *arguments: Any) -> Any:
        was_alive = self.child.alive
        try:
            return await self.child.call(method, *arguments, seconds=self.seconds)
        except CallFailed as failure:
            self.retired |= failure.timed_out
            if isinstance(failure, ChildLost) and not self.alone:
                raise PlayAgain(alone=was_alive) from failure
            raise


class ChildProcesses:
    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._hosts: list[_ChildHost] = []

    @asynccontextmanager
    async def host(self, alone: bool) -> AsyncIterator[Host]:
        host = self._start(alone) if alone else self._least_busy()
        host.episodes += 1
        try:
            yield host
        finally:
            host.episodes -= 1
            if not host.episodes and (host.alone or host.retired or not host.child.alive):
                host.child.kill()
                self._hosts.remove(host)

    def close(self) -> None:
        for host in self._hosts:
            host.child.kill()

    def _least_busy(self) -> _ChildHost:
        usable = [host for host in self._hosts if host.child.alive and not (host.alone or host.retired)]
        if len(usable) < self._config.processes and all(host.episodes for host in usable):
            return self._start(alone=False)
        return min(usable, key=lambda host: host.episodes)

    def _start(self, alone: bool) -> _ChildHost:
        child = Child(Instances, (self._config,), side_by_side=True)
        self._hosts.append(_ChildHost(child, self._config.timeout, alone))
        return self._hosts[-1]
