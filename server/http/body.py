"""This module receives a request's body, within the limits on its size and its upload time."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from server.http.errors import HTTPError
from server.http.state import ServerState
from worker.api import QueueFullError

_LARGE_BODY_BYTES = 256_000
# All the large bodies in memory together may take this many times --max-body-size.
_LARGE_BODY_BUDGET = 32
# After an error response, the server stops reading once the client has been silent for this long.
_LINGER_SECONDS = 2


class BodyReader:
    """A body reader receives one request's body, and holds it until it is parsed."""

    def __init__(self, state: ServerState, receive: Receive) -> None:
        self.size = 0
        self._state = state
        self._receive = receive
        self._data = bytearray()
        self._reserved_bytes = 0  # This is the body's share of `ServerState.large_body_bytes`.
        self._is_complete = False
        self._deadline = asyncio.get_running_loop().time() + state.settings.client_timeout

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE_BODY_BYTES

    async def read(self, headers: Headers) -> None:
        """Receive the whole body. Raise if it is too large or too slow, or if the client leaves."""
        declared_size = headers.get("content-length", "")
        if declared_size.isdecimal():
            self._check_size(int(declared_size))
        try:
            async with asyncio.timeout_at(self._deadline):
                while not self._is_complete:
                    self._data += await self._receive_chunk()
                    self.size = len(self._data)
                    self._check_size(self.size)
                    if self.is_large:
                        self._reserve_memory()
        except TimeoutError:
            seconds = self._state.settings.client_timeout
            message = f"The body took more than {seconds:g} s (--client-timeout)."
            raise HTTPError(408, message) from None

    @property
    def data(self) -> bytearray:
        """Return the body, which is empty after `release`. Any thread may read this."""
        return self._data

    def release(self) -> None:
        """Drop the body, and give back its share of the budget for large bodies."""
        self._data = bytearray()
        self._set_reserved_bytes(0)

    async def discard_remainder(self) -> None:
        """Read and drop what the client is still sending, after an error response.

        Most clients read nothing until they have sent their whole body. If the connection closed
        before that, they would see only a reset, and not the error.
        """
        self.release()
        with contextlib.suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout_at(self._deadline):
                while not self._is_complete:
                    async with asyncio.timeout(_LINGER_SECONDS):
                        await self._receive_chunk()

    async def _receive_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._is_complete = not message.get("more_body")
        return bytes(message.get("body", b""))

    def _check_size(self, size: int) -> None:
        limit = self._state.settings.max_body_size
        if size > limit:
            raise HTTPError(413, f"The body is larger than {limit} bytes (--max-body-size).")

    def _reserve_memory(self) -> None:
        """Count this body against the budget for large bodies, and raise if that is exceeded."""
        self._set_reserved_bytes(self.size)
        budget = _LARGE_BODY_BUDGET * self._state.settings.max_body_size
        if self._state.large_body_bytes > budget:
            raise QueueFullError(
                f"Large bodies already take {_LARGE_BODY_BUDGET} times --max-body-size. "
                "Try again shortly."
            )

    def _set_reserved_bytes(self, size: int) -> None:
        self._state.large_body_bytes += size - self._reserved_bytes
        self._reserved_bytes = size
