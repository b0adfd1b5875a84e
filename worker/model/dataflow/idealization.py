"""Idealization removes numerical habits of old code that are not part of a model's structure.

Without it, such code would differ slightly from the reference implementation, and be declined.

- A mask of -10,000 stands for minus infinity, and leaks only when the scores are huge.
- A hard-wired cast of RoPE's cosines and sines to 16 bits only rounds them. A cast of positions
  or frequencies is left alone, because it changes the angles.
- A tensor from `torch.empty` holds arbitrary values, so it is filled with zeros.
"""

from weakref import WeakSet

import torch
from torch import Tensor

from worker.model.dataflow.operations import (
    CASTS,
    MOVES,
    STRONG_MASK,
    UNINITIALIZED_ALLOCATIONS,
    Operation,
    is_weak_mask,
    name_set,
)

_MASK_BUILDERS = name_set("full full_like new_full fill masked_fill where mul")
_HALF_PRECISION = (torch.float16, torch.bfloat16)


class Idealizer:
    """An idealizer rewrites the operations that the taint tracker shows to it."""

    def __init__(self, *, enabled: bool) -> None:
        # This is off while a model is built, because its empty tensors are weights, and huge.
        self.zeroes_empty_tensors = False
        self.has_changed_anything = False
        self._enabled = enabled
        # These storages hold cosines or sines, which may have been moved or scaled since.
        self._sinusoids: WeakSet[torch.UntypedStorage] = WeakSet()

    def rewrite_arguments(self, operation: Operation) -> None:
        """Change an operation's arguments in place, before it runs."""
        if not self._enabled:
            return
        if operation.name in CASTS and self._are_sinusoids([operation.args[0]]):
            self._cast_to_float32(operation)
        elif operation.name in _MASK_BUILDERS:
            self._strengthen_mask(operation)

    def zero_if_uninitialized(self, operation: Operation, result: Tensor) -> None:
        """Fill the result of `torch.empty` and its relatives with zeros."""
        is_uninitialized = operation.name in UNINITIALIZED_ALLOCATIONS
        if is_uninitialized and self._enabled and self.zeroes_empty_tensors:
            result.zero_()
            self.has_changed_anything = True

    def track_sinusoids(
        self, operation: Operation, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        """Remember an operation's outputs if they hold cosines or sines."""
        makes_sinusoids = operation.name in ("cos", "sin")
        moves_or_scales = operation.name == "mul" or operation.name in MOVES
        if makes_sinusoids or (moves_or_scales and self._are_sinusoids(inputs)):
            for output in outputs:
                self._sinusoids.add(output.untyped_storage())

    def _are_sinusoids(self, tensors: list[Tensor]) -> bool:
        """Return True if there is at least one tensor, and all of them hold cosines or sines."""
        for tensor in tensors:
            if type(tensor) is not Tensor or tensor.untyped_storage() not in self._sinusoids:
                return False
        return len(tensors) > 0

    def _cast_to_float32(self, cast: Operation) -> None:
        """Turn a cast to a 16-bit dtype into a cast to float32."""
        if not any(map(_is_half_precision, cast.arguments())):
            return
        cast.args = tuple(map(_widened, cast.args))
        cast.kwargs = {key: _widened(value) for key, value in cast.kwargs.items()}
        self.has_changed_anything = True

    def _strengthen_mask(self, operation: Operation) -> None:
        if not any(map(is_weak_mask, operation.args)):
            return
        operation.args = tuple(map(_strengthened, operation.args))
        self.has_changed_anything = True


def _is_half_precision(argument: object) -> bool:
    return isinstance(argument, torch.dtype) and argument in _HALF_PRECISION


def _widened(argument: object) -> object:
    return torch.float32 if _is_half_precision(argument) else argument


def _strengthened(argument: object) -> object:
    return STRONG_MASK if is_weak_mask(argument) else argument
