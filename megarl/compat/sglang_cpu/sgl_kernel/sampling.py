"""The hash that SGLang's seeded sampling draws its random numbers from."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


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
