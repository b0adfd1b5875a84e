"""These functions search and transform the tree of parts that a decoder spec is."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import TypeVar, cast

from worker.model.rope import Rotary
from worker.model.spec.feed_forward import MLP, MoE
from worker.model.spec.weights import Norm, Projection, Vector

RootT = TypeVar("RootT")
PartT = TypeVar("PartT")

_LEAVES = (Projection, Norm, Vector, Rotary)


def find_parts(root: object, kind: type[PartT]) -> list[PartT]:
    """Return every part of one class within a part, or within a tuple of parts."""
    if isinstance(root, kind):
        return [root]
    children = root if isinstance(root, tuple) else _children(root, kind).values()
    found = []
    for child in children:
        found.extend(find_parts(child, kind))
    return found


def map_parts(root: RootT, kind: type[PartT], transform: Callable[[PartT], PartT]) -> RootT:
    """Return a copy of `root` in which every part of one class has been transformed."""
    if isinstance(root, kind):
        return cast(RootT, transform(root))
    if isinstance(root, tuple):
        return cast(RootT, tuple(map_parts(child, kind, transform) for child in root))
    changes = {}
    for name, child in _children(root, kind).items():
        changes[name] = map_parts(child, kind, transform)
    if not changes:
        return root
    return replace(root, **changes)  # type: ignore[type-var]


def _children(part: object, kind: type) -> dict[str, object]:
    """Return the fields of a part that may hold something of this class."""
    if isinstance(part, _LEAVES) or not is_dataclass(part):
        return {}
    children: dict[str, object] = {}
    for field in fields(part):
        value = getattr(part, field.name)
        if isinstance(value, tuple) or is_dataclass(value):
            children[field.name] = value
    # A model has thousands of experts, so they are searched only for what they can contain.
    if isinstance(part, MoE) and kind not in (MLP, Projection):
        del children["experts"]
    return children
