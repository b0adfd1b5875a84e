"""These tests drive /v1/responses and /v1/messages through their SDKs, and those SDKs' types."""

import re

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import message_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import Response, ResponseStreamEvent, response_create_params

from server.protocols.anthropic.request import MessagesRequest
from server.protocols.openai.requests import ChatRequest
from server.protocols.openai.responses.request import ResponsesRequest
from tests.live import connect
from tests.server.clients import (
    CITY_SCHEMA,
    MESSAGES_TOOL,
    MINIMAL_BODIES,
    QUESTION,
    RESPONSES_TOOL,
    anthropic_messages,
    openai_client,
    parse_named_events,
    record_prompts,
)
from tests.support import wait_for
from tests.templates import CALL_TEMPLATES
from tests.worker.tool_calls.test_parser import PARIS, TAGGED
from worker.request_types.base import _IGNORED_FIELDS, _NEUTRAL_VALUES, _SYNONYMS

REPLY = f"<think>Hm, so.</think>Wait here.{TAGGED}"
NAMESPACE = {
    "type": "namespace",
    "name": "sky",
    "description": "Look up.",
    "tools": [RESPONSES_TOOL],
}


def test_a_response_streamed_and_whole(server):
    server.tap.say(REPLY)
    body = {"input": "Rain?", "tools": [RESPONSES_TOOL], "instructions": "Be brief."}
    whole = Response.model_validate(server.post("/v1/responses", **body).json())
    events = parse_named_events(
        server.post("/v1/responses", **body, stream=True), ResponseStreamEvent
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with openai_client(server).responses.stream(model="m", **body) as stream:
        final = stream.get_final_response()
    for response in (whole, events[-1].response, final):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm, so.", "Wait here.")
        assert (call.name, call.arguments, response.status) == (*PARIS, "completed")
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < 10
    deltas = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == PARIS[1]
    assert len(deltas) > 1
    cut = openai_client(server).responses.create(model="m", input="a", max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_message_streamed_and_whole(server):
    server.tap.say(REPLY)
    body = {"model": "m", "messages": QUESTION, "tools": [MESSAGES_TOOL], "max_tokens": 99}
    whole = Message.model_validate(server.post("/v1/messages", **body).json())
    events = parse_named_events(
        server.post("/v1/messages", **body, stream=True), RawMessageStreamEvent
    )
    assert (events[0].message.content, events[-1].type) == ([], "message_stop")
    with anthropic_messages(server).stream(**body) as stream:
        final = stream.get_final_message()
    count = (
        anthropic_messages(server)
        .count_tokens(model="m", messages=QUESTION, tools=[MESSAGES_TOOL])
        .input_tokens
    )
    for message in (whole, final):
        reasoning, text, call = message.content
        assert (reasoning.thinking, text.text) == ("Hm, so.", "Wait here.")
        assert (call.input, message.stop_reason) == ({"city": "Paris"}, "tool_use")
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert final.usage.cache_read_input_tokens > 0


def test_every_protocol_makes_the_same_prompt_of_a_history(server, use_template):
    use_template(CALL_TEMPLATES["markers"])
    server.tap.say("<think>Hm.</think>Wait.<call>" + TAGGED[11:-12] + "</call>")
    responses = openai_client(server).responses
    chat = openai_client(server).chat.completions
    function = {"type": "function", "function": {"name": "weather", "parameters": CITY_SCHEMA}}
    system = "Be brief."
    limit = {"model": "m", "max_tokens": 99}

    reply = responses.create(model="m", input=QUESTION, tools=[RESPONSES_TOOL]).output
    result = {"type": "function_call_output", "call_id": reply[-1].call_id, "output": "Sunny"}
    seen = record_prompts(server)
    responses.create(
        model="m", input=[*QUESTION, *reply, result], tools=[RESPONSES_TOOL], instructions=system
    )
    first = seen[0]
    assert "<think>Hm.</think>Wait.<call>" in first

    reply = (
        anthropic_messages(server).create(messages=QUESTION, tools=[MESSAGES_TOOL], **limit).content
    )
    result = {"type": "tool_result", "tool_use_id": reply[-1].id, "content": "Sunny"}
    turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": [result]}]
    seen.clear()
    anthropic_messages(server).create(
        messages=QUESTION + turns, tools=[MESSAGES_TOOL], system=system, **limit
    )
    assert seen[0] == first

    reply = chat.create(messages=QUESTION, tools=[function], **limit).choices[0].message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Sunny"}
    seen.clear()
    turns = [{"role": "system", "content": system}, *QUESTION, reply, result]
    chat.create(messages=turns, tools=[function], **limit)
    assert seen[0] == first


def test_functions_in_a_namespace(server):
    server.tap.say(TAGGED.replace("weather", "sky__weather"))
    body = {"model": "m", "tools": [RESPONSES_TOOL, NAMESPACE]}
    events = parse_named_events(
        server.post("/v1/responses", **body, input=QUESTION, stream=True), ResponseStreamEvent
    )
    [call] = events[-1].response.output
    assert (call.namespace, call.name, call.arguments) == ("sky", *PARIS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    seen = record_prompts(server)
    openai_client(server).responses.create(**body, input=[*QUESTION, call, result])
    assert '{"name": "sky__weather", "description": "Look up."' in seen[0]
    assert '{"name": "sky__weather", "arguments"' in seen[0]


def test_a_tool_search_result_names_the_tools_found(server):
    call = {"type": "tool_use", "id": "t", "name": "weather", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "bucket"}]
    result = {"type": "tool_result", "tool_use_id": "t", "content": found}
    turns = [
        *QUESTION,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    seen = record_prompts(server)
    anthropic_messages(server).create(
        model="m", messages=turns, tools=[MESSAGES_TOOL], max_tokens=1
    )
    assert "bucket" in seen[0]


@pytest.mark.parametrize(
    ("sdk_params", "body_class"),
    [
        (message_create_params.MessageCreateParamsStreaming, MessagesRequest),
        (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest),
        (completion_create_params.CompletionCreateParamsStreaming, ChatRequest),
    ],
)
def test_no_field_of_an_sdk_is_unknown(sdk_params, body_class):
    """An unknown field would be ignored, whatever it asks for."""
    headers = {"betas", "user_profile_id", "workspace_id"}
    known = {
        *body_class.model_fields,
        *body_class.ignored_fields,
        *body_class.refused_fields,
        *_IGNORED_FIELDS,
        *_NEUTRAL_VALUES,
    }
    assert set(sdk_params.__annotations__) - headers - known.union(*_SYNONYMS) == set()


def test_prefill_and_the_reasons_to_stop(server):
    server.tap.say(" two, three; four")
    seen = record_prompts(server)
    turns = [*QUESTION, {"role": "assistant", "content": "One,"}]
    body = {"model": "m", "messages": turns}
    message = anthropic_messages(server).create(
        **body, max_tokens=9, stop_sequences=["five", "; f"]
    )
    assert seen[0].endswith("assistant\nOne,")
    assert (message.content[0].text, message.stop_sequence) == (" two, three", "; f")
    assert message.stop_reason == "stop_sequence"
    assert anthropic_messages(server).create(**body, max_tokens=9).stop_reason == "end_turn"
    assert anthropic_messages(server).create(**body, max_tokens=2).stop_reason == "max_tokens"


class Verdict(pydantic.BaseModel):
    good: bool


@pytest.mark.parametrize("shape", ["tags", "name, then JSON"])
def test_reasoning_ends_at_its_budget_and_then_the_schema_binds(server, use_template, shape):
    use_template(CALL_TEMPLATES[shape])
    opening = "" if shape == "tags" else "<repo_name>"  # The "tags" prompt opens the reasoning.
    server.tap.say(opening + " on" * 60)
    thinking = {"type": "enabled", "budget_tokens": 5}
    message = anthropic_messages(server).parse(
        model="m", messages=QUESTION, max_tokens=40, thinking=thinking, output_format=Verdict
    )
    assert message.content[0].thinking == "on on on on on"
    assert isinstance(message.parsed_output, Verdict)


def test_a_typed_response(server):
    response = openai_client(server).responses.parse(model="m", input="Good?", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("/v1/responses", {"previous_response_id": "r"}, "previous_response_id: .*stores nothing"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "tools.0: .*'web_search'"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "store: false"),
        ("/v1/responses", {"input": [{"id": "msg_1"}]}, "input.0: .*store: false"),
        ("/v1/responses", {"input": IMAGE}, "'image'"),
        ("/v1/responses", {"input": QUESTION * 10_001}, "input: .*--max-messages"),
        (
            "/v1/responses",
            {"tools": [{**RESPONSES_TOOL, "description": "a" * 300_000}]},
            "schema-size",
        ),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_2025"),
        ("/v1/messages", {"messages": IMAGE}, "an image must be given"),
        ("/v1/messages", {"stop_sequences": ["a"] * 65}, "--max-stop-strings"),
        ("/v1/messages", {"tool_choice": {"type": "any"}}, "tool_choice"),
        ("/v1/messages", {"mcp_servers": [{}]}, "mcp_servers"),
        ("/v1/messages", {"thread": {"type": "create"}}, "thread: .*stores nothing"),
        ("/v1/messages", {"compaction": {"type": "summarize"}}, "compaction"),
        ("/v1/messages", {"system": "well " * 3000}, r"^prompt is too long: \d+ tokens > 2048 max"),
        (
            "/v1/responses",
            {"tools": [NAMESPACE, {**RESPONSES_TOOL, "name": "sky__weather"}]},
            "both named sky__weather",
        ),
    ],
)
def test_what_cannot_be_honored_is_refused_by_name(server, route, fields, message):
    response = server.post(route, **MINIMAL_BODIES[route] | fields, stream=True)
    assert response.status_code == 400
    assert response.json().get("type") == ("error" if "messages" in route else None)
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert re.search(message, response.json()["error"]["message"])


def test_a_fault_in_mid_stream(server):
    def fail(chunks):
        raise ValueError("dry")

    server.tap.before = fail
    events = parse_named_events(
        server.post("/v1/responses", input="a", stream=True), ResponseStreamEvent
    )
    assert "dry" in events[-1].response.error.message
    with pytest.raises(anthropic.APIStatusError, match="dry"):
        list(
            anthropic_messages(server).create(
                model="m", messages=QUESTION, max_tokens=9, stream=True
            )
        )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", MINIMAL_BODIES)
def test_a_client_that_leaves_frees_its_batch_slot(server, route, stream):
    server.tap.hold()
    steps = server.tap.steps
    with connect(server, route, {**MINIMAL_BODIES[route], "stream": stream, "ignore_eos": True}):
        wait_for(lambda: server.load().running or server.load().waiting)
    wait_for(lambda: not server.server.state.open_requests)
    server.tap.release()
    server.wait_until_idle()
    assert server.tap.steps - steps <= 2
