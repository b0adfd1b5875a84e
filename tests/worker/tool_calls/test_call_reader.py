"""A call is read even if its text is ambiguous, names an unknown tool, or has lost its types."""

import pytest

from tests.templates import CALL_TEMPLATES, LOSSY_CALL_TEMPLATES
from tests.worker.tool_calls.support import as_written, format_of, parse


def calls_in(shape, text):
    """Return a reply's calls. It must have no content, and parse the same letter by letter."""
    parsed = parse(format_of(shape), [text])
    assert parse(format_of(shape), list(text)) == parsed
    assert parsed.content is None
    return parsed.decoded_calls()


@pytest.mark.parametrize("shape", ["tags", "tags on lines", "typed control tags", "nested tags"])
@pytest.mark.parametrize("value", ["a{0}b", "{0}", "a{0}{0} <b>", "a{0}\n</other>\n"])
def test_a_value_may_hold_its_own_closing_tag(shape, value):
    closing_tag = format_of(shape).tool_calls.tagged_arguments.after_value_of("zip")
    value = value.format(closing_tag)
    calls = [("weather", {"zip": value, "days": 2}), ("weather", {"days": 2, "zip": value})]
    assert calls_in(shape, as_written(shape, calls)) == calls


@pytest.mark.parametrize("shape", CALL_TEMPLATES | LOSSY_CALL_TEMPLATES)
def test_a_call_to_a_tool_that_was_not_offered_is_a_call(shape):
    calls = [("snow", {"depth": "deep"})]
    text = as_written(shape, calls).replace("=deep", '="deep"')
    assert calls_in(shape, text) == calls
    ruled_out = parse(format_of(shape), [text], withheld=frozenset(["snow"]))
    assert ruled_out.content == text
    assert ruled_out.calls == []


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
def test_valid_python_is_a_call_however_the_template_writes_it(shape):
    text = """[weather(zip="0042", days=2, rain=True, spots=['a, "b"']), time()]"""
    arguments = {"zip": "0042", "days": 2, "rain": True, "spots": ['a, "b"']}
    assert calls_in(shape, text) == [("weather", arguments), ("time", {})]


def test_values_that_are_all_quoted_get_the_types_of_their_schema():
    calls = [("weather", {"zip": "7", "days": 7, "rain": True, "spots": ["a", 1]})]
    assert calls_in("python, all quoted", as_written("python, all quoted", calls)) == calls


@pytest.mark.parametrize("text", ["[see (1)] above", "[print(x)] is a list.", "[1, 2]"])
def test_prose_in_brackets_is_no_python_call(text):
    parsed = parse(format_of("python, all quoted"), list(text))
    assert parsed.content == text
    assert parsed.calls == []
