"""This module parses a body within the server's limits. Each error names the limit's flag."""

import json
from typing import TypeVar

from server.settings import Settings
from worker.api import (
    ConversationTooLargeError,
    GenerationRequest,
    RequestBody,
    RequestError,
    SamplingFields,
    nested_values,
    nesting_error,
)

BodyT = TypeVar("BodyT", bound=RequestBody)

# A list, an object or a key counts as this many values against --max-json-values.
_CONTAINER_WEIGHT = 5
# The chat protocols keep the conversation in one of these fields.
_MESSAGE_FIELDS = ("messages", "input")
# This is the work of preparing one item of each of these lists, apart from compiling a grammar.
_SECONDS_PER_ITEM = {"messages": 1e-4, "input": 1e-4, "tools": 5e-4}


def parse_body(settings: Settings, body_class: type[BodyT], body: bytearray) -> BodyT:
    """Parse and validate a request's body.

    It is read as JSON whatever its content type, because GLM-4-Voice's client sends no content
    type and curl sends a wrong one.
    """
    _check_value_count(settings, body)  # This comes first: `json.loads` blocks all other threads.
    data = _load_json(settings, body)
    if isinstance(data, dict):
        for field in _MESSAGE_FIELDS:
            if field in body_class.model_fields and body_class.task != "embed":
                check_message_count(settings, data.get(field), field)

    request = body_class.parse(data, settings.max_json_depth)
    if isinstance(data, dict) and "tools" in body_class.model_fields:
        _check_schema_size(settings, data.get("tools"), "tools")
    if isinstance(request, SamplingFields):
        _check_stop_strings(settings, request.stop)
        if output_format := request.output_format():
            _check_schema_size(settings, output_format.value, output_format.field)
    return request


def estimate_template_seconds(request: RequestBody) -> float:
    """Estimate the work of a chat template, which many short messages or tools can make long."""
    seconds = 0.0
    for field, seconds_per_item in _SECONDS_PER_ITEM.items():
        items = getattr(request, field, None)
        if isinstance(items, list):
            seconds += seconds_per_item * len(items)
    return seconds


def check_generation_size(settings: Settings, request: GenerationRequest) -> None:
    """Raise if the request has too many messages, or asks for too many sequences."""
    if request.prompts:
        # Messages are counted again, because one of a protocol's may have become several.
        messages = getattr(request.prompts[0], "messages", None)
        check_message_count(settings, messages, request.prompt_field)

    count = len(request.prompts) * request.n
    field = "prompt" if len(request.prompts) > 1 else "n"
    if count > settings.max_sequences:
        raise RequestError(
            f"it asks for {count} sequences, and --max-sequences is {settings.max_sequences}", field
        )
    if count > settings.max_queue + settings.max_batch_size:
        # This is a 400 and not a 429, because no retry could ever succeed.
        raise RequestError(f"it asks for {count} sequences, more than --max-queue holds", field)


def check_tokenize_size(settings: Settings, request: RequestBody, field: str) -> None:
    """Raise if the request has too much text. Tokenizing takes over 100 times the text's memory."""
    values = list(request.model_dump(exclude_defaults=True).values())
    size = sum(len(text.encode()) for text in nested_values(values, str))
    limit = settings.max_tokenize_size
    if size > limit:
        raise ConversationTooLargeError(
            f"it is larger than {limit} bytes (--max-tokenize-size)", field
        )


def check_message_count(settings: Settings, messages: object, field: str) -> None:
    limit = settings.max_messages
    if isinstance(messages, list) and len(messages) > limit:
        raise ConversationTooLargeError(f"there are more than {limit} (--max-messages)", field)


def _check_value_count(settings: Settings, body: bytearray) -> None:
    """Raise if the body's punctuation shows that it has too many values to parse quickly."""
    num_containers = body.count(b"[") + body.count(b"{") + body.count(b":")
    limit = settings.max_json_values
    if body.count(b",") + _CONTAINER_WEIGHT * num_containers > limit:
        raise ConversationTooLargeError(
            f"The body has more than {limit} values, with each list, object and key counted as "
            "five (--max-json-values)."
        )


def _load_json(settings: Settings, body: bytearray) -> object:
    try:
        return json.loads(body)
    except RecursionError:
        raise nesting_error(settings.max_json_depth) from None
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not valid UTF-8, at byte {error.start}.") from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None


def _check_stop_strings(settings: Settings, stop_strings: list[str]) -> None:
    max_count = settings.max_stop_strings
    if len(stop_strings) > max_count:
        raise RequestError(f"there are more than {max_count} (--max-stop-strings)", "stop")
    max_length = settings.max_stop_length
    if max(map(len, stop_strings), default=0) > max_length:
        raise RequestError(
            f"one is longer than {max_length} characters (--max-stop-length)", "stop"
        )


def _check_schema_size(settings: Settings, schema: object, field: str) -> None:
    """Raise if the schema's JSON is too long. Encoding stops as soon as the limit is passed."""
    limit = settings.max_schema_size
    size = 0
    for chunk in json.JSONEncoder().iterencode(schema):
        size += len(chunk)
        if size > limit:
            raise RequestError(f"it is larger than {limit} bytes (--max-schema-size)", field)
