"""This module drops connections that send nothing, read nothing, or are too many."""

import asyncio
import logging
import sys

import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

# asyncio accepts this many connections at a time. Several iterations of the event loop pass before
# the protocol hears of them, so some file descriptors are kept spare for those in between.
ACCEPT_BATCH_SIZE = 8
_SPARE_FILES = 8 * ACCEPT_BATCH_SIZE
_WANTED_OPEN_FILES = 65_536
_MACOS_MAX_OPEN_FILES = 10_240  # macOS allows no more, whatever its hard limit says.


def raise_open_file_limit() -> int:
    """Raise the soft limit on open files, which shells set low. Return how many connections fit."""
    if sys.platform == "win32":
        return _WANTED_OPEN_FILES
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MACOS_MAX_OPEN_FILES if sys.platform == "darwin" else _WANTED_OPEN_FILES
    if hard_limit != resource.RLIM_INFINITY:
        wanted = min(hard_limit, wanted)
    if 0 <= soft_limit < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))
    free_files = max(soft_limit, wanted) - psutil.Process().num_fds()
    return max(1, free_files - _SPARE_FILES)


def make_http_protocol(
    client_timeout: float, keep_alive: float, max_connections: int
) -> type[H11Protocol]:
    """Return uvicorn's HTTP protocol class, with timeouts and a limit on connections added.

    uvicorn itself waits without limit for a request's headers, and for a client to read.
    """
    has_warned = False

    def warn_once() -> None:
        nonlocal has_warned
        if not has_warned:
            log.warning(
                "The limit on open files (ulimit -n) allows %d connections: "
                "dropping those that have been idle longest",
                max_connections,
            )
        has_warned = True

    class GuardedProtocol(H11Protocol):
        # This timer runs while the send buffer is full, because the client is not reading.
        _write_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_idle_timer(client_timeout)
            if len(self.connections) > max_connections:
                warn_once()
                longest_idle = next(iter(idle_timers))
                longest_idle.drop()

        def handle_events(self) -> None:
            super().handle_events()
            is_handling_request = self.cycle is not None and not self.cycle.response_complete
            if is_handling_request:
                self._cancel_idle_timer()

        def on_response_complete(self) -> None:
            # uvicorn closes a silent connection after `keep_alive`. This timer is for a client
            # that begins its next request and never finishes the headers.
            self._start_idle_timer(keep_alive + client_timeout)
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._write_timer = self.loop.call_later(client_timeout, self.drop)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._write_timer:
                self._write_timer.cancel()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_idle_timer()
            if self._write_timer:
                self._write_timer.cancel()
            super().connection_lost(exc)

        def drop(self) -> None:
            """Close the connection at once, without sending what is buffered."""
            self._cancel_idle_timer()
            self.connections.discard(self)
            self.transport.abort()

        def _start_idle_timer(self, seconds: float) -> None:
            self._cancel_idle_timer()
            idle_timers[self] = self.loop.call_later(seconds, self.drop)

        def _cancel_idle_timer(self) -> None:
            if timer := idle_timers.pop(self, None):
                timer.cancel()

    # These connections are waiting for a request. The one that has waited longest comes first.
    idle_timers: dict[GuardedProtocol, asyncio.TimerHandle] = {}
    return GuardedProtocol
