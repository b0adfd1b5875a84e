"""This module infers the markup of a model's tool calls. `infer.py` has two worked examples.

A template that fits no format makes these functions raise ValueError or MalformedError.
"""

import re
from dataclasses import dataclass, replace

from worker.request_types.json_values import Json
from worker.tool_calls.format import ReasoningFormat, TaggedArgumentsFormat, ToolCallFormat
from worker.tool_calls.infer_reasoning import strip_empty_reasoning
from worker.tool_calls.literals import LiteralReader
from worker.tool_calls.markup import ID, KEY, NAME, common_prefix, split_atoms
from worker.tool_calls.probes import ANSWER, CALL_ID, FUNCTION, KEYS, VALUES, assistant_turn
from worker.tool_calls.template_replies import ONE_ARGUMENT, TemplateReplies
from worker.tool_calls.text_stream import TextStream, run_to_completion

_FIRST_KEY, _SECOND_KEY = KEYS
_FIRST_VALUE, _SECOND_VALUE = VALUES
_NUMBER = 31415

# Each type has a probe value, and a regex for the start of that value as a template writes it.
_NON_STRING_PROBES: dict[str, tuple[object, str]] = {
    "number": (_NUMBER, str(_NUMBER)),
    "boolean": (True, "[tT]rue(?![\"'])"),  # A quoted "true" is an attribute of the tag.
    "array": ([_NUMBER], rf"\[\s*{_NUMBER}"),
    "object": ({"k": _NUMBER}, r"""\{\s*["']?k"""),
}
_RENDERED_ID = re.compile(
    rf"""
      {CALL_ID}\d           # the probe's own id
    | \b[0-9a-f]{{9}}\b     # that id, shortened for templates that want nine characters
    | (?<![\w.])\d+\b       # the call's index
    """,
    re.VERBOSE,
)
# This matches the start of `{"key": "value"`, `(key="value"` or `{key:<escape>value`.
_LITERAL_START = re.compile(
    rf"""
    (?P<bracket>[{{(]) \s*
    (?P<key_quote>["']?) {_FIRST_KEY} (?P=key_quote)
    (?P<assignment>\s*[:=]\s*)
    (?P<value_quote>\S+?) {_FIRST_VALUE}
    """,
    re.VERBOSE,
)
# This matches `(key=value)`, in which a string has lost its quotes.
_UNQUOTED_PYTHON_ARGUMENT = re.compile(rf"\({_FIRST_KEY}(?P<assignment>\s*=\s*){_FIRST_VALUE}\)")


@dataclass(frozen=True)
class _CallWriter:
    """This renders probe calls, with NAME in place of the function's name."""

    replies: TemplateReplies
    reasoning_format: ReasoningFormat

    def write(self, *call_arguments: Json, content: str = "") -> str:
        """Return a reply with one call for each set of arguments, from after any content."""
        text = self.replies.text_of(assistant_turn(content, *call_arguments))
        text = strip_empty_reasoning(text, self.reasoning_format)
        return text.rpartition(ANSWER)[2].replace(FUNCTION, NAME)


@dataclass(frozen=True)
class _FoundArguments:
    """This says where the arguments lie in the text of the probe call, and how they are written."""

    start: int
    end: int
    tagged: TaggedArgumentsFormat | None  # None means that they are JSON.


def infer_tool_call_format(replies: TemplateReplies, reasoning: ReasoningFormat) -> ToolCallFormat:
    """Return the format in which the template writes tool calls."""
    writer = _CallWriter(replies, reasoning)
    one_call = writer.write(ONE_ARGUMENT)
    found = _find_literal_arguments(one_call) or _find_tagged_arguments(writer)
    tagged = found.tagged
    if tagged and tagged.brackets == "()":
        quotes_numbers = f"{tagged.quote}{_NUMBER}" in writer.write({_FIRST_KEY: _NUMBER})
        tagged = replace(tagged, quotes_all_values=quotes_numbers)

    header = _with_id_placeholders(one_call[: found.start])
    footer = _as_footer(one_call[found.end :], replies)
    if NAME not in header or NAME in footer:
        raise ValueError("the function's name must come before its arguments, and not after them")
    arguments_text = one_call[found.start : found.end]
    call_format = ToolCallFormat(header, next_header=None, footer=footer, tagged_arguments=tagged)
    call_format = _with_next_header(call_format, writer, arguments_text)
    return _with_header_after_content(call_format, writer, arguments_text)


def drops_string_quotes(replies: TemplateReplies) -> bool:
    """Return True if the template writes Python calls without the quotes around strings."""
    one_call = replies.text_of(assistant_turn("", ONE_ARGUMENT))
    return _UNQUOTED_PYTHON_ARGUMENT.search(one_call) is not None


def _with_next_header(
    call_format: ToolCallFormat, writer: _CallWriter, first_arguments: str
) -> ToolCallFormat:
    """Add the markup between two calls, if the template writes both in one turn."""
    two_calls = writer.write(ONE_ARGUMENT, {_FIRST_KEY: _SECOND_VALUE})
    second_arguments = first_arguments.replace(_FIRST_VALUE, _SECOND_VALUE)
    if first_arguments not in two_calls or second_arguments not in two_calls:
        return call_format
    between_calls = _text_between(two_calls, first_arguments, second_arguments)
    if NAME not in between_calls or writer.replies.has_end_token(between_calls):
        return call_format

    # Several calls may end with more markup than one call does.
    footer = _as_footer(two_calls.partition(second_arguments)[2], writer.replies)
    if not footer.startswith(call_format.footer):
        footer = call_format.footer
    return replace(call_format, next_header=_with_id_placeholders(between_calls), footer=footer)


def _with_header_after_content(
    call_format: ToolCallFormat, writer: _CallWriter, arguments_text: str
) -> ToolCallFormat:
    """Add the header that the template writes for a call that follows some content."""
    header = writer.write(ONE_ARGUMENT, content=ANSWER).partition(arguments_text)[0]
    if NAME not in header or _FIRST_VALUE in header:
        return call_format
    return replace(call_format, other_headers=(_with_id_placeholders(header),))


def _find_literal_arguments(one_call: str) -> _FoundArguments | None:
    """Find arguments that form one literal, in JSON, in Python or in a similar syntax."""
    if unquoted := _UNQUOTED_PYTHON_ARGUMENT.search(one_call):
        # The template drops a string's quotes, but the model writes valid Python.
        python = _literal_format("(", unquoted["assignment"], quote='"')
        return _FoundArguments(unquoted.start(), unquoted.end(), python)

    match = _LITERAL_START.search(one_call)
    if not match:
        return None
    stream = TextStream(one_call[match.start() :])
    reader = LiteralReader(stream, emit=lambda _: None, extra_quote=match["value_quote"])
    run_to_completion(reader.read_arguments(match["bracket"]))
    end = match.start() + stream.position
    if match["key_quote"]:
        return _FoundArguments(match.start(), end, tagged=None)
    tagged = _literal_format(match["bracket"], match["assignment"], match["value_quote"])
    return _FoundArguments(match.start(), end, tagged)


def _literal_format(open_bracket: str, assignment: str, quote: str) -> TaggedArgumentsFormat:
    is_python = open_bracket == "("
    return TaggedArgumentsFormat(
        before_first_key="",
        before_later_key=", " if is_python else ",",
        before_value_by_type={"number": assignment},
        brackets="()" if is_python else "{}",
        quote=quote,
    )


def _find_tagged_arguments(writer: _CallWriter) -> _FoundArguments:
    """Find arguments in tags, by comparing calls that have none, one and two of them."""
    one_argument = writer.write(ONE_ARGUMENT)
    two_arguments = writer.write({_FIRST_KEY: _FIRST_VALUE, _SECOND_KEY: _SECOND_VALUE})
    key_start = one_argument.index(_FIRST_KEY)
    value_start = one_argument.index(_FIRST_VALUE)
    value_end = value_start + len(_FIRST_VALUE)

    # The header goes on past the name for as long as it agrees with a call without arguments.
    name_end = one_argument.rindex(NAME, 0, key_start) + len(NAME)
    after_name_without_arguments = writer.write({}).rpartition(NAME)[2]
    header_end = common_prefix(one_argument[name_end:key_start], after_name_without_arguments)
    arguments_start = name_end + len(header_end)

    # A value is closed by the text that follows it whether or not another key comes next.
    value_to_next_key = _text_between(two_arguments, _FIRST_VALUE, _SECOND_KEY)
    after_value = common_prefix(value_to_next_key, one_argument[value_end:])
    before_string = one_argument[key_start + len(_FIRST_KEY) : value_start]

    if _FIRST_KEY in after_value:
        nested = _infer_nested_tags(writer, after_value, value_to_next_key, before_string)
        if nested:
            start = key_start - len(nested.before_first_key)
            end = value_end + len(nested.after_value_of(_FIRST_KEY))
            return _FoundArguments(start, end, nested)

    if not after_value.strip() or not before_string.strip():
        raise ValueError("only whitespace delimits a value")
    tagged = TaggedArgumentsFormat(
        before_first_key=one_argument[arguments_start:key_start],
        before_later_key=value_to_next_key[len(after_value) :],
        before_value_by_type=_infer_text_before_values(writer, before_string),
        after_value=after_value.replace(_FIRST_KEY, KEY),
        cdata_markers=_infer_cdata_markers(writer, value_start, after_value),
    )
    return _FoundArguments(arguments_start, value_end + len(after_value), tagged)


def _infer_text_before_values(writer: _CallWriter, before_string: str) -> dict[str, str]:
    """Return the text between a key and a value of each type. Some tags state the type."""
    by_type = {"string": before_string}
    for value_type, (value, value_regex) in _NON_STRING_PROBES.items():
        key_to_value = re.compile(f"{_FIRST_KEY}(.*?){value_regex}", re.DOTALL)
        match = key_to_value.search(writer.write({_FIRST_KEY: value}))
        by_type[value_type] = match[1] if match else before_string
    return by_type


def _infer_cdata_markers(
    writer: _CallWriter, value_start: int, after_value: str
) -> tuple[str, str] | None:
    """Return the markers that the template adds around a string that contains markup, if any."""
    call = writer.write({_FIRST_KEY: f"{_FIRST_VALUE}\n<&>{_SECOND_VALUE}"})
    open_marker = call[value_start:].partition(_FIRST_VALUE)[0]
    close_marker = call.partition(_SECOND_VALUE)[2].partition(after_value)[0]
    if open_marker and close_marker:
        return open_marker, close_marker
    return None


def _infer_nested_tags(
    writer: _CallWriter, after_value: str, value_to_next_key: str, before_value: str
) -> TaggedArgumentsFormat | None:
    """Return the format of `<key><item>value</item></key>`, or None if arrays are not such tags."""
    # The closing tag ends with the last atom that holds the key. The rest opens the next tag.
    atoms = split_atoms(after_value)
    while _FIRST_KEY not in atoms[-1]:
        atoms.pop()
    closing_tag = "".join(atoms)
    before_key = value_to_next_key[len(closing_tag) :]

    array_item = re.compile(
        rf"{re.escape(before_key)}(?P<item_key>[\w-]+){re.escape(before_value)}{_FIRST_VALUE}"
    )
    match = array_item.search(writer.write({_FIRST_KEY: [_FIRST_VALUE]}))
    if not match:
        return None
    return TaggedArgumentsFormat(
        before_first_key=before_key,
        before_later_key=before_key,
        before_value_by_type={"number": before_value},
        after_value=closing_tag.replace(_FIRST_KEY, KEY),
        item_key=match["item_key"],
    )


def _as_footer(after_arguments: str, replies: TemplateReplies) -> str:
    return _with_id_placeholders(replies.before_end_token(after_arguments)).rstrip()


def _with_id_placeholders(text: str) -> str:
    return _RENDERED_ID.sub(ID, text)


def _text_between(text: str, first: str, second: str) -> str:
    return text[text.index(first) + len(first) : text.index(second)]
