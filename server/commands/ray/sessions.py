"""Naming a request by its text, in Ray's proxy. A router there sees headers, but not the body."""

import asyncio
import contextlib
import hashlib
import json
from collections import deque

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from worker.api import Json, nested_values, without_billing_line

_HEADER = b"x-session-id"
_LARGEST = 1_000_000  # bytes of a body; the proxy's other requests wait while it is parsed
_BLOCK = 64  # characters or ids of a raw prompt
_PATIENCE = 2  # seconds
_MOST_NAMES = 128


def middlewares() -> list[Middleware]:
    """For RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH."""
    return [Middleware(NameSessions)]


def prefix_names(body: Json) -> list[str]:
    """One for each start of it that may have been an earlier request, the longest first."""
    given = next(
        (body[key] for key in ("messages", "input", "prompt", "input_ids") if key in body), ""
    )
    if isinstance(given, list) and all(isinstance(turn, dict) for turn in given):
        units: list[object] = [_texts(turn) for turn in given]
    else:  # a later request changes the last part of a block
        units = [given[at - _BLOCK : at] for at in range(_BLOCK, len(given) + 1, _BLOCK)]
    start = [body.get("model"), _texts(body.get("system")), body.get("instructions")]
    chain, names = hashlib.blake2b(ascii(start).encode(), digest_size=6), []
    for unit in units:
        chain.update(ascii(unit).encode())
        names.append(chain.hexdigest())
    return names[: -_MOST_NAMES - 1 : -1]


def _texts(value: object) -> list[str]:
    """Clients send a turn back with other fields and forms than it first had."""
    found = (
        node.get(key)
        for node in nested_values(value, dict)
        for key in ("content", "text", "output")
    )
    return [without_billing_line(text) for text in (value, *found) if isinstance(text, str)]


class NameSessions:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or _HEADER in dict(scope["headers"]):
            await self._app(scope, receive, send)
            return
        read: deque[Message] = deque()
        body = bytearray()
        with contextlib.suppress(TimeoutError):  # a replica has the limit for slow uploads
            async with asyncio.timeout(_PATIENCE):
                while len(body) <= _LARGEST and (not read or read[-1].get("more_body")):
                    read.append(await receive())
                    body += read[-1].get("body", b"")
        # What is wrong with a body is for a replica to say.
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            if len(body) <= _LARGEST and (names := prefix_names(json.loads(body))):
                scope["headers"] = [*scope["headers"], (_HEADER, ",".join(names).encode())]

        async def again() -> Message:
            return read.popleft() if read else await receive()

        await self._app(scope, again, send)
