"""This module translates tagged keys and values into JSON, while the model is still writing them.

`<parameter=days>2</parameter>` becomes `{"days": 2}` or `{"days": "2"}`, as the schema says.

Nothing in a value is escaped, so it may hold its own closing tag. A tag therefore closes a value
only if another key follows it, or the end of whatever encloses the value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

import regex

from worker.tool_calls.format import TaggedArgumentsFormat, ToolCallFormat, dumps
from worker.tool_calls.literals import MAX_NESTING_DEPTH, coerce, escape_for_json
from worker.tool_calls.markup import (
    KEY,
    markup_pattern,
    markup_regex,
    split_atoms,
    with_optional_ids,
)
from worker.tool_calls.schemas import (
    Schema,
    allowed_types,
    item_schema,
    property_schema,
    resolve_ref,
)
from worker.tool_calls.text_stream import MalformedError, Parsing, Pattern, TextStream, text_without

_CONTAINER_TYPES = {"array", "object"}
# A nested tag that encloses nothing has the first of these values that its schema allows.
_EMPTY_VALUES = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


@dataclass(frozen=True)
class _Key:
    """This is a key that has been read."""

    name: str
    is_tagged_as_string: bool  # Its tag states the type, as `string="true"` does.


@dataclass(frozen=True)
class _Container:
    """A container is the arguments object, or an object or array that is nested within it."""

    schema: object
    end: Pattern  # This matches the markup after the container's last value.
    depth: int
    is_array: bool = False


class TaggedArgumentsReader:
    """This reads the arguments of one call, and passes the equivalent JSON to a callback."""

    def __init__(
        self,
        stream: TextStream,
        call_format: ToolCallFormat,
        parameters: Schema,
        emit: Callable[[str], None],
        *,
        on_key: Callable[[], None],
    ) -> None:
        assert call_format.tagged_arguments is not None
        self._stream = stream
        self._call_format = call_format
        self._tagged = call_format.tagged_arguments
        self._parameters = parameters
        self._emit = emit
        self._on_key = on_key

    def read_arguments(self) -> Parsing[None]:
        """Read all keys and values, and leave the markup after them unread."""
        schema = resolve_ref(self._parameters, self._parameters)
        arguments = _Container(schema, end=_call_end_pattern(self._call_format), depth=1)
        self._emit("{")
        yield from self._read_members(arguments, self._tagged.before_first_key)
        # Only the call's closing tag shows that the arguments are all there.
        closing_tag = markup_pattern(_call_closing_tag(self._call_format))
        if not (yield from self._stream.peek(closing_tag)):
            raise MalformedError
        self._emit("}")

    def _read_members(self, container: _Container, before_first_key: str) -> Parsing[None]:
        """Read keys and their values for as long as there are any."""
        index = 0
        key = yield from self._read_key(before_first_key)
        while key is not None:
            self._on_key()
            if index > 0:
                self._emit(", ")
            if container.is_array:
                schema = item_schema(container.schema, self._parameters, index)
            else:
                schema = property_schema(container.schema, self._parameters, key.name)
                self._emit(f"{dumps(key.name)}: ")
            yield from self._read_value(key, schema, container)
            index += 1
            key = yield from self._read_key(self._tagged.before_later_key)

    def _read_key(self, before_key: str) -> Parsing[_Key | None]:
        """Read a key and the markup up to its value. Return None if no key comes next."""
        tagged = self._tagged
        for before_value in dict.fromkeys(tagged.before_value_by_type.values()):
            match = yield from self._stream.take(_key_pattern(before_key + KEY + before_value))
            if match:
                fits_string = before_value == tagged.before_value("string")
                fits_number = before_value == tagged.before_value("number")
                name = match["key"].strip()
                return _Key(name, is_tagged_as_string=fits_string and not fits_number)
        return None

    def _read_value(self, key: _Key, schema: object, parent: _Container) -> Parsing[None]:
        """Read a value and its closing tag."""
        tagged = self._tagged
        types = allowed_types(schema, self._parameters)
        if not types and key.is_tagged_as_string:
            types = {"string"}
        closing_tag = tagged.after_value_of(key.name)

        may_be_container = not types or bool(types & _CONTAINER_TYPES)
        may_nest = bool(tagged.item_key) and may_be_container
        if may_nest and (yield from self._stream.peek(_next_key_pattern(tagged))):
            yield from self._read_nested(schema, types, closing_tag, parent.depth + 1)
            return

        if tagged.cdata_markers:
            cdata_open, cdata_close = tagged.cdata_markers
            exact_cdata_open = regex.compile(regex.escape(cdata_open))
            if (yield from self._stream.take(exact_cdata_open)):
                closing_tag = cdata_close + closing_tag

        if types == {"string"}:
            self._emit('"')
            yield from self._read_text(closing_tag, parent.end, self._emit_escaped)
            self._emit('"')
            return
        # The type of any other value is known only when it is whole, so it cannot be streamed.
        chunks: list[str] = []
        yield from self._read_text(closing_tag, parent.end, chunks.append)
        if tagged.item_key and not chunks:
            self._emit(_empty_value(types))
        else:
            self._emit(dumps(coerce("".join(chunks), types)))

    def _read_nested(
        self, schema: object, types: set[str], closing_tag: str, depth: int
    ) -> Parsing[None]:
        """Read an array or an object that is written as nested tags."""
        if depth > MAX_NESTING_DEPTH:
            raise MalformedError
        tagged = self._tagged
        container_types = types & _CONTAINER_TYPES
        if len(container_types) == 1:
            is_array = "array" in container_types
        else:
            item_tag = tagged.before_later_key + tagged.item_key + tagged.before_value("string")
            is_array = yield from self._stream.peek(markup_pattern(item_tag))

        _, end = _value_patterns(closing_tag)
        container = _Container(schema, end, depth, is_array)
        json_brackets = "[]" if is_array else "{}"
        self._emit(json_brackets[0])
        yield from self._read_members(container, tagged.before_later_key)
        yield from self._stream.require(end)
        self._emit(json_brackets[1])

    def _read_text(
        self, closing_tag: str, parent_end: Pattern, on_chunk: Callable[[str], None]
    ) -> Parsing[None]:
        """Pass a value's text to `on_chunk`, and consume the tag that closes it."""
        plain_text, tag_pattern = _value_patterns(closing_tag)
        while True:
            at_tag = yield from self._stream.peek(tag_pattern)
            if at_tag and (yield from self._take_closing_tag(tag_pattern, parent_end)):
                return
            chunk = yield from self._stream.take_chunk(plain_text)
            if not chunk:
                raise MalformedError
            on_chunk(chunk)

    def _take_closing_tag(self, tag_pattern: Pattern, parent_end: Pattern) -> Parsing[bool]:
        """Consume the tag that comes next and return True, unless it is a part of the value."""
        stream = self._stream
        stream.checkpoint()
        yield from stream.require(tag_pattern)
        for follower in (_next_key_pattern(self._tagged), parent_end):
            if (yield from stream.peek(follower, allow_truncated=True)):
                stream.commit()
                return True
        stream.rewind()
        return False

    def _emit_escaped(self, chunk: str) -> None:
        self._emit(escape_for_json(chunk))


def _empty_value(types: set[str]) -> str:
    """Return the JSON for a nested tag that encloses nothing."""
    for value_type, json_text in _EMPTY_VALUES.items():
        if value_type in types:
            return json_text
    return '""'


def _call_closing_tag(call_format: ToolCallFormat) -> str:
    """Return the markup after the arguments up to its first `</tag>`, or else its first atom."""
    markup = call_format.after_arguments or call_format.footer
    atoms = split_atoms(markup.lstrip() or " ")
    for index, atom in enumerate(atoms):
        if atom.startswith("</"):
            return "".join(atoms[: index + 1])
    return atoms[0]


@cache
def _call_end_pattern(call_format: ToolCallFormat) -> Pattern:
    """Return a pattern for what follows a call's last value: the footer, or the next call."""
    endings = with_optional_ids(call_format.footer) + call_format.accepted_next_headers
    # A model may leave out the end of a section of calls, and start a new section.
    for header in call_format.accepted_headers:
        endings.append(_call_closing_tag(call_format) + header)
    return _any_of(endings)


@cache
def _next_key_pattern(tagged: TaggedArgumentsFormat) -> Pattern:
    keys = []
    for before_value in dict.fromkeys(tagged.before_value_by_type.values()):
        keys.append(tagged.before_later_key + KEY + before_value)
    return _any_of(keys)


@cache
def _key_pattern(markup: str) -> Pattern:
    """Return a pattern for a key's markup. Whitespace beyond its own belongs to the value."""
    trailing_whitespace = markup[len(markup.rstrip()) :]
    return regex.compile(rf"\s*{markup_regex(markup)}{_each_optional(trailing_whitespace)}")


@lru_cache(maxsize=1024)  # A closing tag may hold a key, which the model chooses.
def _value_patterns(closing_tag: str) -> tuple[Pattern, Pattern]:
    """Return patterns for text that cannot start the closing tag, and for the tag itself."""
    stripped = closing_tag.lstrip()
    leading_whitespace = closing_tag.removesuffix(stripped)
    plain_text = text_without(leading_whitespace + stripped[0])
    tag_pattern = regex.compile(_each_optional(leading_whitespace) + markup_regex(closing_tag))
    return plain_text, tag_pattern


def _any_of(markups: list[str]) -> Pattern:
    choices = "|".join(map(markup_regex, markups))
    return regex.compile(rf"\s*(?:{choices})")


def _each_optional(characters: str) -> str:
    return "".join(f"{regex.escape(character)}?" for character in characters)
