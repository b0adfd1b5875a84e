"""These classes carry matrices that were saved quantized through transformers' loader.

They pass for plain weights, so that the loader renames, ties and stacks them as usual, without
reading any of them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from worker.errors import LoadError
from worker.quantization.linear.base import SAVED_CODES_ARE_READ_ONLY
from worker.quantization.linear.codes import Codes
from worker.quantization.linear.tensor import PackedStack, PackedTensor


@dataclass
class SavedMatrix:
    """This matrix stays in the checkpoint's mapped files, and is read again for each use."""

    name: str
    shape: tuple[int, int]
    read: Callable[[], Codes]
    nbytes: int = 0
    high_bits: int = 0  # This is the same as in `Codes`.
    device = torch.device("cpu")

    @property
    def unpacked_bytes(self) -> int:
        """Return the size outside the C kernels, where a code of 5 or 6 bits takes a whole byte."""
        padding_bits = 4 - self.high_bits if self.high_bits else 0
        return self.nbytes + math.prod(self.shape) * padding_bits // 8

    def codes(self) -> Codes:
        """Read the codes, or raise a LoadError that names the matrix."""
        try:
            return self.read()
        except (ValueError, KeyError, IndexError, RuntimeError) as error:
            raise unreadable_matrix_error(self.name, error) from error

    def multiply(self, x: Tensor) -> Tensor:
        codes = self.codes()
        return torch.cat([x.float() @ codes.values(ids).T for ids in codes.row_slabs()], -1)

    def rows(self, ids: Tensor) -> Tensor:
        return self.codes().values(ids)

    def assign(self, weight: Tensor) -> None:
        raise NotImplementedError(SAVED_CODES_ARE_READ_ONLY)

    def concatenate(self, other: "SavedMatrix") -> "SavedMatrix":
        """Return a matrix with this one's rows and then those of `other`, and read neither."""
        shape = (self.shape[0] + other.shape[0], self.shape[1])
        return SavedMatrix(self.name, shape, lambda: self.read().concatenate(other.read()))


def unreadable_matrix_error(name: str, error: Exception) -> LoadError:
    """Return the LoadError for an exception that a layout's reader raised."""
    if isinstance(error, KeyError):
        reason = f"it lacks {error}"
    else:
        reason, _, _ = str(error).partition("\n")
    return LoadError(f"The checkpoint's quantized {name} cannot be read: {reason}.")


def saved_matrix(tensor: Tensor) -> SavedMatrix | None:
    """Return the saved matrix that a tensor stands for, or None for any other tensor."""
    matrix = getattr(tensor, "matrix", None)
    return matrix if isinstance(matrix, SavedMatrix) else None


class SavedTensor(PackedTensor):
    """This tensor stands for a `SavedMatrix`, and stays unread through the loader's operations."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func is Tensor.__getitem__ and args[1] is Ellipsis:
            return args[0]
        if func is Tensor.to and isinstance(args[0], cls) and "dtype" in options:
            tensor = args[0]
            return cls(tensor.matrix, options["dtype"] or tensor.dtype, tensor.transposed)
        if func is torch.stack and _joins_only(cls, args, options, dim=0):
            return SavedStack(list(args[0]))
        return super().__torch_function__(func, types, args, kwargs)


class SavedStack(PackedStack):
    """This stack of saved experts stays unread when the loader joins its gate and up matrices."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and args[1] is Ellipsis:
            return args[0]
        if func is Tensor.to and "dtype" in (kwargs or {}):
            return cls([expert.to(dtype=kwargs["dtype"]) for expert in args[0].experts])
        if func is not torch.cat or not _joins_only(cls, args, kwargs or {}, dim=1):
            return super().__torch_function__(func, types, args, kwargs)
        stacks = args[0]
        experts: list[PackedTensor] = []
        for weights in zip(*[stack.experts for stack in stacks], strict=True):
            matrix = reduce(SavedMatrix.concatenate, [weight.matrix for weight in weights])
            experts.append(SavedTensor(matrix, stacks[0].dtype, transposed=False))
        return cls(experts)


def _joins_only(tensor_class: type, args: Any, options: dict[str, Any], *, dim: int) -> bool:
    """True if the arguments of `stack` or `cat` join only tensors of one class, along `dim`."""
    given_dim = args[1] if len(args) > 1 else options.get("dim", 0)
    return given_dim == dim and all(isinstance(tensor, tensor_class) for tensor in args[0])
