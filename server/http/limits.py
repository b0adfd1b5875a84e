"""Parsing a body within the limits. Each refusal names its flag."""

import json
from itertools import accumulate
from typing import TypeVar

from server.settings import Settings
from worker.api import (
    GenerationRequest,
    OversizeError,
    RequestBody,
    RequestError,
    SamplingFields,
    nested_values,
    too_deep,
)

B = TypeVar("B", bound=RequestBody)
# The work of preparing one item of each of these lists, apart from compiling a grammar.
_SECONDS_PER_ITEM = {"messages": 1e-4, "input": 1e-4, "tools": 5e-4}


def parse_body(settings: Settings, cls: type[B], body: bytearray) -> B:
    """As JSON whatever the content type: GLM-4-Voice's client sends none, and curl a wrong one."""
    # Counted first, because no other thread runs while json.loads does.
    if body.count(b",") + 5 * sum(map(body.count, b":[{")) > (limit := settings.max_json_values):
        raise OversizeError(
            f"The body has more than {limit} values, with each list, object and key counted as "
            "five (--max-json-values)."
        )
    try:
        data = json.loads(body)
    except RecursionError:
        raise too_deep(settings.max_json_depth) from None
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not valid UTF-8, at byte {error.start}.") from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    for field in {"messages", "input"} & cls.model_fields.keys() if isinstance(data, dict) else ():
        require_few_messages(settings, data.get(field), field)
    request = cls.parse(data, settings.max_json_depth)
    if "tools" in cls.model_fields:
        _require_small_schema(settings, data.get("tools"), "tools")
    if isinstance(request, SamplingFields):
        if len(request.stop) > (limit := settings.max_stop_strings):
            raise RequestError(f"there are more than {limit} (--max-stop-strings)", "stop")
        if max(map(len, request.stop), default=0) > (limit := settings.max_stop_length):
            raise RequestError(f"one is longer than {limit} characters (--max-stop-length)", "stop")
        if wanted := request.format():
            _require_small_schema(settings, wanted.value, wanted.field)
    return request


def rendering_seconds(request: RequestBody) -> float:
    """Estimate the work of a chat template, which many short turns or tools can make long."""
    seconds = 0.0
    for field, seconds_per_item in _SECONDS_PER_ITEM.items():
        items = getattr(request, field, None)
        if isinstance(items, list):
            seconds += seconds_per_item * len(items)
    return seconds


def require_few_sequences(settings: Settings, order: GenerationRequest) -> None:
    count, field = len(order.prompts) * order.copies, "prompt" if len(order.prompts) > 1 else "n"
    for prompt in order.prompts[:1]:  # one of a protocol's messages may have become several
        require_few_messages(settings, getattr(prompt, "messages", None), order.field)
    if count > settings.max_sequences:
        raise RequestError(
            f"it asks for {count} sequences, and --max-sequences is {settings.max_sequences}", field
        )
    if count > settings.max_queue + settings.max_batch_size:  # no retry could ever succeed
        raise RequestError(f"it asks for {count} sequences, more than --max-queue holds", field)


def require_little_text(settings: Settings, request: RequestBody, field: str) -> None:
    """Tokenising takes over a hundred times the text's memory."""
    texts = nested_values(list(request.model_dump(exclude_defaults=True).values()), str)
    if sum(len(text.encode()) for text in texts) > (limit := settings.max_tokenize_size):
        raise OversizeError(f"it is larger than {limit} bytes (--max-tokenize-size)", field)


def require_few_messages(settings: Settings, messages: object, field: str) -> None:
    if isinstance(messages, list) and len(messages) > (limit := settings.max_messages):
        raise OversizeError(f"there are more than {limit} (--max-messages)", field)


def _require_small_schema(settings: Settings, value: object, field: str) -> None:
    limit = settings.max_schema_size
    if any(size > limit for size in accumulate(map(len, json.JSONEncoder().iterencode(value)))):
        raise RequestError(f"it is larger than {limit} bytes (--max-schema-size)", field)
