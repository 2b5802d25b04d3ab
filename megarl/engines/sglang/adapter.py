"""Has SGLang serve an adapter unmerged, for the layers where it can."""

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
    """Every rank of a replica gets the factors whole, and SGLang slices them."""

    def __init__(self, adapter: Adapter, layout: EngineLayout, replicas: Replicas) -> None:
        self._adapter, self._replicas, self._entries = adapter, replicas, served_entries(adapter, layout)
        self._modules = served_modules(adapter, layout)
        self._placement = adapter.whole(replicas.ranks, self._entries)
        self._holder: Server | None = None  # that has one loaded

    def send(self, weights: ShardedWeights, server: Server | None) -> int:
        """Returns the bytes handed over. SGLang keeps them on a CPU, so each version has its own memory."""
        adapter, replica = self._adapter, self._replicas.own
        factors = weights.copy_to_host(self._placement)
        if replica.broadcast(server.lost if server else None):
            return 0
        tensors = self._as_peft_names_them(factors, weights.dtype)
        handles = replica.gather(base64.b64encode(ForkingPickler.dumps(tensors)).decode())
        if server:
            if self._holder is server:
                server.attempt("/unload_lora_adapter", lora_name=NAME)
            options = {
                "r": adapter.rank,
                "lora_alpha": adapter.alpha,
                "target_modules": self._modules,
            }
            server.attempt(
                "/load_lora_adapter_from_tensors",
                lora_name=NAME,
                config_dict={"peft_type": "LORA", **options},
                serialized_named_tensors=handles,
                expected_checksums={name: sha256(tensor) for name, tensor in tensors.items()},
            )
            flush_cache(server)
            self._holder = server
        replica.barrier()
        return sum(tensor.nbytes for tensor in tensors.values())

    def _as_peft_names_them(self, factors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """In one block of shared memory. SGLang needs all of a fused layer's factors, so others are zero."""
        rank, named = self._adapter.rank, {}
        for tensor, entry in self._entries.items():
            rows, columns = entry.tensors[tensor]
            for side, factor, shape in (("A", A, (rank, columns)), ("B", B, (rows, rank))):
                found = (
                    factors[tensor + factor]
                    if tensor in self._adapter.targets
                    else torch.zeros(shape, dtype=dtype)
                )
                named[f"{PEFT_PREFIX}{tensor.removesuffix('weight')}lora_{side}.weight"] = found
        block = torch.cat([each.flatten() for each in named.values()]).share_memory_()
        parts = block.split([each.numel() for each in named.values()])
        return {name: part.view(each.shape) for (name, each), part in zip(named.items(), parts, strict=True)}
