"""A value as a model writes it, in JSON or in Python, turned into JSON as it arrives."""

import json
import math
from collections.abc import Callable
from functools import cache

import regex

from worker.tool_calls.format import dumps, json_type
from worker.tool_calls.text_stream import MalformedError, Pattern, Step, Text, all_but, finished

DEEPEST = 64
TypesOf = Callable[[str], set[str]]  # the types that a key's value may have
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_WORD = regex.compile(r"\s*([\w.+-]+)")
_NUMBER = regex.compile(r"-?(0|[1-9][0-9]{0,400})(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_BARE_KEY = regex.compile(r"\s*([\w.$-]+)")
_OPENS = regex.compile(r"\s*([\[{(])")
_ASSIGNS = regex.compile(r"\s*[:=]")
_COMMA = regex.compile(r"\s*,")
_CLOSES = {a: regex.compile(rf"\s*\{b}") for a, b in ("[]", "{}", "()")}
_ESCAPE = regex.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^ux])")


def escaped(text: str) -> str:
    return dumps(text)[1:-1]


class Literal:
    """`begun` is called at each plain value, and `emit` gets the JSON."""

    def __init__(
        self,
        text: Text,
        emit: Callable[[str], None],
        begun: Callable[[], None] = lambda: None,
        quote: str = "",
        end: Pattern | None = None,
    ) -> None:
        """`quote` is a further one, within which nothing is escaped.

        A string that meets `end` on a new line has lost its closing quote.
        """
        self._end = end
        self._text, self._emit, self._begun = text, emit, begun
        self._quotes = _quotes(quote)

    def arguments(self, bracket: str, types_of: TypesOf | None = None) -> Step[None]:
        """With `types_of`, a value in quotes is unquoted unless its key may hold a string."""
        if (yield from self._text.require(_OPENS))[1] != bracket:
            raise MalformedError
        yield from self._items(bracket, True, 1, types_of)

    def value(self, depth: int = 0) -> Step[None]:
        text = self._text
        if quote := (yield from text.take(self._quotes)):
            self._begun()
            yield from self._string(quote[1])
        elif bracket := (yield from text.take(_OPENS)):
            yield from self._items(bracket[1], bracket[1] == "{", depth + 1)
        else:
            word = (yield from text.require(_WORD))[1]
            is_number = _NUMBER.fullmatch(word) and math.isfinite(float(word))
            if word.lower() not in _WORDS and not is_number:
                text.at -= len(word)
                raise MalformedError
            self._begun()
            self._emit(_WORDS.get(word.lower(), word))

    def _items(
        self, bracket: str, keyed: bool, depth: int, types_of: TypesOf | None = None
    ) -> Step[None]:
        if depth > DEEPEST:
            raise MalformedError
        text, separator = self._text, ""
        self._emit("{" if keyed else "[")
        while not (yield from text.take(_CLOSES[bracket])):
            self._emit(separator)
            types: set[str] = set()
            if keyed:
                if quote := (yield from text.take(self._quotes)):
                    yield from self._string(quote[1])
                else:
                    key = (yield from text.require(_BARE_KEY))[1]
                    types = types_of(key) if types_of else types
                    self._emit(dumps(key))
                yield from text.require(_ASSIGNS)
                self._emit(": ")
            if types and "string" not in types:
                yield from self._unquoted(types, depth)
            else:
                yield from self.value(depth)
            separator = ", "
            if not (yield from text.take(_COMMA)):
                yield from text.require(_CLOSES[bracket])
                break
        self._emit("}" if keyed else "]")

    def _unquoted(self, types: set[str], depth: int) -> Step[None]:
        parts: list[str] = []
        yield from Literal(self._text, parts.append, self._begun, end=self._end).value(depth)
        value = json.loads("".join(parts))
        spelt = dumps(typed(value, types) if isinstance(value, str) else value)
        self._emit(spelt.encode(errors="backslashreplace").decode())

    def _string(self, quote: str) -> Step[None]:
        text, (plain, end) = self._text, _within(quote)
        self._emit('"')
        while not (yield from text.take(end)):
            if self._end and len(quote) == 1 and (yield from text.peek(self._end)):
                raise MalformedError
            if len(quote) == 1 and (escape := (yield from text.take(_ESCAPE))):
                self._emit(_as_json(escape[0]))
            elif some := (yield from text.run(plain)) or (yield from text.run()):
                self._emit(escaped(some))
            else:
                raise MalformedError
        self._emit('"')


def read_literal(whole: str, quote: str = "") -> object:
    """Raises MalformedError unless that is all that the text holds."""
    text, parts = Text(whole.strip()), list[str]()
    finished(Literal(text, parts.append, quote=quote).value())
    if finished(text.run()):
        raise MalformedError
    return json.loads("".join(parts))


def typed(text: str, types: set[str]) -> object:
    """Return the value that a bare text spells, if `types` allow it, and otherwise the text."""
    try:
        value = read_literal(text)
    except MalformedError:
        return text
    is_other = not isinstance(value, str) and (json_type(value) in types or "string" not in types)
    return value if is_other else text


def _as_json(escape: str) -> str:
    if escape[1] in 'u"\\/bfnrt':
        return escape
    return f"\\u00{escape[2:]}" if escape[1] == "x" else escaped(escape.replace("\\'", "'"))


@cache
def _quotes(own: str) -> Pattern:
    each = (regex.escape(quote) for quote in (own, '"', "'") if quote)
    return regex.compile(rf"\s*({'|'.join(each)})")


@cache
def _within(quote: str) -> tuple[Pattern, Pattern]:
    return all_but(quote[0] + "\\\n"), regex.compile(regex.escape(quote))
