"""The queue between the engine thread and one reader."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Self

from streaming.events import TokenEvent


class TokenStreamer:
    """Token events of one sequence, for `for` or `async for`.

    The producer never blocks, so a slow reader slows nobody. An error is raised in the reader
    after the events that preceded it. Closing the streamer cancels the work behind it.
    """

    def __init__(self, on_cancel: Callable[[], None] | None = None) -> None:
        self.queued_seconds: float | None = None  # once the sequence has a place in the batch
        self._on_cancel = on_cancel
        self._events: deque[TokenEvent] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._waiter: asyncio.Future[None] | None = None
        self._error: BaseException | None = None
        self._ended = False

    def put(self, event: TokenEvent) -> None:
        """Add an event. One with a finish reason ends the stream."""
        with self._changed:
            if not self._ended:
                self._events.append(event)
                self._ended = event.finish_reason is not None
                self._wake()

    def fail(self, error: BaseException) -> None:
        """End the stream with an error."""
        with self._changed:
            if not self._ended:
                self._error, self._ended = error, True
                self._wake()

    def close(self) -> None:
        """Stop reading, from any thread. Unfinished work is cancelled."""
        with self._changed:
            unfinished = not self._ended
            self._events.clear()
            self._error, self._ended = None, True
            self._wake()
        if unfinished and self._on_cancel:
            self._on_cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TokenEvent:
        with self._changed:
            self._changed.wait_for(lambda: self._events or self._ended)
            return self._take(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenEvent:
        while True:
            with self._changed:
                if self._events or self._ended:
                    return self._take(StopAsyncIteration)
                waiter = self._waiter = asyncio.get_running_loop().create_future()
            await waiter

    def _take(self, end: type[Exception]) -> TokenEvent:
        if self._events:
            return self._events.popleft()
        error, self._error = self._error, None
        raise error or end()

    def _wake(self) -> None:
        self._changed.notify_all()
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
