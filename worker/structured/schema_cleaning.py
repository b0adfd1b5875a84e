"""Taking out of a JSON Schema what its grammar has no use for, or cannot enforce."""

from collections.abc import Callable
from typing import Any

from worker.request_types.json_values import Json

_ANNOTATIONS = {"description", "title", "examples", "default", "$comment"}
# Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
_SUBSCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"}
_SUBSCHEMAS |= {"allOf", "anyOf", "oneOf"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def cleaned(schema: Json, keeps_pattern: Callable[[str], bool]) -> Json:
    """Return a copy without annotations, and without the patterns that `keeps_pattern` rejects."""

    def clean(value: Any) -> Any:
        if isinstance(value, list):
            return [clean(item) for item in value]
        return cleaned(value, keeps_pattern) if isinstance(value, dict) else value

    result: Json = {}
    for keyword, value in schema.items():
        if keyword in _ANNOTATIONS:
            continue
        if keyword == "pattern" and isinstance(value, str) and not keeps_pattern(value):
            continue
        if keyword in _SUBSCHEMAS:
            value = clean(value)
        elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            value = {name: clean(subschema) for name, subschema in value.items()}
        result[keyword] = value

    by_pattern = result.get("patternProperties")
    if isinstance(by_pattern, dict) and not all(map(keeps_pattern, by_pattern)):
        # Any key might be one that the skipped pattern allows.
        del result["patternProperties"]
        result["additionalProperties"] = True
    return result
