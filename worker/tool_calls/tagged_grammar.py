"""This module writes the grammar of a function's arguments for formats that do not use JSON.

llguidance enforces a JSON Schema only on JSON. So the keys, the bare strings and any nested tags
are written out as rules here, and each remaining value is left to llguidance.
"""

import json
import re
from collections.abc import Set

from worker.errors import RequestError
from worker.request_types.json_values import Json
from worker.structured.rules import (
    RuleValidator,
    check_schema_size,
    json_rule,
    regex_rule,
    unenforceable_pattern_error,
)
from worker.tool_calls.format import ToolCallFormat, dumps
from worker.tool_calls.rule_builder import EMPTY, RuleBuilder
from worker.tool_calls.schemas import resolve_ref, schema_alternatives, schema_properties

COMBINATOR_KEYWORDS = {"allOf", "anyOf", "oneOf"}
_UNENFORCED_IN_BARE_STRINGS = {
    *COMBINATOR_KEYWORDS,
    "not",
    "if",
    "contentEncoding",
    "contentMediaType",
}
_UNENFORCED_IN_NESTED_TAGS = {
    *_UNENFORCED_IN_BARE_STRINGS,
    "uniqueItems",
    "contains",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
    "propertyNames",
}
_MAX_NESTING_DEPTH = 16  # A recursive schema goes past this.

_ANYTHING = "(?s:.*)"
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"  # 2024-02-29
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}"  # 23:59:00
_TIME_WITH_ZONE = rf"{_TIME}(\.\d{{1,9}})?(Z|[+-]\d\d:\d\d)"  # 23:59:00.5+01:00
_HOSTNAME = r"[A-Za-z0-9-]{1,63}(\.[A-Za-z0-9-]{1,63})*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"  # 0 to 255
# These are the values of JSON Schema's `format` keyword that can be enforced on a bare string.
_STRING_FORMAT_REGEXES = {
    "date": _DATE,
    "time": _TIME_WITH_ZONE,
    "date-time": f"{_DATE}T{_TIME_WITH_ZONE}",
    "duration": r"P(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+S)?)?)",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": _HOSTNAME,
    "email": rf"[A-Za-z0-9._+-]{{1,64}}@{_HOSTNAME}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-~]+",
}


class UnsupportedSchemaError(RequestError):
    """A schema allows values that no grammar can enforce in the model's native format."""

    def __init__(self, requirement: str) -> None:
        super().__init__(f"in this model's format, a strict tool needs {requirement}", "tools")


class TaggedArgumentsGrammar:
    """This writes the rules for one function. Its methods return expressions that use them."""

    def __init__(
        self,
        builder: RuleBuilder,
        call_format: ToolCallFormat,
        parameters: Json,
        is_valid: RuleValidator,
        *,
        strict: bool,
    ) -> None:
        """Prepare to write. Unless `strict`, a keyword that cannot be enforced is skipped."""
        assert call_format.tagged_arguments is not None
        self._builder = builder
        self._call_format = call_format
        self._tagged = call_format.tagged_arguments
        self._parameters = parameters
        self._is_valid = is_valid
        self._strict = strict

    def write_arguments(self, function_name: str) -> str:
        """Return an expression for all the arguments, and for any brackets around them."""
        schema = resolve_ref(self._parameters, self._parameters)
        if not _lists_its_keys(schema):
            raise UnsupportedSchemaError(
                f"parameters that are a list of properties, unlike {function_name}'s"
            )
        check_schema_size(self._parameters, "tools")
        members = self._members(schema, depth=0)
        open_bracket = self._builder.exact(self._tagged.brackets[:1])
        close_bracket = self._builder.exact(self._tagged.brackets[1:])
        return self._builder.add_rule(f"{open_bracket} {members} {close_bracket}")

    def _members(self, schema: Json, depth: int) -> str:
        """Return an expression for an object's keys and values, in the schema's order."""
        builder = self._builder
        required = schema.get("required") or ()
        # The first key that is written has different markup from later ones, and any optional key
        # may be left out. So the keys from each one onward have two rules, built from the last key
        # back: one for when no key has been written yet, and one for when some key has.
        rest_if_none_written = EMPTY
        rest_if_some_written = EMPTY
        for key, value_schema in reversed(schema_properties(schema).items()):
            value = self._value(key, value_schema, depth)
            as_first = f"{builder.loose(self._tagged.before_first_key + key)} {value}"
            as_later = f"{builder.exact(self._tagged.before_later_key + key)} {value}"
            if key in required:
                if_none_written = f"{as_first} {rest_if_some_written}"
                if_some_written = f"({as_later}) {rest_if_some_written}"
            else:
                if_none_written = f"{as_first} {rest_if_some_written} | {rest_if_none_written}"
                if_some_written = f"({as_later})? {rest_if_some_written}"
            rest_if_none_written = builder.add_rule(if_none_written)
            rest_if_some_written = builder.add_rule(if_some_written)
        return rest_if_none_written

    def _value(self, key: str, schema: object, depth: int) -> str:
        """Return an expression for all that follows a key, up to the end of its closing tag."""
        closing_tag = self._tagged.after_value_of(key)
        choices = []
        for option in schema_alternatives(schema, self._parameters) or [{}]:
            choices.append(self._value_of_one_type(option, closing_tag, depth))
        return self._builder.add_choice(choices)

    def _value_of_one_type(self, schema: Json, closing_tag: str, depth: int) -> str:
        builder = self._builder
        tagged = self._tagged
        value_type = str(schema.get("type", "string")).replace("integer", "number")
        before_value = tagged.before_value(value_type)
        if value_type == "string" and not tagged.escapes_strings:
            string_and_end = self._bare_string(schema, end=tagged.quote + closing_tag)
            return f"{builder.exact(before_value + tagged.quote)} {string_and_end}"
        if tagged.item_key and value_type in ("array", "object"):
            value = self._nested_tags(schema, depth + 1)
        else:
            value = self._json_value(schema)
        return f"{builder.exact(before_value)} {value} {builder.exact(closing_tag)}"

    def _json_value(self, schema: Json) -> str:
        if "$ref" in json.dumps(schema):
            # llguidance sees only this part of the schema, so the definitions must go with it.
            schema = dict(schema)
            for keyword in ("$defs", "definitions"):
                if keyword in self._parameters:
                    schema[keyword] = self._parameters[keyword]
        expression = json_rule(schema, "tools", self._is_valid, strict=self._strict)
        return self._builder.add_rule(expression)

    def _nested_tags(self, schema: Json, depth: int) -> str:
        """Return an expression for the tags inside an array or an object."""
        if depth > _MAX_NESTING_DEPTH or "enum" in schema:
            raise UnsupportedSchemaError(
                "a schema with no recursion, and no enum of arrays or objects"
            )
        self._reject_if_strict(schema.keys() & _UNENFORCED_IN_NESTED_TAGS)
        if schema["type"] != "object":
            return self._array_items(schema, depth)
        is_free_form = (
            "properties" not in schema and schema.get("additionalProperties") is not False
        )
        if is_free_form or not _lists_its_keys(schema):
            raise UnsupportedSchemaError("objects that list their properties")
        return self._members(schema, depth)

    def _array_items(self, schema: Json, depth: int) -> str:
        min_items, max_items = _bounds(schema, "minItems", "maxItems")
        prefix_schemas = []
        if isinstance(schema.get("prefixItems"), list):
            prefix_schemas = schema["prefixItems"][:max_items]
        expression = " ".join(self._array_item(prefix, depth) for prefix in prefix_schemas)

        if schema.get("items") is not False and max_items != len(prefix_schemas):
            min_further = max(0, min_items - len(prefix_schemas))
            max_further = None if max_items is None else max_items - len(prefix_schemas)
            item = self._array_item(schema.get("items"), depth)
            expression += f" {item}{_repetition(min_further, max_further)}"
        return expression or EMPTY

    def _array_item(self, schema: object, depth: int) -> str:
        item_key = self._tagged.item_key
        value = self._value(item_key, schema, depth)
        opening_tag = self._builder.exact(self._tagged.before_later_key + item_key)
        return self._builder.add_rule(f"{opening_tag} {value}")

    def _bare_string(self, schema: Json, end: str) -> str:
        """Return an expression for a string that has no escapes, and for the `end` after it."""
        builder = self._builder
        unenforced = schema.keys() & _UNENFORCED_IN_BARE_STRINGS
        if "format" in schema and str(schema["format"]) not in _STRING_FORMAT_REGEXES:
            unenforced.add("format")
        self._reject_if_strict(unenforced)

        if "enum" in schema:
            choices = []
            for value in schema["enum"]:
                if isinstance(value, str):
                    choices.append(f"{dumps(value)} {builder.exact(end)}")
            return f"({' | '.join(choices)})"
        if regexes := self._string_regexes(schema):
            return builder.text_until(end, " & ".join(regexes))
        if self._tagged.brackets or not self._tagged.before_later_key.strip():
            return builder.text_until(end)
        return self._string_that_may_hold_its_end(end)

    def _string_that_may_hold_its_end(self, end: str) -> str:
        """Return an expression for a string that may contain its own closing tag.

        The string goes on past the tag, unless the next character could start a key or the call's
        end. There the grammar must close the string, or it could not insist on required keys.
        """
        builder = self._builder
        closing_tag = end.rstrip()
        followers = (
            self._tagged.before_later_key,
            self._call_format.next_header or "",
            self._call_format.footer,
        )
        first_characters = {re.escape(markup.lstrip()[:1]) for markup in followers}
        excluded = "".join(sorted(first_characters))
        starts_like_no_markup = regex_rule(rf"\s{{0,8}}[^\s{excluded}]{_ANYTHING}")
        continuation = builder.text_until(closing_tag, starts_like_no_markup)
        first_stretch = builder.text_until(closing_tag)
        trailing_whitespace = builder.exact(end[len(closing_tag) :])
        return f"{first_stretch} ({continuation})* {trailing_whitespace}"

    def _string_regexes(self, schema: Json) -> list[str]:
        """Return the regexes that a string of this schema must all match."""
        regexes = []
        min_length, max_length = _bounds(schema, "minLength", "maxLength")
        if min_length or max_length is not None:
            regexes.append(f"/(?s:.{_repetition(min_length, max_length)})/")

        pattern = schema.get("pattern")
        if isinstance(pattern, str):
            pattern_rule = regex_rule(_as_full_match(pattern))
            if self._is_valid(pattern_rule):
                regexes.append(pattern_rule)
            elif self._strict:
                raise unenforceable_pattern_error(pattern, "tools")

        if format_regex := _STRING_FORMAT_REGEXES.get(str(schema.get("format"))):
            regexes.append(regex_rule(format_regex))
        return regexes

    def _reject_if_strict(self, unenforced_keywords: Set[str]) -> None:
        if self._strict and unenforced_keywords:
            keyword = min(unenforced_keywords)
            raise RequestError(f"{keyword} cannot be enforced in this model's format", "tools")


def _lists_its_keys(schema: Json) -> bool:
    """Return True if an object's `properties` has every key that the object needs."""
    listed = schema_properties(schema)
    required = schema.get("required") or []
    if not isinstance(required, list) or not set(map(str, required)) <= listed.keys():
        return False
    if COMBINATOR_KEYWORDS & schema.keys():
        return False
    return bool(listed) or not schema.get("additionalProperties")


def _bounds(schema: Json, min_keyword: str, max_keyword: str) -> tuple[int, int | None]:
    minimum = schema.get(min_keyword, 0)
    maximum = schema.get(max_keyword)
    if not isinstance(minimum, int) or not isinstance(maximum, int | None):
        raise RequestError(f"{min_keyword} and {max_keyword} must be integers", "tools")
    return minimum, maximum


def _repetition(minimum: int, maximum: int | None) -> str:
    """Return a quantifier such as `{2,5}`, or `{2,}` if there is no maximum."""
    if maximum is None:
        return f"{{{minimum},}}"
    return f"{{{minimum},{maximum}}}"


def _as_full_match(pattern: str) -> str:
    """Return a regex for whole strings, from a schema's `pattern`, which may match anywhere."""
    unanchored = pattern.removeprefix("^").removesuffix("$")
    source = f"(?:{unanchored})"
    if not pattern.startswith("^"):
        source = _ANYTHING + source
    if not pattern.endswith("$"):
        source += _ANYTHING
    return source
