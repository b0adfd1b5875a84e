"""This module reads FP8, FP4 and compressed-tensors' integers, which all lie in row-major order.

Several tools write the same formats under other names. Each layout is recognized by the types of
its tensors, so the matrices of one checkpoint may differ in format.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from worker.quantization.linear.codes import (
    DOUBLED_FP4_LEVELS,
    FP8_LEVELS,
    INT8_LEVELS,
    Codes,
    is_finite,
)
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.scheme import GPTQ_BITS, Scheme
from worker.quantization.stored import (
    WORD_BITS,
    ModuleTensors,
    StoredMatrix,
    as_bytes,
    order_by_group,
    take,
    unpack_words,
)

_CODES_NAMES = ("weight_packed", "weight")
_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale")  # Each of them multiplies the codes.
_OTHER_NAMES = (
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
    "weight_global_scale",
    "weight_scale_2",
)
_BYTE_TYPES = (torch.float8_e4m3fn, torch.int8)
# A stack of experts has its codes and its scales under the parameter's name and these endings.
_STACK_ENDINGS = (("_blocks", "_scales"), ("", "_scale_inv"), ("", "_scale"))


def take_scaled_matrix(scheme: Scheme, tensors: ModuleTensors) -> StoredMatrix | None:
    """Remove and return a module's matrix, if it is in one of this module's layouts."""
    codes_name = next((name for name in _CODES_NAMES if name in tensors), None)
    scale_name = next((name for name in _SCALE_NAMES if name in tensors), None)
    if codes_name is None or scale_name is None:
        return None
    if tensors[codes_name].dtype not in (*_BYTE_TYPES, torch.uint8, torch.int32):
        return None
    taken = take(tensors, *_OTHER_NAMES)
    taken["weight"] = tensors.pop(codes_name)
    taken["weight_scale"] = tensors.pop(scale_name)
    return _stored_matrix(scheme, taken)


def take_expert_stacks(
    scheme: Scheme, tensors: ModuleTensors
) -> Iterator[tuple[str, list[StoredMatrix]]]:
    """Remove each tensor that stacks a layer's experts, and yield its name and its matrices."""
    for codes_ending, scales_ending in _STACK_ENDINGS:
        for key in [key for key in tensors if key.endswith(codes_ending)]:
            name = key.removesuffix(codes_ending)
            if name + scales_ending not in tensors or tensors[key].dim() < 3:
                continue
            if tensors[key].dtype not in (*_BYTE_TYPES, torch.uint8):
                continue
            experts = []
            for codes, scale in zip(
                tensors.pop(key), tensors.pop(name + scales_ending), strict=True
            ):
                parts = {"weight": codes.flatten(1), "weight_scale": scale}
                experts.append(_stored_matrix(scheme, parts))
            yield name, experts


def _stored_matrix(scheme: Scheme, tensors: ModuleTensors) -> StoredMatrix:
    weight = tensors["weight"]
    rows, width = weight.shape
    if weight.dtype == torch.uint8:
        return StoredMatrix((rows, 2 * width), tensors, _read_fp4)
    if weight.dtype in _BYTE_TYPES:
        return StoredMatrix((rows, width), tensors, partial(_read_bytes, scheme=scheme))
    _, columns = tensors["weight_shape"].tolist()
    for bits in GPTQ_BITS:
        if math.ceil(columns * bits / WORD_BITS) == width:
            reader = partial(_read_packed_integers, bits=bits, scheme=scheme)
            return StoredMatrix((rows, columns), tensors, reader)
    raise ValueError("its codes are not of 2, 4 or 8 bits")


def _read_bytes(tensors: ModuleTensors, *, scheme: Scheme) -> Codes:
    """Read FP8 or int8, with a scale for the tensor, or for each row, group or block."""
    weight = tensors["weight"]
    rows, columns = weight.shape
    is_fp8 = weight.dtype == torch.float8_e4m3fn
    if is_fp8 and not is_finite(weight):
        raise ValueError("it holds NaN")
    _require_no_zero_points(tensors)
    scales, group_size = _scales_by_row(tensors["weight_scale"], (rows, columns), scheme)
    return Codes(
        data=as_bytes(weight),
        bits=8,
        row_offsets=torch.arange(rows) * columns * 8,
        column_offsets=torch.arange(columns) * 8,
        group_size=group_size,
        scales=scales,
        levels=FP8_LEVELS if is_fp8 else INT8_LEVELS,
        block_format=NativeFormat.FP8 if is_fp8 else NativeFormat.W8,
    )


def _read_fp4(tensors: ModuleTensors) -> Codes:
    """Read MXFP4 or NVFP4, in which a byte has two weights, the first in its low nibble.

    MXFP4 has a power of two for each 32 weights. NVFP4 has an FP8 scale for each 16, and one more
    scale for the tensor. compressed-tensors divides by that one, and ModelOpt multiplies.
    """
    rows, bytes_per_row = tensors["weight"].shape
    _require_no_zero_points(tensors)
    sub_scales = tensors["weight_scale"]
    tensor_scale = torch.tensor(0.5)  # This undoes the doubling of the levels.
    if sub_scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        block_format = NativeFormat.MXFP4
        sub_scales = sub_scales.view(torch.float8_e8m0fnu)
    elif sub_scales.dtype == torch.float8_e4m3fn:
        block_format = NativeFormat.NVFP4
        if "weight_scale_2" in tensors:
            tensor_scale = tensor_scale * tensors["weight_scale_2"].float()
        else:
            tensor_scale = tensor_scale / tensors["weight_global_scale"].float()
    else:
        raise ValueError("its block scales are neither E8M0 nor E4M3")
    return Codes(
        data=as_bytes(tensors["weight"]),
        bits=4,
        row_offsets=torch.arange(rows) * bytes_per_row * 8,
        column_offsets=torch.arange(2 * bytes_per_row) * 4,
        group_size=2 * bytes_per_row,
        scales=tensor_scale.reshape(1, 1).expand(rows, 1),
        sub_scales=sub_scales,
        levels=DOUBLED_FP4_LEVELS,
        block_format=block_format,
    )


def _read_packed_integers(tensors: ModuleTensors, *, bits: int, scheme: Scheme) -> Codes:
    """Read compressed-tensors' packed layout, in which a word holds consecutive inputs of a row.

    Codes and zero points are signed numbers plus half their range. A word of the zero points holds
    those of consecutive rows.
    """
    rows, words_per_row = tensors["weight"].shape
    _, columns = tensors["weight_shape"].tolist()
    scales, group_size = _scales_by_row(tensors["weight_scale"], (rows, columns), scheme)
    zero_words = tensors.get("weight_zero_point")
    if zero_words is not None and zero_words.dtype == torch.int32:
        zeros = unpack_words(zero_words.T, bits).T[:rows]
    else:
        _require_no_zero_points(tensors)
        zeros = torch.tensor(2 ** (bits - 1)).expand(scales.shape)

    inputs = torch.arange(columns)
    input_order = inputs
    group_of_input = tensors.get("weight_g_idx")
    if group_of_input is not None and group_of_input.min() >= 0:  # An unused one is all -1.
        input_order = order_by_group(group_of_input, group_size)
    return Codes(
        data=as_bytes(tensors["weight"]),
        bits=bits,
        row_offsets=torch.arange(rows) * words_per_row * WORD_BITS,
        column_offsets=input_order * bits,
        group_size=group_size,
        scales=scales,
        zeros=zeros,
        input_order=None if torch.equal(input_order, inputs) else input_order,
    )


def _require_no_zero_points(tensors: ModuleTensors) -> None:
    zeros = tensors.get("weight_zero_point")
    if zeros is not None and zeros.float().any():
        raise ValueError("it has zero points, which Tokenwell reads only for packed integers")


def _scales_by_row(scale: Tensor, shape: tuple[int, int], scheme: Scheme) -> tuple[Tensor, int]:
    """Return the scales in the shape [rows, groups], and the number of columns in a group."""
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if scale.dtype.itemsize == 1:
        scale = scale.float()
    if scale.dim() < 2:
        scale = scale.reshape(-1, 1)
    rows, columns = shape
    block_height = _block_size(rows, scale.shape[0], scheme)
    return scale[torch.arange(rows) // block_height], _block_size(columns, scale.shape[1], scheme)


def _block_size(length: int, num_blocks: int, scheme: Scheme) -> int:
    """Return the size of the blocks along one axis. The last block may be shorter."""
    if num_blocks in (1, length):
        return length // num_blocks
    fitting = [size for size in scheme.block_sizes if math.ceil(length / size) == num_blocks]
    if len(fitting) != 1:
        raise ValueError(f"its config does not say how {num_blocks} scales cover {length} weights")
    return fitting[0]
