"""A long past for the twin, made up from a short one at the cost of one layer's memory."""

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor

from worker.runners.fused.structure.twin import noise
from worker.runners.generic.cache_tree import Path, map_leaves


class Past:
    """Repeats a few keys and values, each time with another factor.

    That needs no knowledge of which tensor is which. The factors drift, so that a window shows
    wherever it ends, and stand out at `edges`, so that it shows to the very key.
    """

    def __init__(self, length: int, edges: Collection[int]) -> None:
        self.length = length
        self._factors = torch.linspace(-1.5, 1.5, length) + 0.5 * noise("past", length)
        for edge in edges:
            self._factors[max(0, length - edge - 1) : max(0, length - edge + 4)] *= 3
        self._buffers: dict[object, Tensor] = {}
        self._turn = 0

    def before(self, short: Tensor, new: Tensor, axis: int) -> Tensor:
        """The past, then `new`. It is valid until the call after the next."""
        shape = list(new.shape)
        shape[axis] += self.length
        self._turn ^= 1
        if (key := (self._turn, *shape)) not in self._buffers:
            self._buffers[key] = torch.empty(shape)
        whole, period = self._buffers[key], short.shape[axis]
        rows, source = whole.movedim(axis, 0), short.movedim(axis, 0)
        factors = self._factors.view(-1, *[1] * (short.dim() - 1))
        for i in range(period):
            torch.mul(factors[i::period], source[i], out=rows[i : self.length : period])
        rows[self.length :] = new.movedim(axis, 0)
        return whole

    def as_cache(self, cache: object, shorter: object, tokens: int) -> object:
        """`cache` holds `tokens` tokens. `shorter` holds one fewer, and so shows the axes."""

        def lengthen(_: Path, leaves: list[Any]) -> object:
            leaf, other = leaves
            if not isinstance(leaf, Tensor) or not leaf.dim():
                return leaf * 0 + self.length if leaf == tokens == other + 1 else leaf
            axes = [i for i, size in enumerate(leaf.shape) if size != other.shape[i]]
            return _Unmade.of(self, leaf, axes[0]) if axes else leaf

        return map_leaves(lengthen, [cache, shorter])


class _Unmade(Tensor):
    """Has the past's shape, and gets its values when a new token is appended to it."""

    _past: Past
    _short: Tensor
    _axis: int

    @classmethod
    def of(cls, past: Past, short: Tensor, axis: int) -> Self:
        shape = [past.length if i == axis else size for i, size in enumerate(short.shape)]
        tensor = torch.tensor(torch.nan).expand(shape).as_subclass(cls)
        tensor._past, tensor._short, tensor._axis = past, short, axis
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.cat:
                first, *rest = (tensor for tensor in args[0] if tensor.numel())
                if isinstance(first, cls):
                    return first._past.before(first._short, rest[0], first._axis) if rest else first
            result = func(*args, **(kwargs or {}))
            if func in (Tensor.view, Tensor.reshape):  # as code does that folds heads into rows
                old, axis = args[0], result.shape.index(args[0]._past.length)
                shape = [-1 if i == axis else size for i, size in enumerate(result.shape)]
                return cls.of(old._past, old._short.reshape(shape), axis)
            return result
