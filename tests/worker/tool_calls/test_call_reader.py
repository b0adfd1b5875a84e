"""Calls whose text is ambiguous, names an unknown tool, or has lost its types."""

import json

import pytest

from tests.templates import LOSSY_SHAPES, SHAPES
from tests.worker.tool_calls.test_parser import as_written, read, template_of
from worker.tool_calls.format import KEY


def calls_in(shape, text, **reading):
    """Return the calls of a reply that has no content, and reads the same letter by letter."""
    style = template_of(shape).style
    content, calls, _ = read(style, [text], **reading)
    assert read(style, text, **reading)[:2] == (content, calls)
    assert content is None
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("shape", ["tags", "tags on lines", "typed control tags", "nested tags"])
@pytest.mark.parametrize("value", ["a{0}b", "{0}", "a{0}{0} <b>", "a{0}\n</other>\n"])
def test_a_value_may_hold_its_own_closing_tag(shape, value):
    value = value.format(template_of(shape).style.calls.pairs.close.replace(KEY, "zip"))
    calls = [("weather", {"zip": value, "days": 2}), ("weather", {"days": 2, "zip": value})]
    assert calls_in(shape, as_written(shape, calls)) == calls


@pytest.mark.parametrize("shape", SHAPES | LOSSY_SHAPES)
def test_a_call_to_a_tool_that_was_not_offered_is_a_call(shape):
    calls = [("snow", {"depth": "deep"})]
    text = as_written(shape, calls).replace("=deep", '="deep"')
    assert calls_in(shape, text) == calls
    ruled_out = read(template_of(shape).style, [text], withheld=frozenset(["snow"]))
    assert ruled_out[:2] == (text, [])


@pytest.mark.parametrize(
    "arguments",
    [
        {"zip": "0042", "days": 2, "rain": False},
        {"spots": [{"at": [1.5, 2]}, "b"], "more": {"a": {"b": True}}, "zip": "7"},
        {"spots": [], "more": {}, "zip": ""},
    ],
)
def test_nested_tags_are_arrays_and_objects(arguments):
    calls = [("weather", arguments), ("time", {})]
    assert calls_in("nested tags", as_written("nested tags", calls)) == calls


@pytest.mark.parametrize("shape", ["python, all quoted", "python, none quoted"])
def test_sound_python_is_a_call_however_the_template_writes_it(shape):
    text = """[weather(zip="0042", days=2, rain=True, spots=['a, "b"']), time()]"""
    arguments = {"zip": "0042", "days": 2, "rain": True, "spots": ['a, "b"']}
    assert calls_in(shape, text) == [("weather", arguments), ("time", {})]


def test_values_that_are_all_quoted_get_the_types_of_their_schema():
    calls = [("weather", {"zip": "7", "days": 7, "rain": True, "spots": ["a", 1]})]
    assert calls_in("python, all quoted", as_written("python, all quoted", calls)) == calls


@pytest.mark.parametrize("text", ["[see (1)] above", "[print(x)] is a list.", "[1, 2]"])
def test_prose_in_brackets_is_no_python_call(text):
    assert read(template_of("python, all quoted").style, text)[:2] == (text, [])
