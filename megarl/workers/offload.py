"""Offloads tensors from the device and restores them, keeping every view of them valid.

Megatron's parameters, gradients and optimizer shards are views of a few flat buffers, so offloading resizes
the storages to 0 and restoring refills them. The same code runs on CPU, where it saves no memory.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from megarl.distributed.exclusive import DEVICE_LOCK


class Offloadable:
    """Tensors that are offloaded together. Without `keep`, their contents are undefined after `restore`."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], keep: bool = True) -> None:
        self._tensors, self._keep = tensors, keep
        self._offloaded: list[tuple[torch.UntypedStorage, int, list[Tensor] | None]] = []
        self._host: dict[torch.UntypedStorage, list[Tensor]] = {}  # reused, as pinning memory is slow

    @property
    def resident_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages())

    def offload(self) -> None:
        if self._offloaded:
            return
        with DEVICE_LOCK:
            storages = self._storages()
            for storage in storages:
                saved = self._save(storage) if self._keep else None
                self._offloaded.append((storage, storage.nbytes(), saved))
                storage.resize_(0)
            self._host = {storage: saved for storage, _, saved in self._offloaded if saved is not None}
            if any(storage.device.type == "cuda" for storage in storages):
                torch.cuda.synchronize()  # the copies to the host are asynchronous

    def restore(self) -> None:
        with DEVICE_LOCK:
            for storage, size, saved in self._offloaded:
                storage.resize_(size)
                if saved is not None:
                    for piece, host in zip(_pieces(storage), saved, strict=True):
                        piece.copy_(host, non_blocking=True)
            if any(storage.device.type == "cuda" for storage, _, _ in self._offloaded):
                torch.cuda.current_stream().synchronize()  # a checkpoint's thread reads on another stream
            self._offloaded = []

    def host_copy(self, storage: torch.UntypedStorage) -> list[Tensor] | None:
        """The host's copy of `storage` in pieces, or None unless this object has offloaded it."""
        return self._host.get(storage) if self._offloaded else None

    def _storages(self) -> list[torch.UntypedStorage]:
        return list(dict.fromkeys(tensor.untyped_storage() for tensor in self._tensors()))

    def _save(self, storage: torch.UntypedStorage) -> list[Tensor]:
        pieces = _pieces(storage)
        hosts = self._host.get(storage) or [
            torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda) for piece in pieces
        ]
        return [host.copy_(piece, non_blocking=True) for host, piece in zip(hosts, pieces, strict=True)]


def copy_to_host(memories: Sequence[Offloadable], view: Tensor) -> Tensor:
    """A contiguous, unpinned host copy of `view`, whether it is on the device or offloaded."""
    with DEVICE_LOCK:
        for memory in memories:
            if pieces := memory.host_copy(view.untyped_storage()):
                view = _read_view(pieces, view)
                break
        return view.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _read_view(pieces: Sequence[Tensor], view: Tensor) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    start, size, parts = int(view.storage_offset()) * view.itemsize, span * view.itemsize, []
    for piece in pieces:
        parts.append(piece[max(start, 0) : max(start + size, 0)])
        start -= len(piece)
    return torch.cat(parts).view(view.dtype).as_strided(view.shape, view.stride())


def _pieces(storage: torch.UntypedStorage) -> Sequence[Tensor]:
    """Splits a storage's bytes into powers of two, since torch rounds pinned allocations up to those."""
    size = storage.nbytes()
    sizes = [1 << bit for bit in reversed(range(16, size.bit_length())) if size >> bit & 1]
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.split([*sizes, size - sum(sizes)])
