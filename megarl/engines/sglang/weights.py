"""Hands weights to an SGLang replica by reference: CUDA IPC on GPUs, shared memory on CPU."""

import base64
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing  # teaches ForkingPickler to pass tensors by handle
from torch import Tensor

from megarl.config.engine import EngineLayout
from megarl.distributed.ranks import Replicas
from megarl.engines.sglang.server import Server
from megarl.engines.sglang.targets import Target, Targets
from megarl.errors import RunError, UserError
from megarl.models.placement import Placement, Shard
from megarl.models.pretrained import Pretrained
from megarl.models.vision import Vision
from megarl.resharding.transfer import ShardedWeights, Tensors, carve


class WeightSender:
    """Syncs weights to SGLang. Each rank fills a buffer with its shards, and the leader sends handles."""

    def __init__(
        self,
        source: Pretrained,
        layout: EngineLayout,
        server: Server | None,
        replicas: Replicas,
        frozen_tower: Vision | None = None,
    ) -> None:
        """The trainer's shards do not hold a `frozen_tower`, so each rank reads it from the checkpoint."""
        self._frozen_tower = frozen_tower
        self._source, self.server, self.replicas, self._replica = source, server, replicas, replicas.own
        self.targets = Targets(source.architecture, layout, replicas.ranks, source.adapter)
        self.tensor_names: Sequence[str] = ()  # all of the server's tensors, set by `prove_sync`
        self._buffer = torch.empty(0)

    def send(
        self, weights: ShardedWeights, version: int, targets: Sequence[Target], with_tower: bool = True
    ) -> int:
        """Sends `targets`, and returns the bytes that this rank's part of the server received."""
        server, sent = self.server, 0
        tower = self._tower_updates(weights) if with_tower else ()
        if server:
            server.attempt("/begin_weight_update")
        # torch never frees CUDA memory whose handle is not opened, so a lost server is given none.
        lost = self._replica.broadcast(server.lost if server else None)
        for tensors, is_direct in chain(self._updates(weights, targets), tower):
            if lost:
                continue  # other replicas still need this rank's part of each bucket
            sent += sum(tensor.nbytes for tensor in tensors.values())
            handles = self._replica.gather_on_first(self._handle(tensors))
            if server:
                server.attempt(
                    "/update_weights_from_tensor",
                    serialized_named_tensors=handles,
                    load_format="direct" if is_direct else None,
                    weight_version=str(version),
                    flush_cache=False,
                )
            # This also waits: the buffers are in use until the leader has its reply.
            lost = self._replica.broadcast(server.lost if server else None)
        if server:
            self._finish(server, version)
        return sent

    def buckets(self, weights: ShardedWeights, target: Target) -> Iterator[Tensors]:
        if self.replicas.device.type == "cuda":
            return separate_buckets(weights, target.placement, self.replicas.device)
        return weights.stream(target.placement, partial(carve, self._shared_buffer(weights, target)))

    def _updates(self, weights: ShardedWeights, targets: Sequence[Target]) -> Iterator[tuple[Tensors, bool]]:
        """Yields the tensors of each update call, and whether they are direct.

        The last calls carry constants, which a server starts without and drops when it releases its weights:
        the model's own, zeros for unread tensors, and in FP8 the scales of the unquantised KV cache.
        """
        for target in targets:
            for tensors in self.buckets(weights, target):
                turned = {name: tensors[name].mT for name in target.transposed.intersection(tensors)}
                yield {**tensors, **turned} if turned else tensors, target.is_direct
        device = self.replicas.device
        if constants := self._source.constants:
            yield {name: values.to(device, copy=True) for name, values in constants.items()}, False
        if unread := self._source.architecture.sglang.unread:
            zero = torch.zeros(1, dtype=weights.dtype, device=device)
            yield {name: zero.expand(shape) for name, shape in unread}, False
        if scales := [name for name in self.tensor_names if name.endswith((".k_scale", ".v_scale"))]:
            yield dict(zip(scales, torch.ones(len(scales), device=device), strict=True)), True

    def _tower_updates(self, weights: ShardedWeights) -> Iterator[tuple[Tensors, bool]]:
        """Yields the frozen tower by name, in buckets that are each one allocation."""
        if not self._frozen_tower:
            return
        bucket: dict[str, Tensor] = {}
        for number, (name, tensor) in enumerate(self._frozen_tower.stored_weights(weights.dtype), 1):
            bucket[name] = tensor
            is_full = sum(each.nbytes for each in bucket.values()) >= weights.bucket_bytes
            if is_full or number == len(self._frozen_tower.shapes):
                block = torch.cat([each.flatten() for each in bucket.values()]).to(self.replicas.device)
                parts = zip(bucket.items(), block.split([t.numel() for t in bucket.values()]), strict=True)
                yield {name: part.view(each.shape) for (name, each), part in parts}, False
                bucket = {}

    def _finish(self, server: Server, version: int) -> None:
        server.attempt("/end_weight_update")
        if any(block.sglang_derives_weights for block in self._source.architecture.blocks):
            # After an update without tensors, SGLang derives its absorbed weights from `kv_b_proj` anew.
            server.attempt("/begin_weight_update")
            server.attempt("/end_weight_update")
        flush_cache(server)
        info = server.attempt("/model_info", "GET")
        if info and (served := info["weight_version"]) != str(version):
            raise RunError(f"SGLang serves weight version {served} after being sent {version}")

    def _shared_buffer(self, weights: ShardedWeights, target: Target) -> Tensor:
        if len(buffer := weights.allocate(target.placement)) > len(self._buffer):
            self._buffer = torch.empty(0)
            if shutil.disk_usage("/dev/shm").free < buffer.nbytes:
                raise UserError(
                    f"/dev/shm has no room for {buffer.nbytes >> 20} MiB of weights; enlarge it "
                    "(in Docker, --shm-size or --ipc=host) or lower rollout.bucket_mb"
                )
            self._buffer = buffer.share_memory_()
        return self._buffer

    def _handle(self, tensors: Tensors) -> str:
        if self.replicas.device.type == "cuda":
            torch.cuda.synchronize()  # the server's process reads on another stream
        return base64.b64encode(ForkingPickler.dumps(list(tensors.items()))).decode()


def separate_buckets(
    weights: ShardedWeights, placement: Placement, device: torch.device
) -> Iterator[Tensors]:
    """Streams each bucket into an allocation of its own, having dropped the one before.

    SGLang waits for its copies only as a side effect of dropping the last reference to our tensors, so its
    reply alone does not make a buffer safe to overwrite. torch's allocator does wait for that drop.
    """
    template = weights.allocate(placement).to("meta")  # one size for all, so that one block serves
    bucket: dict[str, Tensor] = {}

    def renew(shards: Sequence[Shard]) -> Tensors:
        bucket.clear()
        bucket.update(carve(torch.empty_like(template, device=device), shards))
        return bucket

    return weights.stream(placement, renew)


def flush_cache(server: Server) -> None:
    """Flushes the prefix cache. SGLang would refuse during its last request, hence the timeout."""
    server.attempt("/flush_cache?timeout=30")


def sha256(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().flatten().view(torch.uint8).numpy().data).hexdigest()
