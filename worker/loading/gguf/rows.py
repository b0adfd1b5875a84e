"""This module rearranges the rows of a GGUF tensor, whatever its type, and without reading them.

No block crosses the end of a row, so rows can be selected and joined as plain bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from worker.loading.gguf.header import TensorInfo
from worker.quantization.scales import SLAB_VALUES

Bytes = NDArray[np.uint8]

FLOAT_DTYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


@dataclass(frozen=True)
class TensorRows:
    """This stands for rows of a GGUF tensor, unread. A vector counts as a matrix of one column."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, int]
    read: Callable[[], Bytes]  # The result has the bytes of one row in each of its rows.
    stored_bytes: int  # The rows take this much of the file.

    @classmethod
    def of(cls, tensor: TensorInfo, expert: int | None = None) -> "TensorRows":
        """Return the rows of a tensor, or those of one expert in a stack."""
        shape = tensor.shape
        nbytes = tensor.nbytes
        offset = tensor.offset
        if expert is not None:
            nbytes //= shape[0]
            offset += expert * nbytes
            shape = shape[1:]
        columns = shape[-1] if len(shape) > 1 or tensor.type not in FLOAT_DTYPES else 1
        num_rows = math.prod(shape) // columns
        read = partial(_read_bytes, tensor, offset, (num_rows, nbytes // num_rows))
        return cls(tensor.name, tensor.type, (num_rows, columns), read, nbytes)

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_size * block_bytes

    def select(self, indices: Tensor) -> "TensorRows":
        """Return the rows with these indices, in that order."""
        return replace(
            self,
            shape=(len(indices), self.shape[1]),
            read=lambda: self.read()[indices.numpy()],
            stored_bytes=self.stored_bytes * len(indices) // self.shape[0],
        )

    def concatenate(self, other: "TensorRows") -> "TensorRows":
        """Append other rows. One matrix has one type, so rows of two types both become int8."""
        if self.shape[1] != other.shape[1]:
            raise ValueError(f"{self.name} and {other.name} differ in width")
        if self.type != other.type:
            return self.in_int8().concatenate(other.in_int8())
        return replace(
            self,
            shape=(self.shape[0] + other.shape[0], self.shape[1]),
            read=lambda: np.concatenate([self.read(), other.read()]),
            stored_bytes=self.stored_bytes + other.stored_bytes,
        )

    def in_int8(self) -> "TensorRows":
        """Return these rows rounded to Q8_0, by the `gguf` package."""
        int8 = GGMLQuantizationType.Q8_0
        if self.type == int8:
            return self

        def read() -> Bytes:
            slabs = np.array_split(self.read(), math.ceil(math.prod(self.shape) / SLAB_VALUES))
            rounded = [gguf.quantize(gguf.dequantize(slab, self.type), int8) for slab in slabs]
            return np.concatenate(rounded)

        return replace(self, type=int8, read=read)

    def floats(self) -> Tensor:
        """Return the values. Those of a float type keep it, and stay mapped if they can."""
        if self.type in FLOAT_DTYPES:
            return torch.from_numpy(self.read()).view(FLOAT_DTYPES[self.type])
        return torch.from_numpy(gguf.dequantize(self.read(), self.type))


def can_dequantize(tensor_type: GGMLQuantizationType) -> bool:
    """True if the `gguf` package can turn this type into floats."""
    _, block_bytes = GGML_QUANT_SIZES[tensor_type]
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), tensor_type)
    except NotImplementedError:
        return False
    return True


def _read_bytes(tensor: TensorInfo, offset: int, shape: tuple[int, int]) -> Bytes:
    if tensor.type in FLOAT_DTYPES:
        return np.memmap(tensor.path, np.uint8, mode="c", offset=offset, shape=shape)
    # Blocks are repacked at once. Mapped, they would stay in the process's resident memory.
    return np.fromfile(tensor.path, np.uint8, math.prod(shape), offset=offset).reshape(shape)
