"""The inbox carries requests and cancellations from other threads to the engine thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from worker.engine.request_state import RequestState
from worker.errors import UnavailableError
from worker.sequence import Sequence


class Inbox:
    """The inbox is a thread-safe queue of new and cancelled sequences.

    It also knows every unfinished stream, so that any thread can end them all at once.
    """

    def __init__(self) -> None:
        self.closed_reason: str | None = None
        self._condition = threading.Condition()
        self._arrivals: list[RequestState] = []
        self._cancellations: list[Sequence] = []
        self._tasks: list[tuple[Callable[[], None], Future[None]]] = []
        self._unfinished: set[RequestState] = set()

    @property
    def num_arrivals(self) -> int:
        return len(self._arrivals)

    def submit(self, states: list[RequestState], require_room: Callable[[], None]) -> None:
        """Queue the sequences, unless `require_room` raises. It is called under the lock."""
        with self._condition:
            require_room()
            self._arrivals.extend(states)
            self._unfinished.update(states)
            self._condition.notify()

    def cancel(self, sequence: Sequence) -> None:
        with self._condition:
            self._cancellations.append(sequence)

    def add_task(self, task: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        with self._condition:
            if self.closed_reason:
                future.set_exception(UnavailableError(self.closed_reason))
            else:
                self._tasks.append((task, future))
                self._condition.notify()
        return future

    def take_tasks(self) -> list[tuple[Callable[[], None], Future[None]]]:
        with self._condition:
            tasks = self._tasks
            self._tasks = []
        return tasks

    def receive(self, add: Callable[[RequestState], None], wait: bool) -> list[Sequence]:
        """Pass each arrival to `add`, and return the cancelled sequences.

        `add` is called under the lock, so that `require_room` counts each sequence exactly once.
        """
        with self._condition:
            if wait:
                self._condition.wait_for(
                    lambda: self._arrivals or self._tasks or self.closed_reason
                )
            for state in self._arrivals:
                add(state)
            cancellations = self._cancellations
            self._arrivals = []
            self._cancellations = []
        return cancellations

    def mark_finished(self, state: RequestState) -> None:
        """Forget a sequence whose reader has been told of its end, or has left."""
        with self._condition:
            self._unfinished.discard(state)

    def close(self, reason: str) -> None:
        """Fail every unfinished stream. The first reason that is given stands."""
        with self._condition:
            self.closed_reason = self.closed_reason or reason
            unfinished = list(self._unfinished)
            self._condition.notify()
        for _, future in self.take_tasks():
            future.set_exception(UnavailableError(self.closed_reason))
        for state in unfinished:
            state.streamer.fail(UnavailableError(self.closed_reason))
