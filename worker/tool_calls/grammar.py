"""A reply in the model's own style, as rules of a grammar."""

import json
import re
from dataclasses import dataclass

from worker.errors import RequestError
from worker.request_types.json_values import Json
from worker.request_types.messages import Function
from worker.structured.rules import (
    Grammar,
    IsValid,
    json_rule,
    regex_rule,
    require_few_branches,
    unenforceable_pattern,
)
from worker.tool_calls.format import (
    HERMES,
    ID,
    KEY,
    NAME,
    ReasoningFormat,
    TaggedArgumentsFormat,
    ToolCallFormat,
)
from worker.tool_calls.schemas import alternatives, properties, resolved

GAP = r"/\s{1,4}/?"
_ANY = "/(?s:.*)/"
_COMPOUND = {"allOf", "anyOf", "oneOf"}
_LONGEST = 2_000_000  # characters of rules: a shared definition is repeated wherever it is used
_UNENFORCED = {*_COMPOUND, "not", "if", "contentEncoding", "contentMediaType"}
# Keywords of arrays and objects that the rules for nested tags do not enforce.
_UNENFORCED_IN_TAGS = {*_UNENFORCED, "uniqueItems", "contains", "minProperties", "maxProperties"}
_UNENFORCED_IN_TAGS |= {"dependentRequired", "dependentSchemas", "propertyNames"}
_DEEPEST = 16  # nested tags; a recursive schema goes past it
_DATE, _TIME = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])(:[0-5]\d){2}"
_ZONED = rf"{_TIME}(\.\d{{1,9}})?(Z|[+-]\d\d:\d\d)"
_HOST, _BYTE = r"[A-Za-z0-9-]{1,63}(\.[A-Za-z0-9-]{1,63})*", r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _ZONED,
    "date-time": f"{_DATE}T{_ZONED}",
    "duration": r"P(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+S)?)?)",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9._+-]{{1,64}}@{_HOST}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-~]+",
}


class _UnwritableError(RequestError):
    """A schema allows values that no grammar can hold to the model's own format."""

    def __init__(self, what: str) -> None:
        super().__init__(f"in this model's format, a strict tool needs {what}", "tools")


@dataclass(frozen=True)
class _Tool:
    """A function whose arguments are written as keys and values, in the form of `pairs`."""

    form: ToolCallFormat
    pairs: TaggedArgumentsFormat
    parameters: Json
    strict: bool


class ReplyGrammar:
    """Each method gives the right-hand side of a rule, and `grammar` adds all that it refers to."""

    def __init__(self, special: dict[str, int], is_valid: IsValid) -> None:
        """`special` has the control tokens that the style's texts hold."""
        self._special, self._rules = special, list[str]()
        self._is_valid = is_valid
        self._size = 0
        tokens = map(re.escape, sorted(special, key=len, reverse=True))
        self._cuts = re.compile(f"({'|'.join([ID, *tokens])})")

    def grammar(self, field: str, start: str, rules: str = "") -> Grammar:
        return Grammar(field, start, rules + "".join(self._rules))

    def text(self, piece: str) -> str:
        def part(text: str) -> str:
            if text in self._special:
                return f"<[{self._special[text]}]>"
            return "/[A-Za-z0-9_-]{1,24}/" if text == ID else json.dumps(text, ensure_ascii=False)

        return " ".join(map(part, filter(None, self._cuts.split(piece)))) or '""'

    def loosely(self, piece: str) -> str:
        """With any space that it starts with left to the model."""
        return f"{GAP} " * piece[:1].isspace() + self.text(piece.lstrip())

    def thought(self, thoughts: ReasoningFormat, opened: bool) -> str:
        rest = self._until(thoughts.close.strip())
        return rest if opened else f"{GAP} {self.text(thoughts.open.strip())} {rest}"

    def calls(
        self, form: ToolCallFormat, functions: list[Function], several: bool, forced: bool
    ) -> tuple[ToolCallFormat, str]:
        """Return the form that is enforced, and its rule. That is Hermes' if `form` cannot be.

        A call that is not `forced` must be recognised however the model begins it.
        """
        count, size = len(self._rules), self._size
        try:
            each = {function.name: self.arguments(form, function) for function in functions}
        except _UnwritableError:
            del self._rules[count:]
            self._size = size
            return self.calls(HERMES, functions, several, forced)

        def one_of(*heads: str) -> str:
            choices = []
            for head in heads:
                for name, arguments in each.items():
                    choices.append(f"{self.loosely(head.replace(NAME, name))} {arguments}")
            return self._rule(" | ".join(choices))

        if forced:
            first = one_of(form.head)
        else:
            heads = dict.fromkeys(head.lstrip() for head in (form.head, *form.other_heads))
            first = f"{GAP} {one_of(*heads)}"
        more = f"{one_of(form.next)}* " if several and form.next else ""
        return form, f"{first} {more}{self.text(form.last)}"

    def arguments(self, form: ToolCallFormat, function: Function) -> str:
        schema: Json = {"type": "object", **(function.parameters or {})}
        if not form.pairs:
            if not {*_COMPOUND, "$ref", "required"} & set(schema) or "properties" in schema:
                schema.setdefault("additionalProperties", False)
            return self._rule(json_rule(schema, function.strict, "tools", self._is_valid))
        own = resolved(schema, schema)
        if not _is_plain(own):
            raise _UnwritableError(
                f"parameters that are a list of properties, unlike {function.name}'s"
            )
        require_few_branches(schema, "tools")
        pairs = form.pairs
        members = self._members(_Tool(form, pairs, schema, function.strict), own, depth=0)
        return self._rule(
            f"{self.text(pairs.brackets[:1])} {members} {self.text(pairs.brackets[1:])}"
        )

    def _members(self, tool: _Tool, schema: Json, depth: int) -> str:
        """Return the rule for an object's keys and values, in the schema's order."""
        pairs, required = tool.pairs, schema.get("required") or ()
        # From the last key back: what may follow if no key has been written yet, and if one has.
        none_yet = some = '""'
        for key, own in reversed(properties(schema).items()):
            value = self._value(tool, key, own, depth)
            first = f"{self.loosely(pairs.first + key)} {value}"
            later = f"{self.text(pairs.later + key)} {value}"
            optional = key not in required
            none_yet = self._rule(f"{first} {some}" + f" | {none_yet}" * optional)
            some = self._rule(f"({later}){'?' * optional} {some}")
        return none_yet

    def _value(self, tool: _Tool, key: str, schema: object, depth: int) -> str:
        """Return the rule for all that follows a key, up to the end of its closing tag."""
        pairs, root = tool.pairs, tool.parameters
        close = pairs.close.replace(KEY, key)
        shared: Json = {name: root[name] for name in ("$defs", "definitions") if name in root}
        choices = []
        for one in alternatives(schema, root) or [{}]:
            kind = str(one.get("type", "string")).replace("integer", "number")
            before = pairs.before(kind)
            if kind == "string" and not pairs.escapes:
                string = self._bare_string(tool, one, pairs.quote + close)
                choices.append(f"{self.text(before + pairs.quote)} {string}")
                continue
            if pairs.item and kind in ("array", "object"):
                value = self._nested(tool, one, depth + 1)
            else:
                whole = {**one, **shared} if "$ref" in json.dumps(one) else one
                value = self._rule(json_rule(whole, tool.strict, "tools", self._is_valid))
            choices.append(f"{self.text(before)} {value} {self.text(close)}")
        return self._rule(" | ".join(choices))

    def _nested(self, tool: _Tool, schema: Json, depth: int) -> str:
        """Return the rule for the tags inside an array or an object."""
        if depth > _DEEPEST or "enum" in schema:
            raise _UnwritableError("a schema with no recursion, and no enum of arrays or objects")
        _require_enforced(tool, schema.keys() & _UNENFORCED_IN_TAGS)
        if schema["type"] == "object":
            if not _is_plain(schema) or not ("properties" in schema or _is_closed(schema)):
                raise _UnwritableError("objects that list their properties")
            return self._members(tool, schema, depth)

        def item(own: object) -> str:
            pairs = tool.pairs
            value = self._value(tool, pairs.item, own, depth)
            return self._rule(f"{self.text(pairs.later + pairs.item)} {value}")

        least, most = _bounds(schema, "minItems", "maxItems")
        leading = schema.get("prefixItems")
        leading = leading[:most] if isinstance(leading, list) else []
        rule = " ".join(map(item, leading))
        if schema.get("items") is not False and most != len(leading):
            fewest = max(0, least - len(leading))
            limit = "" if most is None else most - len(leading)
            rule += f" {item(schema.get('items'))}{{{fewest},{limit}}}"
        return rule or '""'

    def _bare_string(self, tool: _Tool, schema: Json, end: str) -> str:
        """Return the rule for a string that has no escapes, and for the `end` that closes it."""
        unknown = schema.keys() & _UNENFORCED
        if str(schema.get("format", "uri")) not in _FORMATS:
            unknown.add("format")
        _require_enforced(tool, unknown)
        if "enum" in schema:
            values = [value for value in schema["enum"] if isinstance(value, str)]
            each = (f"{json.dumps(value, ensure_ascii=False)} {self.text(end)}" for value in values)
            return f"({' | '.join(each)})"
        if limits := self._string_limits(schema, tool.strict):
            return self._until(end, " & ".join(limits))
        if tool.pairs.brackets:
            return self._until(end)
        # The value goes on past its own closing tag, unless the next character could start a key
        # or the call's end. There the grammar must decide, or it could not insist on required keys.
        tag = end.rstrip()
        followers = (tool.pairs.later, tool.form.next or "", tool.form.last)
        if not tool.pairs.later.strip():
            return self._until(end)
        firsts = "".join(sorted({re.escape(piece.lstrip()[:1]) for piece in followers}))
        more = self._until(tag, regex_rule(rf"\s{{0,8}}[^\s{firsts}](?s:.*)"))
        return f"{self._until(tag)} ({more})* {self.text(end[len(tag) :])}"

    def _string_limits(self, schema: Json, strict: bool) -> list[str]:
        """Return regular expressions that a string of this schema must all match."""
        limits = []
        least, most = _bounds(schema, "minLength", "maxLength")
        if least or most is not None:
            limits.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        if isinstance(given := schema.get("pattern"), str):
            start = "" if given.startswith("^") else "(?s:.*)"
            end = "" if given.endswith("$") else "(?s:.*)"
            rule = regex_rule(f"{start}(?:{given.removeprefix('^').removesuffix('$')}){end}")
            if self._is_valid(rule):
                limits.append(rule)
            elif strict:
                raise unenforceable_pattern(given, "tools")
        if known := _FORMATS.get(str(schema.get("format"))):
            limits.append(regex_rule(known))
        return limits

    def _until(self, end: str, text: str = _ANY) -> str:
        """Any such text, and then `end`."""
        first, *rest = self._cuts.split(end, 1)
        if not first.strip() and text == _ANY:
            return f"{text} {self.text(end.lstrip())}"
        if not first:
            return f"{self._rule(text, terminal=True)} {self.text(end)}"
        marker = first.rstrip() or first
        lazy = self._rule(f"{self._rule(text, terminal=True)} {self.text(marker)}", "[lazy]")
        return f"{lazy} {self.text(first[len(marker) :] + ''.join(rest))}"

    def _rule(self, body: str, options: str = "", terminal: bool = False) -> str:
        name = f"{'PART' if terminal else 'part'}_{len(self._rules)}"
        self._size += len(body)
        if self._size > _LONGEST:
            raise RequestError("they are too large to enforce in this model's format", "tools")
        self._rules.append(f"{name}{options}: {body}\n")
        return name


def _is_plain(schema: Json) -> bool:
    """True if an object's schema lists every key that it needs."""
    required, free = schema.get("required") or [], schema.get("additionalProperties")
    listed = isinstance(required, list) and {*map(str, required)} <= properties(schema).keys()
    return listed and not _COMPOUND & schema.keys() and bool(properties(schema) or not free)


def _is_closed(schema: Json) -> bool:
    return schema.get("additionalProperties") is False


def _bounds(schema: Json, lower: str, upper: str) -> tuple[int, int | None]:
    least, most = schema.get(lower, 0), schema.get(upper)
    if not isinstance(least, int) or not (most is None or isinstance(most, int)):
        raise RequestError(f"{lower} and {upper} must be integers", "tools")
    return least, most


def _require_enforced(tool: _Tool, skipped: set[str]) -> None:
    if tool.strict and skipped:
        raise RequestError(f"{min(skipped)} cannot be enforced in this model's format", "tools")
