"""This module translates a JSON or Python literal into JSON, while the model is still writing it.

It is lenient, as models need: `{'a': True, b: (1, 2,)}` becomes `{"a": true, "b": [1, 2]}`.
"""

import json
import math
from collections.abc import Callable
from functools import cache

import regex

from worker.tool_calls.format import dumps, json_type
from worker.tool_calls.text_stream import (
    MalformedError,
    Parsing,
    Pattern,
    TextStream,
    run_to_completion,
    text_without,
)

MAX_NESTING_DEPTH = 64
TypesOfKey = Callable[[str], set[str]]  # This returns the JSON types that a key's value may have.

_JSON_KEYWORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_KEYWORD_OR_NUMBER = regex.compile(r"\s*([\w.+-]+)")
# This is JSON's syntax for a number, with few enough digits for Python to convert.
_NUMBER = regex.compile(r"-?(0|[1-9][0-9]{0,400})(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_UNQUOTED_KEY = regex.compile(r"\s*([\w.$-]+)")
_ASSIGNMENT = regex.compile(r"\s*[:=]")
_COMMA = regex.compile(r"\s*,")
_OPENING_BRACKET = regex.compile(r"\s*([\[{(])")
_CLOSING_BRACKETS = {
    "[": regex.compile(r"\s*\]"),
    "{": regex.compile(r"\s*\}"),
    "(": regex.compile(r"\s*\)"),
}
# This matches \u00e9, \xe9, or a backslash and any other character.
_ESCAPE_SEQUENCE = regex.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^ux])")
_JSON_ESCAPE_LETTERS = 'u"\\/bfnrt'


class LiteralReader:
    """This reads a literal from a stream, and passes the equivalent JSON to a callback."""

    def __init__(
        self,
        stream: TextStream,
        emit: Callable[[str], None],
        *,
        on_scalar: Callable[[], None] = lambda: None,
        extra_quote: str = "",
        call_end: Pattern | None = None,
    ) -> None:
        """Prepare to read. `on_scalar` is called at the start of each value that is no container.

        `extra_quote` is a model's own string delimiter, such as `<escape>`. A string that runs into
        `call_end` has lost its closing quote, and is malformed.
        """
        self._stream = stream
        self._emit = emit
        self._on_scalar = on_scalar
        self._opening_quote = _opening_quote_pattern(extra_quote)
        self._call_end = call_end

    def read_arguments(
        self, open_bracket: str, types_of_key: TypesOfKey | None = None
    ) -> Parsing[None]:
        """Read keys and values in brackets, and emit an object.

        With `types_of_key`, a quoted value loses its quotes unless its key may hold a string.
        """
        bracket = yield from self._stream.require(_OPENING_BRACKET)
        if bracket[1] != open_bracket:
            raise MalformedError
        yield from self._read_container(
            open_bracket, is_object=True, depth=1, types_of_key=types_of_key
        )

    def read_value(self, depth: int = 0) -> Parsing[None]:
        """Read one value of any type, which lies within `depth` containers."""
        stream = self._stream
        quote = yield from stream.take(self._opening_quote)
        if quote:
            self._on_scalar()
            yield from self._read_string(quote[1])
            return

        bracket = yield from stream.take(_OPENING_BRACKET)
        if bracket:
            is_object = bracket[1] == "{"
            yield from self._read_container(bracket[1], is_object=is_object, depth=depth + 1)
            return

        match = yield from stream.require(_KEYWORD_OR_NUMBER)
        word = match[1]
        is_number = _NUMBER.fullmatch(word) and math.isfinite(float(word))
        if not is_number and word.lower() not in _JSON_KEYWORDS:
            stream.position -= len(word)  # The word is left to be read as content.
            raise MalformedError
        self._on_scalar()
        self._emit(_JSON_KEYWORDS.get(word.lower(), word))

    def _read_container(
        self,
        open_bracket: str,
        *,
        is_object: bool,
        depth: int,
        types_of_key: TypesOfKey | None = None,
    ) -> Parsing[None]:
        """Read an object or an array, from after its opening bracket."""
        if depth > MAX_NESTING_DEPTH:
            raise MalformedError
        stream = self._stream
        closing_bracket = _CLOSING_BRACKETS[open_bracket]
        json_brackets = "{}" if is_object else "[]"
        self._emit(json_brackets[0])
        separator = ""
        while not (yield from stream.take(closing_bracket)):
            self._emit(separator)
            separator = ", "
            types: set[str] = set()
            if is_object:
                types = yield from self._read_key(types_of_key)
            if types and "string" not in types:
                yield from self._read_non_string(types, depth)
            else:
                yield from self.read_value(depth)
            if not (yield from stream.take(_COMMA)):
                yield from stream.require(closing_bracket)
                break
        self._emit(json_brackets[1])

    def _read_key(self, types_of_key: TypesOfKey | None) -> Parsing[set[str]]:
        """Read a key and its ":" or "=". Return its value's types, or none if they are unknown."""
        types: set[str] = set()
        quote = yield from self._stream.take(self._opening_quote)
        if quote:
            yield from self._read_string(quote[1])
        else:
            key = yield from self._stream.require(_UNQUOTED_KEY)
            if types_of_key:
                types = types_of_key(key[1])
            self._emit(dumps(key[1]))
        yield from self._stream.require(_ASSIGNMENT)
        self._emit(": ")
        return types

    def _read_non_string(self, types: set[str], depth: int) -> Parsing[None]:
        """Read a whole value that should not be a string, and convert it if it is one."""
        fragments: list[str] = []
        reader = LiteralReader(
            self._stream, fragments.append, on_scalar=self._on_scalar, call_end=self._call_end
        )
        yield from reader.read_value(depth)
        value = json.loads("".join(fragments))
        if isinstance(value, str):
            value = coerce(value, types)
        self._emit(encodable_json(value))

    def _read_string(self, quote: str) -> Parsing[None]:
        """Read a string, from after its opening quote."""
        stream = self._stream
        plain_text, closing_quote = _string_patterns(quote)
        # A longer quote is a model's own, within which nothing is escaped and any text may stand.
        is_ordinary_quote = len(quote) == 1
        self._emit('"')
        while not (yield from stream.take(closing_quote)):
            if is_ordinary_quote:
                if self._call_end and (yield from stream.peek(self._call_end)):
                    raise MalformedError
                escape = yield from stream.take(_ESCAPE_SEQUENCE)
                if escape:
                    self._emit(_to_json_escape(escape[0]))
                    continue
            chunk = yield from stream.take_chunk(plain_text)
            if not chunk:
                raise MalformedError
            self._emit(escape_for_json(chunk))
        self._emit('"')


def parse_literal(text: str) -> object:
    """Return the value of a text that is one literal, or raise MalformedError."""
    stream = TextStream(text.strip())
    fragments: list[str] = []
    run_to_completion(LiteralReader(stream, fragments.append).read_value())
    if run_to_completion(stream.take_character()):
        raise MalformedError
    return json.loads("".join(fragments))


def coerce(text: str, types: set[str]) -> object:
    """Return the value that a bare text spells, or the text itself if it should be a string."""
    try:
        value = parse_literal(text)
    except MalformedError:
        return text
    if isinstance(value, str):
        return text
    if "string" in types and json_type(value) not in types:
        return text
    return value


def escape_for_json(text: str) -> str:
    """Return the text as it is written between the quotes of a JSON string."""
    return dumps(text)[1:-1]


def encodable_json(value: object) -> str:
    """Return JSON in which lone surrogates are escaped, since UTF-8 cannot encode them."""
    return dumps(value).encode(errors="backslashreplace").decode()


def _to_json_escape(escape: str) -> str:
    """Translate one of Python's escape sequences. An unknown one keeps its backslash."""
    letter = escape[1]
    if letter in _JSON_ESCAPE_LETTERS:
        return escape
    if letter == "x":
        return f"\\u00{escape[2:]}"
    if letter == "'":
        return "'"
    return escape_for_json(escape)


@cache
def _opening_quote_pattern(extra_quote: str) -> Pattern:
    quotes = [regex.escape(quote) for quote in (extra_quote, '"', "'") if quote]
    return regex.compile(rf"\s*({'|'.join(quotes)})")


@cache
def _string_patterns(quote: str) -> tuple[Pattern, Pattern]:
    """Return patterns for text that needs no attention within a string, and for its end."""
    plain_text = text_without(quote[0] + "\\\n")
    closing_quote = regex.compile(regex.escape(quote))
    return plain_text, closing_quote
