"""This module removes from a JSON Schema what a grammar has no use for, or cannot enforce."""

from collections.abc import Callable

from worker.request_types.json_values import Json

_ANNOTATION_KEYWORDS = {"description", "title", "examples", "default", "$comment"}
# The value of each of these is a schema, or a list of schemas.
_SUBSCHEMA_KEYWORDS = {
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "propertyNames",
    "allOf",
    "anyOf",
    "oneOf",
}
# The value of each of these maps names to schemas.
_NAMED_SUBSCHEMA_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}


def clean_schema(schema: Json, keeps_pattern: Callable[[str], bool]) -> Json:
    """Return a copy without annotations, and without the patterns that `keeps_pattern` rejects."""

    def clean_subschemas(value: object) -> object:
        if isinstance(value, list):
            return [clean_subschemas(item) for item in value]
        if isinstance(value, dict):
            return clean_schema(value, keeps_pattern)
        return value

    cleaned: Json = {}
    for keyword, value in schema.items():
        if keyword in _ANNOTATION_KEYWORDS:
            continue
        if keyword == "pattern" and isinstance(value, str) and not keeps_pattern(value):
            continue
        if keyword in _SUBSCHEMA_KEYWORDS:
            value = clean_subschemas(value)
        elif keyword in _NAMED_SUBSCHEMA_KEYWORDS and isinstance(value, dict):
            value = {name: clean_subschemas(subschema) for name, subschema in value.items()}
        cleaned[keyword] = value

    pattern_properties = cleaned.get("patternProperties")
    if isinstance(pattern_properties, dict) and not all(map(keeps_pattern, pattern_properties)):
        # Any key might be one that the skipped pattern allows.
        del cleaned["patternProperties"]
        cleaned["additionalProperties"] = True
    return cleaned
