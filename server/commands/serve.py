"""`tokenwell serve` binds its port, loads the model, serves requests, and drains on a signal."""

import logging
import os
import signal
import socket
import time
from types import FrameType

import uvicorn

from server.app import create_app
from server.commands.loading import load_workers
from server.http.access import is_loopback
from server.http.connections import ACCEPT_BATCH_SIZE, make_http_protocol, raise_open_file_limit
from server.http.state import ServerState
from server.settings import Settings
from worker.api import Task, TokenwellError

log = logging.getLogger(__name__)

_LISTEN_BACKLOG = 2048
# After the engine has been stopped, open streams get this long to deliver their errors.
_ERROR_DELIVERY_SECONDS = 1.0
# A server that listens on all interfaces is announced with its loopback address.
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_EXAMPLE_BY_TASK = {
    "generate": (
        "/generate_stream",
        '{"prompt": "The capital of France is", "max_new_tokens": 16}',
    ),
    "embed": ("/v1/embeddings", '{"input": "The well is deep."}'),
    "rerank": ("/v1/rerank", '{"query": "How deep?", "documents": ["It rained.", "42 metres."]}'),
}


def serve(settings: Settings) -> int:
    """Serve until a signal arrives or the engine dies. Return the process's exit status."""
    listener = bind_socket(settings)
    log_api_key_status(settings)
    state = ServerState(load_workers(settings), settings)
    DrainingServer(state).run([listener])
    log.info("Stopped after %d requests", state.ended_requests)
    return 1 if state.has_dead_engine else 0


def bind_socket(settings: Settings) -> socket.socket:
    """Return a socket that is bound to the server's address, but does not listen yet.

    This is done before the slow load of the model, so that a port in use is reported at once.
    """
    try:
        candidates = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, socket_type, protocol, _, address = candidates[0]
        listener = socket.socket(family, socket_type, protocol)
        if os.name == "posix":  # On Windows this option would let two servers share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        message = f"Cannot listen on {settings.host}:{settings.port}: {reason}."
        raise TokenwellError(message) from None
    return listener


def log_api_key_status(settings: Settings) -> None:
    """Log whether a key is required, and warn if the server is open to the network without one."""
    if settings.api_key:
        log.info("An API key is required")
        return
    log.info("No API key is required")
    if not is_loopback(settings.host):
        log.warning(
            "Listening on %s with no --api-key: anyone who can connect can use the model",
            settings.host,
        )


def announce_ready(settings: Settings, port: int, task: Task = "generate") -> None:
    """Print the server's URL and a curl command to try. With JSON logs, only log the URL."""
    host = _LOOPBACK_BY_WILDCARD.get(settings.host, settings.host)
    if ":" in host:
        host = f"[{host}]"
    url = f"http://{host}:{port}"
    if settings.log_format == "json":
        log.info("Tokenwell is ready at %s", url)
        return

    key_header = ' -H "Authorization: Bearer YOUR_KEY"' if settings.api_key else ""
    route, body = _EXAMPLE_BY_TASK[task]
    example = f"curl -N {url}{route}{key_header} -d '{body}'"
    print(f"\nTokenwell is ready at {url}\n\n  {example}\n", flush=True)


class DrainingServer(uvicorn.Server):
    """This uvicorn server shuts down gracefully, by a deadline.

    After SIGTERM, open requests get --shutdown-grace seconds to finish, and new ones get a 503.
    By themselves, uvicorn would wait forever, and sse-starlette would cut the streams at once.
    """

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self._drain_deadline: float | None = None
        self._has_logged_shutdown = False

        settings = state.settings
        config = uvicorn.Config(
            create_app(state),
            http=make_http_protocol(
                client_timeout=settings.client_timeout,
                keep_alive=settings.keep_alive,
                max_connections=raise_open_file_limit(),
            ),
            timeout_keep_alive=settings.keep_alive,
            backlog=ACCEPT_BATCH_SIZE,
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
            # asyncio uses its `backlog` both for the kernel's queue and for how many connections
            # it accepts at a time. The second must stay small, so the first is raised here.
            for listener in sockets or ():
                listener.listen(_LISTEN_BACKLOG)
        except OSError as error:  # Another server took the port while the model was loading.
            raise TokenwellError(f"Cannot listen: {error.strerror}.") from None
        port = self.servers[0].sockets[0].getsockname()[1]
        announce_ready(self.state.settings, port, self.state.models[0].worker.info.task)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start to drain. Only a first SIGTERM gets the grace period, and no other signal."""
        grace_seconds = 0.0
        if sig == signal.SIGTERM and not self.state.draining:
            grace_seconds = self.state.settings.shutdown_grace
        self.state.draining = True
        self._drain_deadline = time.monotonic() + grace_seconds

    async def on_tick(self, counter: int) -> bool:
        """Advance the shutdown, if one has begun. uvicorn calls this ten times a second."""
        engine_died = self.state.has_dead_engine
        if engine_died and self._drain_deadline is None:
            self._drain_deadline = time.monotonic()
        if self._drain_deadline is not None:
            self._drain(self._drain_deadline, engine_died=engine_died)
        return await super().on_tick(counter)

    def _drain(self, deadline: float, *, engine_died: bool) -> None:
        """Stop the engine at the deadline, and exit once no request is left."""
        # This is not logged by the signal handler, which may interrupt the writing of another line.
        if not self._has_logged_shutdown:
            log.info("Shutting down, with %d requests open", self.state.open_requests)
            self._has_logged_shutdown = True

        now = time.monotonic()
        if now >= deadline:
            self.state.stop_engines("The server is shutting down.")
        # If the engine has died, stay up for _ERROR_DELIVERY_SECONDS so that /health can say why.
        is_drained = self.state.open_requests == 0 and not engine_died
        self.should_exit = is_drained or now >= deadline + _ERROR_DELIVERY_SECONDS
