"""This module writes responses, which may be large, without blocking the event loop."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable

from sse_starlette import EventSourceResponse
from starlette.responses import Response, StreamingResponse

KEEP_ALIVE_SECONDS = 15
_CHUNK_BYTES = 1 << 20


def encode_json(value: object) -> bytes:
    """Return the value as JSON. A function inside it is called, and its result is encoded.

    Bulky parts, such as log-probabilities, are passed as functions. They then never all exist at
    once, and other threads can run between them.
    """
    # The output is ASCII, because clients that split text into lines also split at U+2028.
    text = json.dumps(value, allow_nan=False, separators=(",", ":"), default=_call_deferred)
    return text.encode()


def _call_deferred(function: Callable[[], object]) -> object:
    return function()


def sse_response(events: AsyncIterator[bytes]) -> Response:
    """Return a stream of server-sent events, with a comment line every `KEEP_ALIVE_SECONDS`."""
    return EventSourceResponse(events, ping=KEEP_ALIVE_SECONDS, sep="\n")


async def json_response(value: object) -> Response:
    """Encode the value in a thread, and return a response that sends it in chunks if it is long."""
    data = await asyncio.to_thread(encode_json, value)
    if len(data) <= _CHUNK_BYTES:
        return Response(data, media_type="application/json")

    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(data), _CHUNK_BYTES):
            yield data[start : start + _CHUNK_BYTES]
            await asyncio.sleep(0)

    headers = {"Content-Length": str(len(data))}
    return StreamingResponse(chunks(), headers=headers, media_type="application/json")
