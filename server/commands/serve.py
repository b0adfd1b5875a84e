"""The life of the server process: bind, load, serve, drain."""

import asyncio
import logging
import os
import signal
import socket
import time
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from server.app import create_app
from server.commands.process import load_worker
from server.http.access import is_loopback
from server.http.state import Service
from server.settings import Settings
from worker.errors import TokenwellError

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1.0  # for streams to deliver their errors


def serve(settings: Settings) -> int:
    listener = bind(settings)
    warn_if_open(settings)
    server = Server(Service(load_worker(settings), settings))
    server.run([listener])
    return int(server.service.worker.engine.died)


def bind(settings: Settings) -> socket.socket:
    """Before the slow load, so that a taken port shows at once. Nothing listens yet."""
    host, port = settings.host, settings.port
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # on Windows this flag would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TokenwellError(f"Cannot listen on {host}:{port}: {reason}.") from None
    return listener


def warn_if_open(settings: Settings) -> None:
    if settings.api_key is None and not is_loopback(settings.host):
        log.warning(
            "Listening on %s with no --api-key: anyone who can connect can use the model",
            settings.host,
        )


def announce(settings: Settings, port: int) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = ' -H "Authorization: Bearer YOUR_KEY"' if settings.api_key else ""
    body = '{"prompt": "The capital of France is", "max_new_tokens": 16}'
    if settings.log_format == "json":
        log.info("Tokenwell is ready at %s", url)
    else:
        print(
            f"\nTokenwell is ready at {url}\n\n  curl -N {url}/generate_stream{key} -d '{body}'\n",
            flush=True,
        )


class Server(uvicorn.Server):
    """Drains by itself: uvicorn and sse-starlette would wait for ever, or cut streams at once."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._stop_at: float | None = None
        config = uvicorn.Config(
            create_app(service),
            http=_protocol_with_timeouts(service.settings.client_timeout),
            ws="none",
            loop="asyncio",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        except OSError as error:  # another server took the port while this one was loading
            raise TokenwellError(f"Cannot listen: {error.strerror}.") from None
        announce(self.service.settings, self.servers[0].sockets[0].getsockname()[1])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        patient = sig == signal.SIGTERM and not self.service.draining
        self.service.draining = True
        self._stop_at = time.monotonic() + self.service.settings.shutdown_grace * patient

    async def on_tick(self, counter: int) -> bool:
        service, engine, now = self.service, self.service.worker.engine, time.monotonic()
        if engine.died and self._stop_at is None:
            self._stop_at = now
        if self._stop_at is not None:
            if now >= self._stop_at:
                engine.stop("The server is shutting down.")
            idle = service.open_requests == 0 and not engine.died
            self.should_exit = idle or now >= self._stop_at + _LAST_WORDS_SECONDS
        return await super().on_tick(counter)


def _protocol_with_timeouts(seconds: float) -> type[H11Protocol]:
    class Protocol(H11Protocol):
        """uvicorn waits without limit for a request's headers, and for a client to read."""

        _silent: asyncio.TimerHandle | None = None
        _unread: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._await_request()

        def on_response_complete(self) -> None:
            self._await_request()
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._unread = self.loop.call_later(seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._unread)

        def connection_lost(self, exc: Exception | None) -> None:
            _cancel(self._silent, self._unread)
            super().connection_lost(exc)

        def _await_request(self) -> None:
            _cancel(self._silent)
            self._silent = self.loop.call_later(seconds, self._drop_if_no_request)

        def _drop_if_no_request(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.abort()

    return Protocol


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()
