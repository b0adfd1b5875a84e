"""This module packs weight matrices for the C kernels. csrc/tokenwell.h defines the layouts."""

import math
from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker.kernels import structures
from worker.kernels.library import Floats, Kernels
from worker.quantization.linear.base import SAVED_CODES_ARE_READ_ONLY
from worker.quantization.linear.codes import Codes
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.linear.native_codes import (
    LARGEST_STORED_SCALE,
    StoredScales,
    block_format_scales,
    native_format,
)
from worker.quantization.scales import (
    BLOCK_SIZE,
    INT8_MAX,
    TINY_SCALE,
    BlockScales,
    block_absmax,
    slabs,
)

TILE = 16  # So many rows are stored side by side, one for each vector lane.
_FEW_ROWS = 32

_FLOAT_FORMATS = {
    torch.float32: NativeFormat.F32,
    torch.float16: NativeFormat.F16,
    torch.bfloat16: NativeFormat.BF16,
}
FLOAT_DTYPES = {layout: dtype for dtype, layout in _FLOAT_FORMATS.items()}


class NativeMatrix:
    """This matrix is packed for the C kernels.

    A float weight is held exactly, or is rounded as `quantization` says. Saved codes are held
    unchanged, and `native_format` must have a layout for them. An int8 matrix `in_planes` has the
    same values as any other, and also offers `upper_bounds` and `refine_top_k`.
    """

    device = torch.device("cpu")

    def __init__(
        self,
        kernels: Kernels,
        weight: Tensor | Codes,
        quantization: BlockScales | None = None,
        *,
        in_planes: bool = False,
    ) -> None:
        self.kernels = kernels
        self.shape = (weight.shape[0], weight.shape[1])
        self._input_order: Tensor | None = None
        self._levels: Tensor | None = None
        if isinstance(weight, Codes):
            self._copy_codes(weight)
        elif quantization is None:
            self._allocate(_FLOAT_FORMATS[weight.dtype])
            self._copy_floats(weight)
        else:
            self._levels = quantization.levels
            int8_layout = NativeFormat.PLANES if in_planes else NativeFormat.INT8
            self._allocate(int8_layout if self._levels is None else NativeFormat.NIBBLE)
            self._quantize(weight, quantization)

    @classmethod
    def empty(cls, kernels: Kernels, layout: dict[str, Any]) -> "NativeMatrix":
        """Return a matrix with another's `layout()`. The caller must fill its `buffers()`."""
        matrix = cls.__new__(cls)
        matrix.kernels = kernels
        matrix.shape = (layout["rows"], layout["columns"])
        matrix._levels = None if layout["levels"] is None else torch.tensor(layout["levels"])
        matrix._input_order = None
        matrix._allocate(NativeFormat(layout["format"]), layout["span"])
        matrix.struct.scale = layout["scale"]
        matrix.struct.codebook[:] = layout["codebook"]
        if layout["has_input_order"]:
            matrix._store_input_order(torch.arange(layout["columns"]))
        return matrix

    def layout(self) -> dict[str, Any]:
        """Return all that the matrix holds besides its `buffers()`, as JSON values."""
        return {
            "rows": self.shape[0],
            "columns": self.shape[1],
            "format": int(self.format),
            "span": self.struct.span,
            "scale": self.struct.scale,
            "codebook": list(self.struct.codebook),
            "levels": None if self._levels is None else self._levels.tolist(),
            "has_input_order": self._input_order is not None,
        }

    def buffers(self) -> list[memoryview]:
        """Return the memory of the packed weights, and of any order of the inputs."""
        tensors = [self._data] if self._input_order is None else [self._data, self._input_order]
        return [tensor.numpy().data for tensor in tensors]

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
        if self.format in FLOAT_DTYPES:
            self._copy_floats(weight)
        elif self.format.is_block_format:
            raise NotImplementedError(SAVED_CODES_ARE_READ_ONLY)
        else:
            absmax = block_absmax(weight)
            self._quantize(weight, BlockScales(ranges=absmax, scales=absmax, levels=self._levels))

    # The fused runner calls the methods below, because each torch operation costs microseconds.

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
        kernels = self.kernels
        unpack = kernels.unpack_few_rows if len(ids) <= _FEW_ROWS else kernels.unpack_rows
        unpack(self.struct, ids_address, len(ids), rows.ctypes.data)
        return rows

    def upper_bounds(self, x: Floats, outlier_ratio: float) -> Floats:
        """Return values that none of `multiply_array(x)` exceeds, from about half of the bytes."""
        assert self.format == NativeFormat.PLANES
        if x.shape[1:] != self.shape[1:] or len(x) > structures.MAX_BOUND_ROWS:
            raise ValueError(f"cannot bound the product of {x.shape} and a matrix of {self.shape}")
        x = np.ascontiguousarray(x, np.float32)
        y = np.empty((len(x), self.shape[0]), np.float32)
        workspace = self._workspace(len(x))
        self.kernels.linear_bounds(
            self.kernels.context,
            self.struct,
            x.ctypes.data,
            len(x),
            outlier_ratio,
            y.ctypes.data,
            workspace,
        )
        return y

    def refine_top_k(self, x: Floats, ranking: structures.TopKParams, bounds: Floats) -> int:
        """Replace one input row's bounds by exact outputs, wherever they may be among the k best.

        Return the number of tiles that this read.
        """
        assert (len(bounds), len(x)) == self.shape and 0 < ranking.k <= structures.MAX_TOP_K
        x = np.ascontiguousarray(x, np.float32)
        kernels = self.kernels
        workspace = self._workspace(1)
        num_tiles: int = kernels.linear_top_k(
            kernels.context, self.struct, x.ctypes.data, ranking, bounds.ctypes.data, workspace
        )
        return num_tiles

    def _workspace(self, num_rows: int) -> int:
        return self.kernels.workspace(self.kernels.linear_workspace_bytes(self.struct, num_rows))

    def _run_matmul(self, input_address: int, num_rows: int, output_address: int) -> None:
        if num_rows == 0:
            return
        kernels = self.kernels
        workspace = self._workspace(num_rows)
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
        float_dtype = FLOAT_DTYPES[self.format]
        # The bfloat16 layout keeps two consecutive inputs together, so it moves them as one int32.
        element_type = torch.int32 if self.format == NativeFormat.BF16 else float_dtype
        for first_row, slab in slabs(weight, float_dtype):
            padding = (0, -self.shape[1] % BLOCK_SIZE, 0, -len(slab) % TILE)
            padded = torch.nn.functional.pad(slab, padding) if any(padding) else slab
            new_tiles = padded.view(element_type).unflatten(0, (-1, TILE)).mT
            all_tiles = self._data.view(element_type).view(-1, *new_tiles.shape[1:])
            first_tile = first_row // TILE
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
        if layout.is_block_format:
            stored = self._allocate_block_format(layout, codes)
        else:
            stored = self._allocate_for_levels(layout, codes)
        if codes.input_order is not None:
            self._store_input_order(codes.input_order)

        has_zero_point_128 = codes.bits == 8 and codes.levels is None
        source = structures.Codes(
            data=codes.data.data_ptr(),
            row_at=codes.row_offsets.data_ptr(),
            col_at=codes.column_offsets.data_ptr(),
            high_col_at=_address(codes.high_offsets),
            scales=stored.scales.data_ptr(),
            mins=_address(stored.mins),
            sub_scales=_address(stored.sub_scales),
            sub_mins=_address(stored.sub_mins),
            bits=codes.bits,
            high_bits=codes.high_bits,
            flip=codes.offset_xor,
            code_xor=128 if has_zero_point_128 else 0,
        )
        self.kernels.pack_codes(self.kernels.context, self.struct, source)

    def _allocate_block_format(self, layout: NativeFormat, codes: Codes) -> StoredScales:
        """Reserve a matrix whose spans are the groups of the codes, and return their scales."""
        columns = self.shape[1]
        padded_width = math.ceil(columns / BLOCK_SIZE) * BLOCK_SIZE
        self._allocate(layout, padded_width if codes.group_size >= columns else codes.group_size)
        stored = block_format_scales(codes, layout)
        self.struct.scale = stored.common_factor
        if codes.bits == 4 and codes.levels is not None:
            self.struct.codebook[:] = codes.levels.int().tolist()
        return stored

    def _allocate_for_levels(self, layout: NativeFormat, codes: Codes) -> StoredScales:
        """Reserve an INT8 or NIBBLE matrix, and return the scale of each of its blocks."""
        self._allocate(layout)
        levels = codes.levels if layout == NativeFormat.NIBBLE else None
        if levels is not None:
            self._levels = levels.sort().values
        group_of_block = torch.arange(0, self.shape[1], BLOCK_SIZE) // codes.group_size
        return StoredScales(self._split_scales(codes.scales[:, group_of_block].float(), levels))

    def _store_input_order(self, input_order: Tensor) -> None:
        memory = torch.from_numpy(self.kernels.allocate(torch.int32.itemsize * len(input_order)))
        self._input_order = memory.view(torch.int32).copy_(input_order)
        self.struct.order = self._input_order.data_ptr()

    def _split_scales(self, scales: Tensor, levels: Tensor | None) -> Tensor:
        """Store the matrix's own scale and codebook, and return the block scales relative to it.

        Block scales are float16, in which small ones would underflow without a common factor.
        """
        common_factor = max(float(scales.abs().max()), TINY_SCALE) / LARGEST_STORED_SCALE
        if levels is not None:
            code_of_one = _best_codebook_multiplier(levels, self.kernels.max_codebook_value)
            self.struct.codebook[:] = (levels * code_of_one).round().int().tolist()
        else:
            code_of_one = INT8_MAX
        self.struct.scale = common_factor / code_of_one
        return (scales / common_factor).half().contiguous()


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _best_codebook_multiplier(levels: Tensor, max_value: int) -> float:
    """Return the factor with which the levels lose least as integers of at most `max_value`."""
    candidates = torch.arange(75 * max_value, 100 * max_value + 50)[:, None] / 100
    candidates /= levels.abs().max().clamp(min=1)  # A checkpoint may bring its own levels.
    rounded_levels = (levels * candidates).round() / candidates
    errors = (rounded_levels - levels).square().sum(1)
    return float(candidates[errors.argmin()])


def low_rank_tiles(kernels: Kernels, weight: Tensor) -> Tensor:
    """Pack the A or B matrix of a LoRA adapter into tiles, for the kernels' low-rank matmul."""
    padding = (0, weight.shape[1] % 2, 0, -len(weight) % TILE)
    padded = torch.nn.functional.pad(weight, padding)
    tiles = padded.reshape(-1, TILE, padded.shape[1]).mT
    memory = torch.from_numpy(kernels.allocate(tiles.nbytes)).view(weight.dtype)
    return memory.view(tiles.shape).copy_(tiles)
