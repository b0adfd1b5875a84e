"""Tool calls in a reply, as it streams.

A call begins once its function is known and its first value has begun. Until then, what only
looked like one can still be given out as content.
"""

import json
from collections.abc import Callable
from functools import cache, partial

import regex

from worker.tool_calls.deltas import ArgumentsDelta, Delta, ToolCallEnd, ToolCallStart
from worker.tool_calls.format import (
    HERMES,
    NAME,
    TaggedArgumentsFormat,
    ToolCallFormat,
    atoms,
    dumps,
    expression,
    is_marked,
    is_tag,
    pattern,
    spellings,
)
from worker.tool_calls.schemas import types_of
from worker.tool_calls.tagged_arguments import TaggedReader
from worker.tool_calls.text_stream import MalformedError, Pattern, Step, Text
from worker.tool_calls.toolset import Toolset
from worker.tool_calls.values import Literal, read_literal

# Calls as JSON objects, read when they are whole. Models write these whatever their template has.
_USUAL = [("<tool_call>", "</tool_call>"), ("<|python_tag|>", ""), ("", "")]
_NO_MORE = regex.compile(r"[\s;,]*\Z")
_SEPARATOR = regex.compile(r"[\s;,]*(?=\{)")
_MEMBER = regex.compile(r'\s*,\s*"\w+"\s*:\s*"[^"]{0,128}"')  # beside the name and arguments
_NAME = regex.compile(expression(NAME))
_OBJECT = regex.compile(r"\s*(?=[\[{])")


class CallReader:
    def __init__(
        self,
        text: Text,
        calls: ToolCallFormat,
        tools: Toolset,
        bound: bool,
        emit: Callable[[Delta], None],
    ) -> None:
        """A reply that is `bound` by a grammar has only the calls that the grammar allows."""
        self._text, self._calls, self._tools, self._emit = text, calls, tools, emit
        self._bound = bound
        self._forms = list(dict.fromkeys([calls, HERMES]))
        self._markers = (
            [] if bound else [*dict.fromkeys(filter(None, [calls.around_object, *_USUAL]))]
        )
        self._held: list[Delta] | None = None  # of a call that has not begun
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

    def _more(self, form: ToolCallFormat) -> Step[None]:
        following = spellings(form.next) if form.next else []
        untried = list(following)
        while untried:
            if (yield from self._call(form, untried.pop(0))):
                untried = list(following)
        for last in spellings(form.last):
            if (yield from self._text.take(pattern(last), or_its_start=True)):
                break

    def _call(self, form: ToolCallFormat, head: str) -> Step[bool]:
        text, whole = self._text, True
        text.mark = back = text.at
        try:
            name = (yield from text.require(pattern(head)))["name"]
            self._held = [ToolCallStart(name)]
            if not self._accepts(form, head, name):
                raise MalformedError
            parameters = self._tools.functions.get(name, {})
            if form.pairs and not form.pairs.brackets:
                reader = TaggedReader(text, form, form.pairs, self._write, self._begin)
                yield from reader.arguments(parameters)
            else:
                own = form.pairs or TaggedArgumentsFormat("", "", {}, brackets="{}")
                literal = Literal(text, self._write, self._begin, own.quote, _end_tag(form))
                types = partial(types_of, parameters) if own.quotes_all else None
                yield from literal.arguments(own.brackets[0], types)
                while form.around_object and (yield from text.take(_MEMBER)):
                    continue
            self._begin()
        except MalformedError:
            if text.mark is not None:
                text.mark, text.at, self._held = None, back, None
                return False
            whole = False
        self._emit(ToolCallEnd(whole))
        return True

    def _accepts(self, form: ToolCallFormat, head: str, name: str) -> bool:
        if name in self._tools.strict and form is not self._calls:
            return False
        # A bare JSON object could be an answer, so `_objects` judges it once it is whole.
        unmistakable = is_marked(head) or form.pairs is not None
        return self._tools.accepts(name, unmistakable and not self._bound)

    def _write(self, json_text: str) -> None:
        if json_text:
            (self._emit if self._held is None else self._held.append)(ArgumentsDelta(json_text))

    def _begin(self) -> None:
        for piece in self._held or ():
            self._emit(piece)
        self._held = self._text.mark = None

    def _objects(self, start: str, end: str) -> Step[list[Delta]]:
        text, pieces = self._text, list[Delta]()
        is_own_form = self._calls.around_object == (start, end)
        try:
            yield from text.require(pattern(start))
            yield from text.require(_OBJECT)
            while not pieces or (yield from text.take(_SEPARATOR)):
                parts: list[str] = []
                yield from Literal(text, parts.append).value()
                value = json.loads("".join(parts))
                for one in value if isinstance(value, list) and value else [value]:
                    pieces += as_call(one, self._tools, bool(start), is_own_form)
        except MalformedError:
            return []
        closed = yield from text.take(pattern(end) if end.strip() else _NO_MORE, bool(end.strip()))
        return pieces if closed or (start and not end.strip()) else []


def as_call(
    value: object, tools: Toolset, marked: bool = True, is_own_form: bool = True
) -> list[Delta]:
    """Return the pieces of the call that a JSON value describes, or raise MalformedError.

    Unless it is `marked`, an object needs arguments to be a call. It then needs a known name too,
    unless bare objects are the model's own form and it has no further members.
    """
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        raise MalformedError
    name = value.get("name", value.get("tool_name"))
    given = [value[key] for key in ("arguments", "parameters", "args") if key in value]
    arguments = given[0] if given else {} if marked and len(value) == 1 else None
    arguments = read_literal(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not _NAME.fullmatch(name) or not isinstance(arguments, dict):
        raise MalformedError
    has_only_a_call = len(value.keys() - {"id", "type", "tool_call_id"}) == 2
    if not tools.accepts(name, unmistakable=marked or (is_own_form and has_only_a_call)):
        raise MalformedError
    if name in tools.strict and not tools.strict[name](arguments):
        raise MalformedError
    text = dumps(arguments).encode(errors="backslashreplace").decode()
    return [ToolCallStart(name), ArgumentsDelta(text), ToolCallEnd()]


@cache
def _end_tag(form: ToolCallFormat) -> Pattern | None:
    tag = next(filter(is_tag, atoms(form.last)), None)
    return regex.compile(rf"\n{regex.escape(tag)}") if tag else None
