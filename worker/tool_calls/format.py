r"""A `ReplyFormat` describes how a model marks up its reasoning, its answer and its tool calls.

A format holds only markup, with the placeholders NAME, ID and KEY (see `markup.py`). The same
strings are parsed, turned into a grammar, and written out for templates that cannot write calls.

A Hermes-style model writes its arguments as JSON:

    <tool_call>
    {"name": "weather", "arguments": {"city": "Paris"}}
    </tool_call>

Its format is everything except `{"city": "Paris"}`:

    ToolCallFormat(
        header='<tool_call>\n{"name": "NAME", "arguments": ',
        next_header='}\n</tool_call>\n<tool_call>\n{"name": "NAME", "arguments": ',
        footer='}\n</tool_call>',
    )

Other models put each argument in tags:

    <function=weather><parameter=city>Paris</parameter><parameter=days>2</parameter></function>

Their format also has the markup around keys and values:

    ToolCallFormat(
        header="<function=NAME>",
        next_header="</function><function=NAME>",
        footer="</function>",
        tagged_arguments=TaggedArgumentsFormat(
            before_first_key="<parameter=",
            before_later_key="<parameter=",
            before_value_by_type={"string": ">", "number": ">"},
            after_value="</parameter>",
        ),
    )
"""

import json
from dataclasses import dataclass, field
from functools import cached_property

import regex

from worker.tool_calls.markup import (
    ID,
    KEY,
    NAME,
    common_prefix,
    common_suffix,
    is_distinctive,
    is_tag,
    split_atoms,
    starts_with_tag,
    with_optional_ids,
)

_JSON_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
# This matches `{"name": "NAME"`, and the bracket before it if the calls form an array.
_CALL_OBJECT_START = regex.compile(rf'(\[\s*)?\{{[^{{}}]*"{NAME}"')
# This matches a footer up to the brace that closes the call, and the bracket of any array.
_CALL_OBJECT_END = regex.compile(r"^[^}]*\}\s*\]?")


def dumps(value: object) -> str:
    """Return JSON in which non-ASCII characters are not escaped, as models write it."""
    return json.dumps(value, ensure_ascii=False)


def json_type(value: object) -> str:
    """Return a value's type as JSON Schema names it. An integer counts as a "number"."""
    return _JSON_TYPES.get(type(value), "number")


@dataclass(frozen=True, eq=False)
class TaggedArgumentsFormat:
    """This is the markup around each key and value, for arguments that are not written as JSON.

    It describes XML-like tags, whose strings are bare. With `brackets` it describes one literal
    instead, such as Python's `(city="Paris", days=2)`.
    """

    before_first_key: str
    before_later_key: str
    # This is the text between a key and its value. "number" is the default for other types.
    before_value_by_type: dict[str, str]
    after_value: str = ""  # It contains KEY if the closing tag repeats the key.
    brackets: str = ""  # A literal is enclosed in "()" or "{}".
    quote: str = ""  # A literal has this on both sides of a string.
    # These enclose a bare string that contains markup, as `<![CDATA[` and `]]>` do.
    cdata_markers: tuple[str, str] | None = None
    # If arrays and objects are written as nested tags, each item of an array has this key.
    item_key: str = ""
    # The template puts even numbers in quotes, so the model may do so too.
    quotes_all_values: bool = False

    def before_value(self, value_type: str) -> str:
        """Return the text between a key and a value of this JSON type."""
        return self.before_value_by_type.get(value_type) or self.before_value_by_type["number"]

    def after_value_of(self, key: str) -> str:
        """Return the text that closes this key's value."""
        return self.after_value.replace(KEY, key)

    @property
    def escapes_strings(self) -> bool:
        """True if strings have backslash escapes, as in JSON and Python."""
        return self.quote in ('"', "'")

    def write(self, arguments: dict[str, object]) -> str:
        """Return the arguments as the model would write them."""
        text = ""
        for key, value in arguments.items():
            text += self.before_later_key if text else self.before_first_key
            text += key + self.before_value(json_type(value))
            text += self._write_value(value) + self.after_value_of(key)
        return self.brackets[:1] + text + self.brackets[1:]

    def _write_value(self, value: object) -> str:
        if isinstance(value, str) and not self.escapes_strings:
            return f"{self.quote}{value}{self.quote}"
        if self.item_key and isinstance(value, dict):
            return self.write(value)
        if self.item_key and isinstance(value, list):
            return "".join(self.write({self.item_key: item}) for item in value)
        return dumps(value)


@dataclass(frozen=True)
class JsonWrapper:
    """This is the markup before and after calls that are whole JSON objects. It may be empty."""

    open: str
    close: str


@dataclass(frozen=True, eq=False)
class ToolCallFormat:
    """This is the markup of a reply's tool calls, which are written as follows.

    header arguments (next_header arguments)* footer
    """

    header: str  # It comes before the first call's arguments, and contains NAME.
    # It closes one call and opens the next. It is None if the template writes only one call.
    next_header: str | None
    footer: str  # It comes after the last call's arguments.
    tagged_arguments: TaggedArgumentsFormat | None = None  # None means that they are JSON.
    other_headers: tuple[str, ...] = ()  # A call after some content may start differently.

    @cached_property
    def accepted_headers(self) -> list[str]:
        """These are all the headers that the parser takes for the start of a first call."""
        headers = [self.header, *self.other_headers]
        # A model may leave out the tag that opens the section of calls.
        without_section_tag = common_suffix(self.header, self.next_header or "").lstrip()
        if NAME in without_section_tag and starts_with_tag(without_section_tag):
            headers.append(without_section_tag)
        return with_optional_ids(*headers)

    @property
    def accepted_next_headers(self) -> list[str]:
        """These are all the headers that the parser takes for the start of a further call."""
        if not self.next_header:
            return []
        return with_optional_ids(self.next_header)

    @property
    def after_arguments(self) -> str:
        """This markup follows every call's arguments, whether or not the call is the last."""
        if not self.next_header:
            return self.footer
        return common_prefix(self.next_header, self.footer)

    @cached_property
    def json_wrapper(self) -> JsonWrapper | None:
        """This encloses the calls if each is a JSON object with the name in it. Else it is None."""
        object_start = _CALL_OBJECT_START.search(self.header)
        if self.tagged_arguments or not object_start:
            return None
        before_object = self.header[: object_start.start()]
        if NAME in before_object:
            return None
        return JsonWrapper(open=before_object, close=_CALL_OBJECT_END.sub("", self.footer))

    @property
    def all_markup(self) -> list[str]:
        """These are all the strings of the format, in which to look for tags and special tokens."""
        markup = [*self.accepted_headers, self.next_header or "", self.footer]
        if tagged := self.tagged_arguments:
            markup += [tagged.before_first_key, tagged.before_later_key, tagged.after_value]
            markup += [tagged.quote, *tagged.before_value_by_type.values()]
        return markup

    def write(self, calls: list[tuple[str, object]]) -> str:
        """Return the text of these calls, each of which is a function's name and its arguments."""
        later_header = self.next_header or f"{self.footer}\n{self.header}"
        text = ""
        for index, (name, arguments) in enumerate(calls):
            header = self.header if index == 0 else later_header
            text += header.replace(NAME, name).replace(ID, str(index))
            if self.tagged_arguments and isinstance(arguments, dict):
                text += self.tagged_arguments.write(arguments)
            else:
                text += dumps(arguments)
        return text + self.footer.replace(ID, str(len(calls) - 1))

    def describe(self) -> str:
        """Return a description with an example, for the start-up log."""
        example = self.write([("f", {"x": 1})]).strip()
        return f"{self._syntax_name()}, as in {dumps(example)}"

    def _syntax_name(self) -> str:
        if tagged := self.tagged_arguments:
            if tagged.brackets == "()":
                return "Python calls"
            if tagged.brackets == "{}":
                return "a name and then a literal"
            if tagged.item_key:
                return "nested tags"
            return "tagged keys and values"
        if not self.json_wrapper:
            return "a name and then JSON"
        if is_distinctive(self.header):
            return "JSON between markers"
        return "bare JSON"


@dataclass(frozen=True)
class ReasoningFormat:
    """These are the markers that open and close a model's reasoning."""

    open: str = "<think>"
    close: str = "</think>"
    in_template: bool = False  # The chat template has the markers, so this is a reasoning model.

    def is_open_in(self, text: str) -> bool:
        """Return True if the text ends inside reasoning."""
        return text.rfind(self.open.strip()) > text.rfind(self.close.strip())


# This is the default format. It needs no special tokens, so any model can be constrained to it.
HERMES = ToolCallFormat(
    header=f'<tool_call>\n{{"name": "{NAME}", "arguments": ',
    next_header=f'}}\n</tool_call>\n<tool_call>\n{{"name": "{NAME}", "arguments": ',
    footer="}\n</tool_call>",
)


@dataclass(frozen=True)
class ReplyFormat:
    """This is all the markup of one model's replies."""

    tool_calls: ToolCallFormat = HERMES
    reasoning: ReasoningFormat = field(default_factory=ReasoningFormat)
    # Some models wrap their answer, as in `<response>` and `</response>`.
    answer_open: str = ""
    answer_close: str = ""
    has_native_tool_calls: bool = False  # False means that the call format is only the default.

    @cached_property
    def tags(self) -> frozenset[str]:
        """These are the tags that mark out reasoning, answers and tool calls."""
        markups = [self.reasoning.open, self.reasoning.close, self.answer_open, self.answer_close]
        markups += self.tool_calls.all_markup + HERMES.all_markup
        tags: set[str] = set()
        for markup in markups:
            tags.update(filter(is_tag, split_atoms(markup)))
        return frozenset(tags)

    def describe(self) -> tuple[str, str]:
        """Return descriptions of the tool calls and of the reasoning, for the start-up log."""
        tool_calls = self.tool_calls.describe()
        if not self.has_native_tool_calls:
            tool_calls = f"none of its own, so {tool_calls}"
        if not self.reasoning.in_template:
            return tool_calls, "none"
        open_marker = dumps(self.reasoning.open.strip())
        close_marker = dumps(self.reasoning.close.strip())
        return tool_calls, f"between {open_marker} and {close_marker}"
