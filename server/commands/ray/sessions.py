"""This middleware runs in Ray's proxy, and puts the hashes of a request's prefixes in a header.

The router needs them there, because Ray shows it a request's headers but not its body.
"""

import asyncio
import contextlib
import hashlib
import json
from collections import deque

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from worker.api import Json, nested_values, without_billing_line

_SESSION_HEADER = b"x-session-id"
_PROMPT_FIELDS = ("messages", "input", "prompt", "input_ids")
_TEXT_FIELDS = ("content", "text", "output")
# A larger body is not hashed, because the proxy's other requests wait while it is parsed.
_MAX_BODY_BYTES = 1_000_000
# A slower upload is passed on without hashes. The replica applies --client-timeout to it.
_UPLOAD_SECONDS = 2
_BLOCK_SIZE = 64  # A raw prompt is hashed in blocks of this many characters or token ids.
_MAX_HASHES = 128


def middlewares() -> list[Middleware]:
    """Return the proxy's middleware. RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names this."""
    return [Middleware(SessionIdMiddleware)]


def hash_prefixes(body: Json) -> list[str]:
    """Return a hash for each prefix that may have been an earlier request, the longest first."""
    preamble = [body.get("model"), _texts_in(body.get("system")), body.get("instructions")]
    running_hash = hashlib.blake2b(ascii(preamble).encode(), digest_size=6)
    hashes = []
    for segment in _prompt_segments(body):
        running_hash.update(ascii(segment).encode())
        hashes.append(running_hash.hexdigest())
    hashes.reverse()
    return hashes[:_MAX_HASHES]


def _prompt_segments(body: Json) -> list[object]:
    """Split a conversation into the texts of its messages, or a raw prompt into blocks."""
    prompt = next((body[field] for field in _PROMPT_FIELDS if field in body), "")
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return [_texts_in(message) for message in prompt]
    # An incomplete last block is left out, because a later request would extend it.
    block_ends = range(_BLOCK_SIZE, len(prompt) + 1, _BLOCK_SIZE)
    return [prompt[end - _BLOCK_SIZE : end] for end in block_ends]


def _texts_in(value: object) -> list[str]:
    """Return only the texts of a message. Clients send one back with other fields and forms."""
    candidates = [value]
    for node in nested_values(value, dict):
        for field in _TEXT_FIELDS:
            candidates.append(node.get(field))
    return [without_billing_line(text) for text in candidates if isinstance(text, str)]


class SessionIdMiddleware:
    """This middleware sets `x-session-id` on each POST whose client has not set it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or _SESSION_HEADER in dict(scope["headers"]):
            await self._app(scope, receive, send)
            return

        received, body = await _peek_body(receive)
        if session_id := _session_id(body):
            scope["headers"] = [*scope["headers"], (_SESSION_HEADER, session_id.encode())]

        async def replay_then_receive() -> Message:
            if received:
                return received.popleft()
            return await receive()

        await self._app(scope, replay_then_receive, send)


async def _peek_body(receive: Receive) -> tuple[deque[Message], bytearray]:
    """Receive until the body is complete, too large or too slow. Return the messages and bytes."""
    received: deque[Message] = deque()
    body = bytearray()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_UPLOAD_SECONDS):
            while len(body) <= _MAX_BODY_BYTES:
                message = await receive()
                received.append(message)
                body += message.get("body", b"")
                if not message.get("more_body"):
                    break
    return received, body


def _session_id(body: bytearray) -> str:
    """Return the body's prefix hashes, joined by commas, or "" if it cannot be hashed."""
    if len(body) > _MAX_BODY_BYTES:
        return ""
    try:
        return ",".join(hash_prefixes(json.loads(body)))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return ""  # The replica will tell the client what is wrong with the body.
