"""A streaming HTTP client on bare sockets: it shares the server's cores, so it must be light."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit


class StatusError(Exception):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"{status}: {body[:300]!r}")
        self.status = status


async def post_lines(url: str, body: bytes) -> AsyncGenerator[bytes, None]:
    """The non-empty lines of the response, as they arrive."""
    parts = urlsplit(url)
    reader, writer = await asyncio.open_connection(parts.hostname, parts.port or 80)
    try:
        head = f"POST {parts.path} HTTP/1.1\r\nHost: {parts.netloc}\r\nConnection: close\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        if (status := int(headers.split()[1])) != 200:
            raise StatusError(status, await reader.read())
        if b"chunked" not in headers:
            yield await reader.read()
            return
        held = b""
        while size := int(await reader.readline(), 16):
            *lines, held = (held + (await reader.readexactly(size + 2))[:-2]).split(b"\n")
            for line in filter(bytes.strip, lines):
                yield line
    finally:
        writer.close()


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    text: str = ""


@dataclass(frozen=True)
class Target:
    """A server. The URL ends in /generate_stream or /v1/completions."""

    name: str
    url: str
    extra: dict[str, Any] = field(default_factory=dict)  # added to each request
    pid: int | None = None

    async def generate(
        self, prompt: str, tokens: int, timing: Timing | None = None, **fields: Any
    ) -> Timing:
        native = self.url.endswith("/generate_stream")
        body: dict[str, Any] = {"prompt": prompt, "temperature": 0, "ignore_eos": True}
        if native:
            body["max_new_tokens"] = tokens
        else:
            body.update(max_tokens=tokens, stream=True, stream_options={"include_usage": True})
        body = {
            key: value for key, value in (body | fields | self.extra).items() if value is not None
        }
        timing = timing or Timing(time.perf_counter())
        async with aclosing(post_lines(self.url, json.dumps(body).encode())) as lines:
            async for line in lines:
                if line.startswith((b"{", b"data: {")):
                    _note(timing, json.loads(line.removeprefix(b"data: ")))
        timing.tokens = timing.tokens or len(timing.arrivals)
        return timing


def _note(timing: Timing, item: dict[str, Any]) -> None:
    if item.get("error") or item.get("error_code"):
        raise RuntimeError(f"the stream failed: {item}")
    if "token_id" in item or item.get("choices"):
        timing.arrivals.append(time.perf_counter())
        timing.text += item.get("choices", [item])[0].get("text") or ""
    if item.get("usage"):
        timing.tokens = item["usage"]["completion_tokens"]
