"""What a tool's schema says of an argument's type."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from worker.replies.shapes import json_type

Schema = dict[str, Any]
_DEEPEST = 8
_MOST = 16  # alternatives of one argument


def resolved(schema: object, root: Schema) -> Schema:
    """With a reference within `root` followed."""
    for _ in range(_DEEPEST):
        if not isinstance(schema, dict) or not isinstance(reference := schema.get("$ref"), str):
            break
        target: object = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        own = {key: value for key, value in schema.items() if key != "$ref"}
        schema = {**target, **own} if isinstance(target, dict) else own
    return schema if isinstance(schema, dict) else {}


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Schemas that each have one `type`, or none if they allow any. Too many allow any."""
    found = list(islice(_alternatives(schema, root, 2), _MOST + 1))
    return found if len(found) <= _MOST else [{}]


def _alternatives(schema: object, root: Schema, depth: int) -> Iterator[Schema]:
    own = resolved(schema, root)
    for key in ("anyOf", "oneOf", "allOf"):
        if depth and isinstance(each := own.get(key), list) and (key != "allOf" or len(each) == 1):
            rest = {k: v for k, v in own.items() if k != key}
            for one in each[: _MOST + 1]:
                yield from _alternatives({**rest, **resolved(one, root)}, root, depth - 1)
            return
    values = [own["const"]] if "const" in own else own.get("enum")
    if isinstance(values, list):
        kinds = {json_type(kind()) for kind in set(map(type, values))}
        yield from ({"type": kind, "enum": values} for kind in sorted(kinds))
    elif isinstance(types := own.get("type"), list):
        yield from ({**own, "type": kind} for kind in types)
    else:
        yield own


def properties(parameters: Schema) -> Schema:
    found = resolved(parameters, parameters).get("properties")
    return found if isinstance(found, dict) else {}


def types_of(parameters: Schema, key: str) -> set[str]:
    """As `json_type` names them. Empty if it may have any."""
    own = properties(parameters).get(key, parameters.get("additionalProperties"))
    types = {str(one.get("type")) for one in alternatives(own, parameters)}
    return set() if "None" in types else {kind.replace("integer", "number") for kind in types}
