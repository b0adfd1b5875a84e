"""Tool calls in a reply, as it streams.

A call begins once its function is known and its first value has begun. Until then, what only
looked like one can still be given out as content.
"""

import json
from collections.abc import Callable, Container, Mapping
from functools import cache

import regex

from worker.replies.pieces import Arguments, CallEnd, CallStart, Piece
from worker.replies.schemas import Schema, types_of
from worker.replies.shapes import (
    HERMES,
    KEY,
    Calls,
    Pairs,
    atoms,
    dumps,
    expression,
    is_marked,
    is_tag,
    json_type,
    pattern,
    spellings,
)
from worker.replies.text import MalformedError, Pattern, Step, Text, all_but
from worker.replies.values import Literal, escaped, read_literal

# Calls as JSON objects, read when they are whole. Models write these whatever their template has.
_USUAL = [("<tool_call>", "</tool_call>"), ("<|python_tag|>", ""), ("", "")]
_NO_MORE = regex.compile(r"[\s;,]*\Z")
_SEPARATOR = regex.compile(r"[\s;,]*(?=\{)")
_MEMBER = regex.compile(r'\s*,\s*"\w+"\s*:\s*"[^"]{0,128}"')  # beside the name and arguments
_OBJECT = regex.compile(r"\s*(?=[\[{])")


class CallReader:
    def __init__(
        self,
        text: Text,
        calls: Calls,
        functions: Mapping[str, Schema],
        strict: Mapping[str, Callable[[Schema], bool]],
        bound: bool,
        emit: Callable[[Piece], None],
    ) -> None:
        """A strict function's arguments were held to its schema only in the model's own form, so
        in any other they must pass its check. A `bound` reply has no other forms."""
        self._text, self._calls, self._functions, self._emit = text, calls, functions, emit
        self._strict = strict
        self._forms = list(dict.fromkeys([calls, HERMES]))
        self._markers = (
            [] if bound else [*dict.fromkeys(filter(None, [calls.around_object, *_USUAL]))]
        )
        self._held: list[Piece] | None = None  # of a call that has not begun
        heads = [*calls.heads, *(start for start, _ in self._markers)]
        self.first_characters = "".join(head.lstrip()[0] for head in heads if is_marked(head))

    def read(self, at_start: bool) -> Step[bool]:
        """Calls that start here. If there are none, the text stays unread."""
        text = self._text
        for form in self._forms:
            for head in form.heads:
                if (at_start or is_marked(head)) and (yield from self._call(form, head)):
                    yield from self._more(form)
                    return True
        for start, end in self._markers:
            if at_start or is_marked(start):
                text.mark = back = text.at
                calls = yield from self._objects(start, end)
                text.mark, text.at = None, text.at if calls else back
                for piece in calls:
                    self._emit(piece)
                if calls:
                    return True
        return False

    def _more(self, form: Calls) -> Step[None]:
        following = spellings(form.next) if form.next else []
        untried = list(following)
        while untried:
            if (yield from self._call(form, untried.pop(0))):
                untried = list(following)
        for last in spellings(form.last):
            if (yield from self._text.take(pattern(last), or_its_start=True)):
                break

    def _call(self, form: Calls, head: str) -> Step[bool]:
        text, whole = self._text, True
        text.mark = back = text.at
        try:
            name = (yield from text.require(pattern(head)))["name"]
            self._held = [CallStart(name)]
            if name not in self._functions or (name in self._strict and form is not self._calls):
                raise MalformedError
            if form.pairs and not form.pairs.brackets:
                yield from self._tagged(form, form.pairs, self._functions[name])
            else:
                own = form.pairs or Pairs("", "", {}, brackets="{}")
                literal = Literal(text, self._write, self._begin, own.quote, _end_tag(form))
                yield from literal.arguments(own.brackets[0])
                while form.around_object and (yield from text.take(_MEMBER)):
                    continue
            self._begin()
        except MalformedError:
            if text.mark is not None:
                text.mark, text.at, self._held = None, back, None
                return False
            whole = False
        self._emit(CallEnd(whole))
        return True

    def _write(self, json_text: str) -> None:
        if json_text:
            (self._emit if self._held is None else self._held.append)(Arguments(json_text))

    def _begin(self) -> None:
        for piece in self._held or ():
            self._emit(piece)
        self._held = self._text.mark = None

    def _tagged(self, form: Calls, pairs: Pairs, parameters: Schema) -> Step[None]:
        text, separator = self._text, ""
        self._write("{")
        while found := (yield from self._key(pairs, pairs.later if separator else pairs.first)):
            key, types = found[0], types_of(parameters, found[0]) or found[1]
            self._begin()
            self._write(f"{separator}{dumps(key)}: ")
            guard, close = pairs.guard, pairs.close
            if guard and (yield from text.take(regex.compile(regex.escape(guard[0])))):
                close = guard[1] + close
            if types == {"string"}:
                self._write('"')
                yield from self._until(close, lambda some: self._write(escaped(some)))
                self._write('"')
            else:
                parts: list[str] = []
                yield from self._until(close, parts.append)
                self._write(dumps(_typed("".join(parts), types)))
            separator = ", "
        # Only its own end shows that the arguments are all there.
        if not (yield from text.peek(pattern(atoms((form.tail or form.last).lstrip() or " ")[0]))):
            raise MalformedError
        self._write("}")

    def _key(self, pairs: Pairs, before: str) -> Step[tuple[str, set[str]] | None]:
        """The key, and whether the tags say that its value is a string."""
        for to_value in dict.fromkeys(pairs.to_value.values()):
            if match := (yield from self._text.take(_with_own_space(before + KEY + to_value))):
                says_so = to_value == pairs.before("string") != pairs.before("number")
                return match["key"].strip(), {"string"} if says_so else set()
        return None

    def _until(self, close: str, emit: Callable[[str], None]) -> Step[None]:
        text, (plain, end) = self._text, _closing(close)
        while not (yield from text.take(end)):
            if not (some := (yield from text.run(plain)) or (yield from text.run())):
                raise MalformedError
            emit(some)

    def _objects(self, start: str, end: str) -> Step[list[Piece]]:
        text, pieces = self._text, list[Piece]()
        try:
            yield from text.require(pattern(start))
            yield from text.require(_OBJECT)
            while not pieces or (yield from text.take(_SEPARATOR)):
                parts: list[str] = []
                yield from Literal(text, parts.append).value()
                value = json.loads("".join(parts))
                for one in value if isinstance(value, list) and value else [value]:
                    pieces += as_call(one, self._functions, self._strict, marked=bool(start))
        except MalformedError:
            return []
        closed = yield from text.take(pattern(end) if end.strip() else _NO_MORE, bool(end.strip()))
        return pieces if closed or (start and not end.strip()) else []


def as_call(
    value: object,
    names: Container[str],
    checks: Mapping[str, Callable[[Schema], bool]],
    marked: bool = True,
) -> list[Piece]:
    """Raises MalformedError. Without a marker, an object needs arguments to be a call."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        raise MalformedError
    name = value.get("name", value.get("tool_name"))
    given = [value[key] for key in ("arguments", "parameters", "args") if key in value]
    arguments = given[0] if given else {} if marked and len(value) == 1 else None
    arguments = read_literal(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or name not in names or not isinstance(arguments, dict):
        raise MalformedError
    if name in checks and not checks[name](arguments):
        raise MalformedError
    text = dumps(arguments).encode(errors="backslashreplace").decode()
    return [CallStart(name), Arguments(text), CallEnd()]


def _typed(text: str, types: set[str]) -> object:
    try:
        value = read_literal(text)
    except MalformedError:
        return text
    is_other = not isinstance(value, str) and (json_type(value) in types or "string" not in types)
    return value if is_other else text


def _optional(space: str) -> str:
    return "".join(f"{regex.escape(character)}?" for character in space)


@cache
def _with_own_space(piece: str) -> Pattern:
    """Any further space belongs to the value."""
    return regex.compile(rf"\s*{expression(piece)}{_optional(piece[len(piece.rstrip()) :])}")


@cache
def _closing(close: str) -> tuple[Pattern, Pattern]:
    space = close[: len(close) - len(close.lstrip())]
    return all_but(space + close.lstrip()[0]), regex.compile(_optional(space) + expression(close))


@cache
def _end_tag(form: Calls) -> Pattern | None:
    tag = next(filter(is_tag, atoms(form.last)), None)
    return regex.compile(rf"\n{regex.escape(tag)}") if tag else None
