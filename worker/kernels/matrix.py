"""Weight matrices in the forms that multiply fast. csrc/tokenwell.h draws the layouts."""

from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

from worker.kernels.library import CMatrix, Kernels
from worker.kernels.quantize import BLOCK, Quantization, slabs

_TILE = 16
_SCALE_BYTES = 2 * _TILE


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

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ matrix.T`, in float32."""

    def rows(self, ids: Tensor) -> Tensor:
        """The given rows, in float32."""


class NativeMatrix:
    """A matrix packed for the C kernels: exactly, or rounded as `quantization` says."""

    def __init__(
        self, kernels: Kernels, weight: Tensor, quantization: Quantization | None = None
    ) -> None:
        self.kernels = kernels
        self.shape = (weight.shape[0], weight.shape[1])
        if quantization is None:
            self.format = _FLOAT_FORMATS[weight.dtype]
        else:
            self.format = Format.INT8 if quantization.levels is None else Format.NIBBLE
        self.struct = CMatrix(None, None, self.format, *self.shape)
        self.nbytes: int = kernels.matrix_bytes(self.struct)
        self._data = torch.from_numpy(kernels.allocate(self.nbytes))
        self._blocks = -(-self.shape[1] // BLOCK)
        self._dtype = weight.dtype
        self.struct.data = self._data.data_ptr()
        if quantization is None:
            self._copy(weight)
        else:
            self._quantize(weight, quantization)

    def multiply(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.shape[1]:
            raise ValueError(f"cannot multiply {tuple(x.shape)} by a matrix of {self.shape}")
        x = x.float().contiguous()
        y = x.new_empty((*x.shape[:-1], self.shape[0]))
        if count := x.numel() // self.shape[1]:
            kernels = self.kernels
            scratch = kernels.workspace(kernels.linear_bytes(self.struct, count))
            kernels.linear(kernels.context, self.struct, x.data_ptr(), count, y.data_ptr(), scratch)
        return y

    def rows(self, ids: Tensor) -> Tensor:
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < self.shape[0]:
            raise IndexError("index out of range of the embedding")
        tile, lane = ids // _TILE, ids % _TILE
        if self.format < Format.INT8:
            return self._float_tiles()[tile, lane].flatten(1)[:, : self.shape[1]].float()
        size = _SCALE_BYTES + _TILE * BLOCK // (2 if self.format == Format.NIBBLE else 1)
        blocks = self._data.view(-1, self._blocks, size)
        scales = blocks[..., :_SCALE_BYTES].view(torch.float16)[tile, :, lane].float()
        codes = blocks[..., _SCALE_BYTES:].unflatten(-1, (-1, _TILE, 4))[tile, :, :, lane]
        if self.format == Format.NIBBLE:
            codebook = torch.tensor(list(self.struct.codebook), dtype=torch.int8)
            codes = codebook[torch.cat([codes & 15, codes >> 4], -1).long()]
        values = codes.view(torch.int8).flatten(2) * (scales * self.struct.scale)[..., None]
        result: Tensor = values.flatten(1)[:, : self.shape[1]]
        return result

    def _float_tiles(self) -> Tensor:
        """A view of the storage as [tile, lane, run, inputs that lie together]."""
        together = 2 if self.format == Format.BF16 else 1
        runs = self._blocks * BLOCK // together
        return self._data.view(self._dtype).view(-1, runs, _TILE, together).transpose(1, 2)

    def _copy(self, weight: Tensor) -> None:
        tiles = self._float_tiles()
        for first, slab in slabs(weight):
            slab = torch.nn.functional.pad(slab, (0, -self.shape[1] % BLOCK, 0, -len(slab) % _TILE))
            slab = slab.reshape(-1, *tiles.shape[1:])
            tiles[first // _TILE : first // _TILE + len(slab)] = slab

    def _quantize(self, weight: Tensor, how: Quantization) -> None:
        # Scales are float16 multiples of one number per matrix, so none underflows.
        unit = max(float(how.scales.abs().max()), 1e-30) / 32768
        self.struct.scale = unit / 127
        scales, ranges = (how.scales / unit).half().contiguous(), how.ranges.float().contiguous()
        bounds = torch.empty(0)
        if how.levels is not None:
            bounds = (how.levels[:-1] + how.levels[1:]).float() / 2
            self.struct.codebook[:] = (how.levels * 127).round().int().tolist()
        for first, slab in slabs(weight):
            buffers = (slab, ranges[first], scales[first], bounds)
            addresses = (buffer.data_ptr() for buffer in buffers)
            self.kernels.quantize(self.kernels.context, self.struct, first, len(slab), *addresses)


class TorchMatrix:
    """int8 with a scale per row, for torch's own operations, when the C kernels are not built."""

    _FEW_ROWS = 48  # beyond this, unpacking for a float32 product is faster

    def __init__(self, weight: Tensor) -> None:
        self.shape = (weight.shape[0], weight.shape[1])
        self._padding = -self.shape[1] % BLOCK  # torch's kernel reads whole vectors
        self._codes = torch.zeros(len(weight), self.shape[1] + self._padding, dtype=torch.int8)
        self._scales = torch.empty(len(weight))
        self._ones = torch.ones(len(weight), dtype=torch.bfloat16)
        self.nbytes = self._codes.nbytes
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
