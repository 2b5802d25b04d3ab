"""On several ranks: `scenarios`, with DeepEP's kernels simulated over gloo under Megatron's real dispatcher.

It shows that we drive Megatron's flex dispatcher rightly, and nothing about DeepEP on a GPU.
Arguments: the folder, and optionally a fault that rank 1 alone has.
"""

import importlib
import logging
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from megarl.distributed import deepep
from tests.support import scenarios

NO_BYTES = SimpleNamespace(get_nvl_buffer_size_hint=max, get_rdma_buffer_size_hint=max)


class Event:
    def __init__(self, handle=None):
        pass

    def current_stream_wait(self):
        pass


class Buffer:
    """The calls that Megatron makes. A token goes once to each rank that has one of its experts."""

    fault, dispatches = None, 0
    get_dispatch_config = get_combine_config = staticmethod(lambda ranks: NO_BYTES)
    set_num_sms = staticmethod(lambda count: None)

    def __init__(self, group, num_nvl_bytes, num_rdma_bytes):
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group, num_nvl_bytes, num_rdma_bytes

    def get_dispatch_layout(self, topk_idx, num_experts, **streams):
        ranks = self.group.size()
        in_rank = (topk_idx[:, :, None] // (num_experts // ranks) == torch.arange(ranks)).any(1)
        return in_rank.sum(0), None, topk_idx.flatten().bincount(minlength=num_experts), in_rank, Event()

    def dispatch(self, x, handle=None, topk_idx=None, topk_weights=None, **layout):
        Buffer.dispatches += 1
        if handle:
            return self._send(x, handle), None, None, None, None, Event()
        sent, ranks = layout["num_tokens_per_rank"], self.group.size()
        received = self._exchange(sent, [1] * ranks, [1] * ranks)
        handle = layout["is_token_in_rank"].T.nonzero()[:, 1], sent.tolist(), received.tolist(), len(x)
        count = len(layout["num_tokens_per_expert"]) // ranks
        own = self._send(topk_idx, handle) - count * self.group.rank()
        is_own = (own >= 0) & (own < count)
        weights = self._send(topk_weights, handle) * is_own
        counts = own[is_own].bincount(minlength=count).tolist()
        return self._send(x, handle), own.where(is_own, -1), weights, counts, handle, Event()

    def combine(self, x, handle, topk_weights=None, **streams):
        total = self._return(x, handle)
        weights = None if topk_weights is None else self._return(topk_weights, handle)
        if self.fault == "loses a token" and weights is None:
            total[0] = 0
        if self.fault == "raises" and weights is not None:
            raise RuntimeError("DeepEP error: CPU recv timeout")
        return total, weights, Event()

    def _send(self, values, handle):
        tokens, sent, received, _ = handle
        return self._exchange(values[tokens], sent, received)

    def _return(self, values, handle):
        tokens, sent, received, count = handle
        returned = self._exchange(values, received, sent).float()
        return returned.new_zeros(count, values.shape[1]).index_add_(0, tokens, returned).to(values.dtype)

    def _exchange(self, values, sent, received):
        result = values.new_empty(sum(received), *values.shape[1:])
        dist.all_to_all_single(result, values.contiguous(), received, sent, group=self.group)
        return result


def install():
    """Megatron has been imported already, and has found no DeepEP."""
    from megatron.core.transformer.moe import fused_a2a, token_dispatcher

    for name in ("deep_ep", "deep_ep.utils"):
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(Buffer=Buffer, EventHandle=Event, EventOverlap=Event)
    importlib.reload(fused_a2a)
    for name in ("fused_dispatch", "fused_combine", "set_deepep_num_sms"):
        setattr(token_dispatcher, name, getattr(fused_a2a, name))
    deepep.device_problem = lambda device_type, dtype: None


def main(folder, fault=None):
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    install()
    if os.environ["RANK"] == "1":
        Buffer.fault = fault
        if fault == "is missing":
            sys.modules["deep_ep"] = None
    scenarios.main(folder)
    (folder / f"dispatches-{os.environ['RANK']}").write_text(str(Buffer.dispatches))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
