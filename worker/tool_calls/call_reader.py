"""`CallReader` recognizes the tool calls in a streamed reply, and emits their deltas.

A call is committed once its function is known and its first value has begun. Until then its
deltas are held back, so text that only looked like a call can still become content.

A call that matches a header streams its arguments. Failing that, a call may be a JSON object with
its keys in any order or under other names, which is emitted only when it is whole.
"""

import json
from collections.abc import Callable
from functools import cache, partial

import regex

from worker.request_types.json_values import Json
from worker.tool_calls.deltas import ArgumentsDelta, Delta, ToolCallEnd, ToolCallStart
from worker.tool_calls.format import HERMES, JsonWrapper, ToolCallFormat
from worker.tool_calls.literals import LiteralReader, encodable_json, parse_literal
from worker.tool_calls.markup import (
    NAME,
    is_distinctive,
    is_tag,
    markup_pattern,
    markup_regex,
    split_atoms,
    with_optional_ids,
)
from worker.tool_calls.schemas import Schema, argument_types
from worker.tool_calls.tagged_arguments import TaggedArgumentsReader
from worker.tool_calls.text_stream import MalformedError, Parsing, Pattern, TextStream
from worker.tool_calls.toolset import Toolset

# Models put JSON calls in these wrappers whatever their chat template says.
_COMMON_WRAPPERS = (
    JsonWrapper("<tool_call>", "</tool_call>"),
    JsonWrapper("<|python_tag|>", ""),
    JsonWrapper("", ""),
)
_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_METADATA_KEYS = {"id", "type", "tool_call_id"}

_FUNCTION_NAME = regex.compile(markup_regex(NAME))
_BEFORE_OBJECT_OR_ARRAY = regex.compile(r"\s*(?=[\[{])")
_BEFORE_NEXT_OBJECT = regex.compile(r"[\s;,]*(?=\{)")
_END_OF_REPLY = regex.compile(r"[\s;,]*\Z")
# This matches a field after the arguments, such as `, "id": "1"`.
_EXTRA_STRING_FIELD = regex.compile(r'\s*,\s*"\w+"\s*:\s*"[^"]{0,128}"')


class CallReader:
    """This reads calls in the model's native format, in Hermes' format, or as JSON objects."""

    def __init__(
        self,
        stream: TextStream,
        native_format: ToolCallFormat,
        tools: Toolset,
        emit: Callable[[Delta], None],
        *,
        constrained: bool,
    ) -> None:
        """Prepare to read. A `constrained` reply has only the calls that its grammar allows."""
        self._stream = stream
        self._native_format = native_format
        self._tools = tools
        self._emit = emit
        self._constrained = constrained
        self._formats = list(dict.fromkeys([native_format, HERMES]))
        self._wrappers: list[JsonWrapper] = []
        if not constrained:
            wrappers = filter(None, [native_format.json_wrapper, *_COMMON_WRAPPERS])
            self._wrappers = list(dict.fromkeys(wrappers))
        self._uncommitted_deltas: list[Delta] | None = None

        # A call in the middle of content can start only with one of these characters.
        self.first_characters = ""
        wrapper_openings = [wrapper.open for wrapper in self._wrappers]
        for opening in native_format.accepted_headers + wrapper_openings:
            if is_distinctive(opening):
                self.first_characters += opening.lstrip()[0]

    def read_calls(self, *, at_reply_start: bool) -> Parsing[bool]:
        """Read the calls that start here. If there are none, consume nothing and return False."""
        for call_format in self._formats:
            for header in call_format.accepted_headers:
                may_start_here = at_reply_start or is_distinctive(header)
                if may_start_here and (yield from self._read_call(call_format, header)):
                    yield from self._read_further_calls(call_format)
                    return True

        for wrapper in self._wrappers:
            if not at_reply_start and not is_distinctive(wrapper.open):
                continue
            self._stream.checkpoint()
            deltas = yield from self._read_call_objects(wrapper)
            if deltas:
                self._stream.commit()
                for delta in deltas:
                    self._emit(delta)
                return True
            self._stream.rewind()
        return False

    def _read_further_calls(self, call_format: ToolCallFormat) -> Parsing[None]:
        """Read any calls after the first, and then the footer."""
        while (yield from self._read_next_call(call_format)):
            pass
        for footer in with_optional_ids(call_format.footer):
            if (yield from self._stream.take(markup_pattern(footer), allow_truncated=True)):
                return

    def _read_next_call(self, call_format: ToolCallFormat) -> Parsing[bool]:
        for header in call_format.accepted_next_headers:
            if (yield from self._read_call(call_format, header)):
                return True
        return False

    def _read_call(self, call_format: ToolCallFormat, header: str) -> Parsing[bool]:
        """Read a header and its arguments. If they are no call, consume nothing, return False."""
        stream = self._stream
        stream.checkpoint()
        try:
            match = yield from stream.require(markup_pattern(header))
            name = match["name"]
            if not self._accepts(call_format, header, name):
                raise MalformedError
            self._uncommitted_deltas = [ToolCallStart(name)]
            yield from self._read_arguments(call_format, self._tools.functions.get(name, {}))
        except MalformedError:
            if stream.can_rewind:
                stream.rewind()
                self._uncommitted_deltas = None
                return False
            # The client already has the start of this call, so it cannot become content.
            self._emit(ToolCallEnd(is_complete=False))
            return True
        self._commit_call()
        self._emit(ToolCallEnd())
        return True

    def _read_arguments(self, call_format: ToolCallFormat, parameters: Schema) -> Parsing[None]:
        tagged = call_format.tagged_arguments
        if tagged and not tagged.brackets:
            tagged_reader = TaggedArgumentsReader(
                self._stream,
                call_format,
                parameters,
                self._emit_arguments,
                on_key=self._commit_call,
            )
            yield from tagged_reader.read_arguments()
            return

        open_bracket = "{"
        extra_quote = ""
        types_of_key = None
        if tagged:
            open_bracket = tagged.brackets[0]
            extra_quote = tagged.quote
            if tagged.quotes_all_values:
                types_of_key = partial(argument_types, parameters)
        literal_reader = LiteralReader(
            self._stream,
            self._emit_arguments,
            on_scalar=self._commit_call,
            extra_quote=extra_quote,
            call_end=_closing_tag_on_new_line(call_format),
        )
        yield from literal_reader.read_arguments(open_bracket, types_of_key)
        if call_format.json_wrapper:
            while (yield from self._stream.take(_EXTRA_STRING_FIELD)):
                pass

    def _accepts(self, call_format: ToolCallFormat, header: str, name: str) -> bool:
        """Return True if a call with this header may be streamed before it is whole."""
        if name in self._tools.strict_checks and call_format is not self._native_format:
            return False  # No grammar has enforced its schema, so it must be checked as a whole.
        # A bare JSON object could be an answer, so `_read_call_objects` judges it as a whole.
        unmistakable = is_distinctive(header) or call_format.tagged_arguments is not None
        return self._tools.accepts(name, unmistakable=unmistakable and not self._constrained)

    def _emit_arguments(self, json_text: str) -> None:
        if not json_text:
            return
        if self._uncommitted_deltas is None:
            self._emit(ArgumentsDelta(json_text))
        else:
            self._uncommitted_deltas.append(ArgumentsDelta(json_text))

    def _commit_call(self) -> None:
        """Emit the deltas that were held back, and give up the chance to rewind."""
        if self._uncommitted_deltas is not None:
            for delta in self._uncommitted_deltas:
                self._emit(delta)
        self._uncommitted_deltas = None
        self._stream.commit()

    def _read_call_objects(self, wrapper: JsonWrapper) -> Parsing[list[Delta]]:
        """Read whole JSON calls in a wrapper. Return their deltas, or [] if they are no calls."""
        stream = self._stream
        try:
            yield from stream.require(markup_pattern(wrapper.open))
            yield from stream.require(_BEFORE_OBJECT_OR_ARRAY)
            deltas = yield from self._read_call_object_or_array(wrapper)
            while (yield from stream.take(_BEFORE_NEXT_OBJECT)):
                deltas += yield from self._read_call_object_or_array(wrapper)
        except MalformedError:
            return []

        if wrapper.close.strip():
            closed = yield from stream.take(markup_pattern(wrapper.close), allow_truncated=True)
            return deltas if closed else []
        # Objects with no markup at all are calls only if nothing follows them.
        ends_reply = yield from stream.take(_END_OF_REPLY)
        if ends_reply or wrapper.open:
            return deltas
        return []

    def _read_call_object_or_array(self, wrapper: JsonWrapper) -> Parsing[list[Delta]]:
        fragments: list[str] = []
        yield from LiteralReader(self._stream, fragments.append).read_value()
        value = json.loads("".join(fragments))
        # An empty array is passed on as it is, to be rejected.
        call_objects = value if isinstance(value, list) and value else [value]
        deltas: list[Delta] = []
        for call_object in call_objects:
            deltas += deltas_of_call_object(
                call_object,
                self._tools,
                has_markup=bool(wrapper.open),
                is_native_format=wrapper == self._native_format.json_wrapper,
            )
        return deltas


def deltas_of_call_object(
    value: object, tools: Toolset, *, has_markup: bool = True, is_native_format: bool = True
) -> list[Delta]:
    """Return the deltas of the call that a JSON value describes, or raise MalformedError.

    An object without markup around it needs arguments to be a call. It needs a known name too,
    unless bare objects are the model's native format and this one has no other keys.
    """
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        raise MalformedError
    name = value.get("name", value.get("tool_name"))
    if not isinstance(name, str) or not _FUNCTION_NAME.fullmatch(name):
        raise MalformedError
    arguments = _arguments_of(value, has_markup=has_markup)

    has_only_name_and_arguments = len(value.keys() - _METADATA_KEYS) == 2
    unmistakable = has_markup or (is_native_format and has_only_name_and_arguments)
    if not tools.accepts(name, unmistakable=unmistakable):
        raise MalformedError
    fits_schema = tools.strict_checks.get(name)
    if fits_schema and not fits_schema(arguments):
        raise MalformedError
    return [ToolCallStart(name), ArgumentsDelta(encodable_json(arguments)), ToolCallEnd()]


def _arguments_of(call_object: Json, *, has_markup: bool) -> Json:
    """Return the arguments in a call object, or raise MalformedError."""
    for key in _ARGUMENTS_KEYS:
        if key not in call_object:
            continue
        arguments = call_object[key]
        if isinstance(arguments, str):
            arguments = parse_literal(arguments)
        if not isinstance(arguments, dict):
            raise MalformedError
        return arguments
    has_only_name = len(call_object) == 1
    if has_markup and has_only_name:
        return {}
    raise MalformedError


@cache
def _closing_tag_on_new_line(call_format: ToolCallFormat) -> Pattern | None:
    """Return a pattern for the footer's first tag after a line break, or None if it has no tag."""
    for atom in split_atoms(call_format.footer):
        if is_tag(atom):
            return regex.compile(rf"\n{regex.escape(atom)}")
    return None
