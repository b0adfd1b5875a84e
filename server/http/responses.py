"""JSON that may be large, written without holding up the event loop."""

import asyncio
import json
from collections.abc import AsyncIterator

from sse_starlette import EventSourceResponse
from starlette.responses import Response, StreamingResponse

_PIECE = 1 << 20
KEEP_ALIVE_SECONDS = 15


def encode(value: object) -> bytes:
    """A function in the value stands for its result.

    Bulky parts are given so: they then never all exist at once, and other threads run between them.
    """
    # ASCII only: clients that split text into lines also split at U+2028.
    text = json.dumps(value, allow_nan=False, separators=(",", ":"), default=lambda later: later())
    return text.encode()


def event_stream(events: AsyncIterator[bytes]) -> Response:
    return EventSourceResponse(events, ping=KEEP_ALIVE_SECONDS, sep="\n")


async def json_response(value: object) -> Response:
    data = await asyncio.to_thread(encode, value)
    if len(data) <= _PIECE:
        return Response(data, media_type="application/json")

    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(data), _PIECE):
            yield data[start : start + _PIECE]
            await asyncio.sleep(0)

    headers = {"Content-Length": str(len(data))}
    return StreamingResponse(pieces(), headers=headers, media_type="application/json")
