"""`Matrix` is the interface that every way of holding a weight matrix implements."""

from typing import Protocol

import torch
from torch import Tensor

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
