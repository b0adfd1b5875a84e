"""Seeded noise, cheap enough to stand for every matrix product of a large model."""

import math
import zlib
from functools import cache

import torch
from torch import Tensor

_POOL = 1 << 21  # values


def noise(seed: object, *shape: int) -> Tensor:
    """Standard normal values. They are a view of a shared pool, so they must not be changed."""
    count = math.prod(shape)
    pool = _pool()
    if count > _POOL // 2:
        pool = pool.repeat(2 + count // _POOL)
    start = zlib.crc32(repr(seed).encode()) % (len(pool) - count)
    return pool[start : start + count].view(shape)


@cache
def _pool() -> Tensor:
    return torch.randn(_POOL, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
