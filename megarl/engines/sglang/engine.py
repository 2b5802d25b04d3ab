"""This rank's seat in an SGLang replica."""

import asyncio
import multiprocessing
import os
import resource
import secrets
import socket
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megarl.config import RolloutConfig
from megarl.distributed import Mesh, node_address
from megarl.engines.protocol import Completion, Memory, Request
from megarl.engines.sglang.launch import MemoryBudget, Site, find_python, server_arguments, server_environment
from megarl.engines.sglang.server import Server, clear_leftovers
from megarl.engines.sglang.weights import WeightSender, flush_cache
from megarl.errors import RunError, UserError
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights

_TAGS = {Memory.WEIGHTS: ["weights"], Memory.CACHE: ["kv_cache", "cuda_graph"]}


class SGLangEngine:
    """`rollout.tp` consecutive ranks form a replica, and its first rank on each node starts a server."""

    lockstep = False

    def __init__(self, source: Pretrained, dtype: str, config: RolloutConfig, logs: Path, mesh: Mesh) -> None:
        self.leaders = range(0, mesh.size, config.tp)
        self._source, self._dtype, self._config, self._logs, self._mesh = source, dtype, config, logs, mesh
        self._replica = mesh.split(config.tp)
        self._process: Server | None = None  # the one that this rank started
        self.server: Server | None = None  # the one that it leads
        self.sender = WeightSender(source.architecture, None, self._replica, mesh)
        self._prefills: dict[bytes, asyncio.Task[Any]] = {}
        self._budget = MemoryBudget(config.memory_fraction)

    def start(self) -> None:
        mesh = self._mesh
        # The server fetches shared memory from every seat under multiprocessing's key, so all need the same.
        process = multiprocessing.current_process()
        process.authkey = mesh.broadcast(bytes(process.authkey))
        # Each request in flight has a socket, and 1,024 is a common soft limit.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        key = self._replica.broadcast(secrets.token_hex(16))
        site = self._site()
        if self._replica.broadcast(bool(self.lost or not self.server)):
            self.close()
            config = replace(self._config, memory_fraction=self._memory_fraction())
            if site:
                self._launch(config, site, key)
        self.sender.server = self.server

    @property
    def lost(self) -> str | None:
        return self.server.lost if self.server else None

    def close(self) -> None:
        if self._process:
            self._process.stop()

    def release(self, memory: Memory) -> None:
        if self.server:
            if memory is Memory.CACHE:
                flush_cache(self.server)
            self.server.attempt("/release_memory_occupation", tags=_TAGS[memory])
        if self._replica.broadcast(self.lost):
            self.close()  # a lost replica's other nodes would keep the memory that the trainer takes next

    def resume(self, memory: Memory) -> None:
        if self.server:
            self.server.attempt("/resume_memory_occupation", tags=_TAGS[memory])

    def prove_sync(self, initial: ShardedWeights) -> None:
        self.sender.prove(initial)

    def load(self, weights: ShardedWeights, version: int) -> None:
        self.sender.send(weights, version)
        due = self._config.verify_every and version % self._config.verify_every == 0
        if due and not any(self._mesh.gather(self.lost)):
            self.sender.verify(weights, version)

    def lane(self) -> AbstractContextManager[None]:
        return nullcontext()

    async def generate(self, request: Request) -> Completion:
        assert self.server, "only a replica's leader generates"
        prompt, sampling = request.prompt.tolist(), request.sampling
        if request.shared_prompt:
            await self._prefill(self.server, request.prompt.tobytes(), prompt)
        parameters = {
            "max_new_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop_token_ids": sorted(self._source.stop_ids),
        }
        # One seed makes the whole batch draw its noise in float64, and sort the vocabulary if it truncates.
        if self._config.seeded is not False:
            parameters["sampling_seed"] = request.seed
        body = {"input_ids": prompt, "sampling_params": parameters, "return_logprob": True}
        reply = await self.server.generate(body, self._config.stall_timeout)
        ending = reply["meta_info"]["finish_reason"]
        if ending["type"] not in ("stop", "length"):
            raise RunError(f"SGLang gave up on a request: {ending}")
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        return Completion(
            reply["output_ids"], logprobs, not self._source.stop_ids.isdisjoint(reply["output_ids"][-1:])
        )

    async def _prefill(self, server: Server, key: bytes, prompt: list[int]) -> None:
        """Caches a prompt once. Requests that arrived together would each compute it."""
        if key not in self._prefills:
            body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
            self._prefills[key] = asyncio.create_task(server.generate(body, self._config.stall_timeout))
            self._prefills[key].add_done_callback(lambda _: self._prefills.pop(key))
        await self._prefills[key]

    def _launch(self, config: RolloutConfig, site: Site, key: str) -> None:
        python = find_python(config)
        clear_leftovers()
        self._process = Server(site.port, key, self._logs / f"sglang-{self._mesh.rank}.log", config.timeout)
        arguments = server_arguments(self._source.folder, self._dtype, config, site, key)
        self._process.start(python, arguments, server_environment(os.environ, python, config.tp, site))
        if site.node == 0:
            self.server = self._process
            self.server.wait_until_healthy()

    def _memory_fraction(self) -> float:
        """The replica's ranks call this together. SGLang, too, goes by the fullest of their GPUs."""
        if self._mesh.device.type != "cuda":
            return self._config.memory_fraction
        self._replica.barrier()  # until the old server has left every GPU
        free, _ = torch.cuda.mem_get_info(self._mesh.device)
        return self._budget.fraction_of(min(self._replica.gather(free)))

    def _site(self) -> Site | None:
        """Where this rank starts a server, if it does."""
        mesh, replica = self._mesh, self._replica
        nodes = list(mesh.nodes[mesh.rank - replica.rank :][: replica.size])
        seats = Counter(nodes)
        if len(set(seats.values())) > 1:
            raise UserError(
                f"rollout.tp={replica.size} spreads a replica unevenly over nodes; "
                "make it a divisor or a multiple of the processes on a node"
            )
        address = node_address() if len(seats) > 1 else "127.0.0.1"
        with ExitStack() as held:  # until all ranks have chosen, so that no two get the same port
            port, rendezvous_port = (held.enter_context(_bound_socket()).getsockname()[1] for _ in range(2))
            mesh.barrier()
        leader_address, rendezvous_port = replica.broadcast((address, rendezvous_port))
        if nodes.index(nodes[replica.rank]) != replica.rank:
            return None
        node = list(seats).index(nodes[replica.rank])
        return Site(mesh.device, port, rendezvous_port, address, leader_address, len(seats), node)


def _bound_socket() -> socket.socket:
    """Below the ports that the kernel hands out, since the server binds this one only much later."""
    bound = socket.socket()
    for port in secrets.SystemRandom().sample(range(10_000, 20_000), 100):
        with suppress(OSError):
            bound.bind(("127.0.0.1", port))
            return bound
    bound.close()
    raise RunError("found no free port for SGLang between 10000 and 20000")
