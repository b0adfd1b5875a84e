"""A reply reads the same however its text is split, and nothing of it is lost."""

import functools
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.templates import LOSSY_SHAPES, SHAPES
from worker.inputs.chat_template import ChatTemplate
from worker.tool_calls.deltas import ArgumentsDelta, ReasoningDelta, ToolCallEnd, ToolCallStart
from worker.tool_calls.format import NAME, ReplyFormat, ToolCallFormat
from worker.tool_calls.parser import ParserOptions, ReplyParser

TYPES = {"zip": "string", "days": "integer", "rain": "boolean", "spots": "array", "more": "object"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()}
PROPERTIES["note"] = {"anyOf": [{"$ref": "#/properties/zip"}, {"type": "null"}]}
FUNCTIONS = {"weather": {"properties": PROPERTIES}, "weather.now": {}, "time": {}}
CALL = '{"name": "weather", "arguments": {"city": "Paris"}}'
PARIS = ("weather", '{"city": "Paris"}')
TAGGED = f"<tool_call>{CALL}</tool_call>"
REPLIES = [
    (f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n{TAGGED}\n", "Wait.", [PARIS] * 2, None),
    (f"<tool_call>{CALL}", None, [PARIS], None),
    (
        '<tool_call>{"name": "time", "arguments": {"a": "</tool_call>"}}</tool_call>',
        None,
        [("time", '{"a": "</tool_call>"}')],
        None,
    ),
    ('<|python_tag|>{"name": "weather", "parameters": {"city": "Paris"}}', None, [PARIS], None),
    (f"{CALL}; {CALL}", None, [PARIS] * 2, None),
    (f"<think>Hm, <b>.</think>\n\n{TAGGED}", None, [PARIS], "Hm, <b>."),
    ("<think>Hm.</think>\n\nParis. ", "Paris. ", [], "Hm."),
    (f"<think>Or {TAGGED}?</think>No.", "No.", [], f"Or {TAGGED}?"),
    (f"<think>So. {TAGGED}", None, [PARIS], "So."),
    (f'<tool_call>{{"arguments": {PARIS[1]}, "name": "weather"}}</tool_call>', None, [PARIS], None),
    (f'<tool_call>{CALL[:-1]}, "id": "1"}}</tool_call>', None, [PARIS], None),
    ('<tool_call>{"name": "time"}</tool_call>', None, [("time", "{}")], None),
    ('<tool_call>{"name": "snow", "arguments": {}}</tool_call> b', "b", [("snow", "{}")], None),
    (f"<tool_call>{{oops</tool_call>\n{TAGGED}", "<tool_call>{oops</tool_call>", [PARIS], None),
    *(
        (text, text, [], None)
        for text in (
            '{"name": "Bob"}',
            '{"name": "weather", "age": 3}',
            '<tool_call>{"name": "weather", "arguments": "not json"}</tool_call>',
            '<tool_call>{"name": "weather", "arguments": {"city": Paris}}</tool_call>',
            '{"name": "snow", "arguments": {}}',
            f"{CALL} is how a call looks.",
            "<thin",
        )
    ),
]
NAMED = [
    (f"weather\n{PARIS[1]}", None, [PARIS], None),
    ("\nweather is fine", "weather is fine", [], None),
    ("weather\n{oops", "weather\n{oops", [], None),
]


def read(style, texts, **reading):
    """Content, calls and reasoning. A call that is not whole has no name."""
    parser, calls = ReplyParser(style, ParserOptions(FUNCTIONS, **reading)), []
    pieces = [piece for text in texts for piece in parser.feed(text)] + parser.finish()
    for piece in pieces:
        if isinstance(piece, ToolCallStart):
            calls.append((piece.name, ""))
        elif isinstance(piece, ArgumentsDelta):
            calls[-1] = (calls[-1][0], calls[-1][1] + piece)
        elif piece == ToolCallEnd(whole=False):
            calls[-1] = (None, calls[-1][1])
    texts = [
        "".join(p for p in pieces if type(p) is kind) or None for kind in (str, ReasoningDelta)
    ]
    return texts[0], calls, texts[1]


@pytest.mark.parametrize(
    ("style", "row"),
    [(ReplyFormat(), row) for row in REPLIES]
    + [
        (ReplyFormat(ToolCallFormat(f"{NAME}\n", None, ""), answer_open="\n"), row) for row in NAMED
    ],
)
def test_every_split(style, row):
    reply, *expected = row
    for texts in [list(reply), *([reply[:i], reply[i:]] for i in range(len(reply) + 1))]:
        assert list(read(style, texts)) == expected, texts


@functools.cache
def template_of(shape):
    return ChatTemplate((SHAPES | LOSSY_SHAPES)[shape], {}, ["<|im_end|>"])


def as_written(shape, calls, content="", thought=None):
    """What the template makes of a reply."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    turn = {"role": "assistant", "content": content, "reasoning_content": thought}
    turn |= {"tool_calls": [{"id": "1", "function": f} for f in functions]} if calls else {}
    text = template_of(shape).render([{"role": "user", "content": "?"}, turn], [], {})
    return text.partition("assistant\n")[2].removesuffix("<|im_end|>")


def split(text, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=30)))
    return [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]


STRINGS = st.sampled_from(["0042", "true", " a\n"]) | st.text("ab \"'\\\n<{}),é🙂", max_size=8)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "zip": STRINGS,
        "days": st.integers(-9, 99),
        "rain": st.booleans(),
        "spots": st.lists(STRINGS | st.floats(-9, 9, width=16), max_size=2),
        "more": st.dictionaries(st.sampled_from(["a", "b c"]), st.none() | STRINGS),
        "note": st.none() | st.just("7"),
    },
)
CALLS = st.lists(
    st.tuples(st.just("weather"), ARGUMENTS) | st.just(("weather.now", {})), max_size=3
)


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=40)
@given(CALLS, st.sampled_from(["", "So, <b> {1}."]), st.sampled_from([None, "Hm <."]), st.data())
def test_what_a_template_writes_is_read_back(shape, calls, content, thought, data):
    style = template_of(shape).style
    calls = calls[:1] if shape == "bare" else calls
    content = "" if calls and shape in ("bare", "channels") else content
    found = read(style, split(as_written(shape, calls, content, thought), data))
    assert [(name, json.loads(arguments)) for name, arguments in found[1]] == calls
    assert (found[0] or "", found[2]) == (content, thought)


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=40)
@given(CALLS, st.data())
def test_a_damaged_reply_reads_the_same_in_any_split_and_loses_no_text(shape, calls, data):
    style, text = template_of(shape).style, as_written(shape, calls[: 1 + (shape != "bare")])
    at, gone = data.draw(st.integers(0, len(text))), data.draw(st.sampled_from([0, 1, 5, 999]))
    text = text[:at] + "Ж" + text[at + gone :]
    whole = read(style, [text])
    assert read(style, list(text)) == whole
    assert read(style, split(text, data)) == whole
    if not whole[1]:
        assert whole[0] == text
    for name, arguments in whole[1]:
        assert name is None or isinstance(json.loads(arguments), dict)


@pytest.mark.parametrize("shape", SHAPES)
def test_arguments_come_as_they_are_written(shape):
    parser = ReplyParser(template_of(shape).style, ParserOptions(FUNCTIONS))
    text = as_written(shape, [("weather", {"zip": "one two"})]).partition("two")[0]
    assert parser.feed(text) == [ToolCallStart("weather"), '{"zip": "one ']


@pytest.mark.parametrize(
    ("arguments", "kept", "content"),
    [
        ('{"a": 1e-100, "b": Paris}}', '{"a": 1e-100, "b": ', "Paris}}\n</tool_call>"),
        ('{"a": "Paris}}', '{"a": "Paris}}', "</tool_call>"),
    ],
)
def test_a_call_that_goes_wrong_later_loses_no_text_and_spares_the_next(arguments, kept, content):
    reply = f'<tool_call>{{"name": "time", "arguments": {arguments}\n</tool_call>{TAGGED}'
    for texts in ([reply], reply):
        assert read(ReplyFormat(), texts) == (content, [(None, kept), PARIS], None)


def test_a_draft_in_a_thought_that_is_cut_off_is_no_call():
    parser, thought = (
        ReplyParser(ReplyFormat(), ParserOptions(FUNCTIONS)),
        f"Or {TAGGED * 2000}? No, so",
    )
    pieces = parser.feed(f"<think>{thought}") + parser.finish(cut=True)
    assert "".join(piece for piece in pieces if type(piece) is ReasoningDelta) == thought
