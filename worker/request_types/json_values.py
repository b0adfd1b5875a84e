"""These functions walk a JSON value, with a limit on how deeply it may nest."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

Json = dict[str, Any]
T = TypeVar("T")

MAX_JSON_DEPTH = 200  # This is well within Python's own limit on recursion.


def map_json(value: T, transform: Callable[[object], object], max_depth: int = MAX_JSON_DEPTH) -> T:
    """Return a copy in which every key, scalar, list and object has been through `transform`.

    The contents of a list or an object are transformed before it is. RecursionError is raised if
    lists and objects nest more than `max_depth` deep.
    """
    if isinstance(value, dict | list) and max_depth == 0:
        raise RecursionError
    node: object = value
    if isinstance(value, dict):
        node = {
            transform(key): map_json(item, transform, max_depth - 1) for key, item in value.items()
        }
    elif isinstance(value, list):
        node = [map_json(item, transform, max_depth - 1) for item in value]
    return cast(T, transform(node))


def nested_values(value: object, kind: type[T], max_depth: int = MAX_JSON_DEPTH) -> list[T]:
    """Return every key and value of the type `kind`, at any depth of a JSON value."""
    found: list[T] = []

    def collect(node: object) -> object:
        if isinstance(node, kind):
            found.append(node)
        return node

    map_json(value, collect, max_depth)
    return found


def require_safe_json(value: object, max_depth: int = MAX_JSON_DEPTH) -> None:
    """Check a parsed JSON value for what would make later code fail.

    RecursionError is raised if it nests more than `max_depth` deep. UnicodeEncodeError is raised if
    a string has half of a surrogate pair, which JSON can spell but UTF-8 cannot.
    """
    all_text = "".join(nested_values(value, str, max_depth))
    all_text.encode()
