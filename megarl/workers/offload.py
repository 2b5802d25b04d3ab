"""Takes tensors off the device and puts them back, without breaking any view of them.

Megatron's parameters, gradients and optimizer shards are views of a few flat buffers, so it is the
storages that are emptied and refilled. The same code runs on CPU, where it gains nothing.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from megarl.distributed.exclusive import DEVICE_LOCK


class Offloadable:
    def __init__(self, tensors: Callable[[], Iterable[Tensor]], keep: bool = True) -> None:
        """With `keep` off the contents are dropped, and undefined after `restore`."""
        self._tensors, self._keep = tensors, keep
        self._away: list[tuple[torch.UntypedStorage, int, list[Tensor] | None]] = []
        self._host: dict[torch.UntypedStorage, list[Tensor]] = {}  # reused, as pinning memory is slow

    @property
    def resident_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages())

    def offload(self) -> None:
        if self._away:
            return
        with DEVICE_LOCK:
            storages = self._storages()
            for storage in storages:
                self._away.append((storage, storage.nbytes(), self._save(storage) if self._keep else None))
                storage.resize_(0)
            self._host = {storage: saved for storage, _, saved in self._away if saved is not None}
            if any(storage.device.type == "cuda" for storage in storages):
                torch.cuda.synchronize()  # only then do the host's copies hold the contents

    def restore(self) -> None:
        with DEVICE_LOCK:
            for storage, size, saved in self._away:
                storage.resize_(size)
                if saved is not None:
                    for piece, host in zip(_pieces(storage), saved, strict=True):
                        piece.copy_(host, non_blocking=True)
            if any(storage.device.type == "cuda" for storage, _, _ in self._away):
                torch.cuda.current_stream().synchronize()  # a checkpoint's thread reads on another stream
            self._away = []

    def host_copy(self, storage: torch.UntypedStorage) -> list[Tensor] | None:
        """The storage's contents in pieces, if it is one of these and is away."""
        return self._host.get(storage) if self._away else None

    def _storages(self) -> list[torch.UntypedStorage]:
        return list(dict.fromkeys(tensor.untyped_storage() for tensor in self._tensors()))

    def _save(self, storage: torch.UntypedStorage) -> list[Tensor]:
        pieces = _pieces(storage)
        hosts = self._host.get(storage) or [
            torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda) for piece in pieces
        ]
        return [host.copy_(piece, non_blocking=True) for host, piece in zip(hosts, pieces, strict=True)]


def copy_to_host(memories: Sequence[Offloadable], view: Tensor) -> Tensor:
    """A compact copy in memory that is not pinned, whether `view` is on the device now or offloaded."""
    with DEVICE_LOCK:
        for memory in memories:
            if pieces := memory.host_copy(view.untyped_storage()):
                view = _read(pieces, view)
                break
        return view.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _read(pieces: Sequence[Tensor], view: Tensor) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    start, size, parts = int(view.storage_offset()) * view.itemsize, span * view.itemsize, []
    for piece in pieces:
        parts.append(piece[max(start, 0) : max(start + size, 0)])
        start -= len(piece)
    return torch.cat(parts).view(view.dtype).as_strided(view.shape, view.stride())


def _pieces(storage: torch.UntypedStorage) -> Sequence[Tensor]:
    """Its bytes in runs that are powers of two, since torch rounds pinned memory up to those."""
    size = storage.nbytes()
    sizes = [1 << bit for bit in reversed(range(16, size.bit_length())) if size >> bit & 1]
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.split([*sizes, size - sum(sizes)])
