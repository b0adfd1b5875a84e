"""These are the official SDKs' clients, and the sample requests that the protocols' tests share."""

import functools

import anthropic
import openai
import pydantic

from tests.support import input_processor_of

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# These are the smallest bodies of the two routes whose events have names.
MINIMAL_BODIES = {"/v1/responses": {"input": QUESTION}, "/v1/messages": {"messages": QUESTION}}

CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
}
VERDICT_SCHEMA = {
    "type": "object",
    "properties": {"good": {"type": "boolean"}},
    "required": ["good"],
    "additionalProperties": False,
}
CHAT_TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY_SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
RESPONSES_TOOL = {"type": "function", "name": "weather", "parameters": CITY_SCHEMA}
MESSAGES_TOOL = {"name": "weather", "input_schema": CITY_SCHEMA}

_type_adapter = functools.cache(pydantic.TypeAdapter)


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def anthropic_messages(server, api_key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0).messages


def parse_named_events(response, event_type):
    """Return a stream's events as an SDK's own type, and check each event's name."""
    events = []
    for block in response.text.split("\n\n"):
        if not block:
            continue
        name_line, data_line = block.split("\n")
        event = _type_adapter(event_type).validate_json(data_line.removeprefix("data: "))
        assert name_line == f"event: {event.type}"
        events.append(event)
    return events


def record_prompts(server):
    """Return a list that gets the first sequence's text at each step. Item 0 is the prompt."""
    tokenizer = input_processor_of(server.worker).tokenizer
    texts = []
    server.tap.before = lambda chunks: texts.append(
        tokenizer.decode(chunks[0].sequence.tokens, True)
    )
    return texts


def assert_reply_parses_as(server, reply, content, calls, reasoning=None, **options):
    """Make the model write `reply`, and check the chat completion, both streamed and whole."""
    server.tap.say(reply)
    completions = openai_client(server).chat.completions
    options = {"model": "m", "messages": QUESTION, "tools": CHAT_TOOLS, **options}
    with completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    whole = completions.create(**options)

    for choice in (streamed.choices[0], whole.choices[0]):
        message = choice.message
        functions = [call.function for call in message.tool_calls or ()]
        assert [(function.name, function.arguments) for function in functions] == calls
        assert (message.content or None) == content
        assert getattr(message, "reasoning_content", None) == reasoning
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
