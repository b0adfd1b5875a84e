"""`Matrix` is the interface that every way of holding a weight matrix implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from worker.quantization.linear.device_weight import DeviceWeight

SAVED_CODES_ARE_READ_ONLY = (
    "the model's code changes a weight that was saved quantized: serve the original checkpoint"
)


class Matrix(Protocol):
    """A matrix holds a weight of shape [outputs, inputs], and multiplies by it."""

    shape: tuple[int, int]
    nbytes: int

    @property
    def device(self) -> torch.device: ...

    def multiply(self, x: Tensor) -> Tensor:
        """Return `x @ matrix.T`, in the type that it was computed in."""

    def rows(self, ids: Tensor) -> Tensor:
        """Return the given rows as floats, as an embedding lookup does."""

    def assign(self, weight: Tensor) -> None:
        """Replace the matrix's values with those of `weight`, and keep its format."""


# This returns the product, or None if the plain matmul is the faster one for so many rows.
FastMatmul = Callable[[Tensor], Tensor | None]


class DeviceMatrix(ABC):
    """This matrix may lie on a GPU, where start-up may give it a faster matmul than its own."""

    fast_matmul: FastMatmul | None = None

    def multiply(self, x: Tensor) -> Tensor:
        product = self.fast_matmul(x) if self.fast_matmul else None
        return self.multiply_plainly(x) if product is None else product

    @abstractmethod
    def multiply_plainly(self, x: Tensor) -> Tensor:
        """Multiply with bitsandbytes or torch."""

    @abstractmethod
    def device_weight(self) -> DeviceWeight | None:
        """Describe the matrix for the Triton matmul, or return None if that cannot read it."""
