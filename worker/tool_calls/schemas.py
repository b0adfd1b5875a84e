"""What a tool's schema says of an argument's type."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from worker.tool_calls.format import json_type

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


def member_schema(schema: object, root: Schema, key: str) -> object:
    """Return the schema of one member of an object, or None if there is none."""
    for own in alternatives(schema, root):
        listed = own.get("properties")
        if isinstance(listed, dict) and key in listed:
            return listed[key]
    for own in alternatives(schema, root):
        if isinstance(own.get("additionalProperties"), dict):
            return own["additionalProperties"]
    return None


def item_schema(schema: object, root: Schema, index: int) -> object:
    """Return the schema of one item of an array, or None if there is none."""
    for own in alternatives(schema, root):
        leading = own.get("prefixItems")
        if isinstance(leading, list) and index < len(leading):
            return leading[index]
        if "items" in own:
            return own["items"]
    return None


def types_in(schema: object, root: Schema) -> set[str]:
    """Return the types that a schema allows, as `json_type` names them. Empty means any."""
    types = {str(one.get("type")) for one in alternatives(schema, root)}
    return set() if "None" in types else {kind.replace("integer", "number") for kind in types}


def types_of(parameters: Schema, key: str) -> set[str]:
    """Return the types that one argument of a function may have."""
    return types_in(member_schema(parameters, parameters, key), parameters)
