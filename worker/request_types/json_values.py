"""Walking a JSON value."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

Json = dict[str, Any]
T = TypeVar("T")

DEEPEST = 200  # well within Python's own limit on recursion


def walk(value: T, visit: Callable[[object], object], depth: int = DEEPEST) -> T:
    """A copy in which each key, scalar, list and object has been through `visit`, inside out.

    Raises RecursionError if lists and objects nest more than `depth` deep.
    """
    copy: object = value
    if isinstance(value, dict | list) and depth == 0:
        raise RecursionError
    if isinstance(value, dict):
        copy = {visit(key): walk(item, visit, depth - 1) for key, item in value.items()}
    elif isinstance(value, list):
        copy = [walk(item, visit, depth - 1) for item in value]
    return cast(T, visit(copy))


def nested_values(value: object, kind: type[T], depth: int = DEEPEST) -> list[T]:
    """Everything of one type that is in the value."""
    found: list[T] = []

    def keep(part: object) -> object:
        if isinstance(part, kind):
            found.append(part)
        return part

    walk(value, keep, depth)
    return found


def require_sound(value: object, depth: int = DEEPEST) -> None:
    """Raises UnicodeEncodeError for half a surrogate pair, which JSON can spell."""
    "".join(nested_values(value, str, depth)).encode()
