"""This module extracts the numbers that a tensor operation compares with each other.

An operation changes its behavior where one of those numbers crosses another. If one of them grows
with the sequence, the crossing is a length threshold. `worker.compat.operands` finds the
thresholds, and does the same extraction for comparisons in Python.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from worker.model.dataflow.findings import Origin
from worker.model.dataflow.operations import (
    CLAMPS,
    LOOKUPS,
    RELATIONS,
    Operation,
    name_set,
    tensors_in,
)

_DISCONTINUOUS = frozenset(RELATIONS) | name_set(
    "greater greater_equal less less_equal not_equal isin remainder fmod floor_divide minimum"
    " maximum min max bucketize searchsorted bitwise_and __and_ __rshift_ bitwise_right_shift"
)
# The result of these changes its sign where the operands cross, as in `positions - 5000`.
_OFFSETS = name_set("add sub rsub")
# torch writes the open end of a slice as the largest 64-bit integer.
_OPEN_SLICE_END = 1 << 62

Operands = tuple[float, ...]


def compared_operands(operation: Operation, origin: Origin) -> Iterator[Operands]:
    """Yield each group of numbers at whose crossing the operation changes its behavior.

    `origin` is the highest origin among the operation's inputs.
    """
    yield from _compared_sizes(operation)
    if origin is not Origin.ACTIVATIONS:
        yield from _compared_values(operation)
    if origin is Origin.POSITIONS and operation.name in LOOKUPS:
        first_change = _first_change(operation.args[0])
        if first_change:
            yield _furthest_index(operation), first_change


def _compared_sizes(operation: Operation) -> Iterator[Operands]:
    """Yield the size of an axis together with a constant at which the operation cuts that axis."""
    args = operation.args
    if operation.name == "slice" and len(args) > 2:
        tensor, axis = args[:2]
        size = tensor.shape[axis]
        for bound in args[2:4]:
            if bound and size < abs(bound) < _OPEN_SLICE_END:
                yield size, abs(bound)
    elif operation.name == "split" and len(args) > 1 and isinstance(args[1], int):
        tensor, split_size = args[:2]
        axis = args[2] if len(args) > 2 else 0
        yield tensor.shape[axis], split_size
    elif operation.name in ("tril", "triu"):
        diagonal = args[1] if len(args) > 1 else 0
        yield args[0].shape[-1], abs(diagonal)


def _compared_values(operation: Operation) -> Iterator[Operands]:
    """Yield the operands of a comparison, a clamp, an integer division or a subtraction."""
    name = operation.name
    if name in _DISCONTINUOUS or name in CLAMPS or operation.kwargs.get("rounding_mode"):
        yield _magnitudes(operation.arguments())
    elif name in _OFFSETS:
        first, second = operation.args[:2]
        if name == "add":
            second = -second
        yield _magnitudes([first, second])


def _magnitudes(values: Iterable[object]) -> Operands:
    """Return one number for each numeric value. A tensor gives its largest magnitude."""
    numbers: list[float] = []
    for value in values:
        if type(value) is int or type(value) is float:
            numbers.append(value)
        elif isinstance(value, Tensor) and value.dtype != torch.bool:
            if value.numel() == 1:
                numbers.append(float(value.real))
            elif value.numel() > 1:
                numbers.append(float(value.abs().max()))
    return tuple(numbers)


def _first_change(table: Tensor) -> int:
    """Return the index at which a table of one value for each position stops being constant.

    The result is 0 if the table is constant, or if it has several values for each position.
    """
    if table.numel() < 2 or table.numel() != max(table.shape):
        return 0
    changes = table.flatten().double().diff().nonzero()
    if len(changes) == 0:
        return 0
    return int(changes[0]) + 1


def _furthest_index(lookup: Operation) -> float:
    """Return the furthest index that a lookup reads."""
    if lookup.name in ("slice", "narrow", "select"):
        bounds: list[int] = [bound for bound in lookup.args[2:4] if bound is not None]
        return max(bounds, default=0)
    index_tensors = tensors_in(lookup.args[1:])
    return max(_magnitudes(index_tensors), default=0)
