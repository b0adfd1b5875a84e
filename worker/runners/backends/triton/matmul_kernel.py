"""This Triton kernel multiplies by weights of any format, and unpacks them in registers.

A launch multiplies by several matrices: q, k and v, or gate and up, or all the experts of a layer.
It finds them through a table of addresses, so they need not lie together. matmul.py launches it.

The weights are the first operand of `tl.dot`, because a tensor core takes that one from registers.
A program's result is therefore [outputs, rows]. Triton keeps the dequantized weights in registers
only if every operand of the dequantization comes from a tensor's load, or is a literal. A scalar
among them sends the weights through shared memory, which the compilation test would notice.
"""

import triton
import triton.language as tl

from worker.quantization.linear.device_weight import CodeKind, WeightTensors
from worker.runners.backends.triton import nibbles

# Each matrix has a row in the table. Its first columns are the addresses of its `WeightTensors`.
TABLE_COLUMNS = (*WeightTensors._fields, "num_outputs", "first_output")
CODES_ALIGNMENT = 16  # The address of a matrix's codes must be a multiple of this.
NO_EXPERT = -1  # This marks an unused block of rows, and the padding of a used one.

_NUM_COLUMNS = tl.constexpr(len(TABLE_COLUMNS))
_CODES = tl.constexpr(TABLE_COLUMNS.index("codes"))
_SCALES = tl.constexpr(TABLE_COLUMNS.index("scales"))
_ZEROS = tl.constexpr(TABLE_COLUMNS.index("zeros"))
_MIN_SCALES = tl.constexpr(TABLE_COLUMNS.index("min_scales"))
_SUB_SCALES = tl.constexpr(TABLE_COLUMNS.index("sub_scales"))
_MINS = tl.constexpr(TABLE_COLUMNS.index("mins"))
_SUB_SCALE_VALUES = tl.constexpr(TABLE_COLUMNS.index("sub_scale_values"))
_SCALE_OFFSET = tl.constexpr(TABLE_COLUMNS.index("scale_offset"))
_INPUT_ORDER = tl.constexpr(TABLE_COLUMNS.index("input_order"))
_BIAS = tl.constexpr(TABLE_COLUMNS.index("bias"))
_NUM_OUTPUTS = tl.constexpr(TABLE_COLUMNS.index("num_outputs"))
_FIRST_OUTPUT = tl.constexpr(TABLE_COLUMNS.index("first_output"))

_FLOAT = tl.constexpr(int(CodeKind.FLOAT))
_FP8 = tl.constexpr(int(CodeKind.FP8))
_CODES_ALIGNMENT = tl.constexpr(CODES_ALIGNMENT)
_NO_EXPERT = tl.constexpr(NO_EXPERT)
_CODEBOOK_COPIES = tl.constexpr(nibbles.CODEBOOK_COPIES)
_CODEBOOK_WORDS = tl.constexpr(nibbles.CODEBOOK_WORDS)
_FP8_FIELDS = tl.constexpr(~0x4000)  # This clears the copy of the sign that the shift leaves.
_FP8_TO_FLOAT16_FACTOR = tl.constexpr(256.0)  # The biases of the exponents are 7 and 15.


# A request must never wait for a compilation, so no count of rows is specialized on.
@triton.jit(do_not_specialize=["num_rows", "pairs_per_row", "num_matrices", "tiles_per_matrix"])
def multiply(
    x_ptr: tl.tensor,
    table_ptr: tl.tensor,
    block_experts_ptr: tl.tensor,
    sorted_pairs_ptr: tl.tensor,
    codebook_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    # These are the first matrix's tensors. They only say which tensors there are, and their types.
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    min_scales_ptr: tl.tensor,
    sub_scales_ptr: tl.tensor,
    mins_ptr: tl.tensor,
    sub_scale_values_ptr: tl.tensor,
    scale_offset_ptr: tl.tensor,
    input_order_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    num_rows: tl.tensor,
    pairs_per_row: tl.tensor,
    num_matrices: tl.tensor,
    tiles_per_matrix: tl.tensor,
    out_stride: tl.tensor,
    kind: tl.constexpr,
    num_inputs: tl.constexpr,
    row_stride: tl.constexpr,
    column_stride: tl.constexpr,
    codes_per_byte: tl.constexpr,
    ptx: tl.constexpr,
    ptx_constraints: tl.constexpr,
    zero_point: tl.constexpr,
    group_size: tl.constexpr,
    groups_per_block: tl.constexpr,
    span: tl.constexpr,
    row_block: tl.constexpr,
    output_block: tl.constexpr,
    input_block: tl.constexpr,
) -> None:
    """Compute one block of rows and one block of a matrix's outputs, over one split of the inputs.

    With experts, a row of the result is a pair of a token and an expert, and all the pairs of a
    block have the same expert.
    """
    matrix = tl.program_id(1) // tiles_per_matrix
    row = tl.program_id(0) * row_block + tl.arange(0, row_block)
    if block_experts_ptr is None:
        row_mask = row < num_rows
        x_row = row
    else:
        expert = tl.load(block_experts_ptr + tl.program_id(0))
        if expert == _NO_EXPERT:
            return
        matrix += expert * num_matrices
        row = tl.load(sorted_pairs_ptr + row)
        row_mask = row != _NO_EXPERT
        x_row = row // pairs_per_row

    entry_ptr = table_ptr + matrix * _NUM_COLUMNS
    num_outputs = tl.load(entry_ptr + _NUM_OUTPUTS).to(tl.int32)
    first_output = tl.program_id(1) % tiles_per_matrix * output_block
    if first_output >= num_outputs:  # Another matrix of the launch has more outputs.
        return
    output = first_output + tl.arange(0, output_block)
    # Outputs past the end read the last row again, which spares every load a mask.
    weight_row = tl.minimum(output, num_outputs - 1)[:, None]

    codes_ptr = tl.multiple_of(tl.load(entry_ptr + _CODES).to(codes_ptr.dtype), _CODES_ALIGNMENT)
    codes_ptr += weight_row.to(tl.int64) * row_stride
    x_ptr += x_row.to(tl.int64)[None, :] * num_inputs
    if scales_ptr is not None:
        scales_ptr = _address(entry_ptr + _SCALES, scales_ptr)
    if zeros_ptr is not None:
        zeros_ptr = _address(entry_ptr + _ZEROS, zeros_ptr)
    if sub_scales_ptr is not None:
        sub_scales_ptr = _address(entry_ptr + _SUB_SCALES, sub_scales_ptr)
    if mins_ptr is not None:
        mins_ptr = _address(entry_ptr + _MINS, mins_ptr)
        min_scales_ptr = _address(entry_ptr + _MIN_SCALES, min_scales_ptr)
    if sub_scale_values_ptr is not None:
        sub_scale_values_ptr = _address(entry_ptr + _SUB_SCALE_VALUES, sub_scale_values_ptr)
    if scale_offset_ptr is not None:
        scale_offset = tl.load(_address(entry_ptr + _SCALE_OFFSET, scale_offset_ptr))
    if input_order_ptr is not None:
        input_order_ptr = _address(entry_ptr + _INPUT_ORDER, input_order_ptr)
    codebook: tl.tuple = ()
    if codebook_ptr is not None:
        for word in tl.static_range(_CODEBOOK_WORDS):
            codebook += (_load_codebook_word(codebook_ptr, word, output_block),)

    dtype: tl.constexpr = x_ptr.dtype.element_ty
    num_steps: tl.constexpr = (num_inputs + input_block - 1) // input_block
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    total = tl.zeros([output_block, row_block], tl.float32)
    for step in range(split * num_steps // num_splits, (split + 1) * num_steps // num_splits):
        first_input = step * input_block
        weights = _load_codes(
            codes_ptr, first_input, num_inputs, column_stride, codes_per_byte, input_block
        )
        if kind != _FLOAT:
            # A span is the columns of a tile that lie in one group.
            span_start = first_input + tl.arange(0, input_block // span)[None, :] * span
            groups_per_row: tl.constexpr = (num_inputs + group_size - 1) // group_size
            group = tl.minimum(span_start.to(tl.uint32) // group_size, groups_per_row - 1)
            group += weight_row.to(tl.uint32) * groups_per_row
            block = group // groups_per_block
            scale = tl.load(scales_ptr + block).to(tl.float32)
            if sub_scales_ptr is not None:
                sub_scale = tl.load(sub_scales_ptr + group)
                if sub_scale_values_ptr is not None:
                    sub_scale = tl.load(sub_scale_values_ptr + sub_scale.to(tl.int32))
                scale *= sub_scale.to(tl.float32)
            if scale_offset_ptr is not None:
                scale += scale_offset
            if zeros_ptr is None:  # The product with 0 makes this a tensor that comes from a load.
                shift = scale * 0 - zero_point
            else:
                shift = -zero_point - tl.load(zeros_ptr + block).to(tl.float32)
            addend = None
            if mins_ptr is not None:
                addend = -tl.load(min_scales_ptr + block).to(tl.float32) * tl.load(mins_ptr + group)

            if codes_per_byte == 2:
                weights = _dequantize_nibbles(
                    weights, shift, scale, addend, codebook, dtype, ptx, ptx_constraints
                )
            else:
                weights = _dequantize_bytes(weights, shift, scale, addend, kind)

        column = first_input + tl.arange(0, input_block)[:, None]
        x_mask = row_mask[None, :] & (column < num_inputs)
        if input_order_ptr is not None:
            column = tl.load(input_order_ptr + column, mask=column < num_inputs, other=0)
        x = tl.load(x_ptr + column, mask=x_mask, other=0.0)
        total = tl.dot(weights.to(dtype), x, total, input_precision="ieee")

    if bias_ptr is not None:
        bias = tl.load(_address(entry_ptr + _BIAS, bias_ptr) + weight_row).to(tl.float32)
        total += tl.where(split == 0, bias, 0.0)
    out_row = (split * num_rows + row).to(tl.int64)
    out_column = tl.load(entry_ptr + _FIRST_OUTPUT) + output
    offsets = out_row[None, :] * out_stride + out_column[:, None]
    mask = row_mask[None, :] & (output < num_outputs)[:, None]
    if num_splits == 1:
        tl.store(out_ptr + offsets, total.to(dtype), mask=mask)
    else:
        tl.store(partial_sums_ptr + offsets, total, mask=mask)


@triton.jit
def _address(cell_ptr: tl.tensor, like_ptr: tl.tensor) -> tl.tensor:
    """Read an address from the table, as a pointer of the type of `like_ptr`."""
    return tl.load(cell_ptr).to(like_ptr.dtype)


@triton.jit
def _load_codebook_word(
    codebook_ptr: tl.tensor, word: tl.constexpr, output_block: tl.constexpr
) -> tl.tensor:
    """Return one word of the codebook for each output, as [outputs, 1].

    Threads read different copies of it. If all read the same address, the assembler would keep the
    word in a uniform register, and copy it out again before each use.
    """
    copies = tl.load(codebook_ptr + word * _CODEBOOK_COPIES + tl.arange(0, _CODEBOOK_COPIES))
    shape: tl.constexpr = (output_block // _CODEBOOK_COPIES, _CODEBOOK_COPIES)
    return tl.reshape(tl.broadcast_to(copies[None, :], shape), [output_block, 1])


@triton.jit
def _load_codes(
    rows_ptr: tl.tensor,
    first_input: tl.tensor,
    num_inputs: tl.constexpr,
    column_stride: tl.constexpr,
    codes_per_byte: tl.constexpr,
    input_block: tl.constexpr,
) -> tl.tensor:
    """Load the tile that holds one block of inputs of some rows, with zeros past a row's end."""
    tile_width: tl.constexpr = input_block // codes_per_byte
    column = tl.multiple_of(first_input // codes_per_byte, tile_width) + tl.arange(0, tile_width)
    tile_ptr = rows_ptr + column[None, :] * column_stride
    if num_inputs % input_block == 0:
        codes = tl.load(tile_ptr)
    else:
        row_width: tl.constexpr = (num_inputs + codes_per_byte - 1) // codes_per_byte
        codes = tl.load(tile_ptr, mask=column[None, :] < row_width, other=0)
    return codes


@triton.jit
def _dequantize_nibbles(
    codes: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    addend: tl.tensor,
    codebook: tl.tuple,
    dtype: tl.constexpr,
    ptx: tl.constexpr,
    ptx_constraints: tl.constexpr,
) -> tl.tensor:
    """Return `(level + shift) * scale + addend` in `dtype`, with two columns for each byte."""
    width: tl.constexpr = codes.shape[1]
    operands: tl.tuple = (codes, _spread(_in_both_halves(scale, dtype), width))
    if addend is None:
        operands += (tl.zeros(codes.shape, tl.uint32),)
    else:
        operands += (_spread(_in_both_halves(addend, dtype), width),)
    if len(codebook) == 0:
        operands += (_spread(_in_both_halves(shift, dtype), width),)
    else:
        operands += codebook
    pairs = tl.inline_asm_elementwise(
        ptx, ptx_constraints, operands, tl.uint32, is_pure=True, pack=4
    )
    first = pairs.to(tl.uint16).to(dtype, bitcast=True)
    second = (pairs >> 16).to(tl.uint16).to(dtype, bitcast=True)
    return tl.interleave(first, second)


@triton.jit
def _dequantize_bytes(
    codes: tl.tensor, shift: tl.tensor, scale: tl.tensor, addend: tl.tensor, kind: tl.constexpr
) -> tl.tensor:
    """Return `(level + shift) * scale + addend` in float32, as float16 lacks the range."""
    width: tl.constexpr = codes.shape[1]
    if kind == _FP8:
        # No GPU before sm_89 converts E4M3, but its fields fit in those of a float16.
        bits = (codes.to(tl.int16) << 7) & _FP8_FIELDS
        halves = bits.to(tl.float16, bitcast=True)
        levels = halves.to(tl.float32)
        scale *= _FP8_TO_FLOAT16_FACTOR
    else:
        levels = codes.to(tl.float32)
    offset = shift * scale
    if addend is not None:
        offset += addend
    return levels * _spread(scale, width) + _spread(offset, width)


@triton.jit
def _in_both_halves(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return values.to(dtype).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.jit
def _spread(values: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Repeat each column, so that there are `width` of them."""
    num_rows: tl.constexpr = values.shape[0]
    num_spans: tl.constexpr = values.shape[1]
    repeated = tl.broadcast_to(values[:, :, None], [num_rows, num_spans, width // num_spans])
    return tl.reshape(repeated, [num_rows, width])
