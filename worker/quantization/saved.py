"""Matrices that were saved quantised, on their way through transformers' loader.

They pass for plain weights, so that it renames, ties and stacks them as usual, without reading one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from worker.errors import LoadError
from worker.quantization.linear.codes import FIXED, Codes
from worker.quantization.linear.tensor import PackedStack, PackedTensor


@dataclass
class Saved:
    """It reads the codes anew for each use."""

    name: str
    shape: tuple[int, int]
    read: Callable[[], Codes]
    nbytes: int = 0
    device = torch.device("cpu")

    def codes(self) -> Codes:
        try:
            return self.read()
        except (ValueError, KeyError, IndexError, RuntimeError) as error:
            raise unreadable(self.name, error) from error

    def multiply(self, x: Tensor) -> Tensor:
        codes = self.codes()
        return torch.cat([x.float() @ codes.values(ids).T for ids in codes.slabs()], -1)

    def rows(self, ids: Tensor) -> Tensor:
        return self.codes().values(ids)

    def assign(self, weight: Tensor) -> None:
        raise NotImplementedError(FIXED)

    def above(self, other: "Saved") -> "Saved":
        shape = (self.shape[0] + other.shape[0], self.shape[1])
        return Saved(self.name, shape, lambda: self.read().above(other.read()))


def unreadable(name: str, error: Exception) -> LoadError:
    why = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
    return LoadError(f"The checkpoint's quantised {name} cannot be read: {why}.")


def saved_matrix(tensor: Tensor) -> Saved | None:
    matrix = getattr(tensor, "matrix", None)
    return matrix if isinstance(matrix, Saved) else None


class SavedTensor(PackedTensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, options = args[0] if args else None, kwargs or {}
        if func is Tensor.__getitem__ and args[1] is ...:
            return first
        if func is Tensor.to and isinstance(first, cls) and "dtype" in options:
            return cls(first.matrix, options["dtype"] or first.dtype, first.transposed)
        stacks = func is torch.stack and _along(args, options) == 0
        if stacks and all(isinstance(part, cls) for part in args[0]):
            return SavedStack(list(args[0]))
        return super().__torch_function__(func, types, args, kwargs)


class SavedStack(PackedStack):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        joins = func is torch.cat and _along(args, kwargs or {}) == 1
        if not joins or not all(isinstance(part, cls) for part in args[0]):
            return super().__torch_function__(func, types, args, kwargs)
        experts = zip(*([weight.matrix for weight in stack.each] for stack in args[0]), strict=True)
        return cls([SavedTensor(reduce(Saved.above, e), args[0][0].dtype, False) for e in experts])


def _along(args: tuple[Any, ...], options: dict[str, Any]) -> object:
    return args[1] if len(args) > 1 else options.get("dim", 0)
