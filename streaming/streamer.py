"""A token streamer is the queue between the engine thread and one reader."""

import asyncio
import contextlib
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Self

from streaming.events import TokenEvent

# Batching saves too little unless tokens come within this share of the allowed delay.
_FAST_SHARE_OF_DELAY = 0.6

# An asynchronous reader waits on one of these.
_Waiter = asyncio.Future[None]


class TokenStreamer:
    """A streamer yields the token events of one sequence, to `for` or to `async for`.

    The producer never blocks, so a slow reader slows nobody. An error is raised in the reader
    after the events that preceded it. Closing the streamer cancels the work behind it.

    Waking an event loop takes CPU time from the model. So a reader that sets `max_delay` is woken
    by a timer while tokens come faster than that, and takes several at once. The first token and
    the end of the stream are never delayed.
    """

    def __init__(self, on_cancel: Callable[[], None] | None = None) -> None:
        # The engine sets this to the time spent in the queue, when it first schedules the sequence.
        self.queued_seconds: float | None = None
        self.max_delay = 0.0
        self._on_cancel = on_cancel
        # The condition's lock guards the attributes below it. A synchronous reader waits on the
        # condition, and an asynchronous one on the future.
        self._condition = threading.Condition(threading.Lock())
        self._async_waiter: _Waiter | None = None
        self._events: deque[TokenEvent] = deque()
        self._error: BaseException | None = None
        self._ended = False
        self._last_put_at = -math.inf
        self._is_fast = False  # The latest token came soon after the one before it.
        self._has_timer = False  # The asynchronous reader will wake by itself.

    def put(self, event: TokenEvent) -> None:
        """Add an event. An event with a finish reason ends the stream."""
        self.put_many([(self, event)])

    @staticmethod
    def put_many(events: list[tuple["TokenStreamer", TokenEvent]]) -> None:
        """Add each event to its streamer, and only then wake the readers' event loops.

        A loop that woke for the first event would take the GIL from the producer of the others.
        """
        _wake([streamer._append(event) for streamer, event in events])

    def fail(self, error: BaseException) -> None:
        """End the stream with an error."""
        with self._condition:
            if self._ended:
                return
            self._error = error
            self._ended = True
            waiter = self._notify_reader()
        _wake([waiter])

    def close(self) -> None:
        """Stop reading, and cancel any unfinished work. Any thread may call this."""
        with self._condition:
            was_unfinished = not self._ended
            self._events.clear()
            self._error = None
            self._ended = True
            waiter = self._notify_reader()
        _wake([waiter])
        if was_unfinished and self._on_cancel:
            self._on_cancel()

    def take_ready(self, limit: int) -> list[TokenEvent]:
        """Return up to `limit` events that have arrived already. This never waits or raises."""
        with self._condition:
            count = min(limit, len(self._events))
            return [self._events.popleft() for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TokenEvent:
        with self._condition:
            self._condition.wait_for(self._is_readable)
            return self._pop_event(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenEvent:
        while True:
            with self._condition:
                if self._is_readable():
                    return self._pop_event(StopAsyncIteration)
                loop = asyncio.get_running_loop()
                waiter = loop.create_future()
                self._async_waiter = waiter
                self._has_timer = self._is_fast
                self._is_fast = False
                if self._has_timer:
                    # All streams' timers fall on the same ticks, so that the loop wakes once.
                    next_tick = (loop.time() // self.max_delay + 1) * self.max_delay
                    loop.call_at(next_tick, _resolve_waiters, [waiter])
            await waiter

    def _is_readable(self) -> bool:
        return bool(self._events) or self._ended

    def _pop_event(self, end_of_stream: type[Exception]) -> TokenEvent:
        """Return the next event. If none is left, raise the error once, then `end_of_stream`."""
        if self._events:
            return self._events.popleft()
        error = self._error
        self._error = None
        raise error or end_of_stream()

    def _append(self, event: TokenEvent) -> _Waiter | None:
        """Add an event, and return any waiter that the caller must wake."""
        with self._condition:
            if self._ended:
                return None
            self._events.append(event)
            self._ended = event.finish_reason is not None
            now = time.monotonic()
            self._is_fast = now - self._last_put_at < _FAST_SHARE_OF_DELAY * self.max_delay
            self._last_put_at = now
            return self._notify_reader()

    def _notify_reader(self) -> _Waiter | None:
        """Wake a synchronous reader, and return any waiter that the caller must wake."""
        self._condition.notify_all()
        if self._has_timer and not self._ended:
            return None
        waiter = self._async_waiter
        self._async_waiter = None
        return waiter


def _wake(waiters: list[_Waiter | None]) -> None:
    """Resolve waiters from any thread, with one call into each of their event loops."""
    waiters_by_loop = defaultdict(list)
    for waiter in waiters:
        if waiter is not None:
            waiters_by_loop[waiter.get_loop()].append(waiter)
    for loop, waiters_of_loop in waiters_by_loop.items():
        with contextlib.suppress(RuntimeError):  # The reader's event loop may have closed.
            loop.call_soon_threadsafe(_resolve_waiters, waiters_of_loop)


def _resolve_waiters(waiters: list[_Waiter]) -> None:
    for waiter in waiters:
        if not waiter.done():  # A reader that was cancelled leaves its future done.
            waiter.set_result(None)
