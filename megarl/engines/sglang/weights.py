"""Hands weights to an SGLang replica by reference: CUDA IPC on GPUs, shared memory on CPU."""

import base64
import hashlib
import logging
import shutil
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing  # teaches ForkingPickler to pass tensors by handle
from torch import Tensor

from megarl.distributed.ranks import Replicas
from megarl.engines.sglang.model import starts_blank
from megarl.engines.sglang.server import Server
from megarl.errors import RunError, UserError
from megarl.models.lora.adapter import Adapter
from megarl.models.placement import Placement, Shard, checkpoint_placement, sglang_placement
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights, Tensors, carve

logger = logging.getLogger(__name__)

Checksums = dict[str, str]


class WeightSender:
    """Each rank fills a buffer for its own shard of the replica, and the leader passes on the handles.

    The direct route sends SGLang's fused shards. The other sends whole tensors under their
    Hugging Face names, for SGLang to slice.
    """

    def __init__(self, source: Pretrained, server: Server | None, replicas: Replicas) -> None:
        self._source, self.server, self._replicas, self._replica = source, server, replicas, replicas.own
        self._buffer: Tensor | None = None
        self._placement: Placement
        self._merged: Placement | None = None  # the shards that an adapter changes
        self._choose_route(direct=not source.architecture.sglang.by_name)

    def prove(self, initial: ShardedWeights) -> None:
        """SGLang's layout varies with its back end, and it accepts names that it does not know.

        So our shards are first compared with what its own loader made, because a wrong shape would
        kill it. Then its weights are scrambled, and sending ours must restore them.
        """
        if starts_blank(self._source):
            self._choose_route(direct=False)
            self.send(initial, 0)
        loaded = self.checksums()
        if not self._source.architecture.sglang.by_name:
            self._choose_route(direct=True)
            mismatch = self._first_mismatch(self._hash(initial), loaded) or self._restore(initial, 0, loaded)
            if mismatch is None:
                return
            logger.warning(
                f"SGLang lays out {mismatch} differently than expected, so weights are sent whole under "
                "their Hugging Face names, which moves more bytes."
            )
            self._choose_route(direct=False)
        if mismatch := self._restore(initial, 0, loaded):
            raise RunError(f"weight sync does not work with this SGLang: {mismatch} differs after an update")

    def verify(self, weights: ShardedWeights, version: int) -> None:
        """Checks the `send` just made. In bf16, stale weights can hide below the logprob gap's noise."""
        if self.direct:
            mismatch = self._first_mismatch(self._hash(weights), self.checksums())
        else:
            mismatch = self._restore(weights, version, self.checksums())
        if mismatch:
            raise RunError(
                f"after being sent version {version}, SGLang's {mismatch} differs from the trainer's"
            )

    def merge(self, adapter: Adapter, unmerged: Collection[str]) -> None:
        """From now on, the adapter's other tensors are sent with their updates."""
        self._merged = adapter.merging(self._placement, unmerged, only=True)
        self._placement, self._buffer = adapter.merging(self._placement, unmerged), None

    def send(self, weights: ShardedWeights, version: int, only_merged: bool = False) -> None:
        placement = self._merged if only_merged else self._placement
        if not (placement and placement.holdings[0].shards):
            return
        server = self.server
        if server:
            server.attempt("/begin_weight_update")
        # torch never frees CUDA memory whose handle is not opened, so a lost server is given none.
        lost = self._replica.broadcast(server.lost if server else None)
        for tensors in chain(self._buckets(weights, placement), self._fixed()):
            if lost:
                continue  # other replicas still need this rank's part of each bucket
            handles = self._replica.gather(self._handle(tensors))
            if server:
                server.attempt(
                    "/update_weights_from_tensor",
                    serialized_named_tensors=handles,
                    load_format="direct" if self.direct else None,
                    weight_version=str(version),
                    flush_cache=False,
                )
            # This also waits: the buffers are in use until the leader has its reply.
            lost = self._replica.broadcast(server.lost if server else None)
        if server:
            server.attempt("/end_weight_update")
            flush_cache(server)
            info = server.attempt("/model_info", "GET")
            if info and info["weight_version"] != str(version):
                raise RunError(
                    f"SGLang serves weight version {info['weight_version']} after being sent {version}"
                )

    def checksums(self) -> Checksums:
        """The SHA-256 of each parameter of this rank's shard, as the server has it."""
        ranks = self.server.call("/weights_checker", action="raw_checksum")["ranks"] if self.server else []
        return dict(self._replica.broadcast(ranks)[self._replica.rank]["checksums"])

    def _choose_route(self, direct: bool) -> None:
        model, ranks = self._source.architecture, self._replicas.ranks
        self.direct, self._buffer = direct, None
        if direct:
            self._placement = sglang_placement(model, self._replica.size, ranks)
        else:
            self._placement = checkpoint_placement(model, ranks)

    def _fixed(self) -> Iterator[Tensors]:
        """The routers' biases never change, but SGLang drops them when it releases its weights."""
        if fixed := self._source.fixed_tensors:
            yield {name: tensor.to(self._replicas.device, copy=True) for name, tensor in fixed.items()}

    def _restore(self, weights: ShardedWeights, version: int, expected: Checksums) -> str | None:
        if self.server:
            self.server.call("/weights_checker", action="reset_tensors")
        self.send(weights, version)
        return self._first_mismatch(self.checksums(), expected)

    def _hash(self, weights: ShardedWeights) -> Checksums:
        buckets = self._buckets(weights, self._placement)
        return {name: sha256(tensor) for tensors in buckets for name, tensor in tensors.items()}

    def _first_mismatch(self, found: Checksums, expected: Checksums) -> str | None:
        """The same answer on every rank, so that all take the same route."""
        differing = next((name for name in found if found[name] != expected.get(name)), None)
        return self._replicas.first(differing)

    def _buckets(self, weights: ShardedWeights, placement: Placement) -> Iterator[Tensors]:
        if self._replicas.device.type == "cuda":
            return separate_buckets(weights, placement, self._replicas.device)
        return weights.stream(placement, partial(carve, self._shared_buffer(weights)))

    def _shared_buffer(self, weights: ShardedWeights) -> Tensor:
        if self._buffer is None:
            buffer = max(map(weights.allocate, filter(None, [self._placement, self._merged])), key=len)
            if shutil.disk_usage("/dev/shm").free < buffer.nbytes:
                raise UserError(
                    f"/dev/shm has no room for {buffer.nbytes >> 20} MiB of weights; enlarge it "
                    "(in Docker, --shm-size or --ipc=host) or lower rollout.bucket_mb"
                )
            self._buffer = buffer.share_memory_()
        return self._buffer

    def _handle(self, tensors: Tensors) -> str:
        if self._replicas.device.type == "cuda":
            torch.cuda.synchronize()  # the server's process reads on another stream
        return base64.b64encode(ForkingPickler.dumps(list(tensors.items()))).decode()


def separate_buckets(
    weights: ShardedWeights, placement: Placement, device: torch.device
) -> Iterator[Tensors]:
    """Streams each bucket into an allocation of its own, having dropped the one before.

    SGLang waits for its copies only as a side effect of dropping the last reference to our tensors, so its
    reply alone does not make a buffer safe to overwrite. torch's allocator does wait for that drop.
    """
    pattern = weights.allocate(placement).to("meta")  # one size for all, so that one block serves
    bucket: dict[str, Tensor] = {}

    def renew(shards: Sequence[Shard]) -> Tensors:
        bucket.clear()
        bucket.update(carve(torch.empty_like(pattern, device=device), shards))
        return bucket

    return weights.stream(placement, renew)


def flush_cache(server: Server) -> None:
    """The timeout lets the scheduler wind up its last request, during which it would refuse."""
    server.attempt("/flush_cache?timeout=30")


def sha256(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().flatten().view(torch.uint8).numpy().data).hexdigest()
