"""Arguments that are written as tagged keys and values, turned into JSON as they arrive.

Nothing in a value is escaped, so it may hold its own closing tag. A tag therefore closes a value
only if another key follows it, or the end of whatever encloses the value.
"""

from collections.abc import Callable
from functools import cache, lru_cache

import regex

from worker.tool_calls.format import (
    KEY,
    TaggedArgumentsFormat,
    ToolCallFormat,
    atoms,
    dumps,
    expression,
    pattern,
    spellings,
)
from worker.tool_calls.schemas import Schema, item_schema, member_schema, resolved, types_in
from worker.tool_calls.text_stream import MalformedError, Pattern, Step, Text, all_but
from worker.tool_calls.values import DEEPEST, escaped, typed


class TaggedReader:
    """Reads the arguments of one call. `begun` is called at each key, and `emit` gets the JSON."""

    def __init__(
        self,
        text: Text,
        form: ToolCallFormat,
        pairs: TaggedArgumentsFormat,
        emit: Callable[[str], None],
        begun: Callable[[], None],
    ) -> None:
        self._text = text
        self._form = form
        self._pairs = pairs
        self._emit = emit
        self._begun = begun
        self._root: Schema = {}

    def arguments(self, parameters: Schema) -> Step[None]:
        self._root = parameters
        self._emit("{")
        own = resolved(parameters, parameters)
        yield from self._members(own, self._pairs.first, _call_end(self._form), depth=1)
        # Only its own end shows that the arguments are all there.
        if not (yield from self._text.peek(pattern(_end_tag(self._form)))):
            raise MalformedError
        self._emit("}")

    def _members(
        self, schema: object, opening: str, end: Pattern, depth: int, is_list: bool = False
    ) -> Step[None]:
        """Read keys and their values for as long as there are any. `end` should follow them."""
        count = 0
        while found := (yield from self._key(self._pairs.later if count else opening)):
            key, tagged_types = found
            self._begun()
            self._emit(", " if count else "")
            if is_list:
                own = item_schema(schema, self._root, count)
            else:
                own = member_schema(schema, self._root, key)
                self._emit(f"{dumps(key)}: ")
            yield from self._value(key, own, types_in(own, self._root) or tagged_types, end, depth)
            count += 1

    def _key(self, before: str) -> Step[tuple[str, set[str]] | None]:
        """Read a key. Return it with {"string"} if the tags say that its value is one."""
        pairs = self._pairs
        for to_value in dict.fromkeys(pairs.to_value.values()):
            if match := (yield from self._text.take(_with_own_space(before + KEY + to_value))):
                says_so = to_value == pairs.before("string") != pairs.before("number")
                return match["key"].strip(), {"string"} if says_so else set()
        return None

    def _value(
        self, key: str, schema: object, types: set[str], end: Pattern, depth: int
    ) -> Step[None]:
        text, pairs = self._text, self._pairs
        close = pairs.close.replace(KEY, key)
        may_nest = pairs.item and (not types or types & {"array", "object"})
        if may_nest and (yield from text.peek(_next_key(pairs))):
            yield from self._nested(schema, types, close, depth + 1)
            return
        guard = pairs.guard
        if guard and (yield from text.take(regex.compile(regex.escape(guard[0])))):
            close = guard[1] + close
        if types == {"string"}:
            self._emit('"')
            yield from self._until(close, end, lambda some: self._emit(escaped(some)))
            self._emit('"')
            return
        parts: list[str] = []
        yield from self._until(close, end, parts.append)
        if pairs.item and not parts:
            self._emit(_empty(types))
        else:
            self._emit(dumps(typed("".join(parts), types)))

    def _nested(self, schema: object, types: set[str], close: str, depth: int) -> Step[None]:
        if depth > DEEPEST:
            raise MalformedError
        pairs = self._pairs
        containers = types & {"array", "object"}
        if len(containers) == 1:
            is_list = "array" in containers
        else:
            first_item = pairs.later + pairs.item + pairs.before("string")
            is_list = yield from self._text.peek(pattern(first_item))
        _, end = _closing(close)
        self._emit("[" if is_list else "{")
        yield from self._members(schema, pairs.later, end, depth, is_list)
        yield from self._text.require(end)
        self._emit("]" if is_list else "}")

    def _until(self, close: str, end: Pattern, emit: Callable[[str], None]) -> Step[None]:
        """Pass a value's text on, and take the tag that closes it."""
        text = self._text
        plain, tag = _closing(close)
        while True:
            if (yield from text.peek(tag)) and (yield from self._closes(tag, end)):
                return
            some = (yield from text.run(plain)) or (yield from text.run())
            if not some:
                raise MalformedError
            emit(some)

    def _closes(self, tag: Pattern, end: Pattern) -> Step[bool]:
        """Take the closing tag that comes next, unless it is only a part of the value."""
        text = self._text
        text.mark = back = text.at
        yield from text.require(tag)
        closes = (yield from text.peek(_next_key(self._pairs), or_its_start=True)) or (
            yield from text.peek(end, or_its_start=True)
        )
        text.mark = None
        if not closes:
            text.at = back
        return closes


def _empty(types: set[str]) -> str:
    """Return the JSON for nested tags that enclose nothing."""
    for kind, spelt in (("string", '""'), ("array", "[]"), ("object", "{}"), ("null", "null")):
        if kind in types:
            return spelt
    return '""'


def _end_tag(form: ToolCallFormat) -> str:
    """Return the start of what follows a call's arguments, up to the end of its first tag."""
    parts = atoms((form.tail or form.last).lstrip() or " ")
    closing = next((i for i, part in enumerate(parts) if part.startswith("</")), 0)
    return "".join(parts[: closing + 1])


@cache
def _call_end(form: ToolCallFormat) -> Pattern:
    """Match what follows a call's last value: the end of all calls, or the start of the next."""
    ends = spellings(form.last, *filter(None, [form.next]))
    # A model may leave out the end of a section, and start a new one.
    ends += [_end_tag(form) + head for head in form.heads]
    return regex.compile(rf"\s*(?:{'|'.join(map(expression, ends))})")


@cache
def _next_key(pairs: TaggedArgumentsFormat) -> Pattern:
    keys = [expression(pairs.later + KEY + to_value) for to_value in {*pairs.to_value.values()}]
    return regex.compile(rf"\s*(?:{'|'.join(keys)})")


def _optional(space: str) -> str:
    return "".join(f"{regex.escape(character)}?" for character in space)


@cache
def _with_own_space(piece: str) -> Pattern:
    """Match a piece and no more space than it ends with. Any further belongs to the value."""
    return regex.compile(rf"\s*{expression(piece)}{_optional(piece[len(piece.rstrip()) :])}")


@lru_cache(maxsize=1024)  # a closing tag may hold a key, which the model chooses
def _closing(close: str) -> tuple[Pattern, Pattern]:
    """Return patterns for text that cannot start a closing tag, and for the tag."""
    space = close[: len(close) - len(close.lstrip())]
    return all_but(space + close.lstrip()[0]), regex.compile(_optional(space) + expression(close))
