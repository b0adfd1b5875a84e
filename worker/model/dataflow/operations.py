"""What the taint analysis needs to know of torch's operations, by their names in ATen."""

import math
import operator
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LOOKUPS = _names("slice narrow select index index_select gather embedding take_along_dim")
VIEWS = _names("view t transpose permute unsqueeze squeeze expand")  # these never copy
# These copy, cast or rearrange values, and compute nothing.
MOVES = (LOOKUPS | VIEWS) | _names(
    "_unsafe_view reshape view_as reshape_as flatten unflatten expand_as"
    " contiguous clone detach alias lift_fresh to _to_copy type_as"
    " copy cat stack split chunk unbind masked_fill index_put where resolve_conj resolve_neg"
)
CLAMPS = _names("clamp clamp_min clamp_max clip hardtanh")
CASTS = _names("to _to_copy")
ROUNDINGS = _names("round floor ceil trunc sign sgn")
RANKINGS = _names("topk sort argsort argmax max")
OVERFLOW_TESTS = _names("isinf isnan isfinite")
SHAPED_BY_VALUES = _names("nonzero nonzero_numpy argwhere masked_select index where _unique2")
METADATA = _names("_has_compatible_shallow_copy_type is_same_size size dim numel")
UNINITIALISED = _names("empty new_empty empty_like")

_RELATIONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_DISCONTINUOUS = frozenset(_RELATIONS) | _names(
    "greater greater_equal less less_equal not_equal isin remainder fmod floor_divide minimum"
    " maximum min max bucketize searchsorted bitwise_and __and_ __rshift_ bitwise_right_shift"
)
_OFFSETS = _names("add sub rsub")
_ONLY_READ_THE_FIRST = _names("to type_as expand_as view_as reshape_as")
_FILLS = _names("full full_like new_full fill masked_fill where mul")
_LOGIC = _names("__and_ __iand_ __or_ __ior_ bitwise_and bitwise_or logical_and logical_or")
_NARROW = (torch.float16, torch.bfloat16)
_ALLOCATIONS = _names("ones zeros full")
_MOST_ELEMENTS = 1 << 30
_WEAK_MASK, _STRONG_MASK = -1e4, -1e30
_OVERFLOW = 6e4  # a limit this large only guards float16 against infinity


@cache
def name_of(func: Any) -> str:
    """Return an operation's name, the same for all its overloads and for its in-place form."""
    name: str = func._schema.name
    return name.removeprefix("aten::").removesuffix("_")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def inputs_read(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values reach the result. Others give only a shape or a type."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    if name in _ONLY_READ_THE_FIRST:
        return [args[0]]
    return tensors_in([*args, *kwargs.values()])


def scalars_in(args: Any, kwargs: dict[str, Any]) -> tuple[float, ...]:
    """The numbers given to an operation, without those that depend on the type's range."""
    values = (*args, *kwargs.values())
    numbers = [v for v in values if type(v) in (int, float) and not _is_weak_mask(v)]
    is_power = bool(numbers) and numbers[0] is args[0]
    return tuple(number for number in numbers if is_power or abs(number) < _OVERFLOW)


def require_bounded(name: str, args: Any) -> None:
    """A square mask for a million tokens must be an error, and not the end of the process."""
    if name in _ALLOCATIONS and math.prod(args[0]) > _MOST_ELEMENTS:
        raise MemoryError(f"it makes a tensor of shape {list(args[0])}")


def without_narrowing(args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Return the arguments of a cast to a 16-bit type as those of a cast to float32."""
    if not any(map(_is_narrow, (*args, *kwargs.values()))):
        return None
    wide = {key: torch.float32 if _is_narrow(value) else value for key, value in kwargs.items()}
    return [torch.float32 if _is_narrow(value) else value for value in args], wide


def with_strong_mask(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """A mask of -10,000 stands for minus infinity, and would leak only under the loudest noise."""
    if name not in _FILLS or not any(map(_is_weak_mask, args)):
        return None
    return [_STRONG_MASK if _is_weak_mask(value) else value for value in args], kwargs


def combines_choices(name: str, routed_inputs: int) -> bool:
    """True if an operation joins tests of which experts were chosen, or changes the choice."""
    return routed_inputs > 1 and (name in _LOGIC or name == "where")


def is_random(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if not (names := _parameters_if_seeded(func)):
        return False
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if "dropout" in name:
        return bool(given.get("train") and given.get("p"))
    return bool(given.get("dropout_p")) if "dropout_p" in names else True


@cache
def _parameters_if_seeded(func: Any) -> list[str]:
    is_seeded = torch.Tag.nondeterministic_seeded in func.tags
    return [argument.name for argument in func._schema.arguments] if is_seeded else []


def is_constant_over_vocabulary(name: str, args: Any, vocabulary: int) -> bool:
    """True for a comparison that every token id answers alike, such as `ids == -100`."""
    if name not in _RELATIONS or isinstance(args[1], Tensor):
        return False
    if name in ("eq", "ne"):
        return not 0 <= args[1] < vocabulary
    return bool(_RELATIONS[name](0, args[1]) == _RELATIONS[name](vocabulary - 1, args[1]))


def compared(
    name: str, args: Any, kwargs: dict[str, Any], on_activations: bool, on_table: bool
) -> Iterator[tuple[float, ...]]:
    """The pairs of numbers at whose crossing an operation changes its behaviour."""
    if name == "slice" and len(args) > 2:
        size = args[0].shape[args[1]]
        bounds = [bound for bound in args[2:4] if bound and abs(bound) < 1 << 62]
        yield from ((size, abs(bound)) for bound in bounds if abs(bound) > size)
    elif name == "split" and len(args) > 1 and isinstance(args[1], int):
        yield args[0].shape[args[2] if len(args) > 2 else 0], args[1]
    elif name in ("tril", "triu"):
        yield args[0].shape[-1], abs(args[1] if len(args) > 1 else 0)
    elif on_activations:
        return
    elif name in _DISCONTINUOUS or name in CLAMPS or kwargs.get("rounding_mode"):
        yield _magnitudes([*args, *kwargs.values()])
    elif name in _OFFSETS:
        first, second = args[:2]
        yield _magnitudes([first, -second if name == "add" else second])
    if name in LOOKUPS and on_table and (step := _first_step(args[0])):
        yield _reach(name, args), step


def _magnitudes(values: list[Any]) -> tuple[float, ...]:
    numbers = []
    for value in values:
        if isinstance(value, Tensor) and value.numel() and value.dtype != torch.bool:
            numbers.append(float(value.abs().max() if value.numel() > 1 else value.real))
        elif type(value) in (int, float):
            numbers.append(value)
    return tuple(numbers)


def _first_step(table: Tensor) -> int:
    """Where a table of one value for each position stops being constant, or 0."""
    if table.numel() < 2 or table.numel() != max(table.shape):
        return 0
    steps = table.flatten().double().diff().nonzero()
    return int(steps[0]) + 1 if len(steps) else 0


def _reach(name: str, args: Any) -> float:
    """The furthest index that a lookup reads."""
    if name in ("slice", "narrow", "select"):
        return max((bound for bound in args[2:4] if bound is not None), default=0)
    return max(_magnitudes(tensors_in(args[1:])), default=0)


def _is_narrow(value: object) -> bool:
    return isinstance(value, torch.dtype) and value in _NARROW


def _is_weak_mask(value: object) -> bool:
    return isinstance(value, int | float) and _STRONG_MASK < value <= _WEAK_MASK
