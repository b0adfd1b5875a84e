"""This module classifies torch's operations for the taint analysis, by their names in ATen."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload


def name_set(names: str) -> frozenset[str]:
    """Return the set of the operation names in a string, where spaces separate them."""
    return frozenset(names.split())


LOOKUPS = name_set("slice narrow select index index_select gather embedding take_along_dim")
# A view never copies its input.
VIEWS = name_set("view t transpose permute unsqueeze squeeze expand")
# A move copies, casts or rearranges values, and computes nothing.
MOVES = (LOOKUPS | VIEWS) | name_set(
    "_unsafe_view reshape view_as reshape_as flatten unflatten expand_as"
    " contiguous clone detach alias lift_fresh to _to_copy type_as"
    " copy cat stack split chunk unbind masked_fill index_put where resolve_conj resolve_neg"
)
CLAMPS = name_set("clamp clamp_min clamp_max clip hardtanh")
CASTS = name_set("to _to_copy")
ROUNDINGS = name_set("round floor ceil trunc sign sgn")
RANKINGS = name_set("topk sort argsort argmax max")
OVERFLOW_TESTS = name_set("isinf isnan isfinite")
# The shape of these operations' results depends on their inputs' values, and Python sees shapes.
SHAPED_BY_VALUES = name_set("nonzero nonzero_numpy argwhere masked_select index where _unique2")
METADATA_QUERIES = name_set("_has_compatible_shallow_copy_type is_same_size size dim numel")
UNINITIALIZED_ALLOCATIONS = name_set("empty new_empty empty_like")
RELATIONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}

# These read the values of their first argument. The second gives only a shape or a dtype.
_READ_FIRST_ARGUMENT_ONLY = name_set("to type_as expand_as view_as reshape_as")
_COMBINE_CONDITIONS = name_set(
    "__and_ __iand_ __or_ __ior_ bitwise_and bitwise_or logical_and logical_or where"
)
_FILLED_ALLOCATIONS = name_set("ones zeros full")
_MAX_ALLOCATED_ELEMENTS = 1 << 30

# Old code masks attention scores with a number such as -10,000 in place of minus infinity.
_WEAK_MASK = -1e4
STRONG_MASK = -1e30
# A limit this large only guards float16 against infinity.
_OVERFLOW_GUARD = 6e4


@dataclass(slots=True)
class Operation:
    """An operation is one call that reached torch's dispatcher."""

    func: OpOverload
    name: str  # This is the same for all overloads, and for the in-place form.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def arguments(self) -> list[Any]:
        """Return the values of the positional and the keyword arguments."""
        return [*self.args, *self.kwargs.values()]

    def input_tensors(self) -> list[Tensor]:
        """Return the tensors whose values reach the result. Others give only a shape or a dtype."""
        if self.name.endswith("_like") or self.name.startswith("new_"):
            return []
        if self.name in _READ_FIRST_ARGUMENT_ONLY:
            return [self.args[0]]
        return tensors_in(self.arguments())

    def scalars(self) -> tuple[float, ...]:
        """Return the Python numbers among the arguments, except those that depend on the dtype.

        Mask values and overflow guards depend on the dtype's range. A large number in first
        position is kept, because it is the base of a power, as in `500000 ** exponents`.
        """
        numbers = []
        for value in self.arguments():
            if type(value) in (int, float) and not is_weak_mask(value):
                numbers.append(value)
        if not numbers or numbers[0] is self.args[0]:
            return tuple(numbers)
        return tuple(number for number in numbers if abs(number) < _OVERFLOW_GUARD)


@cache
def name_of(func: OpOverload) -> str:
    """Return an operation's name without its overload: `aten::add_.Tensor` gives `add`."""
    name: str = func._schema.name
    return name.removeprefix("aten::").removesuffix("_")


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Return the tensors among some values, including those in a list or a tuple."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


def is_weak_mask(value: object) -> bool:
    """Return True for a number such as -10,000, which stands for minus infinity in a mask."""
    return isinstance(value, int | float) and STRONG_MASK < value <= _WEAK_MASK


def require_bounded_size(operation: Operation) -> None:
    """Raise MemoryError for a huge allocation.

    A square mask for a million tokens must be an error, and must not get the process killed.
    """
    is_on_meta = operation.kwargs.get("device") == torch.device("meta")
    if operation.name not in _FILLED_ALLOCATIONS or is_on_meta:
        return
    shape = operation.args[0]
    if math.prod(shape) > _MAX_ALLOCATED_ELEMENTS:
        raise MemoryError(f"it makes a tensor of shape {list(shape)}")


def combines_conditions(operation: Operation) -> bool:
    """Return True for a logical `and` or `or`, and for a `where`."""
    return operation.name in _COMBINE_CONDITIONS


def is_random(operation: Operation) -> bool:
    """Return True if the operation draws random numbers. Dropout that is turned off does not."""
    parameter_names = _parameter_names_if_seeded(operation.func)
    if not parameter_names:
        return False
    arguments = dict(zip(parameter_names, operation.args, strict=False))
    arguments.update(operation.kwargs)
    if "dropout" in operation.name:
        return bool(arguments.get("train") and arguments.get("p"))
    if "dropout_p" in parameter_names:  # Fused attention has its dropout built in.
        return bool(arguments.get("dropout_p"))
    return True


@cache
def _parameter_names_if_seeded(func: OpOverload) -> list[str]:
    """Return an operation's parameter names, or an empty list if it uses no random generator."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return []
    return [argument.name for argument in func._schema.arguments]


def is_constant_over_vocabulary(operation: Operation, vocab_size: int) -> bool:
    """Return True for a comparison that every token id answers alike, such as `ids == -100`."""
    if operation.name not in RELATIONS:
        return False
    constant = operation.args[1]
    if isinstance(constant, Tensor):
        return False
    if operation.name in ("eq", "ne"):
        return not 0 <= constant < vocab_size
    relation = RELATIONS[operation.name]
    return bool(relation(0, constant) == relation(vocab_size - 1, constant))
