"""This module merges the token streams of one request's sequences, and counts what they yield."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator

from server.http.errors import loggable_reason
from server.http.request_log import RequestLog
from streaming import TokenEvent, TokenStreamer

# An indexed event is a token event together with the index of its sequence in the request.
IndexedEvent = tuple[int, TokenEvent]

# A request that has many tokens waiting lets other tasks run after every so many of them.
_EVENTS_BETWEEN_YIELDS = 16
# At most this many waiting tokens are taken, and sent, together.
_MAX_BATCH_EVENTS = 16


class Generation:
    """A generation is the set of sequences that one HTTP request has in the engine."""

    def __init__(self, request_log: RequestLog, max_stream_delay: float) -> None:
        self._log = request_log
        self._max_stream_delay = max_stream_delay
        self._streamers: list[TokenStreamer] = []
        self._sequence_lengths: Counter[int] = Counter()
        self._is_cancelled = False

    def attach(self, streamers: list[TokenStreamer]) -> None:
        """Take over the streams of sequences that were just submitted. Any thread may call this."""
        for streamer in streamers:
            streamer.max_delay = self._max_stream_delay
        self._streamers = streamers
        if self._is_cancelled:  # The client left during submission, so `cancel` has missed these.
            self.cancel()

    def cancel(self) -> None:
        """Abort the sequences that are unfinished, and any that are attached later."""
        self._is_cancelled = True
        for streamer in self._streamers:
            streamer.close()

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled

    @property
    def is_submitted(self) -> bool:
        return bool(self._streamers)

    def longest_sequence_length(self) -> int:
        """Return the most tokens that any one sequence has yielded."""
        return max(self._sequence_lengths.values())

    def queued_seconds(self) -> float | None:
        """Return how long the first sequence to be scheduled waited, or None if none has been."""
        waits = [streamer.queued_seconds for streamer in self._streamers]
        return min((wait for wait in waits if wait is not None), default=None)

    async def events(self) -> AsyncIterator[IndexedEvent]:
        """Yield the tokens of all the sequences as they are generated."""
        async for batch in self.event_batches():
            for indexed_event in batch:
                yield indexed_event

    async def event_batches(self) -> AsyncIterator[list[IndexedEvent]]:
        """Yield all the sequences' tokens, in batches of those that have arrived. None is empty.

        A stream sends each batch in one write, which costs about as much as a single token's.
        The list is emptied when the next is asked for, so that a waiting stream holds no scores.
        """
        events_since_sleep = 0
        try:
            async for batch in _merge_streams(self._streamers):
                for index, event in batch:
                    self._count(index, event)
                events_since_sleep += len(batch)
                yield batch
                batch.clear()
                if events_since_sleep >= _EVENTS_BETWEEN_YIELDS:
                    events_since_sleep = 0
                    await asyncio.sleep(0)
        except Exception as error:
            self.record_error(error)
            raise

    def record_error(self, error: Exception) -> None:
        """Log the request as failed, even if its last token has been counted already."""
        self._log.outcome = "error"
        self._log.reason = loggable_reason(error)

    def _count(self, index: int, event: TokenEvent) -> None:
        self._sequence_lengths[index] += 1
        self._log.completion_tokens += 1
        if self._log.first_token_at is None:
            self._log.first_token_at = time.monotonic()
        if event.usage:  # Only a sequence's last event has the usage.
            self._log.cached_tokens += event.usage.cached_tokens
            self._log.outcome = event.finish_reason


async def _merge_streams(streamers: list[TokenStreamer]) -> AsyncIterator[list[IndexedEvent]]:
    """Yield the events of all the streams in the order of their arrival, until one stream fails."""
    if len(streamers) == 1:
        [streamer] = streamers
        async for first in streamer:
            yield [(0, event) for event in (first, *streamer.take_ready(_MAX_BATCH_EVENTS - 1))]
        return

    queue: asyncio.Queue[IndexedEvent | Exception] = asyncio.Queue()

    async def forward(index: int, streamer: TokenStreamer) -> None:
        try:
            async for event in streamer:
                queue.put_nowait((index, event))
        except Exception as error:
            queue.put_nowait(error)

    # Each task ends with its stream, which `Generation.cancel` closes when the request ends.
    tasks = []
    for index, streamer in enumerate(streamers):
        tasks.append(asyncio.create_task(forward(index, streamer)))

    num_unfinished = len(tasks)
    batch: list[IndexedEvent] = []
    while num_unfinished:
        item = await queue.get()
        if isinstance(item, Exception):
            if batch:
                yield batch
            raise item
        batch.append(item)
        _, event = item
        if event.finish_reason is not None:
            num_unfinished -= 1
        if queue.empty() or len(batch) == _MAX_BATCH_EVENTS:
            yield batch
            batch = []
