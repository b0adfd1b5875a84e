"""What a tool's schema says of an argument's type."""

from typing import Any

from worker.replies.shapes import json_type

Schema = dict[str, Any]
_DEEPEST = 8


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


def alternatives(schema: object, root: Schema, depth: int = 2) -> list[Schema]:
    """Schemas that each have one `type`, or none if they allow any."""
    own = resolved(schema, root)
    for key in ("anyOf", "oneOf", "allOf"):
        if depth and isinstance(each := own.get(key), list) and (key != "allOf" or len(each) == 1):
            rest = {k: v for k, v in own.items() if k != key}
            merged = ({**rest, **resolved(one, root)} for one in each[:64])
            return [found for one in merged for found in alternatives(one, root, depth - 1)]
    values = [own["const"]] if "const" in own else own.get("enum")
    if isinstance(values, list):
        kinds = dict.fromkeys(map(json_type, values))
        return [{"type": k, "enum": [v for v in values if json_type(v) == k]} for k in kinds]
    types = own.get("type")
    return [{**own, "type": kind} for kind in types] if isinstance(types, list) else [own]


def properties(parameters: Schema) -> Schema:
    found = resolved(parameters, parameters).get("properties")
    return found if isinstance(found, dict) else {}


def types_of(parameters: Schema, key: str) -> set[str]:
    """As `json_type` names them. Empty if it may have any."""
    own = properties(parameters).get(key, parameters.get("additionalProperties"))
    types = {str(one.get("type")) for one in alternatives(own, parameters)}
    return set() if "None" in types else {kind.replace("integer", "number") for kind in types}
