"""Stands in for SGLang 1.0.1's compiled kernels on a CPU that they are not built for.

SGLang imports them whatever the device, but with its `torch_native` back end it calls only one:
the hash behind seeded sampling. This folder is put on the server's `PYTHONPATH`.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def unavailable(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"SGLang called its kernel {name}, which does not exist on this CPU")

    return unavailable


def _rotate(word: Tensor, bits: int) -> Tensor:
    return (word << bits | word >> 32 - bits) & _WORD


def murmur_hash32(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """[rows, columns] 32-bit MurmurHash3 of 16 bytes: a row's seed, its position, and the column."""
    seeds = seeds.view(torch.int64)[:, None]
    state = torch.zeros_like(seeds)
    for word in (seeds, seeds >> 32, positions.long()[:, None], columns.long()[None]):
        scrambled = _rotate((word & _WORD) * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        state = _rotate(state ^ scrambled, 13) * 5 + 0xE6546B64 & _WORD
    state ^= 16
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * multiplier & _WORD
    return state


_operators = torch.library.Library("sgl_kernel", "FRAGMENT")
_operators.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
_operators.impl("murmur_hash32_cpu", murmur_hash32, "CPU")

# Releasing memory synchronises CUDA, which raises where torch has CUDA but the machine does not.
if not torch.cuda.is_available():
    torch.cuda.synchronize = lambda device=None: None
