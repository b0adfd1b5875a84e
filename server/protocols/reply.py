"""This module sends a reply, whole or as server-sent events, for every OpenAI and Anthropic route.

The loop over the tokens is here. What the reply looks like is up to the route's `ReplyEncoder`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable

from fastapi.responses import Response

from server.http.context import RequestContext
from server.http.responses import KEEP_ALIVE_SECONDS, encode_json, json_response, sse_response
from streaming import TokenEvent
from worker.api import Json


class ReplyEncoder(ABC):
    """An encoder turns the tokens of one request into the JSON of one protocol.

    An unstreamed reply calls `add_token` for each token, and then `response_body`. A streamed
    reply calls `start_events`, `token_events` for each token, and `end_events` or `error_events`.
    All the JSON goes through `encode_json`, so a bulky part may be given as a function.
    """

    # If True, each event has an `event:` line that repeats the `type` of its data.
    names_events = False
    # If True, a silence is filled with `keep_alive_events`, and not only with SSE comments.
    sends_keep_alive_events = False
    # These bytes end the stream, even after an error.
    stream_terminator = b""

    def __init__(self, *, streamed: bool) -> None:
        self.streamed = streamed

    @abstractmethod
    def add_token(self, index: int, token: TokenEvent) -> None:
        """Add a token of the sequence with this index to an unstreamed reply."""

    @abstractmethod
    def response_body(self) -> Json:
        """Return the body of an unstreamed reply. This runs in a thread."""

    def start_events(self) -> Iterable[Json]:
        """Return the events that are sent before the first token."""
        return ()

    @abstractmethod
    def token_events(self, index: int, token: TokenEvent) -> Iterable[Json]:
        """Return the events for a token of the sequence with this index. There may be none."""

    def keep_alive_events(self) -> Iterable[Json]:
        """Return the events that show a waiting client that the request is still alive."""
        return ()

    @abstractmethod
    def end_events(self) -> Iterable[Json]:
        """Return the events that follow the last token."""

    @abstractmethod
    def error_events(self, error: Exception) -> Iterable[Json]:
        """Return the events that report an error, once it is too late for an HTTP status."""


async def send_reply(context: RequestContext, encoder: ReplyEncoder) -> Response:
    """Return the response for a request whose sequences have been submitted."""
    if not encoder.streamed:
        async for index, token in context.generation.events():
            encoder.add_token(index, token)
        return await json_response(encoder.response_body)

    chunks = _stream_reply(context, encoder)
    if encoder.sends_keep_alive_events:
        chunks = _with_keep_alive_events(chunks, encoder)
    return sse_response(chunks)


def send_failed_stream(encoder: ReplyEncoder, error: Exception) -> Response:
    """Return a stream that opens and fails at once, for a client that looks for errors in it."""

    async def chunks() -> AsyncIterator[bytes]:
        events = [*encoder.start_events(), *encoder.error_events(error)]
        yield _format_events(encoder, events) + encoder.stream_terminator

    return sse_response(chunks())


async def _stream_reply(context: RequestContext, encoder: ReplyEncoder) -> AsyncIterator[bytes]:
    """Yield the bytes of a streamed reply, with the events of each batch of tokens in one chunk."""
    if chunk := _format_events(encoder, encoder.start_events()):
        yield chunk
    unsent = b""
    try:
        async for batch in context.generation.event_batches():
            for index, token in batch:
                events = encoder.token_events(index, token)
                if token.prompt_scores:  # A whole prompt's scores would block the event loop.
                    yield unsent + await asyncio.to_thread(_format_events, encoder, list(events))
                    unsent = b""
                else:
                    unsent += _format_events(encoder, events)
            if unsent:
                yield unsent
                unsent = b""
        unsent += _format_events(encoder, encoder.end_events())
    except Exception as error:
        context.generation.record_error(error)
        unsent += _format_events(encoder, encoder.error_events(error))
    yield unsent + encoder.stream_terminator


async def _with_keep_alive_events(
    chunks: AsyncIterator[bytes], encoder: ReplyEncoder
) -> AsyncIterator[bytes]:
    """Fill each silence with an event, since agents' idle timers do not count SSE comments."""
    while True:
        next_chunk = asyncio.ensure_future(anext(chunks, None))
        try:
            await asyncio.wait([next_chunk], timeout=KEEP_ALIVE_SECONDS)
            while not next_chunk.done():
                yield _format_events(encoder, encoder.keep_alive_events())
                await asyncio.wait([next_chunk], timeout=KEEP_ALIVE_SECONDS)
        finally:
            next_chunk.cancel()
        chunk = next_chunk.result()
        if chunk is None:
            return
        yield chunk


def _format_events(encoder: ReplyEncoder, events: Iterable[Json]) -> bytes:
    """Return the events in the wire format of server-sent events."""
    lines = []
    for event in events:
        if encoder.names_events:
            lines.append(b"event: %s\n" % event["type"].encode())
        lines.append(b"data: %s\n\n" % encode_json(event))
    return b"".join(lines)
