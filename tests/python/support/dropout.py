"""Which weights dropout keeps: src/attention/common/dropout.hpp, in integer tensors."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

_LOW_32 = (1 << 32) - 1
_LOW_64 = (1 << 64) - 1


def as_float32(probability: float) -> float:
    """The probability that the engines receive."""
    rounded: float = struct.unpack("f", struct.pack("f", probability))[0]
    return rounded


def keep_mask(
    probability: float,
    seed: int,
    sequences: Sequence[int],
    heads: int,
    queries: Tensor,
    keys: Tensor,
) -> Tensor:
    """(sequences, heads, queries, keys), for int64 positions counted from a sequence's start."""
    start = seed * 0x9E3779B97F4A7C15
    salts = [
        _scramble(start + (index << 32 | head)) for index in sequences for head in range(heads)
    ]
    halves = torch.tensor([(salt & _LOW_32, salt >> 32) for salt in salts], device=queries.device)
    query_salt, key_salt = (halves | 1).view(len(sequences), heads, 1, 1, 2).unbind(-1)
    left = (query_salt + queries[:, None] * 0x9E3779BA) & _LOW_32
    right = (key_salt + keys * 0x6A09E666) & _LOW_32
    product = left * right  # Products wrap in int64, and keep their bits.
    mixed = (product >> 32 ^ product) * 0xD256D193 & _LOW_32
    return mixed >= int(as_float32(probability) * 2**32)


def _scramble(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & _LOW_64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _LOW_64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _LOW_64
    return x ^ x >> 31
