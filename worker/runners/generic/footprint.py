"""This module measures the peak activation memory of a model's own forward pass."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A tensor's degree says how its size grows with the sequence length. Hidden states are linear in
# it, and attention scores are quadratic.
_LINEAR = 1
_QUADRATIC = 2


def measure_peak_bytes(forward: Callable[[], object], length: int) -> tuple[int, int]:
    """Run a forward pass, and return its peak bytes per position and per pair of positions.

    A tensor's degree is the number of its axes whose size is `length`. So `length` should be an
    unusual number, which no other dimension of the model has.
    """
    with _AllocationTracker(length) as tracker:
        forward()
    bytes_per_position = tracker.peak_bytes[_LINEAR] // length
    bytes_per_pair = tracker.peak_bytes[_QUADRATIC] // length**2
    return bytes_per_position, bytes_per_pair


class _AllocationTracker(TorchDispatchMode):
    """This dispatch mode tracks the live bytes, and their peak, of the tensors of each degree."""

    def __init__(self, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak_bytes: Counter[int] = Counter()
        self._live_bytes: Counter[int] = Counter()
        self._length = length

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        for tensor in _dense_tensors(result):
            degree = min(_QUADRATIC, tensor.shape.count(self._length))
            if degree and not _shares_storage(tensor, [args, kwargs]):
                self._track(tensor, degree)
        return result

    def _track(self, tensor: Tensor, degree: int) -> None:
        """Count a newly allocated tensor's bytes until its storage is freed."""
        storage = tensor.untyped_storage()
        self._live_bytes[degree] += storage.nbytes()
        self.peak_bytes[degree] = max(self.peak_bytes[degree], self._live_bytes[degree])
        weakref.finalize(storage, self._live_bytes.subtract, {degree: storage.nbytes()})


def _shares_storage(tensor: Tensor, inputs: object) -> bool:
    """Return True if a result is a view of an input, or an input that was changed in place."""
    storage = tensor.untyped_storage()
    return any(other.untyped_storage() is storage for other in _dense_tensors(inputs))


def _dense_tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_sparse]
