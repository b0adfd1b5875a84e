"""Joining and splitting caches of any shape, by learning which axis of each tensor is which."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Path = tuple[object, ...]


class UnknownLayoutError(Exception):
    pass


@dataclass(frozen=True)
class _Axes:
    batch: int | None
    sequence: int | None


def map_leaves(visit: Callable[[Path, list[Any]], Any], trees: list[Any], path: Path = ()) -> Any:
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


def cache_bytes(cache: Any) -> int:
    sizes: list[int] = []
    map_leaves(lambda _, leaves: sizes.append(getattr(leaves[0], "nbytes", 0)), [cache])
    return sum(sizes)


class CacheLayout:
    """Learnt from three prefills: one row, two rows, and one longer row."""

    def __init__(self, one: Any, two: Any, longer: Any, lengths: tuple[int, int]) -> None:
        self._lengths = lengths
        self._axes: dict[Path, _Axes] = {}
        self._length_counters: set[Path] = set()
        self._row_counters: set[Path] = set()
        map_leaves(self._learn, [one, two, longer])
        if not any(axes.batch is not None for axes in self._axes.values()):
            raise UnknownLayoutError("no tensor in the cache has a batch axis")

    def merge(self, caches: list[Any], rows: int, width: int) -> Any:
        """One cache of all the rows, padded on the left."""

        def join(axes: _Axes, tensors: list[Tensor]) -> Tensor:
            if axes.sequence is not None:
                longest = max(tensor.shape[axes.sequence] for tensor in tensors)
                tensors = [_pad_left(tensor, axes.sequence, longest) for tensor in tensors]
            return tensors[0] if axes.batch is None else torch.cat(tensors, axes.batch)

        return self._rebuild(caches, join, rows, width)

    def select(self, cache: Any, keep: list[int], rows: int, width: int) -> Any:
        """The rows `keep` of `rows`, and only their last `width` positions."""

        def take(axes: _Axes, tensors: list[Tensor]) -> Tensor:
            tensor = tensors[0]
            if axes.sequence is not None and tensor.shape[axes.sequence] > width:
                tensor = tensor.narrow(axes.sequence, -width, width)
            if axes.batch is None:
                return tensor
            index = torch.tensor(keep, device=tensor.device)
            split: Tensor = tensor.unflatten(
                axes.batch, (rows, -1)
            )  # heads may share the batch axis
            return split.index_select(axes.batch, index).flatten(axes.batch, axes.batch + 1)

        return self._rebuild([cache], take, len(keep), width)

    def _rebuild(
        self,
        caches: list[Any],
        make: Callable[[_Axes, list[Tensor]], Tensor],
        rows: int,
        width: int,
    ) -> Any:
        def visit(path: Path, leaves: list[Any]) -> Any:
            if path in self._length_counters or path in self._row_counters:
                return leaves[0] * 0 + (width if path in self._length_counters else rows)
            return make(self._axes[path], leaves) if isinstance(leaves[0], Tensor) else leaves[0]

        return map_leaves(visit, caches)

    def _learn(self, path: Path, leaves: list[Any]) -> None:
        one, two, longer = leaves
        if isinstance(one, Tensor) and (one.dim() or one.is_floating_point()):
            batch = _differing_axis(one, two, path)
            self._axes[path] = _Axes(batch, _differing_axis(one, longer, path))
        elif (int(one), int(longer)) == self._lengths:
            self._length_counters.add(path)
        elif (int(one), int(two)) == (1, 2):
            self._row_counters.add(path)
        elif int(one) == int(two) == int(longer):
            self._axes[path] = _Axes(None, None)
        else:
            raise UnknownLayoutError(f"the cache has a counter of unknown meaning at {path}")


def _differing_axis(a: Tensor, b: Tensor, path: Path) -> int | None:
    axes = [i for i, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)) if m != n]
    if len(axes) > 1:
        raise UnknownLayoutError(f"the cache's tensor at {path} grows along several axes")
    return axes[0] if axes else None


def _pad_left(tensor: Tensor, axis: int, length: int) -> Tensor:
    shape = list(tensor.shape)
    shape[axis] = length - shape[axis]
    return torch.cat([tensor.new_zeros(shape), tensor], axis) if shape[axis] else tensor
