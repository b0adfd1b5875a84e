"""These functions look up the types of a tool's arguments in its JSON Schema.

Schemas come from clients, so each function accepts a malformed one and bounds its own work.
`root` is always the tool's whole schema, to which a `$ref` refers.
"""

from collections.abc import Iterator
from itertools import islice

from worker.request_types.json_values import Json
from worker.tool_calls.format import json_type

Schema = Json

_MAX_REFERENCE_HOPS = 8
_MAX_ALTERNATIVES = 16
_MAX_UNION_DEPTH = 2


def resolve_ref(schema: object, root: Schema) -> Schema:
    """Return the schema with its `$ref` replaced by the target. A malformed schema gives {}."""
    if not isinstance(schema, dict):
        return {}
    resolved: Schema = schema
    for _ in range(_MAX_REFERENCE_HOPS):
        reference = resolved.get("$ref")
        if not isinstance(reference, str):
            break
        resolved = _reference_target(reference, root) | _without(resolved, "$ref")
    return resolved


def schema_alternatives(schema: object, root: Schema) -> list[Schema]:
    """Split a schema into alternatives that each have one `type`, or none if they allow any.

    A schema with too many alternatives is treated as allowing anything.
    """
    expanded = _expand_unions(schema, root, _MAX_UNION_DEPTH)
    found = list(islice(expanded, _MAX_ALTERNATIVES + 1))
    if len(found) > _MAX_ALTERNATIVES:
        return [{}]
    return found


def schema_properties(schema: Schema) -> Schema:
    """Return the schemas of an object's properties, by name."""
    found = resolve_ref(schema, schema).get("properties")
    return found if isinstance(found, dict) else {}


def property_schema(schema: object, root: Schema, key: str) -> object:
    """Return the schema of one property of an object, or None if there is none."""
    options = schema_alternatives(schema, root)
    for option in options:
        listed = option.get("properties")
        if isinstance(listed, dict) and key in listed:
            return listed[key]
    for option in options:
        if isinstance(option.get("additionalProperties"), dict):
            return option["additionalProperties"]
    return None


def item_schema(schema: object, root: Schema, index: int) -> object:
    """Return the schema of one item of an array, or None if there is none."""
    for option in schema_alternatives(schema, root):
        prefix_items = option.get("prefixItems")
        if isinstance(prefix_items, list) and index < len(prefix_items):
            return prefix_items[index]
        if "items" in option:
            return option["items"]
    return None


def allowed_types(schema: object, root: Schema) -> set[str]:
    """Return the types that a schema allows, as `json_type` names them. An empty set means any."""
    types = set()
    for option in schema_alternatives(schema, root):
        declared = str(option.get("type"))
        if declared == "None":
            return set()
        types.add(declared.replace("integer", "number"))
    return types


def argument_types(parameters: Schema, key: str) -> set[str]:
    """Return the types that one argument of a function may have. An empty set means any."""
    return allowed_types(property_schema(parameters, parameters, key), parameters)


def _reference_target(reference: str, root: Schema) -> Schema:
    """Return the schema at a path such as "#/$defs/city", or {} if there is none."""
    target: object = root
    for key in reference.split("/")[1:]:
        if not isinstance(target, dict):
            return {}
        target = target.get(key)
    return target if isinstance(target, dict) else {}


def _expand_unions(schema: object, root: Schema, depth_left: int) -> Iterator[Schema]:
    resolved = resolve_ref(schema, root)
    keyword = _union_keyword(resolved)
    if keyword and depth_left > 0:
        siblings = _without(resolved, keyword)
        for branch in resolved[keyword][: _MAX_ALTERNATIVES + 1]:
            merged = siblings | resolve_ref(branch, root)
            yield from _expand_unions(merged, root, depth_left - 1)
        return

    values = resolved.get("enum")
    if "const" in resolved:
        values = [resolved["const"]]
    if isinstance(values, list):
        # An enum may be long, so only one value of each Python type is looked at.
        examples = [python_type() for python_type in set(map(type, values))]
        for value_type in sorted(set(map(json_type, examples))):
            yield {"type": value_type, "enum": values}
    elif isinstance(resolved.get("type"), list):
        for value_type in resolved["type"]:
            yield resolved | {"type": value_type}
    else:
        yield resolved


def _union_keyword(schema: Schema) -> str | None:
    """Return the keyword that lists a schema's branches. `allOf` counts if it has only one."""
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            return keyword
    all_of = schema.get("allOf")
    if isinstance(all_of, list) and len(all_of) == 1:
        return "allOf"
    return None


def _without(schema: Schema, keyword: str) -> Schema:
    remainder = dict(schema)
    del remainder[keyword]
    return remainder
