"""One assistant's turn, as every chat protocol sees it: blocks that open, grow and close."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

from fastapi.responses import Response

from server.http.exchange import Exchange
from server.http.responses import KEEP_ALIVE_SECONDS, encode, event_stream, json_response
from streaming import TokenEvent, Usage
from worker.api import (
    ArgumentsDelta,
    Delta,
    Json,
    Parser,
    ReasoningDelta,
    ToolCallEnd,
    ToolCallStart,
)

Kind = Literal["text", "reasoning", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    index: int
    name: str = ""  # of the function
    parts: list[str] = field(default_factory=list)
    whole: bool = True
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass(frozen=True)
class Change:
    what: Literal["open", "more", "close"]
    block: Block
    text: str = ""


class Turn:
    def __init__(self, parser: Parser, one_call: bool, keeps_text: bool = True) -> None:
        """Without `keeps_text` the blocks stay empty, for a stream that never repeats its text."""
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.tokens = self.reasoning_tokens = 0
        self.usage = Usage(0, 0)
        self.ending: Literal["stop", "length", "calls"] | None = None
        self.stop: str | None = None
        self._parser, self._one_call = parser, one_call
        self._keeps_text = keeps_text
        self._open: Block | None = None

    def feed(self, event: TokenEvent) -> list[Change]:
        pieces = self._parser.feed(event.text)
        pieces += (
            self._parser.finish(event.finish_reason == "length") if event.finish_reason else []
        )
        changes = [change for piece in pieces for change in self._take(piece)]
        self.tokens += 1
        self.reasoning_tokens += self._open is not None and self._open.kind == "reasoning"
        if event.finish_reason and event.usage:
            changes += self._close(whole=event.finish_reason != "length")
            called = event.finish_reason == "stop" and any(call.whole for call in self.calls)
            self.ending = "calls" if called else event.finish_reason
            self.usage, self.stop = event.usage, event.stop
        return changes

    def _take(self, piece: Delta) -> Iterator[Change]:
        if isinstance(piece, ToolCallEnd):
            yield from self._close(piece.whole)
        elif isinstance(piece, ToolCallStart):
            yield from self._close()
            if not (self._one_call and any(call.whole for call in self.calls)):
                yield self._start("call", piece.name)
                self.calls.append(self.blocks[-1])
        else:
            kind: Kind = "reasoning" if isinstance(piece, ReasoningDelta) else "text"
            if not isinstance(piece, ArgumentsDelta) and not (
                self._open and self._open.kind == kind
            ):
                yield from self._close()
                yield self._start(kind)
            if self._open:  # else they are the arguments of a call too many
                if self._keeps_text:
                    self._open.parts.append(piece)
                yield Change("more", self._open, piece)

    def _start(self, kind: Kind, name: str = "") -> Change:
        self._open = Block(kind, len(self.blocks), name)
        self.blocks.append(self._open)
        return Change("open", self._open)

    def _close(self, whole: bool = True) -> Iterator[Change]:
        if block := self._open:
            block.whole, self._open = whole, None
            yield Change("close", block)


class Encoder(Protocol):
    """A protocol whose reply is one turn, and whose events are named by their `type`."""

    def opening(self) -> Iterable[Json]: ...
    def events(self, change: Change) -> Iterable[Json]: ...
    def keep_alive(self) -> Iterable[Json]: ...
    def closing(self) -> Iterable[Json]: ...
    def failure(self, error: Exception) -> Iterable[Json]: ...
    def whole(self) -> Json: ...


async def send_turn(exchange: Exchange, turn: Turn, encoder: Encoder, stream: bool) -> Response:
    if not stream:
        async for _, event in exchange.events():
            turn.feed(event)
        return await json_response(encoder.whole)

    async def events() -> AsyncIterator[bytes]:
        yield _named(encoder.opening())
        try:
            async for _, event in exchange.events():
                changes = turn.feed(event)
                if data := _named(one for change in changes for one in encoder.events(change)):
                    yield data
            yield _named(encoder.closing())
        except Exception as error:
            yield _named(encoder.failure(error))

    return event_stream(_never_silent(events(), lambda: _named(encoder.keep_alive())))


def send_failure(encoder: Encoder, error: Exception) -> Response:
    """Return a stream that opens and fails at once, for a client that looks for errors in it."""

    async def events() -> AsyncIterator[bytes]:
        yield _named([*encoder.opening(), *encoder.failure(error)])

    return event_stream(events())


async def _never_silent(
    chunks: AsyncIterator[bytes], keep_alive: Callable[[], bytes]
) -> AsyncIterator[bytes]:
    """Fill each silence with an event, since agents' idle timers do not count SSE comments."""
    while True:
        waiting = asyncio.ensure_future(anext(chunks, None))
        try:
            await asyncio.wait([waiting], timeout=KEEP_ALIVE_SECONDS)
            while not waiting.done():
                yield keep_alive()
                await asyncio.wait([waiting], timeout=KEEP_ALIVE_SECONDS)
        finally:
            waiting.cancel()
        if (chunk := waiting.result()) is None:
            return
        yield chunk


def _named(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %s\ndata: %s\n\n" % (e["type"].encode(), encode(e)) for e in events)
