"""This module converts keys and values to and from the rows of a KV cache in torch.

In a float cache, a row is one head's key or value as it is. In an int8 cache, it is the codes,
padded to a multiple of four, and then the bytes of a float32 scale for each group of channels.
"""

from math import ceil

import torch
from torch import Tensor
from torch.nn import functional

from worker.quantization.scales import INT8_MAX

GROUP_SIZE = 256
SCALE_BYTES = torch.float32.itemsize
MIN_ABSMAX = 1e-30  # A group of zeros must not divide by zero.


def scales_offset(head_dim: int) -> int:
    """Return where the scales start in a row of an int8 cache."""
    return head_dim + -head_dim % SCALE_BYTES


def row_size(head_dim: int, cache_dtype: torch.dtype) -> int:
    """Return the number of elements in a row."""
    if cache_dtype != torch.int8:
        return head_dim
    return scales_offset(head_dim) + SCALE_BYTES * ceil(head_dim / GROUP_SIZE)


def to_rows(vectors: Tensor, cache_dtype: torch.dtype) -> Tensor:
    """Return vectors of the shape [..., head_dim] as a cache of this type stores them."""
    if cache_dtype != torch.int8:
        return vectors
    padding = -vectors.shape[-1] % SCALE_BYTES
    codes = []
    scales = []
    for group in functional.pad(vectors.float(), (0, padding)).split(GROUP_SIZE, -1):
        scale = group.abs().amax(-1, keepdim=True).clamp(min=MIN_ABSMAX) / INT8_MAX
        codes.append((group / scale).round().to(torch.int8))
        scales.append(scale)
    return torch.cat([*codes, torch.cat(scales, -1).view(torch.int8)], -1)


def from_rows(rows: Tensor, head_dim: int, dtype: torch.dtype) -> Tensor:
    """Return the vectors that rows of a cache hold. An int8 cache's come in `dtype`."""
    if rows.dtype != torch.int8:
        return rows
    scales = rows[..., scales_offset(head_dim) :].contiguous().view(torch.float32)
    groups = rows[..., :head_dim].split(GROUP_SIZE, -1)
    vectors = [group * scales[..., index, None] for index, group in enumerate(groups)]
    return torch.cat(vectors, -1).to(dtype)
