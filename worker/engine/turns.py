"""Threads that compute on the same cores or GPU take turns, in the order in which they ask.

Two teams of compute threads that run at once slow each other far more than by half, because each
waits at its barriers for threads that the other has displaced.
"""

import threading
import time
from collections import deque


class ComputeLock:
    """This is a fair lock. An engine holds it for one step."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._queue: deque[int] = deque()  # The first of these threads has the turn.
        self._started_at = 0.0

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._condition:
            self._queue.append(thread)
            while self._queue[0] != thread:
                self._condition.wait()
        self._started_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._queue.popleft()
            self._condition.notify_all()

    def yield_after(self, seconds: float) -> None:
        """Let the waiting threads go first, if the caller's turn has lasted so long already."""
        if len(self._queue) > 1 and time.monotonic() - self._started_at >= seconds:
            self.__exit__()
            self.__enter__()
