"""Takes tensors off the device and puts them back, without breaking any view of them.

Megatron's parameters, gradients and optimizer shards are views of a few flat buffers, so it is the
storages that are emptied and refilled. The same code runs on CPU, where it gains nothing.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


class Offloadable:
    def __init__(self, tensors: Callable[[], Iterable[Tensor]], keep: bool = True) -> None:
        """With `keep` off the contents are dropped, and undefined after `restore`."""
        self._tensors, self._keep = tensors, keep
        self._away: list[tuple[torch.UntypedStorage, int, Tensor | None]] = []
        self._host: dict[torch.UntypedStorage, Tensor] = {}  # reused, as pinning memory is slow

    @property
    def resident_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages())

    def offload(self) -> None:
        if self._away:
            return
        for storage in self._storages():
            self._away.append((storage, storage.nbytes(), self._save(storage) if self._keep else None))
            storage.resize_(0)
        self._host = {storage: saved for storage, _, saved in self._away if saved is not None}

    def restore(self) -> None:
        for storage, size, saved in self._away:
            storage.resize_(size)
            if saved is not None:
                _bytes(storage).copy_(saved, non_blocking=True)
        self._away = []

    def _storages(self) -> list[torch.UntypedStorage]:
        return list(dict.fromkeys(tensor.untyped_storage() for tensor in self._tensors()))

    def _save(self, storage: torch.UntypedStorage) -> Tensor:
        host = self._host.get(storage)
        if host is None:
            host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
        return host.copy_(_bytes(storage), non_blocking=True)


def return_to_driver(device: torch.device) -> None:
    """Lets another process have the memory that was freed here."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
