"""`Codes` describes a matrix that was saved quantized, in one way for every quantizer's layout."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from worker.quantization.linear.formats import STRIP, NativeFormat
from worker.quantization.scales import SLAB_VALUES, QuantState

# These are the values of FP4 (E2M1), doubled so that they are integers.
DOUBLED_FP4_LEVELS = torch.tensor([0.0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
INT8_LEVELS = torch.arange(256, dtype=torch.uint8).view(torch.int8).float()
FP8_LEVELS = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()

# Each of these fields of `Codes` has one row for each row of the matrix, or is None.
SCALE_FIELDS = ("scales", "zeros", "sub_scales", "min_scales", "mins")


@dataclass(frozen=True)
class Codes:
    """A code is the small integer that stands for one weight.

    The code of row r and column k is at bit `(row_offsets[r] + column_offsets[k]) ^ offset_xor`
    of `data`. Its level is `levels[code]` if there are levels, and otherwise `code - zero`. The
    weight is the following, without the terms that a format does not have:

        level * scale * sub_scale - min * min_scale

    Each group of `group_size` columns has its own scale, zero point and `min_scale`. Formats with
    two levels of scales also have a sub-scale and a min for every 16 or 32 columns.
    """

    data: Tensor  # These are the checkpoint's bytes, in one dimension.
    bits: int
    row_offsets: Tensor
    column_offsets: Tensor
    group_size: int
    scales: Tensor  # The shape is [rows, groups].
    zeros: Tensor | None = None  # The zero points have the shape of the scales.
    levels: Tensor | None = None  # Without a `block_format`, this codebook lies within [-1, 1].
    input_order: Tensor | None = None  # With GPTQ's act-order, it names each column's input.
    offset_xor: int = 0  # It is 4 if the first code of each byte is in the high nibble.
    # A code of 5 or 6 bits has its low nibble as above, and its high bits at these offsets.
    high_bits: int = 0
    high_offsets: Tensor | None = None
    sub_scales: Tensor | None = None  # Their type is int8, E4M3 or E8M0.
    min_scales: Tensor | None = None
    mins: Tensor | None = None  # Their type is int8.
    block_format: NativeFormat | None = None  # If this is set, the codes are of exactly that kind.
    # One of these is set if bitsandbytes can multiply by `data` just as it is.
    nf4_state: QuantState | None = None
    int8_absmax: Tensor | None = None

    def __post_init__(self) -> None:
        """Check the sizes, because the C kernels trust them."""
        rows, columns = self.shape
        scales_shape = (rows, math.ceil(columns / self.group_size))
        for tensor in (self.scales, self.zeros, self.min_scales):
            if tensor is not None and tensor.shape != scales_shape:
                raise ValueError(
                    f"its scales do not fit {rows} rows in groups of {self.group_size}"
                )
        for tensor in (self.sub_scales, self.mins):
            if tensor is not None and tensor.shape != (rows, columns / self.sub_group_size):
                raise ValueError(f"its block scales do not fit {rows} by {columns}")
        last_offset = int(self.row_offsets.max() + self.column_offsets.max())
        if last_offset >= 8 * len(self.data):
            raise ValueError(f"it has too few codes for {rows} by {columns}")
        for tensor in (self.scales, self.min_scales, self.sub_scales):
            if tensor is not None and not is_finite(tensor):
                raise ValueError("its scales hold NaN or infinite values")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_offsets), len(self.column_offsets)

    @property
    def sub_group_size(self) -> int:
        """Return how many columns share a sub-scale."""
        has_two_in_a_strip = self.block_format in (NativeFormat.Q6_K, NativeFormat.NVFP4)
        return STRIP // 2 if has_two_in_a_strip else STRIP

    def row_slabs(self) -> tuple[Tensor, ...]:
        """Split the row indices into slabs, each of which takes a few megabytes as floats."""
        rows, columns = self.shape
        return torch.split(torch.arange(rows), max(1, SLAB_VALUES // columns))

    def integers(self, row_ids: Tensor) -> Tensor:
        """Return the codes of the given rows, one in each byte."""
        row_offsets = self.row_offsets[row_ids, None]
        codes = self._fields_at((row_offsets + self.column_offsets) ^ self.offset_xor, self.bits)
        if self.high_offsets is not None:
            codes |= self._fields_at(row_offsets + self.high_offsets, self.high_bits) << self.bits
        return codes

    def values(self, row_ids: Tensor) -> Tensor:
        """Dequantize the given rows, with their columns in the order of the inputs."""
        codes = self.integers(row_ids)
        columns = torch.arange(self.shape[1])
        groups = columns // self.group_size
        sub_groups = columns // self.sub_group_size
        values = codes.float() if self.levels is None else self.levels[codes.int()]
        if self.zeros is not None:
            values -= self.zeros[row_ids][:, groups]
        scales = self.scales[row_ids].float()[:, groups]
        if self.sub_scales is not None:
            scales *= select_rows(self.sub_scales, row_ids).float()[:, sub_groups]
        values *= scales
        if self.mins is not None and self.min_scales is not None:
            min_scales = self.min_scales[row_ids].float()[:, groups]
            values -= min_scales * self.mins[row_ids][:, sub_groups]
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
        joined_scales = {}
        for name in SCALE_FIELDS:
            if getattr(self, name) is not None:
                joined_scales[name] = torch.cat([getattr(self, name), getattr(other, name)])
        return replace(
            self,
            data=torch.cat([self.data, other.data]),
            row_offsets=torch.cat([self.row_offsets, other.row_offsets + 8 * len(self.data)]),
            nf4_state=None,
            int8_absmax=None,
            **joined_scales,  # type: ignore[arg-type]
        )

    def _fields_at(self, bit_offsets: Tensor, bits: int) -> Tensor:
        containing_bytes = self.data[bit_offsets >> 3]
        shifts = (bit_offsets & 7).byte()
        return torch.bitwise_and(containing_bytes >> shifts, 2**bits - 1)

    def _has_layout_of(self, other: "Codes") -> bool:
        return (
            self.bits == other.bits
            and self.block_format == other.block_format
            and self.group_size == other.group_size
            and self.offset_xor == other.offset_xor
            and torch.equal(self.column_offsets, other.column_offsets)
        )


def select_rows(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    """Return `tensor[rows]`, also for the 8-bit float types that torch cannot index."""
    if tensor.dtype.itemsize > 1:
        return tensor[rows]
    return tensor.view(torch.uint8)[rows].view(tensor.dtype)


def is_finite(tensor: Tensor) -> bool:
    """True if a tensor has no NaN or infinity. It makes no copy in a wider type."""
    if tensor.dtype == torch.float8_e8m0fnu:
        return int(tensor.view(torch.uint8).max()) != 0xFF
    if tensor.dtype == torch.float8_e4m3fn:  # Its NaNs are the largest bytes of either sign.
        has_negative_nan = int(tensor.view(torch.uint8).max()) == 0xFF
        return not has_negative_nan and int(tensor.view(torch.int8).max()) != 0x7F
    return bool(tensor.max().isfinite() and tensor.min().isfinite())
