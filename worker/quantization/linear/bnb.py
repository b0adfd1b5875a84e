"""Matrices that bitsandbytes holds and multiplies, on any device that it supports."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from worker.quantization.linear.tensor import packed_tensors
from worker.quantization.scales import BLOCK, bitsandbytes_functions, dequantized

_HEADROOM = 64  # on CUDA an int8 product passes through float16, which ends at 65,504


class Nf4Matrix:
    def __init__(self, codes: Tensor, state: Any, compute: torch.dtype) -> None:
        bitsandbytes_functions()  # the safe way to import it
        from bitsandbytes import matmul_4bit

        self._codes, self._state, self._compute, self._product = codes, state, compute, matmul_4bit
        self.shape = (state.shape[0], state.shape[1])
        self.nbytes: int = codes.nbytes + state.absmax.nbytes

    @classmethod
    def of(cls, weight: Tensor, compute: torch.dtype) -> "Nf4Matrix":
        codes, state = bitsandbytes_functions().quantize_4bit(
            weight.contiguous(), blocksize=BLOCK, compress_statistics=True, quant_type="nf4"
        )
        return cls(codes, state, compute)

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def multiply(self, x: Tensor) -> Tensor:
        if self.shape[1] % self._state.blocksize:  # its own products want whole blocks in a row
            return x.to(self._compute) @ dequantized(self._codes, self._state).to(self._compute).T
        y: Tensor = self._product(x.to(self._compute), self._codes, self._state)
        return y

    def rows(self, ids: Tensor) -> Tensor:
        return dequantized(self._codes, self._state)[ids]

    def assign(self, weight: Tensor) -> None:
        vars(self).update(vars(self.of(weight, self._compute)))


class Int8Matrix:
    """LLM.int8, except that the inputs kept in floats are the largest few, whatever their size.

    bitsandbytes keeps those above a threshold, and the host must wait to learn how many they are.
    """

    def __init__(self, codes: Tensor, ranges: Tensor) -> None:
        self._functional = bitsandbytes_functions()
        self._codes, self._ranges = codes, ranges.float() / _HEADROOM
        self.outliers = 32
        self._steps = ranges.float()[:, None] / 127
        self.shape = (codes.shape[0], codes.shape[1])
        self.nbytes: int = codes.nbytes

    @classmethod
    def of(cls, weight: Tensor) -> "Int8Matrix":
        return cls(*bitsandbytes_functions().int8_vectorwise_quant(weight.half().contiguous())[:2])

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def multiply(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, self.shape[1])
        if not len(flat):
            return x.new_empty(*x.shape[:-1], self.shape[0])
        sizes = flat.abs().nan_to_num_(0, 0).amax(0)
        largest = sizes.topk(min(self.outliers, len(sizes)), sorted=False).indices
        rest = flat.index_fill(1, largest, 0).half().contiguous()
        codes, ranges, _ = self._functional.int8_vectorwise_quant(rest)
        y: Tensor = torch.ops.bitsandbytes.int8_scaled_mm.default(
            codes, self._codes, ranges, self._ranges, dtype=x.dtype
        )
        weights = (self._codes[:, largest] * self._steps).to(x.dtype)
        y.addmm_(flat[:, largest], weights.T, beta=_HEADROOM)
        return y.view(*x.shape[:-1], self.shape[0])

    def rows(self, ids: Tensor) -> Tensor:
        return self._codes[ids] * self._steps[ids]

    def assign(self, weight: Tensor) -> None:
        vars(self).update(vars(self.of(weight)))


@contextlib.contextmanager
def rows_apart(model: nn.Module) -> Iterator[None]:
    """Without outliers, which are chosen over all rows, no row can change another's result."""
    matrices = [t.matrix for t in packed_tensors(model) if isinstance(t.matrix, Int8Matrix)]
    usual = {matrix: matrix.outliers for matrix in matrices}
    for matrix in usual:
        matrix.outliers = 0
    try:
        yield
    finally:
        for matrix, count in usual.items():
            matrix.outliers = count
