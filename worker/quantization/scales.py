"""Choosing the scales of quantised weights, as bitsandbytes does."""

import copy
import importlib
import logging
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

BLOCK = 64
_SLAB_VALUES = 1 << 20


@dataclass(frozen=True)
class Quantization:
    """How a matrix is rounded: `weight / range` picks a level, and `level * scale` is stored.

    Both are [rows, blocks of 64]. The levels are 16 sorted values, or else the 255 of int8.
    """

    ranges: Tensor
    scales: Tensor
    levels: Tensor | None = None


def bitsandbytes_functions() -> Any:
    """On some CPUs, importing bitsandbytes tries to download and run a kernel. This does not."""
    if "bitsandbytes" not in sys.modules:
        hub_client = sys.modules.get("kernels")
        complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
        sys.modules["kernels"], complaints.disabled = ModuleType("kernels"), True
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            sys.modules.update({"kernels": hub_client} if hub_client else {})
            complaints.disabled = False
    return importlib.import_module("bitsandbytes.functional")


def slabs(weight: Tensor, dtype: torch.dtype = torch.float32) -> Iterator[tuple[int, Tensor]]:
    """The matrix, a few megabytes of rows at a time, each with its first row."""
    rows = max(64, _SLAB_VALUES // weight.shape[1] // 64 * 64)
    for first in range(0, len(weight), rows):
        yield first, weight[first : first + rows].to(dtype).contiguous()


def block_ranges(weight: Tensor) -> Tensor:
    padding = -weight.shape[1] % BLOCK
    ranges = torch.empty(len(weight), (weight.shape[1] + padding) // BLOCK)
    for first, slab in slabs(weight):
        padded = torch.nn.functional.pad(slab, (0, padding)) if padding else slab
        ranges[first : first + len(slab)] = padded.view(len(slab), -1, BLOCK).abs().amax(-1)
    return ranges


def int8(weight: Tensor) -> Quantization:
    ranges = block_ranges(weight)
    return Quantization(ranges, ranges)


def nf4(weight: Tensor) -> Quantization:
    """NF4 with double quantisation, for a width that is a multiple of 64."""
    functional = bitsandbytes_functions()
    ranges = block_ranges(weight)
    offset = ranges.flatten().mean()
    codes, state = functional.quantize_blockwise(ranges.flatten() - offset, blocksize=256)
    scales = functional.dequantize_blockwise(codes, state) + offset
    return Quantization(ranges, scales.view_as(ranges), functional.get_4bit_type("nf4", "cpu"))


def rounded_to_nf4(weight: Tensor) -> Tensor:
    """The values that bitsandbytes would keep of a matrix of any shape. Slow."""
    packed, state = bitsandbytes_functions().quantize_4bit(
        weight.float().contiguous(), blocksize=BLOCK, compress_statistics=True, quant_type="nf4"
    )
    return dequantized(packed, state)


def dequantized(codes: Tensor, state: Any) -> Tensor:
    """As one row: on AVX-512, bitsandbytes gives the wrong scales to blocks that cross rows."""
    flat = copy.copy(state)
    flat.shape = torch.Size([1, math.prod(state.shape)])
    values: Tensor = bitsandbytes_functions().dequantize_4bit(codes, flat)
    return values.reshape(state.shape)
