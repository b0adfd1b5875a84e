"""Structured output works beside tools, and with patterns that no grammar can enforce."""

import json

import jsonschema
import pytest

from tests.server.clients import (
    QUESTION,
    VERDICT_SCHEMA,
)
from tests.server.protocols.test_reply_formats import (
    FORCE_WEATHER,
    STRICT_TOOLS,
    VALID_ARGUMENTS,
    chat_messages,
    model_reply,
)
from tests.support import input_processor_of
from tests.templates import CALL_TEMPLATES, LOSSY_CALL_TEMPLATES

ALL_SHAPES = CALL_TEMPLATES | LOSSY_CALL_TEMPLATES
VERDICT_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "verdict", "schema": VERDICT_SCHEMA},
}
CALL = [("weather", VALID_ARGUMENTS)]
LOOKAHEAD = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$", "maxLength": 6}


def prefer(server, *texts):
    """Make the model want the first text most, the second next, and so on."""
    tokenizer = input_processor_of(server.worker).tokenizer
    scripts = [
        [*tokenizer.encode(text, False), tokenizer.hf_tokenizer.eos_token_id] for text in texts
    ]

    def dictate(chunk, logits):
        num_generated = chunk.end - chunk.sequence.prompt_length
        for rank, script in reversed(list(enumerate(scripts))):
            if num_generated < len(script):
                logits[script[num_generated]] = 1000 - 100 * rank

    server.tap.after = dictate


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.mark.parametrize("shape", ALL_SHAPES)
def test_a_model_that_wants_prose_answers_and_one_that_wants_a_call_calls(
    server, use_template, shape
):
    use_template(ALL_SHAPES[shape])
    prose = model_reply(shape, [], "It is good.")
    call = model_reply(shape, CALL).replace("'", '"')
    if shape.startswith("python, "):
        call = '<think>Hm.</think>[weather(days=2, zip="0042", note="ab")]'
    fields = {"tools": STRICT_TOOLS, "response_format": VERDICT_FORMAT, "temperature": 0}
    prefer(server, prose, call)
    [message] = chat_messages(server, **fields)
    assert calls_of(message) == []
    jsonschema.validate(json.loads(message["content"]), VERDICT_SCHEMA)
    prefer(server, call, prose)
    [message] = chat_messages(server, **fields)
    assert (calls_of(message), message["content"]) == (CALL, None)


def test_prose_that_begins_like_a_call_leaves_nothing_in_the_answer(server):
    server.tap.say("<tool_box> is no call.")
    [message] = chat_messages(
        server, tools=STRICT_TOOLS, response_format=VERDICT_FORMAT, temperature=0
    )
    assert calls_of(message) == []
    jsonschema.validate(json.loads(message["content"]), VERDICT_SCHEMA)


def test_prose_after_a_call_causes_no_second_call(server, use_template):
    use_template(CALL_TEMPLATES["markers"])
    prefer(server, model_reply("markers", CALL) + "Done now.", model_reply("markers", CALL * 2))
    fields = {"tools": STRICT_TOOLS, "response_format": VERDICT_FORMAT, "parallel_tool_calls": True}
    [message] = chat_messages(server, **fields, temperature=0)
    assert (calls_of(message), message["content"]) == (CALL, None)
    prefer(server, model_reply("markers", CALL * 2))
    assert calls_of(chat_messages(server, **fields, temperature=0)[0]) == CALL * 2


@pytest.mark.parametrize(
    "wanted", [{"response_format": VERDICT_FORMAT}, {"guided_json": VERDICT_SCHEMA}]
)
def test_a_format_leaves_the_prompt_alone_and_tokenize_counts_it(server, wanted):
    """A line about the schema would make some models call tools that they do not need."""
    body = {"messages": QUESTION, "tools": STRICT_TOOLS}
    usage = server.post("/v1/chat/completions", **body, **wanted, max_tokens=1).json()["usage"]
    assert server.post("/tokenize", **body, **wanted).json()["count"] == usage["prompt_tokens"]
    assert server.post("/tokenize", **body).json()["count"] == usage["prompt_tokens"]


def tool_with(parameters, strict=False):
    function = {"name": "weather", "parameters": parameters, "strict": strict}
    return [{"type": "function", "function": function}]


@pytest.mark.parametrize("shape", ["markers", "tags on lines", "nested tags"])
def test_a_lookahead_is_skipped_unless_the_tool_is_strict(server, use_template, shape):
    use_template(ALL_SHAPES[shape])
    # A property may be named `pattern`, and the patterns that can be enforced still are.
    properties = {
        "to": LOOKAHEAD,
        "copies": {"type": "array", "items": LOOKAHEAD, "minItems": 1, "maxItems": 1},
        "pattern": {"type": "string", "pattern": "^[0-9]{2}$"},
    }
    parameters = {"properties": properties, "required": list(properties)}
    call = model_reply(shape, [("weather", {"to": ".a", "copies": ["b"], "pattern": "no"})])
    server.tap.say(call.replace("'", '"'))
    [message] = chat_messages(
        server, tools=tool_with(parameters), tool_choice=FORCE_WEATHER, temperature=0
    )
    [(_, arguments)] = calls_of(message)
    assert (arguments["to"], arguments["copies"]) == (".a", ["b"])
    assert arguments["pattern"].isdigit()
    refusal = server.post(
        "/v1/chat/completions", messages=QUESTION, tools=tool_with(parameters, True)
    )
    assert refusal.status_code == 400
    assert "lookaround" in refusal.text


@pytest.mark.parametrize(("strict", "status"), [(False, 200), (True, 400)])
def test_a_lookahead_in_a_response_format(server, strict, status):
    schema = {"properties": {"to": LOOKAHEAD}, "patternProperties": {"^(?!x)": LOOKAHEAD}}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    body = {"messages": QUESTION, "response_format": wanted, "max_tokens": 2}
    assert server.post("/v1/chat/completions", **body).status_code == status


@pytest.mark.parametrize("shape", ["tags", "tags on lines", "typed control tags", "nested tags"])
def test_a_forced_value_may_hold_its_own_closing_tag(server, use_template, shape):
    use_template(ALL_SHAPES[shape])
    close = (
        input_processor_of(server.worker)
        .renderer.reply_format(True)
        .tool_calls.tagged_arguments.after_value.replace("\ue002", "text")
    )
    properties = {"text": {"type": "string"}, "days": {"type": "integer"}}
    calls = [("weather", {"text": f"End it with {close} like so.", "days": 2})]
    server.tap.say(model_reply(shape, calls))
    tools = tool_with({"properties": properties, "required": list(properties)})
    assert (
        calls_of(chat_messages(server, tools=tools, tool_choice=FORCE_WEATHER, temperature=0)[0])
        == calls
    )


def test_forced_nested_tags_fit_their_schema(server, use_template):
    use_template(LOSSY_CALL_TEMPLATES["nested tags"])
    rows = {"type": "array", "items": VERDICT_SCHEMA, "minItems": 1, "maxItems": 2}
    parameters = {
        "properties": {"rows": rows, "last": VERDICT_SCHEMA},
        "required": ["rows", "last"],
    }
    server.tap.say("<calls>")
    for message in chat_messages(
        server, tools=tool_with(parameters, True), tool_choice=FORCE_WEATHER, n=2, seed=1
    ):
        [(_, arguments)] = calls_of(message)
        jsonschema.validate(arguments, parameters)
