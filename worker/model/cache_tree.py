"""This module treats a Hugging Face model's cache, of whatever classes, as a tree of tensors.

A cache may be nested tuples, a `DynamicCache`, or any object of a checkpoint's own. Its leaves are
its tensors and its integers, and a path is the indices, keys and attribute names that lead to one.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from worker.kernels.library import anonymous_memory

LeafPath = tuple[object, ...]
Leaf = Tensor | int

# This stands in a cache's structure wherever a tensor has been taken out.
_PLACEHOLDER = torch.empty(0)
# A CPU tensor of at least this many bytes gets a memory mapping of its own.
_MIN_MAPPED_BYTES = 1 << 16


def map_leaves(
    visit: Callable[[LeafPath, list[Any]], object], trees: list[Any], path: LeafPath = ()
) -> Any:
    """Return a copy of the first tree, in which each leaf is replaced by the result of `visit`.

    The trees must have one structure. `visit` gets a path, and every tree's leaf at that path.
    """
    first = trees[0]
    if isinstance(first, Tensor) or type(first) is int:
        return visit(path, trees)

    if isinstance(first, tuple | list):
        items = []
        for index, children in enumerate(zip(*trees, strict=True)):
            items.append(map_leaves(visit, list(children), (*path, index)))
        is_named_tuple = hasattr(first, "_fields")
        return type(first)(*items) if is_named_tuple else type(first)(items)

    if isinstance(first, dict):
        entries = {}
        for key in first:
            entries[key] = map_leaves(visit, [tree[key] for tree in trees], (*path, key))
        return entries

    if _is_shared_between_copies(first):
        return first
    clone = copy.copy(first)
    vars(clone).update(map_leaves(visit, [vars(tree) for tree in trees], path))
    return clone


def _is_shared_between_copies(value: object) -> bool:
    """Return True for a class, module, config, function or plain value that a cache refers to."""
    if isinstance(value, type | nn.Module) or callable(value):
        return True
    is_config = hasattr(value, "model_type")
    return is_config or not hasattr(value, "__dict__")


def _unchanged(_: LeafPath, leaf: Leaf) -> Leaf:
    return leaf


def clone_leaf(_: LeafPath, leaf: object) -> object:
    """Return a copy of a leaf. A cache that is rebuilt with this shares no tensor with another."""
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


@dataclass(frozen=True)
class FlatCache:
    """This is a cache that has been flattened into its structure and its tensors.

    Nothing else here refers to the tensors, so code that copies the cache can free them one by one.
    """

    structure: object  # This is the cache with a placeholder for each tensor.
    tensors: dict[LeafPath, Tensor]

    @classmethod
    def flatten(cls, cache: object) -> Self:
        """Flatten a cache, without changing it or copying its tensors."""
        tensors: dict[LeafPath, Tensor] = {}

        def take_tensor(path: LeafPath, leaves: list[Leaf]) -> Leaf:
            [leaf] = leaves
            if not isinstance(leaf, Tensor):
                return leaf
            tensors[path] = leaf.as_subclass(Tensor)
            return _PLACEHOLDER

        structure = map_leaves(take_tensor, [cache])
        return cls(structure, tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def unflatten(self, transform: Callable[[LeafPath, Any], object] = _unchanged) -> object:
        """Rebuild the cache, passing each of its tensors and integers through `transform`."""

        def restore_leaf(path: LeafPath, leaves: list[Leaf]) -> object:
            return transform(path, self.tensors.get(path, leaves[0]))

        return map_leaves(restore_leaf, [self.structure])


def allocate_zeros(like: Tensor, shape: list[int]) -> Tensor:
    """Return zeros with the dtype and device of `like`, off the heap if they are large.

    Caches come in ever new sizes, which would fragment the heap far beyond the memory budget.
    """
    num_bytes = math.prod(shape) * like.element_size()
    if like.device.type != "cpu" or num_bytes < _MIN_MAPPED_BYTES:
        return like.new_zeros(shape)
    return torch.from_numpy(anonymous_memory(num_bytes, huge=True)).view(like.dtype).view(shape)


class GrowableTensor(Tensor):
    """This tensor is the start of a longer buffer, so `torch.cat` can append to it in place.

    Models append to their KV cache with `torch.cat`. That would otherwise copy the whole cache for
    every token, and old code would keep both copies until the forward pass ends.
    """

    _buffer: Tensor | None = None
    _axis: int

    @classmethod
    def from_buffer(cls, buffer: Tensor, axis: int, length: int) -> Self:
        """Return a view of the buffer's first `length` positions along `axis`."""
        tensor = buffer.narrow(axis, 0, length).as_subclass(cls)
        tensor._buffer = buffer
        tensor._axis = axis
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.cat:
                appended = cls._append_in_place(*args, **kwargs)
                if appended is not None:
                    return appended
            return func(*args, **kwargs)

    @classmethod
    def _append_in_place(
        cls, tensors: list[Tensor], dim: int = 0, **other_options: object
    ) -> Self | None:
        """Do a `torch.cat` inside the first tensor's buffer, or return None if that cannot be."""
        if other_options or len(tensors) != 2:
            return None
        past, new = tensors
        if not isinstance(past, cls) or past._buffer is None:
            return None
        buffer = past._buffer
        axis = past._axis
        if dim % past.dim() != axis or new.dim() != past.dim() or new.dtype != past.dtype:
            return None
        past_length = past.shape[axis]
        new_length = new.shape[axis]
        if past_length + new_length > buffer.shape[axis]:
            return None

        buffer.narrow(axis, past_length, new_length).copy_(new)
        past._buffer = None  # A second `cat` onto `past` must not overwrite this one's result.
        return cls.from_buffer(buffer, axis, past_length + new_length)
