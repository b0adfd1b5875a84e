"""This module knows where GPTQ, AWQ, bitsandbytes, ChatGLM and Tokenwell store codes and scales.

Each layout has two functions. The first recognizes a module's tensors and finds the matrix's
shape. The second runs only when the matrix is needed, and describes it as `Codes`.
"""

import json
import math
from functools import partial

import torch

from worker.quantization.linear.codes import Codes
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.scaled_layouts import take_scaled_matrix
from worker.quantization.scales import BLOCK_SIZE, INT8_MAX, bitsandbytes_functions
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

# This tensor marks a matrix in Tokenwell's int5. The codes are its `weight`, so that transformers
# refuses them for their shape. It would make up a weight that was missing.
INT5_SCALES = "weight_scale_int5"
INT5_ZERO_POINT = 16

_AWQ_CODES_PER_WORD = 8
_AWQ_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)
_HIGH_NIBBLE_FIRST = 4  # This is the value of `Codes.offset_xor` that swaps a byte's nibbles.


def take_matrix(scheme: Scheme, tensors: ModuleTensors) -> StoredMatrix | None:
    """Remove the tensors of a quantized matrix from `tensors`, and return that matrix.

    The tensors that remain are either not quantized, or belong to an unknown layout.
    """
    if "qweight" in tensors and scheme.method == "GPTQ":
        return _take_gptq(tensors, scheme)
    if "qweight" in tensors and scheme.method == "AWQ":
        return _take_awq(tensors)
    if INT5_SCALES in tensors:
        return _take_int5(tensors)
    for name in tensors:
        if name.startswith("weight.quant_state."):
            return _take_bitsandbytes_4bit(tensors, state_name=name)
    if "SCB" in tensors or ("weight_scale" in tensors and scheme.method == "ChatGLM"):
        return _take_signed_rows(tensors, scheme.bits)
    return take_scaled_matrix(scheme, tensors)


def _take_int32_words(tensors: ModuleTensors) -> ModuleTensors:
    """Remove and return the tensors of a GPTQ or AWQ matrix, which have the same names."""
    taken = take(tensors, "qweight", "qzeros", "scales", "g_idx")
    if {taken["qweight"].dtype, taken["qzeros"].dtype} != {torch.int32}:
        raise ValueError("its codes are not packed in int32")
    return taken


def _take_gptq(tensors: ModuleTensors, scheme: Scheme) -> StoredMatrix:
    taken = _take_int32_words(tensors)
    rows = taken["scales"].shape[1]
    # The number of bits may differ from module to module, so the config cannot give it.
    bits = taken["qzeros"].shape[1] * WORD_BITS // rows
    if bits not in GPTQ_BITS:
        raise ValueError(f"it has {bits} bits")
    columns = len(taken["qweight"]) * WORD_BITS // bits
    return StoredMatrix((rows, columns), taken, partial(_read_gptq, bits=bits, scheme=scheme))


def _read_gptq(tensors: ModuleTensors, *, bits: int, scheme: Scheme) -> Codes:
    """Read GPTQ's layout, in which a word holds consecutive inputs of one output.

    `g_idx` gives the group of each input. The columns are sorted by it, so that groups are runs.
    """
    words_per_row, rows = tensors["qweight"].shape
    codes_per_word = WORD_BITS // bits
    inputs = torch.arange(words_per_row * codes_per_word)
    declared_group_size = scheme.group_size if scheme.group_size > 0 else len(inputs)
    group_of_input = tensors.get("g_idx", inputs // declared_group_size)
    group_size = int((group_of_input == 0).sum())
    input_order = order_by_group(group_of_input, group_size)

    zero_words = tensors["qzeros"].long()
    if scheme.zeros_less_one:
        # The first format subtracts one from all fields of a word at once, borrowing if need be.
        zero_words = zero_words + sum(1 << shift for shift in range(0, WORD_BITS, bits))

    word_offsets = input_order // codes_per_word * rows * WORD_BITS
    offsets_in_word = input_order % codes_per_word * bits
    return Codes(
        data=as_bytes(tensors["qweight"]),
        bits=bits,
        row_offsets=torch.arange(rows) * WORD_BITS,
        column_offsets=word_offsets + offsets_in_word,
        group_size=group_size,
        scales=tensors["scales"].T,
        zeros=unpack_words(zero_words, bits).T,
        input_order=None if torch.equal(input_order, inputs) else input_order,
    )


def _take_awq(tensors: ModuleTensors) -> StoredMatrix:
    taken = _take_int32_words(tensors)
    rows = taken["scales"].shape[1]
    # GPTQModel's `dynamic` setting may give some modules more bits than the config says.
    if taken["qweight"].shape[1] * _AWQ_CODES_PER_WORD != rows:
        raise ValueError("its codes are not of 4 bits")
    return StoredMatrix((rows, len(taken["qweight"])), taken, _read_awq)


def _read_awq(tensors: ModuleTensors) -> Codes:
    """Read AWQ's layout, in which a word holds eight outputs of one input, interleaved."""
    columns = len(tensors["qweight"])
    num_groups, rows = tensors["scales"].shape
    outputs = torch.arange(rows)
    index_in_word = outputs % _AWQ_CODES_PER_WORD
    nibbles = outputs - index_in_word + torch.tensor(_AWQ_NIBBLE_OF_OUTPUT)[index_in_word]
    return Codes(
        data=as_bytes(tensors["qweight"]),
        bits=4,
        row_offsets=nibbles * 4,
        column_offsets=torch.arange(columns) * rows * 4,
        group_size=columns // num_groups,
        scales=tensors["scales"].T,
        zeros=unpack_words(tensors["qzeros"], bits=4).T[nibbles],
    )


def _take_bitsandbytes_4bit(tensors: ModuleTensors, state_name: str) -> StoredMatrix:
    rows, columns = json.loads(tensors[state_name].numpy().tobytes())["shape"]
    names = [name for name in tensors if name.startswith("weight")]
    return StoredMatrix((rows, columns), take(tensors, *names), _read_bitsandbytes_4bit)


def _read_bitsandbytes_4bit(tensors: ModuleTensors) -> Codes:
    """Read the NF4 and FP4 layout of bitsandbytes, in which codes lie in row-major order.

    Its blocks follow that flat order, so they may cross rows. Each block is therefore split into
    groups of a size that divides a row too.
    """
    functional = bitsandbytes_functions()
    state_tensors = {name: tensor for name, tensor in tensors.items() if name != "weight"}
    state = functional.QuantState.from_dict(state_tensors, torch.device("cpu"))
    rows, columns = state.shape
    block_scales = state.absmax
    if state.nested:
        block_scales = functional.dequantize_blockwise(block_scales, state.state2) + state.offset
    group_size = math.gcd(columns, state.blocksize)
    groups_per_block = state.blocksize // group_size
    group_scales = block_scales.float()[:, None].expand(-1, groups_per_block).flatten()
    return Codes(
        data=as_bytes(tensors["weight"]),
        bits=4,
        row_offsets=torch.arange(rows) * columns * 4,
        column_offsets=torch.arange(columns) * 4,
        group_size=group_size,
        scales=group_scales[: rows * columns // group_size].view(rows, -1),
        levels=state.code.float(),
        offset_xor=_HIGH_NIBBLE_FIRST,
        nf4_state=state,
    )


def _take_signed_rows(tensors: ModuleTensors, bits: int) -> StoredMatrix:
    taken = take(tensors, "weight", "SCB", "weight_scale", "weight_format")
    # A `weight_format` other than zero means that bitsandbytes tiled the codes for one GPU.
    if taken["weight"].dtype != torch.int8 or taken.get("weight_format"):
        raise ValueError("its codes are not rows of int8")
    rows, bytes_per_row = taken["weight"].shape
    shape = (rows, bytes_per_row * 8 // bits)
    return StoredMatrix(shape, taken, partial(_read_signed_rows, bits=bits))


def _read_signed_rows(tensors: ModuleTensors, *, bits: int) -> Codes:
    """Read two's complement codes with a scale for each row, as LLM.int8() and ChatGLM save."""
    rows, bytes_per_row = tensors["weight"].shape
    columns = bytes_per_row * 8 // bits
    code_of_one = INT8_MAX if bits == 8 else 8
    if "SCB" in tensors:
        row_scales = tensors["SCB"].float()
    else:
        row_scales = tensors["weight_scale"].float() * code_of_one
    sign_bit = 2 ** (bits - 1)
    signed_values = (torch.arange(2**bits) ^ sign_bit) - sign_bit
    return Codes(
        data=as_bytes(tensors["weight"]),
        bits=bits,
        row_offsets=torch.arange(rows) * columns * bits,
        column_offsets=torch.arange(columns) * bits,
        group_size=columns,
        scales=row_scales[:, None],
        levels=signed_values / code_of_one,
        offset_xor=_HIGH_NIBBLE_FIRST if bits == 4 else 0,
        int8_absmax=row_scales if bits == 8 else None,
    )


def _take_int5(tensors: ModuleTensors) -> StoredMatrix:
    taken = take(tensors, "weight", INT5_SCALES)
    rows, num_blocks = taken[INT5_SCALES].shape
    columns = num_blocks * BLOCK_SIZE
    codes = taken["weight"]
    if codes.dtype != torch.uint8 or codes.shape != (rows, columns * 5 // 8):
        raise ValueError(f"its codes do not fit {rows} by {columns}")
    return StoredMatrix((rows, columns), taken, _read_int5, high_bits=1)


def _read_int5(tensors: ModuleTensors) -> Codes:
    """Read the int5 of `tokenwell quantize`. A weight is (code - 16) times its block's scale.

    A row of bytes has the following, each filled from the lowest bit up:

        | the low 4 bits of each code | the high bit of each code |
    """
    scales = tensors[INT5_SCALES]
    rows, num_blocks = scales.shape
    columns = torch.arange(num_blocks * BLOCK_SIZE)
    return Codes(
        data=as_bytes(tensors["weight"]),
        bits=4,
        row_offsets=torch.arange(rows) * len(columns) * 5,
        column_offsets=columns * 4,
        group_size=BLOCK_SIZE,
        scales=scales,
        zeros=torch.tensor(INT5_ZERO_POINT).expand(scales.shape),
        high_bits=1,
        high_offsets=len(columns) * 4 + columns,
        block_format=NativeFormat.Q5_0,
    )
