"""This module chooses the C kernels' layout for saved codes, and converts their scales to it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from worker.quantization.linear.codes import Codes
from worker.quantization.linear.formats import STRIP, NativeFormat
from worker.quantization.scales import BLOCK_SIZE, TINY_SCALE

LARGEST_STORED_SCALE = 32768  # This is the largest power of two that float16 holds.
_E8M0_BIAS = 127
_LARGEST_EXPONENT = 126  # The kernels compute powers of two within this range.


def native_format(codes: Codes) -> NativeFormat | None:
    """Return the layout that can hold saved codes unchanged, or None if there is none."""
    has_one_group_per_row = codes.group_size >= codes.shape[1]
    if codes.block_format is None and codes.levels is not None:
        if not has_one_group_per_row and codes.group_size % BLOCK_SIZE != 0:
            return None
        # The only levels that such 8-bit codes have are those of int8.
        return NativeFormat.INT8 if codes.bits == 8 else NativeFormat.NIBBLE

    if not has_one_group_per_row and codes.group_size % STRIP != 0:
        return None
    if codes.block_format is not None:
        return codes.block_format
    is_symmetric = codes.zeros is not None and bool((codes.zeros == 2 ** (codes.bits - 1)).all())
    if codes.bits == 8:
        return NativeFormat.W8 if is_symmetric else None
    return NativeFormat.Q4_0 if is_symmetric and codes.bits == 4 else NativeFormat.AFFINE


@dataclass(frozen=True)
class StoredScales:
    """This holds one matrix's scales and zero points, in the types that the C kernels store."""

    scales: Tensor
    common_factor: float = 1.0
    mins: Tensor | None = None
    sub_scales: Tensor | None = None
    sub_mins: Tensor | None = None


def block_format_scales(codes: Codes, layout: NativeFormat) -> StoredScales:
    """Return the scales of a block format. Scales in 16 bits keep exactly their values."""
    common_factor = 1.0
    if layout.has_float32_scales:
        scales = codes.scales.float()
    elif codes.scales.dtype == torch.float16:
        scales = codes.scales
    else:
        # Small scales would underflow in float16, and a power of two costs them no precision.
        largest = max(float(codes.scales.abs().max()), TINY_SCALE)
        common_factor = 2.0 ** math.ceil(math.log2(largest)) / LARGEST_STORED_SCALE
        scales = (codes.scales.float() / common_factor).half()

    mins = codes.zeros if layout == NativeFormat.AFFINE else codes.min_scales
    sub_scales = codes.sub_scales
    if sub_scales is not None and sub_scales.dtype == torch.float8_e8m0fnu:
        exponents = sub_scales.view(torch.uint8).short() - _E8M0_BIAS
        sub_scales = exponents.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).to(torch.int8)
    return StoredScales(
        scales.contiguous(),
        common_factor,
        mins=None if mins is None else mins.half().contiguous(),
        sub_scales=None if sub_scales is None else sub_scales.contiguous(),
        sub_mins=None if codes.mins is None else codes.mins.contiguous(),
    )
