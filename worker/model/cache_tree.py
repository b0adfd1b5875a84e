"""A model's cache, of whatever classes, as a tree of tensors."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from worker.kernels.library import anonymous_memory

Path = tuple[object, ...]

_HOLE = torch.empty(0)
_OWN_MAPPING = 1 << 16  # bytes from which a tensor on the CPU is kept off the heap


def map_leaves(
    visit: Callable[[Path, list[Any]], object], trees: list[Any], path: Path = ()
) -> Any:
    """A copy of the first tree, with `visit` of the trees' tensors and integers at each place."""
    first = trees[0]
    if isinstance(first, Tensor) or type(first) is int:
        return visit(path, trees)
    if isinstance(first, tuple | list):
        columns = enumerate(zip(*trees, strict=True))
        items = [map_leaves(visit, list(column), (*path, i)) for i, column in columns]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if isinstance(first, dict):
        return {k: map_leaves(visit, [tree[k] for tree in trees], (*path, k)) for k in first}
    shared = isinstance(first, type | nn.Module) or hasattr(first, "model_type") or callable(first)
    if shared or not hasattr(first, "__dict__"):
        return first
    clone = copy.copy(first)
    vars(clone).update(map_leaves(visit, [vars(tree) for tree in trees], path))
    return clone


@dataclass(frozen=True)
class CacheParts:
    """A cache taken apart, so that a copy can let go of each tensor as it passes."""

    frame: object
    tensors: dict[Path, Tensor]

    @classmethod
    def of(cls, cache: object) -> "CacheParts":
        tensors: dict[Path, Tensor] = {}

        def take(path: Path, leaves: list[Any]) -> object:
            if not isinstance(leaves[0], Tensor):
                return leaves[0]
            tensors[path] = leaves[0].as_subclass(Tensor)
            return _HOLE

        return cls(map_leaves(take, [cache]), tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def joined(self, change: Callable[[Path, Any], object] = lambda _, leaf: leaf) -> object:
        """The cache again, with `change` of each tensor and integer."""
        return map_leaves(
            lambda at, leaves: change(at, self.tensors.get(at, leaves[0])), [self.frame]
        )


def cloned(_: Path, leaf: object) -> object:
    """Copy a leaf, as a `change` for `CacheParts.joined`."""
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def zeros(like: Tensor, shape: list[int]) -> Tensor:
    """Caches of ever new sizes would fragment the heap far beyond the budget."""
    size = math.prod(shape) * like.element_size()
    if like.device.type != "cpu" or size < _OWN_MAPPING:
        return like.new_zeros(shape)
    return torch.from_numpy(anonymous_memory(size, huge=True)).view(like.dtype).view(shape)


class Roomy(Tensor):
    """The start of a longer buffer, which `torch.cat` fills in place.

    Models append to a cache with `cat`, which otherwise copies all of it at every token, and in
    old code keeps both copies until the forward ends.
    """

    _buffer: Tensor | None = None
    _axis: int

    @classmethod
    def within(cls, buffer: Tensor, axis: int, length: int) -> "Roomy":
        tensor = buffer.narrow(axis, 0, length).as_subclass(cls)
        tensor._buffer, tensor._axis = buffer, axis
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            longer = cls._append(*args, **(kwargs or {})) if func is torch.cat else None
            return func(*args, **(kwargs or {})) if longer is None else longer

    @classmethod
    def _append(cls, tensors: list[Tensor], dim: int = 0, **other: object) -> "Roomy | None":
        past, new = tensors[0], tensors[-1]
        if other or len(tensors) != 2 or not isinstance(past, cls) or past._buffer is None:
            return None
        buffer, axis, start = past._buffer, past._axis, past.shape[past._axis]
        if (dim % past.dim(), new.dim(), new.dtype) != (axis, past.dim(), past.dtype):
            return None
        if start + new.shape[axis] > buffer.shape[axis]:
            return None
        buffer.narrow(axis, start, new.shape[axis]).copy_(new)
        past._buffer = None  # a second `cat` must not write over the first
        return cls.within(buffer, axis, start + new.shape[axis])
