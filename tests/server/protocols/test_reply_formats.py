"""Tool calls and reasoning work in each model's own format, even with random weights."""

import json
import re

import jsonschema
import pytest

from tests.server.clients import (
    QUESTION,
    assert_reply_parses_as,
)
from tests.support import input_processor_of
from tests.templates import CALL_TEMPLATES
from tests.worker.tool_calls.test_parser import as_written

PARAMETERS = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 5},
        "zip": {"type": "string", "pattern": "^0[0-9]{3}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "required": ["days", "zip"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["c", "f"]}},
}
STRICT_TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": True}},
    {"type": "function", "function": {"name": "weather_now"}},
]
FORCE_WEATHER = {"type": "function", "function": {"name": "weather"}}
VALID_ARGUMENTS = {"days": 2, "zip": "0042", "note": "ab"}


@pytest.fixture(params=CALL_TEMPLATES)
def shape(request, server, use_template):
    use_template(CALL_TEMPLATES[request.param])
    return request.param


def chat_messages(server, **fields):
    """Request a chat completion, and return the message of each choice."""
    response = server.post(
        "/v1/chat/completions", messages=QUESTION, **{"max_tokens": 200, **fields}
    )
    assert response.status_code == 200, response.text
    return [choice["message"] for choice in response.json()["choices"]]


def model_reply(shape, calls, content="", reasoning="Hm."):
    """Return a reply in this format, from the point at which the model starts to write."""
    reply = as_written(shape, calls, content, reasoning)
    if shape == "tags":  # This template's prompt ends with the opening tag.
        return reply.removeprefix("<think>")
    return reply


def test_a_forced_call_fits_its_schema(server, shape):
    reply = model_reply(shape, [("weather", {})], reasoning="Hm.")
    opening = input_processor_of(server.worker).tokenizer.encode(
        reply.partition("weather")[0], False
    )

    def start_the_call(chunk, logits):
        num_generated = chunk.end - chunk.sequence.prompt_length
        if num_generated < len(opening):
            logits[opening[num_generated]] = 1000

    server.tap.after = start_the_call
    for message in chat_messages(
        server, tools=STRICT_TOOLS, tool_choice=FORCE_WEATHER, n=4, seed=1
    ):
        [call] = message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS)
        assert message["content"] is None


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.sweep(every=3)
def test_a_model_thinks_and_then_calls_in_its_own_words(server, shape, choice):
    calls = [("weather", VALID_ARGUMENTS)]
    if shape != "bare":  # That format has room for only one call.
        calls.append(("weather_now", {}))
    reply = model_reply(shape, calls).replace("'", '"')
    expected = [(name, json.dumps(arguments)) for name, arguments in calls]
    options = {"tools": STRICT_TOOLS, "tool_choice": choice, "parallel_tool_calls": True}
    assert_reply_parses_as(server, reply, None, expected, "Hm.", max_tokens=200, **options)


def test_a_strict_tool_is_enforced_once_its_call_begins(server, shape):
    server.tap.say(
        model_reply(shape, [("weather", {**VALID_ARGUMENTS, "days": 9})]).replace("'", '"')
    )
    for message in chat_messages(server, tools=STRICT_TOOLS, temperature=0):
        jsonschema.validate(
            json.loads(message["tool_calls"][0]["function"]["arguments"]), PARAMETERS
        )


def test_a_model_thinks_and_then_the_schema_binds(server, shape):
    response_format = {"type": "json_schema", "json_schema": {"schema": PARAMETERS}}
    server.tap.say(model_reply(shape, [], json.dumps({**VALID_ARGUMENTS, "days": 9})))
    [message] = chat_messages(server, response_format=response_format, temperature=0)
    assert message["reasoning_content"] == "Hm."
    jsonschema.validate(json.loads(message["content"]), PARAMETERS)


def test_other_control_tokens_stay_hidden(server, use_template):
    use_template(CALL_TEMPLATES["name, then JSON"])
    assert_reply_parses_as(server, "<repo_name>Hm.<file_sep>A<issue_start>B", "AB", [], "Hm.")


def test_allowed_tools(server):
    allowed = {
        "mode": "required",
        "tools": [{"type": "function", "function": {"name": "weather_now"}}],
    }
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    messages = chat_messages(server, tools=STRICT_TOOLS, tool_choice=choice, n=4)
    assert {m["tool_calls"][0]["function"]["name"] for m in messages} == {"weather_now"}
    server.tap.say('<tool_call>{"name": "weather", "arguments": {}}</tool_call>')
    allowed["mode"] = "auto"
    assert "tool_calls" not in chat_messages(server, tools=STRICT_TOOLS, tool_choice=choice)[0]


@pytest.mark.parametrize("days", [2, 9])
def test_a_strict_call_in_another_form_must_fit_too(server, shape, days):
    call = json.dumps({"arguments": {"zip": "0042", "days": days}, "name": "weather"})
    end_of_reasoning = "Hm.</think>" if shape == "tags" else ""
    server.tap.say(f"{end_of_reasoning}<tool_call>{call}</tool_call>")
    assert ("tool_calls" in chat_messages(server, tools=STRICT_TOOLS)[0]) == (days == 2)


def test_prose_that_names_a_strict_tool_stays_free(server, shape):
    prose = "weather is one (of two), weather too."
    assert_reply_parses_as(
        server, model_reply(shape, [], prose), prose, [], "Hm.", tools=STRICT_TOOLS
    )


def test_a_bare_string_keeps_its_format(server, use_template):
    use_template(CALL_TEMPLATES["tags on lines"])
    when = {"properties": {"at": {"type": "string", "format": "date-time"}}, "required": ["at"]}
    tool = {"type": "function", "function": {"name": "weather", "parameters": when, "strict": True}}
    server.tap.say("<fn=weather>")
    [call] = chat_messages(server, tools=[tool], tool_choice=FORCE_WEATHER, seed=1)[0]["tool_calls"]
    assert re.match(r"\d{4}-\d\d-\d\dT", json.loads(call["function"]["arguments"])["at"])
