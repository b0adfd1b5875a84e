"""Seeded noise is cheap enough to stand in for every matmul of a large model."""

import math
import zlib
from functools import cache

import torch
from torch import Tensor

_POOL_SIZE = 1 << 21


def noise(seed: object, *shape: int) -> Tensor:
    """Return standard normal values that depend only on the shape and on `repr(seed)`.

    The result is a view of a shared pool, so the caller must not change it in place.
    """
    count = math.prod(shape)
    pool = _pool()
    if count > _POOL_SIZE // 2:
        pool = pool.repeat(2 + count // _POOL_SIZE)
    start = zlib.crc32(repr(seed).encode()) % (len(pool) - count)
    return pool[start : start + count].view(shape)


@cache
def _pool() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_POOL_SIZE, dtype=torch.float32, generator=generator)
