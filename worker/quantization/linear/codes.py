"""`Codes` describes a matrix that was saved quantized, in one way for every quantizer's layout."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from worker.quantization.linear.base import SAVED_CODES_ARE_READ_ONLY
from worker.quantization.scales import SLAB_VALUES, QuantState


@dataclass(frozen=True)
class Codes:
    """A code is the small integer that stands for one weight.

    The code of row r and column k is at bit `(row_offsets[r] + column_offsets[k]) ^ offset_xor`
    of `data`. Its weight is `levels[code] * scale` if there are levels, and otherwise
    `(code - zero) * scale`. Each group of `group_size` columns has its own scale and zero point.
    """

    data: Tensor  # These are the checkpoint's bytes, in one dimension.
    bits: int
    row_offsets: Tensor
    column_offsets: Tensor
    group_size: int
    scales: Tensor  # The shape is [rows, groups].
    zeros: Tensor | None = None  # The zero points have the shape of the scales.
    levels: Tensor | None = None  # This codebook has values within [-1, 1].
    input_order: Tensor | None = None  # With GPTQ's act-order, it names each column's input.
    offset_xor: int = 0  # It is 4 if the first code of each byte is in the high nibble.
    # One of these is set if bitsandbytes can multiply by `data` just as it is.
    nf4_state: QuantState | None = None
    int8_absmax: Tensor | None = None

    def __post_init__(self) -> None:
        """Check the sizes, because the C kernels trust them."""
        rows, columns = self.shape
        scales_shape = (rows, math.ceil(columns / self.group_size))
        for tensor in (self.scales, self.zeros):
            if tensor is not None and tensor.shape != scales_shape:
                raise ValueError(
                    f"its scales do not fit {rows} rows in groups of {self.group_size}"
                )
        last_offset = int(self.row_offsets.max() + self.column_offsets.max())
        if last_offset >= 8 * len(self.data):
            raise ValueError(f"it has too few codes for {rows} by {columns}")
        if not self.scales.sum(dtype=torch.float32).isfinite():
            raise ValueError("its scales hold NaN or infinite values")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_offsets), len(self.column_offsets)

    def row_slabs(self) -> tuple[Tensor, ...]:
        """Split the row indices into slabs, each of which takes a few megabytes as floats."""
        rows, columns = self.shape
        return torch.split(torch.arange(rows), max(1, SLAB_VALUES // columns))

    def integers(self, row_ids: Tensor) -> Tensor:
        """Return the codes of the given rows, one in each byte."""
        bit_offsets = (self.row_offsets[row_ids, None] + self.column_offsets) ^ self.offset_xor
        containing_bytes = self.data[bit_offsets >> 3]
        shifts = (bit_offsets & 7).byte()
        return torch.bitwise_and(containing_bytes >> shifts, 2**self.bits - 1)

    def values(self, row_ids: Tensor) -> Tensor:
        """Dequantize the given rows, with their columns in the order of the inputs."""
        codes = self.integers(row_ids)
        group_of_column = torch.arange(self.shape[1]) // self.group_size
        values = codes.float() if self.levels is None else self.levels[codes.int()]
        if self.zeros is not None:
            values -= self.zeros[row_ids][:, group_of_column]
        values *= self.scales[row_ids][:, group_of_column]
        if self.input_order is None:
            return values
        return values[:, self.input_order.argsort()]

    def all_values(self) -> Tensor:
        """Dequantize the whole matrix."""
        return torch.cat([self.values(row_ids) for row_ids in self.row_slabs()])

    def concatenate(self, other: "Codes") -> "Codes":
        """Append the rows of `other`, as a model does with an expert's gate and up matrices."""
        if not self._has_layout_of(other):
            raise ValueError("two matrices that the model joins are quantized in different ways")
        zeros = [codes.zeros for codes in (self, other) if codes.zeros is not None]
        return replace(
            self,
            data=torch.cat([self.data, other.data]),
            row_offsets=torch.cat([self.row_offsets, other.row_offsets + 8 * len(self.data)]),
            scales=torch.cat([self.scales, other.scales]),
            zeros=torch.cat(zeros) if zeros else None,
            nf4_state=None,
            int8_absmax=None,
        )

    def _has_layout_of(self, other: "Codes") -> bool:
        return (
            self.bits == other.bits
            and self.group_size == other.group_size
            and self.offset_xor == other.offset_xor
            and self.column_offsets.tolist() == other.column_offsets.tolist()
        )


class CodedMatrix:
    """This matrix holds codes on any device, and torch dequantizes them for each matmul.

    That saves memory, but not time.
    """

    def __init__(self, codes: Codes, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = codes.shape
        self._group_size = min(codes.group_size, codes.shape[1])
        self._two_codes_per_byte = codes.bits <= 4 and self._group_size % 2 == 0
        slabs = [self._repack(codes.integers(row_ids)).to(device) for row_ids in codes.row_slabs()]
        self._codes = torch.cat(slabs)
        self._scales = codes.scales.to(device, dtype)[..., None]
        self._zeros: Tensor | None = None
        self._levels: Tensor | None = None
        self._input_order: Tensor | None = None
        self.nbytes: int = self._codes.nbytes + self._scales.nbytes
        if codes.zeros is not None:
            self._zeros = codes.zeros.to(device, dtype)[..., None]
            self.nbytes += self._zeros.nbytes
        if codes.levels is not None:
            self._levels = codes.levels.to(device, dtype)
        if codes.input_order is not None:
            self._input_order = codes.input_order.to(device)

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def multiply(self, x: Tensor) -> Tensor:
        if self._input_order is not None:
            x = x[..., self._input_order]
        return x.to(self._scales.dtype) @ self._dequantize(slice(None)).T

    def rows(self, ids: Tensor) -> Tensor:
        values = self._dequantize(ids)
        if self._input_order is None:
            return values
        return values[:, self._input_order.argsort()]

    def assign(self, weight: Tensor) -> None:
        raise NotImplementedError(SAVED_CODES_ARE_READ_ONLY)

    def _repack(self, codes: Tensor) -> Tensor:
        """Pad rows of codes to whole groups, and put two codes in each byte if they fit."""
        codes = torch.nn.functional.pad(codes, (0, -self.shape[1] % self._group_size))
        if not self._two_codes_per_byte:
            return codes
        return codes[:, ::2] | (codes[:, 1::2] << 4)

    def _dequantize(self, rows: Tensor | slice) -> Tensor:
        """Return the values of some rows, with their columns in the stored order."""
        values = self._codes[rows]
        if self._two_codes_per_byte:
            values = torch.stack([values & 0xF, values >> 4], -1)
        values = values.view(len(values), -1, self._group_size)
        if self._levels is not None:
            values = self._levels[values.int()]
        if self._zeros is not None:
            values = values - self._zeros[rows]
        values = values * self._scales[rows]
        return values.flatten(1)[:, : self.shape[1]]
