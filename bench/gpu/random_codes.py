"""Make matrices of random codes in each quantized format, without the formats' own packages."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from worker.quantization.linear.codes import DOUBLED_FP4_LEVELS, FP8_LEVELS, INT8_LEVELS, Codes
from worker.quantization.linear.formats import NativeFormat

# Like NF4's levels, these are spaced as the quantiles of a normal distribution are.
_QUANTILES = torch.special.ndtri(torch.linspace(0.03, 0.97, 16))
_FP8_NAN = 0x7F
_WHOLE_ROW = 0


class FormatSpec(NamedTuple):
    """This says which fields of `Codes` a format has."""

    bits: int
    group_size: int
    scale_dtype: torch.dtype = torch.float16
    levels: Tensor | None = None
    zero_point: int | None = None  # Without levels and without this, each group has its own.
    sub_scale_dtype: torch.dtype | None = None
    has_mins: bool = False
    has_act_order: bool = False
    block_format: NativeFormat | None = None

    @property
    def width_multiple(self) -> int:
        """Return what the number of a matrix's inputs must be a multiple of."""
        return max(self.group_size, 32) if self.sub_scale_dtype else 1


FORMATS = {
    "NF4": FormatSpec(4, 64, torch.float32, _QUANTILES / _QUANTILES.max()),
    "GPTQ and AWQ": FormatSpec(4, 128),
    "GPTQ with act-order": FormatSpec(4, 32, zero_point=8, has_act_order=True),
    "GPTQ in groups of 48": FormatSpec(4, 48),
    "GPTQ of 2 bits": FormatSpec(2, 64),
    "GPTQ of 8 bits": FormatSpec(8, 128),
    "int8": FormatSpec(8, _WHOLE_ROW, torch.float32, INT8_LEVELS),
    "FP8": FormatSpec(8, 128, torch.float32, FP8_LEVELS, block_format=NativeFormat.FP8),
    "MXFP4": FormatSpec(
        4, _WHOLE_ROW, torch.float32, DOUBLED_FP4_LEVELS, sub_scale_dtype=torch.float8_e8m0fnu
    ),
    "NVFP4": FormatSpec(
        4,
        _WHOLE_ROW,
        torch.float32,
        DOUBLED_FP4_LEVELS,
        sub_scale_dtype=torch.float8_e4m3fn,
        block_format=NativeFormat.NVFP4,
    ),
    "Q4_0": FormatSpec(4, 32, zero_point=8),
    "Q8_0": FormatSpec(8, 32, levels=INT8_LEVELS),
    "Q4_K": FormatSpec(4, 256, zero_point=0, sub_scale_dtype=torch.int8, has_mins=True),
    "Q5_K": FormatSpec(8, 256, zero_point=0, sub_scale_dtype=torch.int8, has_mins=True),
    "Q6_K": FormatSpec(
        8, 256, zero_point=128, sub_scale_dtype=torch.int8, block_format=NativeFormat.Q6_K
    ),
    "IQ4_XS": FormatSpec(4, 256, levels=(_QUANTILES * 60).round(), sub_scale_dtype=torch.int8),
}


def random_codes(name: str, num_outputs: int, num_inputs: int) -> Codes:
    """Return a matrix that roughly keeps the size of its inputs."""
    spec = FORMATS[name]
    data = torch.randint(256, (num_outputs * num_inputs,), dtype=torch.uint8)
    if spec.block_format is NativeFormat.FP8:
        data[data & _FP8_NAN == _FP8_NAN] = 0
    group_size = spec.group_size or num_inputs
    groups = (num_outputs, math.ceil(num_inputs / group_size))
    largest_level = 2**spec.bits if spec.levels is None else spec.levels.nan_to_num().abs().max()
    scales = (1 + torch.rand(groups)) / (largest_level * num_inputs**0.5)

    zeros = None
    if spec.zero_point is not None:
        zeros = torch.full(groups, spec.zero_point)
    elif spec.levels is None:
        zeros = torch.randint(2**spec.bits, groups)
    sub_scales = None
    mins = None
    if spec.sub_scale_dtype is not None:
        is_narrow = spec.block_format in (NativeFormat.Q6_K, NativeFormat.NVFP4)
        sub_groups = (num_outputs, num_inputs // (16 if is_narrow else 32))
        sub_scales = torch.randint(1, 5, sub_groups).float().to(spec.sub_scale_dtype)
        if spec.has_mins:
            mins = torch.randint(8, sub_groups, dtype=torch.int8)
    return Codes(
        data,
        spec.bits,
        row_offsets=torch.arange(num_outputs) * num_inputs * spec.bits,
        column_offsets=torch.arange(num_inputs) * spec.bits,
        group_size=group_size,
        scales=scales.to(spec.scale_dtype),
        zeros=zeros,
        levels=spec.levels,
        input_order=torch.randperm(num_inputs) if spec.has_act_order else None,
        sub_scales=sub_scales,
        min_scales=(scales * largest_level / 4).half() if spec.has_mins else None,
        mins=mins,
        block_format=spec.block_format,
    )
