"""Receiving a request's body."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from server.http.errors import Refusal
from server.http.state import State
from worker.api import QueueFullError

_LARGE = 256_000
_MOST_HELD = 32  # times --max-body-size, in all the large bodies together
_LINGER_SECONDS = 2


class Upload:
    def __init__(self, state: State, receive: Receive) -> None:
        self.size = 0
        self._state = state
        self._receive = receive
        self._data = bytearray()
        self._counted = 0
        self._ended = False
        self._deadline = asyncio.get_running_loop().time() + state.settings.client_timeout

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE

    async def read(self, headers: Headers) -> None:
        settings = self._state.settings
        limit = settings.max_body_size
        too_large = Refusal(413, f"The body is larger than {limit} bytes (--max-body-size).")
        declared = headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit:
            raise too_large
        try:
            async with asyncio.timeout_at(self._deadline):
                while not self._ended:
                    self._data += await self._next()
                    self.size = len(self._data)
                    if self.size > limit:
                        raise too_large
                    self._count(self.size * self.is_large)
                    if self.is_large and self._state.large_body_bytes > _MOST_HELD * limit:
                        raise QueueFullError(
                            f"Large bodies already take {_MOST_HELD} times --max-body-size. "
                            "Try again shortly."
                        )
        except TimeoutError:
            seconds = settings.client_timeout
            raise Refusal(
                408, f"The body took more than {seconds:g} s (--client-timeout)."
            ) from None

    def take(self) -> bytearray:
        """For any thread."""
        data, self._data = self._data, bytearray()
        return data

    def release(self) -> None:
        self.take()
        self._count(0)

    async def discard_the_rest(self) -> None:
        """Most clients read nothing until they have sent all, and would see only a reset."""
        self.release()
        with contextlib.suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout_at(self._deadline):
                while not self._ended:
                    async with asyncio.timeout(_LINGER_SECONDS):
                        await self._next()

    async def _next(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._ended = not message.get("more_body")
        return bytes(message.get("body", b""))

    def _count(self, size: int) -> None:
        self._state.large_body_bytes += size - self._counted
        self._counted = size
