"""The life of the server process: bind, load, serve, drain."""

import logging
import os
import signal
import socket
import time
from types import FrameType

import uvicorn

from server.app import create_app
from server.commands.process import load_worker
from server.http.access import is_loopback
from server.http.connections import ACCEPT_BATCH, guarded_protocol, room_for_connections
from server.http.state import State
from server.settings import Settings
from worker.api import TokenwellError

log = logging.getLogger(__name__)

_BACKLOG = 2048
_LAST_WORDS_SECONDS = 1.0  # for streams to deliver their errors


def serve(settings: Settings) -> int:
    listener = bind(settings)
    log_access(settings)
    server = Server(State(load_worker(settings), settings))
    server.run([listener])
    log.info("Stopped after %d requests", server.state.ended_requests)
    return int(server.state.load().died)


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


def log_access(settings: Settings) -> None:
    log.info("%s API key is required", "An" if settings.api_key else "No")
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

    def __init__(self, state: State) -> None:
        self.state, settings = state, state.settings
        self._stop_at: float | None = None
        self._said_so = False
        config = uvicorn.Config(
            create_app(state),
            http=guarded_protocol(
                settings.client_timeout, settings.keep_alive, room_for_connections()
            ),
            timeout_keep_alive=settings.keep_alive,
            backlog=ACCEPT_BATCH,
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
            for listener in sockets or ():
                listener.listen(_BACKLOG)  # asyncio has one number for this and for its batches
        except OSError as error:  # another server took the port while this one was loading
            raise TokenwellError(f"Cannot listen: {error.strerror}.") from None
        announce(self.state.settings, self.servers[0].sockets[0].getsockname()[1])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        patient = sig == signal.SIGTERM and not self.state.draining
        self.state.draining = True
        self._stop_at = time.monotonic() + self.state.settings.shutdown_grace * patient

    async def on_tick(self, counter: int) -> bool:
        state, died, now = self.state, self.state.load().died, time.monotonic()
        if died and self._stop_at is None:
            self._stop_at = now
        if self._stop_at is not None:
            if not self._said_so:  # not in the signal's handler, which may interrupt another line
                log.info("Shutting down, with %d requests open", state.open_requests)
            self._said_so = True
            if now >= self._stop_at:
                state.client.stop("The server is shutting down.")
            idle = state.open_requests == 0 and not died
            self.should_exit = idle or now >= self._stop_at + _LAST_WORDS_SECONDS
        return await super().on_tick(counter)
