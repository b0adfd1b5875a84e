"""A reply parses the same however its text is split, and none of it is lost."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.templates import CALL_TEMPLATES
from tests.worker.tool_calls.support import FUNCTIONS, as_written, format_of, parse
from worker.tool_calls.deltas import ReasoningDelta, ToolCallStart
from worker.tool_calls.format import ReplyFormat, ToolCallFormat
from worker.tool_calls.markup import NAME
from worker.tool_calls.parser import ParserOptions, ReplyParser

CALL = '{"name": "weather", "arguments": {"city": "Paris"}}'
PARIS = ("weather", '{"city": "Paris"}')
TAGGED = f"<tool_call>{CALL}</tool_call>"
ONLY_CONTENT = [
    '{"name": "Bob"}',
    '{"name": "weather", "age": 3}',
    '<tool_call>{"name": "weather", "arguments": "not json"}</tool_call>',
    '<tool_call>{"name": "weather", "arguments": {"city": Paris}}</tool_call>',
    '{"name": "snow", "arguments": {}}',
    f"{CALL} is how a call looks.",
    "<thin",
]
# Each row has a reply in the default format, and then its content, its calls and its reasoning.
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
    *[(text, text, [], None) for text in ONLY_CONTENT],
]
NAME_LINE_FORMAT = ReplyFormat(ToolCallFormat(f"{NAME}\n", None, ""), answer_open="\n")
NAME_LINE_REPLIES = [
    (f"weather\n{PARIS[1]}", None, [PARIS], None),
    ("\nweather is fine", "weather is fine", [], None),
    ("weather\n{oops", "weather\n{oops", [], None),
]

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


@pytest.mark.parametrize(
    ("reply_format", "row"),
    [(ReplyFormat(), row) for row in REPLIES]
    + [(NAME_LINE_FORMAT, row) for row in NAME_LINE_REPLIES],
)
def test_every_split(reply_format, row):
    reply, *expected = row
    splits = [list(reply)]
    for position in range(len(reply) + 1):
        splits.append([reply[:position], reply[position:]])
    for chunks in splits:
        assert list(parse(reply_format, chunks)) == expected, chunks


def draw_chunks(text, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=30)))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


@pytest.mark.parametrize("shape", CALL_TEMPLATES)
@settings(max_examples=40)
@given(CALLS, st.sampled_from(["", "So, <b> {1}."]), st.sampled_from([None, "Hm <."]), st.data())
def test_what_a_template_writes_is_read_back(shape, calls, content, reasoning, data):
    if shape == "bare":
        calls = calls[:1]
    if calls and shape in ("bare", "channels"):
        content = ""
    text = as_written(shape, calls, content, reasoning)
    parsed = parse(format_of(shape), draw_chunks(text, data))
    assert parsed.decoded_calls() == calls
    assert (parsed.content or "") == content
    assert parsed.reasoning == reasoning


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("shape", CALL_TEMPLATES)
@settings(max_examples=40)
@given(CALLS, st.data())
def test_a_damaged_reply_reads_the_same_in_any_split_and_loses_no_text(shape, calls, data):
    reply_format = format_of(shape)
    max_calls = 1 if shape == "bare" else 2
    text = as_written(shape, calls[:max_calls])
    position = data.draw(st.integers(0, len(text)))
    deleted = data.draw(st.sampled_from([0, 1, 5, 999]))
    text = text[:position] + "Ж" + text[position + deleted :]

    parsed = parse(reply_format, [text])
    assert parse(reply_format, list(text)) == parsed
    assert parse(reply_format, draw_chunks(text, data)) == parsed
    if not parsed.calls:
        assert parsed.content == text
    for name, arguments in parsed.calls:
        assert name is None or isinstance(json.loads(arguments), dict)


@pytest.mark.parametrize("shape", CALL_TEMPLATES)
def test_arguments_come_as_they_are_written(shape):
    parser = ReplyParser(format_of(shape), ParserOptions(FUNCTIONS))
    text = as_written(shape, [("weather", {"zip": "one two"})]).partition("two")[0]
    assert parser.feed(text) == [ToolCallStart("weather"), '{"zip": "one ']


@pytest.mark.parametrize(
    ("arguments", "streamed", "content"),
    [
        ('{"a": 1e-100, "b": Paris}}', '{"a": 1e-100, "b": ', "Paris}}\n</tool_call>"),
        ('{"a": "Paris}}', '{"a": "Paris}}', "</tool_call>"),
    ],
)
def test_a_call_that_goes_wrong_later_loses_no_text_and_spares_the_next(
    arguments, streamed, content
):
    reply = f'<tool_call>{{"name": "time", "arguments": {arguments}\n</tool_call>{TAGGED}'
    for chunks in ([reply], list(reply)):
        assert parse(ReplyFormat(), chunks) == (content, [(None, streamed), PARIS], None)


# The long case would take quadratic time if each call looked ahead for the closing marker again.
@pytest.mark.parametrize("call_count", [3, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_call_in_reasoning_that_is_cut_off_is_no_call(call_count):
    parser = ReplyParser(ReplyFormat(), ParserOptions(FUNCTIONS))
    reasoning = f"Or {TAGGED * call_count}? No, so"
    deltas = parser.feed(f"<think>{reasoning}") + parser.finish(hit_token_limit=True)
    assert "".join(delta for delta in deltas if type(delta) is ReasoningDelta) == reasoning
