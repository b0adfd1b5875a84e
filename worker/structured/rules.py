"""This module writes output formats in llguidance's Lark dialect, and refuses oversized ones."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from llguidance.gbnf_to_lark import any_to_lark

from worker.errors import RequestError, summarize_error
from worker.request_types.json_values import Json, nested_values
from worker.request_types.output_formats import OutputFormat
from worker.structured.schema_cleaning import clean_schema

# This returns True if llguidance can compile the right-hand side of a rule.
RuleValidator = Callable[[str], bool]

# Compiling takes time and memory that grow with the square of either count.
MAX_BRANCHES = 2000
MAX_OPERATORS = 5000
# A `\u` escape counts as an operator, because it may spell any of the others.
_OPERATORS = ("?", "*", "(", "{", ":", r"\u")
# A GBNF rule is slow to convert, so its `::=` counts as five: this many, and its two colons.
_EXTRA_OPERATORS_PER_GBNF_RULE = 3

# JSON's whitespace is fixed, so that a model cannot loop on it.
_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_QUOTED_PATTERN_CHARACTERS = 200

_ESCAPE_OR_CHARACTER = re.compile(r"\\.|.", re.DOTALL)
_LARK_REGEX_REPLACEMENTS = {
    "/": r"\/",
    "\n": r"\n",
    "\\\n": r"\n",
    r"\d": "[0-9]",  # llguidance's own \d would allow the digits of every script.
}


@dataclass(frozen=True)
class Grammar:
    """This is the source of a grammar in llguidance's Lark dialect."""

    field: str  # Errors name this field of the request.
    start: str  # This is the right-hand side of the start rule.
    rules: str = ""


def grammar_of(output_format: OutputFormat, is_valid: RuleValidator) -> Grammar:
    """Return the grammar of a JSON Schema, a list of choices, a regex, or GBNF or Lark text."""
    field = output_format.field
    value = output_format.value
    if isinstance(value, dict):
        return Grammar(field, json_rule(value, field, is_valid, strict=output_format.strict))
    if isinstance(value, list):
        # The choices form one lexeme, so the parser does no work for each of them.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
        return Grammar(field, "CHOICE", f"CHOICE: {choices}\n")
    _check_operator_count(value, field)
    if output_format.kind == "regex":
        return Grammar(field, regex_rule(value))
    try:
        return Grammar(field, f"%lark {{\n{any_to_lark(value)}\n}}")
    except Exception as error:  # The converter raises a plain Exception.
        raise RequestError(
            "it is not a GBNF or Lark grammar", field, summarize_error(error)
        ) from None


def regex_rule(pattern: str) -> str:
    """Return the right-hand side of a rule that matches a regex."""

    def replacement(match: re.Match[str]) -> str:
        return _LARK_REGEX_REPLACEMENTS.get(match[0], match[0])

    escaped = _ESCAPE_OR_CHARACTER.sub(replacement, pattern)
    return f"/{escaped or '()'}/"  # Two slashes alone would start a comment.


def json_rule(schema: Json, field: str, is_valid: RuleValidator, *, strict: bool) -> str:
    """Return the right-hand side of a rule that matches the JSON that a schema allows.

    Unless `strict`, a keyword that cannot be enforced is skipped.
    """
    check_schema_size(schema, field)

    def keeps_pattern(pattern: str) -> bool:
        # llguidance's lenient mode skips other keywords itself, but fails on a bad pattern.
        string_schema = {"type": "string", "pattern": pattern}
        if is_valid(f"%json {json.dumps(string_schema)}"):
            return True
        if strict:
            raise unenforceable_pattern_error(pattern, field)
        return False

    cleaned = clean_schema(schema, keeps_pattern)
    cleaned["x-guidance"] = {**_JSON_SPACING, "lenient": not strict}
    return f"%json {json.dumps(cleaned)}"


def unenforceable_pattern_error(pattern: str, field: str) -> RequestError:
    return RequestError(
        "it cannot be enforced, because a pattern is malformed or has a lookaround, a "
        "backreference or a word boundary: change the pattern, or turn strict off",
        field,
        pattern[:_MAX_QUOTED_PATTERN_CHARACTERS],
    )


def check_schema_size(schema: Json, field: str) -> None:
    """Raise RequestError if a schema has too many branches or regex operators to compile."""
    nodes = nested_values(schema, dict)
    branches = max(map(_count_branches, nodes))
    if branches > MAX_BRANCHES:
        raise RequestError(
            f"one object or union has {branches} optional properties or alternatives. The limit is "
            f"{MAX_BRANCHES}",
            field,
        )
    patterns = []
    for node in nodes:
        for pattern in (node.get("pattern"), *_entries(node, "patternProperties", dict)):
            if isinstance(pattern, str):
                patterns.append(pattern)
    _check_operator_count("".join(patterns), field)


def _count_branches(node: Json) -> int:
    """Return the largest number of alternatives that one node of a schema gives the parser."""
    required = set(map(str, _entries(node, "required", list)))
    optional_count = len(_entries(node, "properties", dict)) - len(required)
    containers = [item for item in _entries(node, "enum", list) if isinstance(item, dict | list)]
    any_of = _entries(node, "anyOf", list)
    one_of = _entries(node, "oneOf", list)
    return max(optional_count, len(containers), len(any_of), len(one_of))


def _entries(node: Json, keyword: str, expected_type: type) -> list[object]:
    """Return the items or keys under a keyword, or [] if its value has another type."""
    if not isinstance(node.get(keyword), expected_type):
        return []
    return list(node[keyword])


def _check_operator_count(text: str, field: str) -> None:
    count = sum(map(text.count, _OPERATORS)) + _EXTRA_OPERATORS_PER_GBNF_RULE * text.count("::=")
    if count > MAX_OPERATORS:
        raise RequestError(
            f"it has {count} groups, repeats and rules, and the limit is {MAX_OPERATORS}", field
        )
