"""Connections that send nothing, read nothing, or are too many."""

import asyncio
import logging
import sys

import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

# asyncio accepts this many at a time, and some turns of the loop pass before we hear of them.
ACCEPT_BATCH = 8
_SPARE_FILES = 8 * ACCEPT_BATCH
_ENOUGH_FILES = 65_536


def room_for_connections() -> int:
    """Raises the soft limit on open files, which shells set low."""
    if sys.platform == "win32":
        return _ENOUGH_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ceiling = 10_240 if sys.platform == "darwin" else _ENOUGH_FILES  # whatever `hard` says
    wanted = ceiling if hard == resource.RLIM_INFINITY else min(hard, ceiling)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(1, max(soft, wanted) - psutil.Process().num_fds() - _SPARE_FILES)


def guarded_protocol(seconds: float, keep_alive: float, most: int) -> type[H11Protocol]:
    """uvicorn waits without limit for a request's headers, and for a client to read."""
    warned = False

    class Protocol(H11Protocol):
        _unread: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            nonlocal warned
            super().connection_made(transport)
            self._await_request(seconds)
            if len(self.connections) > most:
                if not warned:
                    log.warning(
                        "The limit on open files (ulimit -n) allows %d connections: "
                        "dropping those that have been idle longest",
                        most,
                    )
                warned = True
                next(iter(idle)).drop()

        def handle_events(self) -> None:
            super().handle_events()
            if self.cycle is not None and not self.cycle.response_complete:
                self._stop_waiting()

        def on_response_complete(self) -> None:
            self._await_request(keep_alive + seconds)  # uvicorn closes one that stays silent
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._unread = self.loop.call_later(seconds, self.drop)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._unread:
                self._unread.cancel()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            if self._unread:
                self._unread.cancel()
            super().connection_lost(exc)

        def _await_request(self, patience: float) -> None:
            self._stop_waiting()
            idle[self] = self.loop.call_later(patience, self.drop)

        def _stop_waiting(self) -> None:
            if timer := idle.pop(self, None):
                timer.cancel()

        def drop(self) -> None:
            self._stop_waiting()
            self.connections.discard(self)
            self.transport.abort()

    idle: dict[Protocol, asyncio.TimerHandle] = {}  # longest idle first
    return Protocol
