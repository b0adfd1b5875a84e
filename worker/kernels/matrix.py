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
from worker.kernels.quantize import BLOCK, Quantization, block_ranges, slabs

_TILE = 16


class Format(IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    INT8 = 3
    NIBBLE = 4


_FLOAT_FORMATS = {torch.float32: Format.F32, torch.float16: Format.F16, torch.bfloat16: Format.BF16}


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
    """A matrix packed for the C kernels: exactly, or rounded as `quantization` says."""

    device = torch.device("cpu")

    def __init__(
        self, kernels: Kernels, weight: Tensor, quantization: Quantization | None = None
    ) -> None:
        self.kernels = kernels
        self.shape = (weight.shape[0], weight.shape[1])
        if quantization is None:
            self.format = _FLOAT_FORMATS[weight.dtype]
        else:
            self.format = Format.INT8 if quantization.levels is None else Format.NIBBLE
        self.struct = structures.Matrix(format=self.format, rows=self.shape[0], cols=self.shape[1])
        self.nbytes: int = kernels.matrix_bytes(self.struct)
        self._data = torch.from_numpy(kernels.allocate(self.nbytes))
        self.struct.data = self._data.data_ptr()
        self._dtype, self._levels = weight.dtype, quantization.levels if quantization else None
        if quantization is None:
            self._copy(weight)
        else:
            self._quantize(weight, quantization)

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
        if self.format < Format.INT8:
            self._copy(weight)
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

    def _copy(self, weight: Tensor) -> None:
        together = 2 if self.format == Format.BF16 else 1
        runs = -(-self.shape[1] // BLOCK) * BLOCK // together
        tiles = self._data.view(self._dtype).view(-1, runs, _TILE, together).transpose(1, 2)
        for first, slab in slabs(weight):
            slab = torch.nn.functional.pad(slab, (0, -self.shape[1] % BLOCK, 0, -len(slab) % _TILE))
            slab = slab.reshape(-1, *tiles.shape[1:])
            tiles[first // _TILE : first // _TILE + len(slab)] = slab

    def _quantize(self, weight: Tensor, how: Quantization) -> None:
        # Scales are float16 multiples of one number per matrix, so none underflows.
        unit = max(float(how.scales.abs().max()), 1e-30) / 32768
        scales, ranges = (how.scales / unit).half().contiguous(), how.ranges.float().contiguous()
        bounds, one = torch.empty(0), 127.0
        if how.levels is not None:
            bounds = (how.levels[:-1] + how.levels[1:]).float() / 2
            # The codebook is held in int8: let 1.0 be whatever rounds its levels best.
            ones = torch.linspace(96, 127, 3101)[:, None]
            errors = ((how.levels * ones).round() / ones - how.levels).square().sum(1)
            one = float(ones[errors.argmin()])
            self.struct.codebook[:] = (how.levels * one).round().int().tolist()
        self.struct.scale = unit / one
        for first, slab in slabs(weight):
            buffers = (slab, ranges[first], scales[first], bounds)
            addresses = (buffer.data_ptr() for buffer in buffers)
            self.kernels.quantize(self.kernels.context, self.struct, first, len(slab), *addresses)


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
