"""A reply in the model's own style, as rules of a grammar."""

import json
import re
from collections.abc import Iterable

from worker.errors import RequestError
from worker.intake.json_values import Json
from worker.intake.messages import Function
from worker.intake.rules import Grammar, json_rule, regex_rule, require_few_branches
from worker.replies.schemas import alternatives, properties, resolved
from worker.replies.shapes import HERMES, ID, KEY, NAME, Calls, Pairs, Thoughts

GAP = r"/\s{1,4}/?"
_COMPOUND = {"allOf", "anyOf", "oneOf"}
_LONGEST = 2_000_000  # characters of rules: a shared definition is repeated wherever it is used
_UNENFORCED = {*_COMPOUND, "not", "if", "contentEncoding", "contentMediaType"}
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


class ReplyRules:
    """Each method gives the right-hand side of a rule, and `grammar` adds all that it refers to."""

    def __init__(self, special: dict[str, int]) -> None:
        """`special` has the control tokens that the style's texts hold."""
        self._special, self._rules = special, list[str]()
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

    def thought(self, thoughts: Thoughts, opened: bool) -> str:
        rest = self._until(thoughts.close.strip())
        return rest if opened else f"{GAP} {self.text(thoughts.open.strip())} {rest}"

    def calls(self, form: Calls, functions: list[Function], several: bool) -> str:
        if form.pairs and not all(map(_is_plain, functions)):
            form = HERMES
        each = {function.name: self.arguments(form, function) for function in functions}

        def one_of(head: str) -> str:
            heads = (
                f"{self.loosely(head.replace(NAME, name))} {own}" for name, own in each.items()
            )
            return self._rule(" | ".join(heads))

        more = f"{one_of(form.next)}* " if several and form.next else ""
        return f"{one_of(form.head)} {more}{self.text(form.last)}"

    def arguments(self, form: Calls, function: Function) -> str:
        schema: Json = {"type": "object", **(function.parameters or {})}
        if not form.pairs:
            if not {*_COMPOUND, "$ref", "required"} & set(schema) or "properties" in schema:
                schema.setdefault("additionalProperties", False)
            return self._rule(json_rule(schema, function.strict, "tools"))
        if not _is_plain(function):
            raise RequestError(
                f"in this model's format, {function.name} can be strict only if its parameters "
                "are a list of properties",
                "tools",
            )
        require_few_branches(schema, "tools")
        pairs, required = form.pairs, resolved(schema, schema).get("required") or ()
        # From the last key back: what may follow if no key has been written yet, and if one has.
        none_yet = some = '""'
        for key, own in reversed(properties(schema).items()):
            value = self._rule(" | ".join(self._values(pairs, key, own, schema, function.strict)))
            first = f"{self.loosely(pairs.first + key)} {value}"
            later = f"{self.text(pairs.later + key)} {value}"
            optional = key not in required
            none_yet = self._rule(f"{first} {some}" + f" | {none_yet}" * optional)
            some = self._rule(f"({later}){'?' * optional} {some}")
        return self._rule(
            f"{self.text(pairs.brackets[:1])} {none_yet} {self.text(pairs.brackets[1:])}"
        )

    def _values(
        self, pairs: Pairs, key: str, schema: Json, root: Json, strict: bool
    ) -> Iterable[str]:
        close = pairs.close.replace(KEY, key)
        shared: Json = {name: root[name] for name in ("$defs", "definitions") if name in root}
        for one in alternatives(schema, root) or [{}]:
            kind = str(one.get("type", "string")).replace("integer", "number")
            before = pairs.before(kind)
            if kind != "string" or pairs.escapes:
                value = self._rule(
                    json_rule(
                        {**one, **(shared if "$ref" in json.dumps(one) else {})}, strict, "tools"
                    )
                )
                yield f"{self.text(before)} {value} {self.text(close)}"
                continue
            unknown = one.keys() & _UNENFORCED
            unknown |= {"format"} if str(one.get("format", "uri")) not in _FORMATS else set()
            if strict and unknown:
                raise RequestError(
                    f"{min(unknown)} cannot be enforced in this model's format", "tools"
                )
            before, end = self.text(before + pairs.quote), pairs.quote + close
            if "enum" in one:
                each = (
                    f"{json.dumps(v, ensure_ascii=False)} {self.text(end)}"
                    for v in one["enum"]
                    if isinstance(v, str)
                )
                yield f"{before} ({' | '.join(each)})"
            else:
                yield f"{before} {self._until(end, _bare_string(one))}"

    def _until(self, end: str, text: str = "/(?s:.*)/") -> str:
        """Any such text, and then `end`."""
        first, *rest = self._cuts.split(end, 1)
        if not first.strip() and text == "/(?s:.*)/":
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


def _is_plain(function: Function) -> bool:
    schema = function.parameters or {}
    own = resolved(schema, schema)
    required, free = own.get("required") or [], own.get("additionalProperties")
    listed = isinstance(required, list) and {*map(str, required)} <= properties(schema).keys()
    return listed and not _COMPOUND & own.keys() and bool(properties(schema) or not free)


def _bare_string(schema: Json) -> str:
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if not isinstance(least, int) or not (most == "" or isinstance(most, int)):
        raise RequestError("minLength and maxLength must be integers", "tools")
    parts = [f"/(?s:.{{{least},{most}}})/"] * (least != 0 or most != "")
    if isinstance(given := schema.get("pattern"), str):
        start, end = "(?s:.*)" * (given[:1] != "^"), "(?s:.*)" * (given[-1:] != "$")
        parts.append(regex_rule(f"{start}(?:{given.removeprefix('^').removesuffix('$')}){end}"))
    if known := _FORMATS.get(str(schema.get("format"))):
        parts.append(regex_rule(known))
    return " & ".join(parts) or "/(?s:.*)/"
