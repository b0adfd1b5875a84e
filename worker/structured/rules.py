"""Output formats as rules of llguidance's Lark dialect, within the sizes that compile quickly."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from llguidance.gbnf_to_lark import any_to_lark

from worker.errors import RequestError, summary
from worker.request_types.json_values import Json, nested_values
from worker.request_types.output_formats import OutputFormat
from worker.structured.schema_cleaning import cleaned

IsValid = Callable[[str], bool]  # whether llguidance can compile a rule's right-hand side

# Compiling takes time and memory that grow with the square of either count.
MOST_BRANCHES = 2000
MOST_OPERATORS = 5000
# Whitespace is fixed, so that output cannot loop on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Grammar:
    field: str  # that asks for it
    start: str  # the right-hand side of the first rule
    rules: str = ""


def grammar_of(wanted: OutputFormat, is_valid: IsValid) -> Grammar:
    field, value = wanted.field, wanted.value
    if isinstance(value, dict):
        return Grammar(field, json_rule(value, wanted.strict, field, is_valid))
    if isinstance(value, list):  # as one lexeme, which costs the parser nothing for each choice
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
        return Grammar(field, "CHOICE", f"CHOICE: {choices}\n")
    _require_few_operators(value, field)
    if wanted.kind == "regex":
        return Grammar(field, regex_rule(value))
    try:
        return Grammar(field, f"%lark {{\n{any_to_lark(value)}\n}}")
    except Exception as error:  # the converter raises plain Exception
        raise RequestError("it is not a GBNF or Lark grammar", field, summary(error)) from None


def regex_rule(pattern: str) -> str:
    return f"/{_escape(pattern) or '()'}/"


def json_rule(schema: Json, strict: bool, field: str, is_valid: IsValid) -> str:
    """Unless `strict`, a keyword that cannot be enforced is skipped."""
    require_few_branches(schema, field)

    def keeps_pattern(pattern: str) -> bool:
        # llguidance's lenient mode skips other keywords itself, but fails on such a pattern.
        if is_valid(f"%json {json.dumps({'type': 'string', 'pattern': pattern})}"):
            return True
        if strict:
            raise unenforceable_pattern(pattern, field)
        return False

    options = {"x-guidance": {**_SPACING, "lenient": not strict}}
    return f"%json {json.dumps(cleaned(schema, keeps_pattern) | options)}"


def unenforceable_pattern(pattern: str, field: str) -> RequestError:
    return RequestError(
        "it cannot be enforced, because a pattern is malformed or has a lookaround, a "
        "backreference or a word boundary: change the pattern, or turn strict off",
        field,
        pattern[:200],
    )


def require_few_branches(schema: Json, field: str) -> None:
    nodes = nested_values(schema, dict)
    if (count := max(map(_branches, nodes))) > MOST_BRANCHES:
        raise RequestError(
            f"one place has {count} optional properties or alternatives, and the limit is "
            f"{MOST_BRANCHES}",
            field,
        )
    patterns = [[n.get("pattern"), *_member(n, "patternProperties", dict)] for n in nodes]
    _require_few_operators(
        "".join(p for some in patterns for p in some if isinstance(p, str)), field
    )


def _member(node: Json, key: str, kind: type) -> list[object]:
    return list(node[key]) if isinstance(node.get(key), kind) else []


def _branches(node: Json) -> int:
    optional = len(_member(node, "properties", dict)) - len(
        set(map(str, _member(node, "required", list)))
    )
    compound = sum(isinstance(item, dict | list) for item in _member(node, "enum", list))
    return max(optional, compound, *(len(_member(node, key, list)) for key in ("anyOf", "oneOf")))


def _require_few_operators(text: str, field: str) -> None:
    # An escape may spell any of the others. A GBNF rule, which is slow to convert, comes to five.
    count = sum(map(text.count, ("?", "*", "(", "{", ":", r"\u"))) + 3 * text.count("::=")
    if count > MOST_OPERATORS:
        raise RequestError(
            f"it has {count} groups, repeats and rules, and the limit is {MOST_OPERATORS}", field
        )


def _escape(pattern: str) -> str:
    """Also narrows \\d, which would let in the digits of every script."""
    spelt = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", r"\d": "[0-9]"}
    return re.sub(r"\\.|.", lambda match: spelt.get(match[0], match[0]), pattern, flags=re.DOTALL)
