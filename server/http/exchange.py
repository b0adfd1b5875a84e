"""One HTTP request: its body, the work that it started, and its log line."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from server.http.body import B, parse_body
from server.http.state import Service
from streaming import TokenEvent, TokenStreamer
from worker.engine.job import Job
from worker.errors import UnavailableError

log = logging.getLogger("server.requests")

T = TypeVar("T")
_QUIET_PATHS = ("/health", "/metrics")


class Exchange:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.id = uuid.uuid4().hex[:24]
        self.body = b""
        self.status = 499  # nginx's code for a client that left before any answer
        self.outcome: str | None = None
        self._streamers: list[TokenStreamer] = []
        self._started = time.monotonic()
        self._first_token: float | None = None
        self._prompt_tokens = self._cached_tokens = self._tokens = 0

    async def prepare(self, cls: type[B], work: Callable[[B], T]) -> T:
        """Parse the body and work on it in a thread: tokenising and grammars can be slow."""
        settings = self.service.settings
        return await asyncio.to_thread(lambda: work(parse_body(settings, cls, self.body)))

    def submit(self, jobs: list[Job]) -> AsyncIterator[tuple[int, TokenEvent]]:
        """Queue the jobs. Their events come as they are made, each with its job's index."""
        if ailment := self.service.ailment():
            raise UnavailableError(ailment)
        self._streamers = self.service.worker.engine.submit(jobs)
        self._prompt_tokens = sum(len(job.prompt) for job in jobs)
        return self._events()

    def close(self, method: str, path: str) -> None:
        """Cancel whatever is unfinished, and write the log line."""
        for streamer in self._streamers:
            streamer.close()
        outcome = self.outcome or {4: "refused", 5: "error"}.get(self.status // 100, "ok")
        self.service.metrics.requests.labels(str(self.status), outcome).inc()
        fields: dict[str, Any] = {"id": self.id, "method": method, "path": ascii(path[:80])[1:-1]}
        fields.update(status=self.status, outcome=outcome, body_bytes=len(self.body))
        if self._streamers:
            fields.update(prompt_tokens=self._prompt_tokens, cached_tokens=self._cached_tokens)
            fields.update(completion_tokens=self._tokens)
        if self._first_token is not None:
            fields["first_token_ms"] = round(1000 * (self._first_token - self._started), 1)
        fields["total_ms"] = round(1000 * (time.monotonic() - self._started), 1)
        level = logging.DEBUG if path in _QUIET_PATHS else logging.INFO
        log.log(level, "request", extra={"fields": fields})

    async def _events(self) -> AsyncIterator[tuple[int, TokenEvent]]:
        try:
            async for index, event in _interleave(self._streamers):
                self._tokens += 1
                self._first_token = self._first_token or time.monotonic()
                if event.usage:
                    self._cached_tokens += event.usage.cached_tokens
                    self.outcome = event.finish_reason
                yield index, event
        except Exception:
            self.outcome = "error"
            raise


async def _interleave(streamers: list[TokenStreamer]) -> AsyncIterator[tuple[int, TokenEvent]]:
    if len(streamers) == 1:
        async for event in streamers[0]:
            yield 0, event
        return
    queue: asyncio.Queue[tuple[int, TokenEvent] | Exception] = asyncio.Queue()

    async def pump(index: int, streamer: TokenStreamer) -> None:
        try:
            async for event in streamer:
                queue.put_nowait((index, event))
        except Exception as error:
            queue.put_nowait(error)

    # The pumps end with their streamers, which Exchange.close closes.
    pumps = [asyncio.create_task(pump(*item)) for item in enumerate(streamers)]
    unfinished = len(pumps)
    while unfinished:
        item = await queue.get()
        if isinstance(item, Exception):
            raise item
        unfinished -= item[1].finish_reason is not None
        yield item


async def _current(request: Request) -> Exchange:
    exchange: Exchange = request.scope["tokenwell.exchange"]
    return exchange


CurrentExchange = Annotated[Exchange, Depends(_current)]
