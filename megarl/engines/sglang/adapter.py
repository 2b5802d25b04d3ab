"""Sends a LoRA adapter to SGLang, for the layers where SGLang can serve it unmerged."""

import base64
from multiprocessing.reduction import ForkingPickler

import torch
from torch import Tensor

from megarl.config.engine import EngineLayout
from megarl.distributed.ranks import Replicas
from megarl.engines.sglang.model import served_entries, served_modules
from megarl.engines.sglang.server import Server
from megarl.engines.sglang.weights import flush_cache, sha256
from megarl.models.adapter import PEFT_PREFIX, A, Adapter, B
from megarl.resharding.transfer import ShardedWeights

NAME = "policy"


class AdapterSender:
    """Syncs the adapter. Every rank of a replica receives the whole factors, and SGLang shards them."""

    def __init__(self, adapter: Adapter, layout: EngineLayout, replicas: Replicas) -> None:
        self._adapter, self._replicas, self._entries = adapter, replicas, served_entries(adapter, layout)
        self._modules = served_modules(adapter, layout)
        self._placement = adapter.whole(replicas.ranks, self._entries)
        self._loaded_on: Server | None = None  # the server that already has an adapter loaded

    def send(self, weights: ShardedWeights, server: Server | None) -> int:
        """Returns the bytes sent. SGLang keeps the tensors on the CPU, so each version gets new memory."""
        adapter, replica = self._adapter, self._replicas.own
        factors = weights.copy_to_host(self._placement)
        if replica.broadcast(server.lost if server else None):
            return 0
        tensors = self._in_peft_format(factors, weights.dtype)
        handles = replica.gather(base64.b64encode(ForkingPickler.dumps(tensors)).decode())
        if server:
            if self._loaded_on is server:
                server.attempt("/unload_lora_adapter", lora_name=NAME)
            options = {"r": adapter.rank, "lora_alpha": adapter.alpha, "target_modules": self._modules}
            server.attempt(
                "/load_lora_adapter_from_tensors",
                lora_name=NAME,
                config_dict={"peft_type": "LORA", **options},
                serialized_named_tensors=handles,
                expected_checksums={name: sha256(tensor) for name, tensor in tensors.items()},
            )
            flush_cache(server)
            self._loaded_on = server
        replica.barrier()
        return sum(tensor.nbytes for tensor in tensors.values())

    def _in_peft_format(self, factors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """The factors under PEFT's names, in one block of shared memory."""
        rank, named = self._adapter.rank, {}
        for tensor, entry in self._entries.items():
            rows, columns = entry.tensors[tensor]
            for side, factor, shape in (("A", A, (rank, columns)), ("B", B, (rows, rank))):
                name = f"{PEFT_PREFIX}{tensor.removesuffix('weight')}lora_{side}.weight"
                # SGLang needs every factor of a fused layer, so those without an adapter are zero.
                is_adapted = tensor in self._adapter.targets
                named[name] = factors[tensor + factor] if is_adapted else torch.zeros(shape, dtype=dtype)
        block = torch.cat([t.flatten() for t in named.values()]).share_memory_()
        parts = block.split([t.numel() for t in named.values()])
        return {name: part.view(t.shape) for (name, t), part in zip(named.items(), parts, strict=True)}
