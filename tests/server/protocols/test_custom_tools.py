"""Custom tools on /v1/responses take free text, as Codex's patch tool does."""

import itertools
import json

import pytest
from openai.types.responses import ResponseStreamEvent

from server.protocols.openai.responses.custom_tools import CustomInputParser
from tests.server.clients import (
    QUESTION,
    RESPONSES_TOOL,
    openai_client,
    parse_named_events,
    record_prompts,
)
from tests.templates import CALL_TEMPLATES

PATCH = '*** Begin Patch\n+print("é\\n 🙂")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /(.|\\n)+/"}
CUSTOM = {"type": "custom", "name": "patch", "description": "Edit a file.", "format": GRAMMAR}
ARGUMENTS = json.dumps({"input": PATCH}, ensure_ascii=False)
CALLS = {
    "markers": f'<call>\n{{"name": "patch", "arguments": {ARGUMENTS}}}\n</call>',
    "tags on lines": f"<fn=patch>\n<arg=input>\n{PATCH}\n</arg>\n</fn>",
}


@pytest.mark.parametrize("shape", CALLS)
def test_a_custom_tool_is_called_with_text_and_answered(server, use_template, shape):
    use_template(CALL_TEMPLATES[shape])
    server.tap.say(CALLS[shape])
    responses = openai_client(server).responses
    body = {"model": "m", "input": QUESTION, "tools": [RESPONSES_TOOL, CUSTOM]}
    events = parse_named_events(
        server.post("/v1/responses", **body, stream=True), ResponseStreamEvent
    )
    for response in (responses.create(**body), events[-1].response):
        [call] = response.output
        assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", PATCH)
        assert response.tools[1].format.definition == GRAMMAR["definition"]
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == PATCH
    assert len(deltas) > 1

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    seen = record_prompts(server)
    responses.create(**body | {"input": [*QUESTION, call, result]}, max_output_tokens=1)
    assert "Lark grammar:\\nstart: " in seen[0]
    assert f"{CALLS[shape]}<|im_end|><|im_start|>tool\nDone" in seen[0]


def test_a_custom_tool_can_be_forced_and_a_cut_call_is_incomplete(server):
    server.tap.say('<tool_call>\n{"name": "patch", "arguments": {"input": "' + " on" * 60)
    body = {
        "model": "m",
        "input": QUESTION,
        "tools": [RESPONSES_TOOL, CUSTOM],
        "max_output_tokens": 40,
    }
    choice = {"type": "custom", "name": "patch"}
    [call] = openai_client(server).responses.create(**body, tool_choice=choice).output
    assert (call.type, call.name, call.status) == ("custom_tool_call", "patch", "incomplete")
    assert call.input.endswith(" on on on")


@pytest.mark.parametrize("escaped", [False, True])
def test_the_input_is_the_same_however_its_json_is_cut(escaped):
    for characters in itertools.product('u"\\\n\x01é🙂', repeat=3):
        text = "".join(characters)
        arguments = json.dumps({"input": text}, ensure_ascii=escaped)
        for size in (1, 2, 5, 99):
            parser = CustomInputParser()
            deltas = [arguments[start : start + size] for start in range(0, len(arguments), size)]
            assert "".join(map(parser.feed, deltas)) == text
