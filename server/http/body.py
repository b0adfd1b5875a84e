"""Reading a request's body within the limits. Each refusal names its flag."""

import asyncio
import json
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from server.http.errors import Refusal
from server.settings import Settings
from worker.errors import RequestError
from worker.intake.encoding import decode_saved
from worker.intake.request import Body, SamplingFields, nests_within

B = TypeVar("B", bound=Body)


async def read_body(settings: Settings, headers: Headers, receive: Receive) -> bytes:
    limit = settings.max_body_size
    too_large = Refusal(413, f"The body is larger than {limit} bytes (--max-body-size).")
    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(settings.client_timeout):
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                if len(body) > limit:
                    raise too_large
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        seconds = settings.client_timeout
        raise Refusal(408, f"The body took more than {seconds:g} s (--client-timeout).") from None


def parse_body(settings: Settings, cls: type[B], body: bytes) -> B:
    """As JSON whatever the content type: GLM-4-Voice's client sends none, and curl a wrong one."""
    depth = settings.max_json_depth
    too_deep = RequestError(f"The JSON is nested more than {depth} deep (--max-json-depth).")
    try:
        data = json.loads(decode_saved(body))
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not valid UTF-8, at byte {error.start}.") from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not nests_within(data, depth):
        raise too_deep
    request = cls.parse(data)
    if isinstance(request, SamplingFields):
        _require_small(settings, request, data)
    return request


def require_few_sequences(settings: Settings, count: int, field: str) -> None:
    if count > settings.max_sequences:
        raise RequestError(
            f"it asks for {count} sequences, and --max-sequences is {settings.max_sequences}", field
        )
    if count > settings.max_queue + settings.max_batch_size:  # no retry could ever succeed
        raise RequestError(f"it asks for {count} sequences, more than --max-queue holds", field)


def _require_small(settings: Settings, request: SamplingFields, data: dict[str, object]) -> None:
    if len(request.stop) > (limit := settings.max_stop_strings):
        raise RequestError(f"there are more than {limit} (--max-stop-strings)", "stop")
    if max(map(len, request.stop), default=0) > (limit := settings.max_stop_length):
        raise RequestError(f"one is longer than {limit} characters (--max-stop-length)", "stop")
    for field in ("response_format", "regex", "choice", "tools"):
        if data.get(field) and len(json.dumps(data[field])) > (limit := settings.max_schema_size):
            raise RequestError(f"it is larger than {limit} bytes (--max-schema-size)", field)
