"""Measuring the memory that a model's own forward takes."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def peaks(forward: Callable[[], object], length: int) -> tuple[int, int]:
    """Most bytes alive at once for each position, and for each pair of positions.

    A tensor is told by how many of its sizes are `length`, which should be an unusual number.
    """
    with _Watch(length) as watch:
        forward()
    return watch.peak[1] // length, watch.peak[2] // length**2


class _Watch(TorchDispatchMode):
    def __init__(self, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak: Counter[int] = Counter()
        self._alive: Counter[int] = Counter()
        self._length = length

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in _plain(result):
            storage, power = tensor.untyped_storage(), min(2, tensor.shape.count(self._length))
            if power and all(t.untyped_storage() is not storage for t in _plain([args, kwargs])):
                self._alive[power] += storage.nbytes()
                self.peak[power] = max(self.peak[power], self._alive[power])
                weakref.finalize(storage, self._alive.subtract, {power: storage.nbytes()})
        return result


def _plain(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_sparse]
