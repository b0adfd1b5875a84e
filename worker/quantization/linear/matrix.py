"""Weight matrices in the forms that multiply fast. csrc/tokenwell.h draws the layouts."""

import math
from array import array
from enum import IntEnum
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from worker.kernels import structures
from worker.kernels.library import Floats, Kernels
from worker.quantization.linear.codes import FIXED, Codes
from worker.quantization.scales import BLOCK, Quantization, block_ranges, slabs

_TILE = 16


class WeightFormat(IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    INT8 = 3
    NIBBLE = 4
    AFFINE = 5


_FLOAT_FORMATS = {
    torch.float32: WeightFormat.F32,
    torch.float16: WeightFormat.F16,
    torch.bfloat16: WeightFormat.BF16,
}


class Matrix(Protocol):
    shape: tuple[int, int]
    nbytes: int

    @property
    def device(self) -> torch.device: ...

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ matrix.T`, in the type that it was computed in."""

    def rows(self, ids: Tensor) -> Tensor:
        """The given rows, in floats."""

    def assign(self, weight: Tensor) -> None:
        """Hold other values, in the same form."""


class NativeMatrix:
    """A matrix packed for the C kernels: exactly, or rounded as `quantization` says.

    Saved codes stay as they are, if `native_format` has a format for them.
    """

    device = torch.device("cpu")

    def __init__(
        self, kernels: Kernels, weight: Tensor | Codes, quantization: Quantization | None = None
    ) -> None:
        self.kernels = kernels
        self.shape = (weight.shape[0], weight.shape[1])
        self.order: Tensor | None = None
        if isinstance(weight, Codes):
            self._fill(weight)
        elif quantization is None:
            self._dtype = weight.dtype
            self._allocate(_FLOAT_FORMATS[weight.dtype])
            self._copy(weight)
        else:
            self._levels = quantization.levels
            self._allocate(
                WeightFormat.INT8 if quantization.levels is None else WeightFormat.NIBBLE
            )
            self._quantize(weight, quantization)

    @property
    def inputs_key(self) -> object:
        """Equal for matrices that take their inputs in the same form."""
        form = WeightFormat.INT8 if self.format == WeightFormat.NIBBLE else self.format
        return form, None if self.order is None else self.order.numpy().tobytes()

    def multiply(self, x: Tensor) -> Tensor:
        # Hundreds of these make a step of the generic runner, so it takes no detour through numpy.
        *rows, width = x.shape
        if width != self.shape[1] or not x.is_cpu:
            raise ValueError(f"cannot multiply {tuple(x.shape)} by a matrix of {self.shape}")
        x = (x if x.dtype is torch.float32 else x.float()).contiguous()
        y = x.new_empty(*rows, self.shape[0])
        self._multiply(x.data_ptr(), math.prod(rows), y.data_ptr())
        return y

    def rows(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self.rows_array(ids.tolist()))

    def assign(self, weight: Tensor) -> None:
        if self.format < WeightFormat.INT8:
            self._copy(weight)
        elif self.format == WeightFormat.AFFINE:
            raise NotImplementedError(FIXED)
        else:
            ranges = block_ranges(weight)
            self._quantize(weight, Quantization(ranges, ranges, self._levels))

    # The fused runner calls these two directly: each torch operation would cost it microseconds.

    def multiply_array(self, x: Floats) -> Floats:
        if x.shape[-1] != self.shape[1]:
            raise ValueError(f"cannot multiply {x.shape} by a matrix of {self.shape}")
        x = np.ascontiguousarray(x, np.float32)
        y = np.empty((*x.shape[:-1], self.shape[0]), np.float32)
        self._multiply(x.ctypes.data, x.size // self.shape[1], y.ctypes.data)
        return y

    def rows_array(self, ids: list[int]) -> Floats:
        if ids and not 0 <= min(ids) <= max(ids) < self.shape[0]:
            raise IndexError("index out of range of the embedding")
        packed, out = array("q", ids), np.empty((len(ids), self.shape[1]), np.float32)
        self.kernels.unpack(self.struct, packed.buffer_info()[0], len(ids), out.ctypes.data)
        return out

    def _multiply(self, x: int, count: int, y: int) -> None:
        if count:
            k = self.kernels
            k.linear(
                k.context, self.struct, x, count, y, k.workspace(k.linear_bytes(self.struct, count))
            )

    def _allocate(self, form: WeightFormat, span: int = BLOCK) -> None:
        self.format, (rows, cols) = form, self.shape
        self.struct = structures.Matrix(format=form, rows=rows, cols=cols, span=span)
        self.nbytes: int = self.kernels.matrix_bytes(self.struct)
        self._data = torch.from_numpy(self.kernels.allocate(self.nbytes))
        self.struct.data = self._data.data_ptr()

    def _copy(self, weight: Tensor) -> None:
        cell = (
            torch.int32 if self.format == WeightFormat.BF16 else self._dtype
        )  # bfloat16 goes in pairs
        for first, slab in slabs(weight, self._dtype):
            padding = (0, -self.shape[1] % BLOCK, 0, -len(slab) % _TILE)
            slab = torch.nn.functional.pad(slab, padding) if any(padding) else slab
            source = slab.view(cell).unflatten(0, (-1, _TILE)).mT
            tiles = self._data.view(cell).view(-1, *source.shape[1:])
            tiles[first // _TILE : first // _TILE + len(source)] = source

    def _quantize(self, weight: Tensor, how: Quantization) -> None:
        scales, ranges = self._scaled(how.scales, how.levels), how.ranges.float().contiguous()
        levels = torch.empty(1) if how.levels is None else how.levels.float()
        bounds = (levels[:-1] + levels[1:]) / 2
        for first, slab in slabs(weight):
            buffers = (slab, ranges[first], scales[first], bounds)
            addresses = (buffer.data_ptr() for buffer in buffers)
            self.kernels.quantize(self.kernels.context, self.struct, first, len(slab), *addresses)

    def _fill(self, codes: Codes) -> None:
        form, padded = native_format(codes), -(-self.shape[1] // BLOCK) * BLOCK
        assert form is not None
        group = padded if codes.group >= self.shape[1] else codes.group
        span = BLOCK if form != WeightFormat.AFFINE else BLOCK // 2 if group % BLOCK else group
        self._allocate(form, span)
        levels = codes.levels if form == WeightFormat.NIBBLE else None
        self._levels = None if levels is None else levels.sort().values
        groups = (torch.arange(0, padded, span) // group).clamp(max=codes.scales.shape[1] - 1)
        each = slice(None) if len(groups) == codes.scales.shape[1] else groups
        scales = self._scaled(codes.scales[:, each].float(), levels)
        zeros = scales if codes.zeros is None else codes.zeros[:, each].byte().contiguous()
        if codes.order is not None:
            memory = torch.from_numpy(self.kernels.allocate(4 * len(codes.order)))
            self.order = memory.view(torch.int32).copy_(codes.order)
            self.struct.order = self.order.data_ptr()
        given = structures.Codes(
            data=codes.data.data_ptr(),
            row_at=codes.row_at.data_ptr(),
            col_at=codes.col_at.data_ptr(),
            scales=scales.data_ptr(),
            zeros=zeros.data_ptr(),
            bits=codes.bits,
            flip=codes.flip,
        )
        self.kernels.fill(self.kernels.context, self.struct, given)

    def _scaled(self, scales: Tensor, levels: Tensor | None) -> Tensor:
        """Scales as float16 multiples of one number for the matrix, so that none underflows."""
        unit = max(float(scales.abs().max()), 1e-30) / 32768
        one = 1.0 if self.format == WeightFormat.AFFINE else 127.0
        if levels is not None:
            # The codebook is held in int8: let 1.0 be whatever rounds its levels best.
            ones = torch.linspace(96, 127, 3101)[:, None]
            errors = ((levels * ones).round() / ones - levels).square().sum(1)
            one = float(ones[errors.argmin()])
            self.struct.codebook[:] = (levels * one).round().int().tolist()
        self.struct.scale = unit / one
        return (scales / unit).half().contiguous()


def native_format(codes: Codes) -> WeightFormat | None:
    whole_rows = codes.group >= codes.shape[1]
    if codes.levels is None:
        fits = codes.bits <= 4 and (whole_rows or codes.group % (BLOCK // 2) == 0)
        return WeightFormat.AFFINE if fits else None
    if whole_rows or codes.group % BLOCK == 0:
        return (
            WeightFormat.INT8 if codes.bits == 8 else WeightFormat.NIBBLE
        )  # those of 8 bits are int8's
    return None


def low_rank_tiles(kernels: Kernels, weight: Tensor) -> Tensor:
    """One of a delta's matrices."""
    padded = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2, 0, -len(weight) % _TILE))
    tiles = padded.reshape(-1, _TILE, padded.shape[1]).mT
    memory = torch.from_numpy(kernels.allocate(tiles.nbytes)).view(weight.dtype)
    return memory.view(tiles.shape).copy_(tiles)


class TorchMatrix:
    """int8 with a scale per row, for torch's own operations, when the C kernels are not built."""

    device = torch.device("cpu")
    _FEW_ROWS = 48  # beyond this, unpacking for a float32 product is faster

    def __init__(self, weight: Tensor) -> None:
        self.shape = (weight.shape[0], weight.shape[1])
        self._padding = -self.shape[1] % BLOCK  # torch's kernel reads whole vectors
        self._codes = torch.zeros(len(weight), self.shape[1] + self._padding, dtype=torch.int8)
        self._scales = torch.empty(len(weight))
        self._ones = torch.ones(len(weight), dtype=torch.bfloat16)
        self.nbytes = self._codes.nbytes
        self.assign(weight)

    def assign(self, weight: Tensor) -> None:
        for first, slab in slabs(weight):
            rows = slice(first, first + len(slab))
            self._scales[rows] = slab.abs().amax(1).clamp(min=1e-30) / 127
            self._codes[rows, : self.shape[1]] = (slab / self._scales[rows, None]).round()

    def multiply(self, x: Tensor) -> Tensor:
        flat = torch.nn.functional.pad(x.reshape(-1, self.shape[1]), (0, self._padding))
        if len(flat) <= self._FEW_ROWS:
            y = torch._weight_int8pack_mm(flat.bfloat16().contiguous(), self._codes, self._ones)
        else:
            y = torch.cat([flat.float() @ slab.T for _, slab in slabs(self._codes)], 1)
        return (y * self._scales).view(*x.shape[:-1], self.shape[0])

    def rows(self, ids: Tensor) -> Tensor:
        return self._codes[ids, : self.shape[1]] * self._scales[ids, None]
