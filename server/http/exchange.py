"""One HTTP request: its body, the work that it started, and its log line."""

import asyncio
import contextlib
import logging
import math
import re
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from server.http.body import Upload
from server.http.errors import reason_for
from server.http.limits import B, parse_body, rendering_seconds, require_few_sequences
from server.http.state import State
from streaming import TokenEvent, TokenStreamer
from worker.api import (
    GenerationRequest,
    PreparedRequest,
    QueueFullError,
    RequestLimits,
    UnavailableError,
)

log = logging.getLogger("server.requests")

T = TypeVar("T")
_SOUND_ID = re.compile(r"[ -~]{1,128}")
_QUIET_PATHS = ("/health", "/metrics", "/markdown")
_EVENTS_PER_TURN = 16  # of the event loop, when a reader has fallen behind
_QUICK_SECONDS = 0.15  # of estimated work, beyond which a request is prepared in the slow lane


class _TooSlowError(Exception):
    """Preparing this request takes more work than the quick lane allows."""


class Exchange:
    def __init__(self, state: State, receive: Receive, given_id: str) -> None:
        self.state = state
        self.client = state.client
        self.id = uuid.uuid4().hex[:24]
        self.request_id = given_id if _SOUND_ID.fullmatch(given_id) else self.id
        self.reason: str | None = None  # for a refusal or an error
        self.upload = Upload(state, receive)
        self.status = 499  # nginx's code for a client that left before any answer
        self.outcome: str | None = None
        self._closed = False
        self._allowance = math.inf  # seconds of work left in the current lane
        self._streamers: list[TokenStreamer] = []
        self._started = time.monotonic()
        self._first_token: float | None = None
        self._prompt_tokens = self._cached_tokens = self._tokens = 0
        self._lengths: Counter[int] = Counter()

    @property
    def model(self) -> str:
        return self.client.adapter or self.state.settings.model_name

    async def prepare(self, cls: type[B], work: Callable[["Exchange", B], T]) -> T:
        """Parse the body and work on it in a thread. Meanwhile it counts as waiting."""
        state, settings = self.state, self.state.settings
        if state.preparing >= settings.max_queue + settings.max_batch_size:
            raise QueueFullError.at(settings.max_queue)

        def parse_and_work(read: Callable[[], bytearray], allowance: float) -> T:
            self.proceed()
            self._allowance = allowance
            body = parse_body(settings, cls, read())
            self.client = state.client_for(body.model, body.checks_model)
            self._charge(rendering_seconds(body))
            return work(self, body)

        run = asyncio.get_running_loop().run_in_executor
        state.preparing += 1
        try:
            if self.upload.is_large:
                return await run(state.slow_lane, parse_and_work, self.upload.take, math.inf)
            data = self.upload.take()
            with contextlib.suppress(_TooSlowError):
                return await run(state.quick_lane, parse_and_work, lambda: data, _QUICK_SECONDS)
            # It starts again, and finds the grammars that it has compiled so far in the cache.
            return await run(state.slow_lane, parse_and_work, lambda: data, math.inf)
        finally:
            state.preparing -= 1
            self.upload.release()

    def start(self, order: GenerationRequest, streamed: bool) -> PreparedRequest:
        """Queue an order's sequences. For the `work` of `prepare`."""
        state = self.state
        require_few_sequences(state.settings, order)
        terms = RequestLimits(state.settings.max_reply_tokens, streamed, self.proceed, self._charge)
        prepared = self.client.prepare(order, terms)
        if ailment := state.ailment():
            raise UnavailableError(ailment)
        self.proceed()
        self._prompt_tokens = sum(map(len, prepared.prompts)) * order.copies
        self._streamers = self.client.submit(prepared)
        if self._closed:  # since the line before, so `close` has not seen these
            self._cancel()
        return prepared

    def proceed(self) -> None:
        """Ends the `work` of `prepare` if the client has left."""
        if self._closed:
            raise ClientDisconnect

    def close(self, method: str, path: str) -> None:
        """Cancel whatever is unfinished, and write the log line."""
        self._closed = True
        self._cancel()
        self.upload.release()
        outcome = self.outcome or {4: "refused", 5: "error"}.get(self.status // 100, "ok")
        self.state.ended_requests += 1
        self.state.metrics.requests(1, str(self.status), outcome)
        if outcome in ("stop", "length"):
            self.state.metrics.longest(max(self._lengths.values()))
        fields: dict[str, object] = {
            "id": self.request_id,
            "method": method,
            "path": ascii(path[:80])[1:-1],
        }
        fields.update(status=self.status, outcome=outcome, body_bytes=self.upload.size)
        if self.client.adapter:
            fields["adapter"] = self.client.adapter
        if self._streamers:
            fields.update(prompt_tokens=self._prompt_tokens, cached_tokens=self._cached_tokens)
            fields.update(completion_tokens=self._tokens)
        waits = [s.queued_seconds for s in self._streamers if s.queued_seconds is not None]
        if waits:
            fields["queue_ms"] = round(1000 * min(waits), 1)
        if self._first_token is not None:
            fields["first_token_ms"] = round(1000 * (self._first_token - self._started), 1)
        fields["total_ms"] = round(1000 * (time.monotonic() - self._started), 1)
        if self.reason:
            fields["reason"] = self.reason[:300]
        level = logging.DEBUG if path in _QUIET_PATHS and not self.reason else logging.INFO
        log.log(level, "request", extra={"fields": fields})

    async def events(self) -> AsyncIterator[tuple[int, TokenEvent]]:
        """As they are made, each with its sequence's index."""
        try:
            async for index, event in _interleave(self._streamers):
                self._tokens += 1
                self._lengths[index] += 1
                self._first_token = self._first_token or time.monotonic()
                if event.usage:
                    self._cached_tokens += event.usage.cached_tokens
                    self.outcome = event.finish_reason
                yield index, event
                if self._tokens % _EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
        except Exception as error:
            self.outcome, self.reason = "error", reason_for(error)
            raise

    def _charge(self, seconds: float) -> None:
        """Count work that is about to be done. Estimates keep the lane independent of the load."""
        self._allowance -= seconds
        if self._allowance < 0:
            raise _TooSlowError

    def _cancel(self) -> None:
        for streamer in self._streamers:
            streamer.close()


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
