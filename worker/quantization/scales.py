"""This module chooses the block scales of int8 and NF4 weights, as bitsandbytes does."""

import copy
import importlib
import logging
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

BLOCK_SIZE = 64  # So many consecutive weights of a row share one scale.
INT8_MAX = 127
TINY_SCALE = 1e-30  # This replaces a scale of zero, which nothing can be divided by.
SLAB_VALUES = 1 << 20  # A large matrix is converted in slabs of about so many weights.
_SLAB_ROW_MULTIPLE = 64  # The C kernels pack whole panels of so many rows.
SCALES_PER_NESTED_BLOCK = 256  # In double quantization, so many scales share a second scale.


class QuantState(Protocol):
    """This is the part of bitsandbytes' `QuantState`, for a 4-bit matrix, that Tokenwell uses."""

    shape: torch.Size
    dtype: torch.dtype
    absmax: Tensor
    blocksize: int
    code: Tensor  # This is the codebook.
    # With double quantization, `absmax` holds the codes of `state2`, less this offset.
    offset: Tensor | None
    state2: "QuantState | None"

    def to(self, device: torch.device) -> None: ...


@dataclass(frozen=True)
class BlockScales:
    """These values say how to round a matrix.

    `weight / range` picks the nearest level, and the stored weight stands for `level * scale`.
    A scale differs from its range only if the scales are themselves quantized.
    """

    ranges: Tensor  # The largest magnitude of each block has the shape [rows, blocks].
    scales: Tensor  # The scales have the same shape.
    levels: Tensor | None = None  # These are 16 sorted values. None means the 255 levels of int8.


def bitsandbytes_functions() -> ModuleType:
    """Import and return `bitsandbytes.functional`. This is the only safe way to import the package.

    On some CPUs, a plain import tries to download a kernel from the hub and to run it.
    """
    if "bitsandbytes" not in sys.modules:
        _import_bitsandbytes_without_hub_kernels()
    return importlib.import_module("bitsandbytes.functional")


def _import_bitsandbytes_without_hub_kernels() -> None:
    """Hide the `kernels` package during the import, and silence the warning that this causes."""
    hub_kernels = sys.modules.get("kernels")
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"] = ModuleType("kernels")
    logger.disabled = True
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if hub_kernels is not None:
            sys.modules["kernels"] = hub_kernels
        logger.disabled = False


def slabs(weight: Tensor, dtype: torch.dtype = torch.float32) -> Iterator[tuple[int, Tensor]]:
    """Yield a matrix in slabs of a few megabytes of rows, each with the index of its first row."""
    rows_per_slab = SLAB_VALUES // weight.shape[1]
    rows_per_slab -= rows_per_slab % _SLAB_ROW_MULTIPLE
    rows_per_slab = max(rows_per_slab, _SLAB_ROW_MULTIPLE)
    for first_row in range(0, len(weight), rows_per_slab):
        slab = weight[first_row : first_row + rows_per_slab]
        yield first_row, slab.to(dtype).contiguous()


def block_absmax(weight: Tensor) -> Tensor:
    """Return the largest magnitude in each block of each row, with the shape [rows, blocks]."""
    padding = -weight.shape[1] % BLOCK_SIZE
    absmax = torch.empty(len(weight), (weight.shape[1] + padding) // BLOCK_SIZE)
    for first_row, slab in slabs(weight):
        padded = torch.nn.functional.pad(slab, (0, padding)) if padding else slab
        blocks = padded.view(len(slab), -1, BLOCK_SIZE)
        absmax[first_row : first_row + len(slab)] = blocks.abs().amax(-1)
    return absmax


def int8_scales(weight: Tensor) -> BlockScales:
    """Return the scales for symmetric int8 quantization in blocks."""
    absmax = block_absmax(weight)
    return BlockScales(ranges=absmax, scales=absmax)


def nf4_scales(weight: Tensor) -> BlockScales:
    """Return the scales for NF4 with double quantization. Each row must consist of whole blocks."""
    functional = bitsandbytes_functions()
    absmax = block_absmax(weight)
    offset = absmax.flatten().mean()
    codes, state = functional.quantize_blockwise(
        absmax.flatten() - offset, blocksize=SCALES_PER_NESTED_BLOCK
    )
    scales = functional.dequantize_blockwise(codes, state) + offset
    levels = functional.get_4bit_type("nf4", "cpu")
    return BlockScales(ranges=absmax, scales=scales.view_as(absmax), levels=levels)


def quantize_nf4(weight: Tensor) -> tuple[Tensor, QuantState]:
    """Return bitsandbytes' own NF4 codes and state for a matrix, with double quantization."""
    codes, state = bitsandbytes_functions().quantize_4bit(
        weight.contiguous(), blocksize=BLOCK_SIZE, compress_statistics=True, quant_type="nf4"
    )
    return codes, state


def dequantize_4bit(codes: Tensor, state: QuantState) -> Tensor:
    """Return the values that bitsandbytes' 4-bit codes stand for.

    The matrix is treated as one long row, because on AVX-512 bitsandbytes gives the wrong scales
    to blocks that cross rows.
    """
    one_row_state = copy.copy(state)
    one_row_state.shape = torch.Size([1, math.prod(state.shape)])
    values: Tensor = bitsandbytes_functions().dequantize_4bit(codes, one_row_state)
    return values.reshape(state.shape)


def rounded_to_nf4(weight: Tensor) -> Tensor:
    """Return the values that NF4 keeps of a matrix. This is slow, but takes any shape."""
    codes, state = quantize_nf4(weight.float())
    return dequantize_4bit(codes, state)
