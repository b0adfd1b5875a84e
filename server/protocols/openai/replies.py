"""What chat and completions share: the envelope, usage, and sending whole or as events."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Protocol

from fastapi.responses import Response

from server.http.errors import openai_error
from server.http.exchange import Exchange
from server.http.responses import encode, event_stream, json_response
from server.protocols.openai.requests import OpenAIRequest
from streaming import TokenEvent
from worker.api import Json, PreparedRequest


class Choice(Protocol):
    """One sequence of a reply. What it gives goes through `encode`, so may hold functions."""

    tokens: int  # generated so far

    def feed(self, event: TokenEvent) -> list[Json]:
        """Take an event; return the choices of the chunks that it gives in a stream."""

    def whole(self) -> Json:
        """The choice of an unstreamed reply, once all events are in."""


class Reply:
    def __init__(
        self,
        request: OpenAIRequest,
        prepared: PreparedRequest,
        choices: Sequence[Choice],
        kind: str,
    ) -> None:
        """`kind` is the reply's `object`."""
        self._request = request
        self._choices = choices
        self._kind = kind
        self._prompt_tokens = sum(map(len, prepared.prompts))
        self._cached_tokens = 0

    async def send(self, exchange: Exchange) -> Response:
        events = exchange.events()
        is_chat = self._kind == "chat.completion"
        envelope = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{exchange.id}",
            "object": self._kind + ".chunk" * (is_chat and self._request.stream),
            "created": int(time.time()),
            "model": exchange.model,
        }
        if self._request.stream:
            return event_stream(self._stream(events, envelope))
        async for index, event in events:
            self._feed(index, event)
        choices = [partial(self._whole, index) for index in range(len(self._choices))]
        return await json_response({**envelope, "choices": choices, "usage": self._usage()})

    async def _stream(
        self, events: AsyncIterator[tuple[int, TokenEvent]], envelope: Json
    ) -> AsyncIterator[bytes]:
        options = self._request.stream_options
        try:
            async for index, event in events:
                for choice in self._feed(index, event):
                    chunk = {**envelope, "choices": [{"index": index, **choice}]}
                    if options.include_usage:
                        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                    bulky = event.prompt_scores
                    yield await asyncio.to_thread(_event, chunk) if bulky else _event(chunk)
            if options.include_usage:
                yield _event({**envelope, "choices": [], "usage": self._usage()})
        except Exception as error:
            yield _event(openai_error(error))
        yield b"data: [DONE]\n\n"

    def _feed(self, index: int, event: TokenEvent) -> list[Json]:
        if event.usage and index % self._request.n == 0:  # a prompt counts once
            self._cached_tokens += event.usage.cached_tokens
        return self._choices[index].feed(event)

    def _whole(self, index: int) -> Json:
        return {"index": index, **self._choices[index].whole()}

    def _usage(self) -> Json:
        generated = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _event(data: Json) -> bytes:
    return b"data: %s\n\n" % encode(data)
