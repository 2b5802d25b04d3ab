"""The SGLang engine, as one rank of a replica sees it."""

import asyncio
import logging
import multiprocessing
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import torch

from megarl.compat.sglang_grammars import TOKENS_BEFORE
from megarl.config.engine import EngineConfig
from megarl.distributed.ranks import Replicas
from megarl.distributed.startup import node_address
from megarl.engines.protocol import Completion, Memory, Request
from megarl.engines.sglang.adapter import NAME, AdapterSender
from megarl.engines.sglang.attention_ranks import AttentionRanks
from megarl.engines.sglang.capacity import MemoryBudget, Workload, replica_capacity
from megarl.engines.sglang.images import expansion_problem, prompt_fields, served_placeholder
from megarl.engines.sglang.launch import GpuShare, Site, find_python, server_arguments, server_environment
from megarl.engines.sglang.model import ServedModel, served_entries, write_vocabulary
from megarl.engines.sglang.pieces import generate_in_pieces
from megarl.engines.sglang.ports import ATTENTION_DP_PORTS, reserve_port, reserve_ports
from megarl.engines.sglang.proof import prove_sync, verify_sync
from megarl.engines.sglang.replies import ask_for_scores, read_routes, read_scores
from megarl.engines.sglang.server import Server
from megarl.engines.sglang.weights import WeightSender, flush_cache
from megarl.errors import RunError, UserError
from megarl.images import PromptImages
from megarl.models.pretrained import Pretrained
from megarl.models.serving import weight_bytes
from megarl.models.vision import Vision
from megarl.processes.claimed_folder import claimed_folder
from megarl.resharding.transfer import ShardedWeights
from megarl.samples import Integers

logger = logging.getLogger(__name__)

_TAGS = {Memory.WEIGHTS: ["weights"], Memory.CACHE: ["kv_cache", "cuda_graph"]}


@dataclass
class _InFlight:
    routing: dict[str, Any]  # the same for all pieces of the request
    id: str | None = None  # set when sent; all ids have one length, because SGLang aborts by prefix
    interrupted: bool = False


class SGLangEngine:
    """An SGLang replica on `rollout.tp` consecutive ranks. Its first rank on each node starts a server."""

    lockstep = False

    def __init__(
        self,
        source: Pretrained,
        dtype: str,
        config: EngineConfig,
        logs: Path,
        replicas: Replicas,
        returns_routes: bool = False,
        workload: Workload | None = None,
        vision: Vision | None = None,
        takes_grammars: bool = False,
    ) -> None:
        """On GPUs, the servers are sized for the `workload`. Only with `vision` do they take images."""
        self._vision, self._takes_grammars = vision, takes_grammars
        frozen_tower = None if source.architecture.tower else vision
        self._tower_bytes = frozen_tower.size * getattr(torch, dtype).itemsize if frozen_tower else 0
        self._lacks_tower = False  # whether the server needs the frozen tower with the next weights
        self.leaders = replicas.leaders
        self._returns_routes, self._workload = returns_routes, workload
        self._source, self._dtype, self._config, self._logs = source, dtype, config, logs
        self._replicas, self._replica = replicas, replicas.own
        self.server: Server | None = None  # only on the replica's leader
        self.cache_tokens: int | None = None  # the KV cache's size, known only to the leader
        self._resources = ExitStack()  # the server that this rank started, and its ports
        self.sender = WeightSender(source, config.layout, None, replicas, frozen_tower)
        self._prefills: dict[tuple[int, bytes], asyncio.Task[Any]] = {}
        self._in_flight: dict[tuple[int, ...], _InFlight] = {}  # by the request's `order`
        self._budget = MemoryBudget(config.given_memory_fraction, workload.reserved if workload else 0)
        self._attention_ranks = AttentionRanks(config.attention_dp)
        self.received_share = 0.0
        self._syncs, self._has_base = 0, False
        self._adapter: AdapterSender | None = None
        if source.adapter and served_entries(source.adapter, config.layout):
            self._adapter = AdapterSender(source.adapter, config.layout, replicas)

    def start(self) -> None:
        # The server fetches shared memory from every rank with one multiprocessing authkey, so all share it.
        process = multiprocessing.current_process()
        process.authkey = self._replicas.broadcast(bytes(process.authkey))
        key = self._replica.broadcast(secrets.token_hex(16))
        if self._replica.broadcast(bool(self.lost or not self.server)):
            self.close()
            share = self._gpu_share()
            if site := self._site():
                self._launch(site, key, share)
        self.sender.server, self._has_base = self.server, False
        self._lacks_tower = bool(self._tower_bytes)

    @property
    def lost(self) -> str | None:
        return self.server.lost if self.server else None

    def close(self) -> None:
        self._resources.close()

    def release(self, memory: Memory) -> None:
        if memory is Memory.WEIGHTS and not self._has_base:
            self._lacks_tower = bool(self._tower_bytes)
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
        prove_sync(self.sender, initial)
        self._has_base, self._lacks_tower = bool(self._source.adapter), False

    def load(self, weights: ShardedWeights, version: int) -> None:
        targets = self.sender.targets.of_sync(only_merged=self._has_base)
        received = self.sender.send(weights, version, targets, self._lacks_tower) if targets else 0
        self._lacks_tower = False
        self._has_base = bool(self._source.adapter)  # LoRA's base survives a release, in host memory
        if self._adapter:
            received += self._adapter.send(weights, self.server)
        model_bytes = weight_bytes(self._source.architecture, self._config.layout, weights.dtype.itemsize)
        model_bytes += self._tower_bytes + sum(tensor.nbytes for tensor in self._source.constants.values())
        self.received_share = received / model_bytes
        self._syncs += 1
        due = self._config.verify_every and self._syncs % self._config.verify_every == 0
        if due and not self._replicas.first(self.lost):
            verify_sync(self.sender, weights, version)

    @contextmanager
    def episode(self, episode_id: int) -> Iterator[None]:
        try:
            yield
        finally:
            self._attention_ranks.close(episode_id)

    def rest(self) -> None:
        """Does nothing, as SGLang's cache has a fixed size."""

    async def generate(self, request: Request) -> Completion:
        assert self.server, "only a replica's leader generates"
        flight = self._in_flight[request.order] = _InFlight(self._routing_options(request))
        send = partial(self._send, self.server, flight)
        try:
            # Leave out the last token: each request recomputes it, and a delta net's state cannot rewind.
            if request.shared_prompt and len(request.prompt) > 1 and request.prompt[-1] >= 0:
                await self._prefill(self.server, flight.routing, request.prompt[:-1], request.images)
            return await (generate_in_pieces(send, request) if request.stop else send(request))
        finally:
            del self._in_flight[request.order]

    async def _send(self, server: Server, flight: _InFlight, request: Request) -> Completion:
        prompt = await self._prompt_fields(request.prompt, request.images)
        if flight.interrupted:
            return Completion([], [], finished=False, interrupted=True)
        flight.id = secrets.token_hex(16)
        body = {
            "rid": flight.id,
            **flight.routing,
            **prompt,
            "sampling_params": self._sampling_parameters(request),
            **ask_for_scores(request.sampling),
        }
        # The turn's earlier requests have returned the routes before this position.
        routes_start = len(request.prompt) - 1 if request.continued else 0
        if request.sampling.returns_routes:
            body |= {"return_routed_experts": True, "routed_experts_start_len": routes_start}
        reply = await server.generate(body, self._config.stall_timeout)
        finish_reason, token_ids = reply["meta_info"]["finish_reason"], reply["output_ids"]
        aborted = finish_reason["type"] == "abort" and flight.interrupted
        if not aborted and finish_reason["type"] not in ("stop", "length"):
            raise RunError(f"SGLang gave up on a request: {finish_reason}")
        if token_ids and (problem := expansion_problem(reply["meta_info"], request.prompt)):
            raise RunError(problem)
        logprobs, columns = read_scores(reply["meta_info"], request.sampling, token_ids)
        if request.sampling.returns_routes and token_ids:
            computed = len(request.prompt) + len(token_ids) - 1
            model = self._source.architecture
            routes = await asyncio.to_thread(read_routes, reply["meta_info"], model, routes_start, computed)
            columns = {**columns, **routes}
        finished = not self._source.stop_ids.isdisjoint(token_ids[-1:])
        is_whole = finished or len(token_ids) == request.max_new_tokens
        interrupted = aborted and not is_whole
        return Completion(token_ids, logprobs, finished, interrupted, columns)

    async def interrupt(self, request: Request) -> None:
        if self.server and (flight := self._in_flight.get(request.order)):
            flight.interrupted = True
            if flight.id:
                await self.server.request("/abort_request", {"rid": flight.id})

    def _routing_options(self, request: Request) -> dict[str, Any]:
        """The fields that choose the adapter and the attention DP rank."""
        options: dict[str, Any] = {"lora_path": NAME} if self._adapter else {}
        if self._config.attention_dp > 1:
            rank = self._attention_ranks.rank_of(request.episode, request.prompt.tobytes())
            options["routed_dp_rank"] = rank
        return options

    def _sampling_parameters(self, request: Request) -> dict[str, Any]:
        parameters: dict[str, Any] = {
            "max_new_tokens": request.max_new_tokens,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "top_k": request.sampling.top_k or -1,
            "stop_token_ids": sorted(self._source.stop_ids),
        }
        # A single seed makes the whole batch draw its noise in float64, and sort the vocabulary to truncate.
        if self._config.seeded is not False:
            parameters["sampling_seed"] = request.seed
        if grammar := request.grammar:
            before = [*grammar.opening, *request.sampled]
            parameters |= {"ebnf": grammar.lark, "custom_params": {TOKENS_BEFORE: before}}
        return parameters

    async def _prompt_fields(self, prompt: Integers, images: PromptImages | None) -> dict[str, Any]:
        return await prompt_fields(
            prompt, images, self._vision, served_placeholder(self._source.architecture)
        )

    async def _prefill(
        self, server: Server, options: dict[str, Any], prompt: Integers, images: PromptImages | None
    ) -> None:
        """Prefills a shared prompt once. Otherwise requests that arrive together would each compute it."""

        async def prefill() -> None:
            body = await self._prompt_fields(prompt, images) | options
            body["sampling_params"] = {"max_new_tokens": 1, "temperature": 0}
            await server.generate(body, self._config.stall_timeout)

        key = options.get("routed_dp_rank", 0), prompt.tobytes()
        if key not in self._prefills:
            task = asyncio.create_task(prefill())
            task.add_done_callback(lambda _: self._prefills.pop(key))
            self._prefills[key] = task
        await asyncio.shield(self._prefills[key])

    def _launch(self, site: Site, key: str, share: GpuShare | None) -> None:
        config, python = self._config, find_python(self._config)
        folder = self._logs / f"sglang-{self._replicas.job.rank}"
        server = Server(site.port, key, folder.with_suffix(".log"), config.timeout)
        if self._vision or self._takes_grammars:  # the tokenizer's files are large, and of no use in the logs
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder = self._resources.enter_context(claimed_folder(Path(gettempdir()), "megarl-served-"))
        model = ServedModel.write(
            self._source, self._dtype, config.layout, folder, self._returns_routes, self._vision
        )
        if self._takes_grammars:
            write_vocabulary(self._source, folder)
        self._resources.callback(server.stop)
        environment = server_environment(os.environ, python, self._dtype, config.tp, site)
        arguments = server_arguments(model, config, site, key, share)
        server.start(python, arguments, environment, is_one_node=site.nodes == 1)
        if site.node == 0:
            self.server = server
            self.server.wait_until_healthy()
            if info := self.server.attempt("/server_info", "GET"):
                self.cache_tokens = info["max_total_num_tokens"] * config.attention_dp

    def _gpu_share(self) -> GpuShare | None:
        """Sizes the server by its fullest GPU, as SGLang does. The replica's ranks call this together."""
        if self._replicas.device.type != "cuda":
            return None
        assert self._workload
        self._replica.barrier()  # until the old server has left every GPU
        free, total = min(self._replica.gather(torch.cuda.mem_get_info(self._replicas.device)))
        fraction, width = self._budget.fraction_of(free, total), getattr(torch, self._dtype).itemsize
        model, layout = self._source.architecture, self._config.layout
        capacity = replica_capacity(model, layout, width, fraction * free - self._tower_bytes, self._workload)
        if not capacity.cache_tokens:
            raise UserError(
                f"SGLang's {max(0, fraction * free) / 2**30:.1f} GiB of each GPU leave no room beside its "
                "weights; raise rollout.tp or rollout.memory_fraction. `megarl check` suggests settings"
            )
        if capacity.state_slots and self._replicas.rank == 0:
            logger.info(
                f"A replica has the delta nets' state slots for {capacity.requests:,} requests at once."
            )
        return GpuShare(fraction, capacity, torch.cuda.get_device_capability(self._replicas.device))

    def _site(self) -> Site | None:
        """Where this rank starts a server, if it does. The replica's ranks call this together."""
        job, replica = self._replicas.job, self._replica
        leader = job.rank - replica.rank
        nodes = list(job.nodes[leader : leader + replica.size])
        ranks_by_node = Counter(nodes)
        if len(set(ranks_by_node.values())) > 1:
            raise UserError(
                f"rollout.tp={replica.size} spreads a replica unevenly over nodes; "
                "make it a divisor or a multiple of the processes on a node"
            )
        address = node_address() if len(ranks_by_node) > 1 else "127.0.0.1"
        leader_address = replica.broadcast(address)
        is_first_on_node = nodes.index(nodes[replica.rank]) == replica.rank
        # With attention DP, SGLang requires the leader's ports to be free on the other nodes too.
        count = ATTENTION_DP_PORTS if self._config.attention_dp > 1 else 1
        reserves = replica.rank == 0 or (count > 1 and is_first_on_node and address != leader_address)
        rendezvous_port = reserve_ports(count, replica, reserves, self._resources)
        if not is_first_on_node:
            return None
        port = self._resources.enter_context(reserve_port())
        node = list(ranks_by_node).index(nodes[replica.rank])
        return Site(job.device, port, rendezvous_port, address, leader_address, len(ranks_by_node), node)
