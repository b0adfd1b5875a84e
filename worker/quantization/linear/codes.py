"""A matrix that was saved quantised, in one description for every tool's layout."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

_SLAB_VALUES = 1 << 20


@dataclass(frozen=True)
class Codes:
    """The code of row r and column k is at bit `(row_at[r] + col_at[k]) ^ flip` of `data`.

    It stands for `levels[code]`, or else `code - zero`, times the scale of its group of columns.
    """

    data: Tensor  # bytes
    bits: int
    row_at: Tensor
    col_at: Tensor
    group: int
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None
    levels: Tensor | None = None  # within [-1, 1]
    order: Tensor | None = None  # the input that each column takes, if not its own
    flip: int = 0
    bitsandbytes: Any = None  # its QuantState, or an int8 matrix's ranges

    def __post_init__(self) -> None:
        """The kernels trust these sizes."""
        rows, columns = self.shape
        groups = (rows, -(-columns // self.group))
        if any(t is not None and t.shape != groups for t in (self.scales, self.zeros)):
            raise ValueError(f"its scales do not fit {rows} rows in groups of {self.group}")
        if int(self.row_at.max() + self.col_at.max()) >= 8 * len(self.data):
            raise ValueError(f"it has too few codes for {rows} by {columns}")
        if not self.scales.sum(dtype=torch.float32).isfinite():
            raise ValueError("its scales hold NaN or infinite values")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_at), len(self.col_at)

    def slabs(self) -> tuple[Tensor, ...]:
        """The rows' numbers, a few megabytes at a time."""
        return torch.split(torch.arange(self.shape[0]), max(1, _SLAB_VALUES // self.shape[1]))

    def integers(self, ids: Tensor) -> Tensor:
        at = (self.row_at[ids, None] + self.col_at) ^ self.flip
        return torch.bitwise_and(self.data[at >> 3] >> (at & 7).byte(), 2**self.bits - 1)

    def values(self, ids: Tensor) -> Tensor:
        codes, groups = self.integers(ids), torch.arange(self.shape[1]) // self.group
        values = codes.float() if self.levels is None else self.levels[codes.int()]
        if self.zeros is not None:
            values -= self.zeros[ids][:, groups]
        values *= self.scales[ids][:, groups]
        return values if self.order is None else values[:, self.order.argsort()]

    def all_values(self) -> Tensor:
        return torch.cat([self.values(ids) for ids in self.slabs()])

    def above(self, other: "Codes") -> "Codes":
        """Both as one matrix, as an expert's gate and up matrices are."""
        layouts = [(c.bits, c.group, c.flip, c.col_at.tolist()) for c in (self, other)]
        if layouts[0] != layouts[1]:
            raise ValueError("two matrices that the model joins are quantised in different ways")
        zeros = [c.zeros for c in (self, other) if c.zeros is not None]
        return replace(
            self,
            data=torch.cat([self.data, other.data]),
            row_at=torch.cat([self.row_at, other.row_at + 8 * len(self.data)]),
            scales=torch.cat([self.scales, other.scales]),
            zeros=torch.cat(zeros) if zeros else None,
            bitsandbytes=None,
        )


class CodedMatrix:
    """Codes on any device, unpacked by torch for each product. It saves memory, not time."""

    def __init__(self, codes: Codes, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self._group = codes.shape, min(codes.group, codes.shape[1])
        self._halves = codes.bits <= 4 and self._group % 2 == 0
        parts = []
        for ids in codes.slabs():
            slab = torch.nn.functional.pad(codes.integers(ids), (0, -self.shape[1] % self._group))
            parts.append((slab[:, ::2] | slab[:, 1::2] << 4 if self._halves else slab).to(device))
        self._codes = torch.cat(parts)
        self._scales = codes.scales.to(device, dtype)[..., None]
        self._zeros = None if codes.zeros is None else codes.zeros.to(device, dtype)[..., None]
        self._levels = None if codes.levels is None else codes.levels.to(device, dtype)
        self._order = None if codes.order is None else codes.order.to(device)
        self.nbytes: int = self._codes.nbytes + self._scales.nbytes * (1 + (self._levels is None))

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def multiply(self, x: Tensor) -> Tensor:
        x = x if self._order is None else x[..., self._order]
        return x.to(self._scales.dtype) @ self._unpacked(slice(None)).T

    def rows(self, ids: Tensor) -> Tensor:
        values = self._unpacked(ids)
        return values if self._order is None else values[:, self._order.argsort()]

    def assign(self, weight: Tensor) -> None:
        raise NotImplementedError(FIXED)

    def _unpacked(self, rows: Tensor | slice) -> Tensor:
        codes = self._codes[rows]
        codes = torch.stack([codes & 15, codes >> 4], -1) if self._halves else codes
        codes = codes.view(len(codes), -1, self._group)
        values = codes if self._levels is None else self._levels[codes.int()]
        values = values if self._zeros is None else values - self._zeros[rows]
        return (values * self._scales[rows]).flatten(1)[:, : self.shape[1]]


FIXED = "the model's code changes a weight that was saved quantised: serve the original checkpoint"
