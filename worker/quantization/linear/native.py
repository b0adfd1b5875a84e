"""This module packs weight matrices for the C kernels. csrc/tokenwell.h defines the layouts."""

import math
from array import array
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from worker.kernels import structures
from worker.kernels.library import Floats, Kernels
from worker.quantization.linear.base import SAVED_CODES_ARE_READ_ONLY
from worker.quantization.linear.codes import Codes
from worker.quantization.scales import (
    BLOCK_SIZE,
    INT8_MAX,
    TINY_SCALE,
    BlockScales,
    block_absmax,
    slabs,
)

_TILE = 16  # So many rows are stored side by side, one for each vector lane.
_HALF_BLOCK = BLOCK_SIZE // 2  # This is the shortest span of inputs that an affine scale can cover.
_LARGEST_STORED_SCALE = 32768  # This is the largest power of two that float16 holds.


class NativeFormat(IntEnum):
    """A native format is a memory layout that the C kernels read. It mirrors their enum."""

    F32 = 0
    F16 = 1
    BF16 = 2
    INT8 = 3
    NIBBLE = 4  # Each 4-bit code is an index into a codebook, as in NF4.
    AFFINE = 5  # Each 4-bit code has a zero point subtracted, as in GPTQ and AWQ.


_FLOAT_FORMATS = {
    torch.float32: NativeFormat.F32,
    torch.float16: NativeFormat.F16,
    torch.bfloat16: NativeFormat.BF16,
}


def native_format(codes: Codes) -> NativeFormat | None:
    """Return the layout that can hold saved codes unchanged, or None if there is none."""
    has_one_group_per_row = codes.group_size >= codes.shape[1]
    if codes.levels is None:
        groups_fit = has_one_group_per_row or codes.group_size % _HALF_BLOCK == 0
        if codes.bits <= 4 and groups_fit:
            return NativeFormat.AFFINE
        return None
    if not has_one_group_per_row and codes.group_size % BLOCK_SIZE != 0:
        return None
    if codes.bits == 8:  # The only levels that 8-bit codes have are those of int8.
        return NativeFormat.INT8
    return NativeFormat.NIBBLE


class NativeMatrix:
    """This matrix is packed for the C kernels.

    A float weight is held exactly, or is rounded as `quantization` says. Saved codes are held
    unchanged, and `native_format` must have a layout for them.
    """

    device = torch.device("cpu")

    def __init__(
        self, kernels: Kernels, weight: Tensor | Codes, quantization: BlockScales | None = None
    ) -> None:
        self.kernels = kernels
        self.shape = (weight.shape[0], weight.shape[1])
        self._input_order: Tensor | None = None
        self._levels: Tensor | None = None
        if isinstance(weight, Codes):
            self._copy_codes(weight)
        elif quantization is None:
            self._float_dtype = weight.dtype
            self._allocate(_FLOAT_FORMATS[weight.dtype])
            self._copy_floats(weight)
        else:
            self._levels = quantization.levels
            self._allocate(NativeFormat.INT8 if self._levels is None else NativeFormat.NIBBLE)
            self._quantize(weight, quantization)

    @property
    def inputs_key(self) -> object:
        """Return a key that is equal for matrices that can share one prepared copy of an input."""
        input_format = self.format
        if input_format == NativeFormat.NIBBLE:
            input_format = NativeFormat.INT8
        if self._input_order is None:
            return input_format, None
        return input_format, self._input_order.numpy().tobytes()

    def multiply(self, x: Tensor) -> Tensor:
        # A step of the generic runner makes hundreds of these calls, so this avoids numpy.
        *batch_shape, width = x.shape
        if width != self.shape[1] or not x.is_cpu:
            raise ValueError(f"cannot multiply {tuple(x.shape)} by a matrix of {self.shape}")
        if x.dtype is not torch.float32:
            x = x.float()
        x = x.contiguous()
        y = x.new_empty(*batch_shape, self.shape[0])
        self._run_matmul(x.data_ptr(), math.prod(batch_shape), y.data_ptr())
        return y

    def rows(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self.rows_array(ids.tolist()))

    def assign(self, weight: Tensor) -> None:
        if self.format in _FLOAT_FORMATS.values():
            self._copy_floats(weight)
        elif self.format == NativeFormat.AFFINE:
            raise NotImplementedError(SAVED_CODES_ARE_READ_ONLY)
        else:
            absmax = block_absmax(weight)
            self._quantize(weight, BlockScales(ranges=absmax, scales=absmax, levels=self._levels))

    # The fused runner calls the next two methods, because each torch operation costs microseconds.

    def multiply_array(self, x: Floats) -> Floats:
        """Return `x @ matrix.T` for a numpy array."""
        if x.shape[-1] != self.shape[1]:
            raise ValueError(f"cannot multiply {x.shape} by a matrix of {self.shape}")
        x = np.ascontiguousarray(x, np.float32)
        y = np.empty((*x.shape[:-1], self.shape[0]), np.float32)
        self._run_matmul(x.ctypes.data, x.size // self.shape[1], y.ctypes.data)
        return y

    def rows_array(self, ids: list[int]) -> Floats:
        """Return the given rows as a numpy array of float32."""
        if ids and (min(ids) < 0 or max(ids) >= self.shape[0]):
            raise IndexError("index out of range of the embedding")
        int64_ids = array("q", ids)
        ids_address, _ = int64_ids.buffer_info()
        rows = np.empty((len(ids), self.shape[1]), np.float32)
        self.kernels.unpack_rows(self.struct, ids_address, len(ids), rows.ctypes.data)
        return rows

    def _run_matmul(self, input_address: int, num_rows: int, output_address: int) -> None:
        if num_rows == 0:
            return
        kernels = self.kernels
        workspace = kernels.workspace(kernels.linear_workspace_bytes(self.struct, num_rows))
        kernels.linear(
            kernels.context, self.struct, input_address, num_rows, output_address, workspace
        )

    def _allocate(self, layout: NativeFormat, span: int = BLOCK_SIZE) -> None:
        """Reserve zeroed memory. `span` is the number of inputs that share a scale."""
        rows, columns = self.shape
        self.format = layout
        self.struct = structures.Matrix(format=layout, rows=rows, cols=columns, span=span)
        self.nbytes: int = self.kernels.matrix_bytes(self.struct)
        self._data = torch.from_numpy(self.kernels.allocate(self.nbytes))
        self.struct.data = self._data.data_ptr()

    def _copy_floats(self, weight: Tensor) -> None:
        """Copy a float weight into tiles, each of which is a transposed run of 16 rows."""
        # The bfloat16 layout keeps two consecutive inputs together, so it moves them as one int32.
        element_type = torch.int32 if self.format == NativeFormat.BF16 else self._float_dtype
        for first_row, slab in slabs(weight, self._float_dtype):
            padding = (0, -self.shape[1] % BLOCK_SIZE, 0, -len(slab) % _TILE)
            padded = torch.nn.functional.pad(slab, padding) if any(padding) else slab
            new_tiles = padded.view(element_type).unflatten(0, (-1, _TILE)).mT
            all_tiles = self._data.view(element_type).view(-1, *new_tiles.shape[1:])
            first_tile = first_row // _TILE
            all_tiles[first_tile : first_tile + len(new_tiles)] = new_tiles

    def _quantize(self, weight: Tensor, quantization: BlockScales) -> None:
        """Round a float weight to the nearest levels, and store the codes and scales."""
        block_scales = self._split_scales(quantization.scales, quantization.levels)
        ranges = quantization.ranges.float().contiguous()
        if quantization.levels is None:
            midpoints = torch.empty(0)
        else:
            levels = quantization.levels.float()
            midpoints = (levels[:-1] + levels[1:]) / 2
        for first_row, slab in slabs(weight):
            self.kernels.quantize(
                self.kernels.context,
                self.struct,
                first_row,
                len(slab),
                slab.data_ptr(),
                ranges[first_row].data_ptr(),
                block_scales[first_row].data_ptr(),
                midpoints.data_ptr(),
            )

    def _copy_codes(self, codes: Codes) -> None:
        """Rearrange saved codes into tiles, without rounding them again."""
        layout = native_format(codes)
        assert layout is not None
        padded_width = math.ceil(self.shape[1] / BLOCK_SIZE) * BLOCK_SIZE
        group_size = padded_width if codes.group_size >= self.shape[1] else codes.group_size
        span = _span_for(layout, group_size)
        self._allocate(layout, span)

        # A group that is longer than a span has its scale repeated for each span.
        num_groups = codes.scales.shape[1]
        group_of_span = torch.arange(0, padded_width, span) // group_size
        groups: Tensor | slice = slice(None)
        if len(group_of_span) != num_groups:
            groups = group_of_span.clamp(max=num_groups - 1)

        levels = None
        if layout == NativeFormat.NIBBLE and codes.levels is not None:
            levels = codes.levels
            self._levels = levels.sort().values
        span_scales = self._split_scales(codes.scales[:, groups].float(), levels)
        span_zeros = span_scales  # Only the affine layout reads zero points.
        if codes.zeros is not None:
            span_zeros = codes.zeros[:, groups].byte().contiguous()
        if codes.input_order is not None:
            self._store_input_order(codes.input_order)

        source = structures.Codes(
            data=codes.data.data_ptr(),
            row_at=codes.row_offsets.data_ptr(),
            col_at=codes.column_offsets.data_ptr(),
            scales=span_scales.data_ptr(),
            zeros=span_zeros.data_ptr(),
            bits=codes.bits,
            flip=codes.offset_xor,
        )
        self.kernels.pack_codes(self.kernels.context, self.struct, source)

    def _store_input_order(self, input_order: Tensor) -> None:
        memory = torch.from_numpy(self.kernels.allocate(torch.int32.itemsize * len(input_order)))
        self._input_order = memory.view(torch.int32).copy_(input_order)
        self.struct.order = self._input_order.data_ptr()

    def _split_scales(self, scales: Tensor, levels: Tensor | None) -> Tensor:
        """Store the matrix's own scale and codebook, and return the block scales relative to it.

        Block scales are float16, in which small ones would underflow without a common factor.
        """
        common_factor = max(float(scales.abs().max()), TINY_SCALE) / _LARGEST_STORED_SCALE
        if levels is not None:
            code_of_one = _best_codebook_multiplier(levels)
            self.struct.codebook[:] = (levels * code_of_one).round().int().tolist()
        elif self.format == NativeFormat.AFFINE:
            code_of_one = 1.0
        else:
            code_of_one = INT8_MAX
        self.struct.scale = common_factor / code_of_one
        return (scales / common_factor).half().contiguous()


def _span_for(layout: NativeFormat, group_size: int) -> int:
    """Return how many inputs share one stored scale, for codes in groups of the given size."""
    if layout != NativeFormat.AFFINE:
        return BLOCK_SIZE
    if group_size % BLOCK_SIZE == 0:
        return group_size
    return _HALF_BLOCK


def _best_codebook_multiplier(levels: Tensor) -> float:
    """Return the factor by which the levels lose least when they are rounded to int8."""
    candidates = torch.linspace(96, INT8_MAX, 3101)[:, None]  # They are 0.01 apart.
    rounded_levels = (levels * candidates).round() / candidates
    errors = (rounded_levels - levels).square().sum(1)
    return float(candidates[errors.argmin()])


def low_rank_tiles(kernels: Kernels, weight: Tensor) -> Tensor:
    """Pack the A or B matrix of a LoRA adapter into tiles, for the kernels' low-rank matmul."""
    padding = (0, weight.shape[1] % 2, 0, -len(weight) % _TILE)
    padded = torch.nn.functional.pad(weight, padding)
    tiles = padded.reshape(-1, _TILE, padded.shape[1]).mT
    memory = torch.from_numpy(kernels.allocate(tiles.nbytes)).view(weight.dtype)
    return memory.view(tiles.shape).copy_(tiles)
