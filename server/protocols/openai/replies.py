"""What chat and completions share: the envelope, usage, and sending whole or as events."""

import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol

from fastapi.responses import JSONResponse, Response
from sse_starlette import EventSourceResponse

from server.http.errors import Refusal, openai_error
from server.http.exchange import Exchange
from server.protocols.openai.requests import OpenAIRequest
from server.settings import Settings
from streaming import TokenEvent
from worker.engine.job import Job

Json = dict[str, Any]

_KEEP_ALIVE_SECONDS = 15


class Choice(Protocol):
    """One sequence of a reply."""

    tokens: int  # generated so far

    def feed(self, event: TokenEvent) -> list[Json]:
        """Take an event; return the choices of the chunks that it gives in a stream."""

    def whole(self) -> Json:
        """The choice of an unstreamed reply, once all events are in."""


def require_model(settings: Settings, name: str | None) -> None:
    if settings.served_model_name and name not in (None, settings.served_model_name):
        message = f"This server has only the model {settings.served_model_name}."
        raise Refusal(404, message, "model_not_found")


class Reply:
    def __init__(
        self, request: OpenAIRequest, jobs: list[Job], choices: Sequence[Choice], kind: str
    ) -> None:
        """`kind` is the reply's `object`."""
        self._request = request
        self._jobs = jobs
        self._choices = choices
        self._kind = kind
        self._prompt_tokens = sum(len(job.prompt) for job in jobs[:: request.n])
        self._cached_tokens = 0

    async def send(self, exchange: Exchange) -> Response:
        events = exchange.submit(self._jobs)
        is_chat = self._kind == "chat.completion"
        envelope = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{exchange.id}",
            "object": self._kind + ".chunk" * (is_chat and self._request.stream),
            "created": int(time.time()),
            "model": exchange.service.settings.model_name,
        }
        if self._request.stream:
            stream = self._stream(events, envelope)
            return EventSourceResponse(stream, ping=_KEEP_ALIVE_SECONDS, sep="\n")
        async for index, event in events:
            self._feed(index, event)
        choices = [{"index": i, **choice.whole()} for i, choice in enumerate(self._choices)]
        return JSONResponse({**envelope, "choices": choices, "usage": self._usage()})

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
                    yield _event(chunk)
            if options.include_usage:
                yield _event({**envelope, "choices": [], "usage": self._usage()})
        except Exception as error:
            yield _event(openai_error(error))
        yield b"data: [DONE]\n\n"

    def _feed(self, index: int, event: TokenEvent) -> list[Json]:
        if event.usage and index % self._request.n == 0:  # a prompt counts once
            self._cached_tokens += event.usage.cached_tokens
        return self._choices[index].feed(event)

    def _usage(self) -> Json:
        generated = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def token_name(raw: bytes) -> str:
    """A token as text; part of a character is spelt in bytes, so that no two look alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _event(data: Json) -> bytes:
    return b"data: %s\n\n" % json.dumps(data).encode()
