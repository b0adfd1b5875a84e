"""The benchmarks' HTTP client uses bare sockets, because it shares its cores with the server."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any
from urllib.parse import urlsplit

from bench.tasks import QUESTIONS

_CRLF = b"\r\n"


class StatusError(Exception):
    """The server answered with a status other than 200."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"{status}: {body[:300]!r}")
        self.status = status


async def post_lines(url: str, body: bytes) -> AsyncGenerator[bytes, None]:
    """Send a POST request, and yield the non-empty lines of the response as they arrive."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port or 80)
    try:
        request_head = (
            f"POST {address.path} HTTP/1.1\r\n"
            f"Host: {address.netloc}\r\n"
            "Connection: close\r\n"
            "Content-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        writer.write(request_head.encode() + body)
        response_head = await reader.readuntil(_CRLF + _CRLF)
        status = int(response_head.split()[1])
        if status != 200:
            raise StatusError(status, await reader.read())
        if b"chunked" not in response_head.lower():
            yield await reader.read()
            return
        # In chunked encoding, each chunk follows a line that gives its size in hexadecimal.
        partial_line = b""
        while chunk_size := int(await reader.readline(), 16):
            chunk = await reader.readexactly(chunk_size + len(_CRLF))
            *lines, partial_line = (partial_line + chunk[:chunk_size]).split(b"\n")
            for line in lines:
                if line.strip():
                    yield line
    finally:
        writer.close()


def parse_event(line: bytes) -> dict[str, Any] | None:
    """Return the JSON object in a line of NDJSON or of server-sent events, if there is one."""
    data = line.removeprefix(b"data: ")
    if not data.startswith(b"{"):
        return None
    event: dict[str, Any] = json.loads(data)
    return event


def _only_names_the_role(event: dict[str, Any]) -> bool:
    """Return True for the first event of a chat, which a server may send before any token."""
    delta = event["choices"][0].get("delta") or {}
    return "role" in delta and not delta.get("content")


@dataclass
class Timing:
    """A timing records when a request was sent, and when each part of its reply arrived."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    text: str = ""

    @property
    def time_to_first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def decode_seconds(self) -> float:
        """Return the time from the first token to the last."""
        return self.arrivals[-1] - self.arrivals[0]

    def record(self, event: dict[str, Any]) -> None:
        """Record one event of a stream from /generate_stream, or from one of OpenAI's routes."""
        if event.get("error") or event.get("error_code"):
            raise RuntimeError(f"the stream failed: {event}")
        if "token_id" in event or (event.get("choices") and not _only_names_the_role(event)):
            self.arrivals.append(time.perf_counter())
            choice = event["choices"][0] if "choices" in event else event
            self.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
        if event.get("usage"):
            self.tokens = event["usage"]["completion_tokens"]


@dataclass(frozen=True)
class Target:
    """A target is a server under test. Its URL ends in /generate_stream or /v1/completions."""

    name: str
    url: str
    extra_fields: dict[str, object] = field(default_factory=dict)  # Every request gets these.
    pid: int | None = None
    # A server learns drafts from its replies, so it should not get the same question twice.
    unasked: Iterator[str] = field(default_factory=lambda: cycle(QUESTIONS))

    async def generate(
        self,
        prompt: str,
        max_tokens: int,
        fields: Mapping[str, object] | None = None,
        timing: Timing | None = None,
    ) -> Timing:
        """Stream one reply, which is greedy and ignores EOS unless `fields` says otherwise.

        A caller that wants to watch the reply while it arrives passes its own `timing`.
        """
        body = self._request_body({"prompt": prompt, **(fields or {})}, max_tokens)
        return await self._stream(self.url, body, timing)

    async def chat(self, message: str, max_tokens: int, fields: Mapping[str, object]) -> Timing:
        """Stream the greedy answer to one user message, in the model's own chat template."""
        messages = [{"role": "user", "content": message}]
        body = self._request_body({"messages": messages, "ignore_eos": False, **fields}, max_tokens)
        return await self._stream(self.url.replace("/v1/completions", "/v1/chat/completions"), body)

    async def _stream(self, url: str, body: bytes, timing: Timing | None = None) -> Timing:
        if timing is None:
            timing = Timing(sent=time.perf_counter())
        async with aclosing(post_lines(url, body)) as lines:
            async for line in lines:
                event = parse_event(line)
                if event is not None:
                    timing.record(event)
        if not timing.tokens:  # The server reported no usage.
            timing.tokens = len(timing.arrivals)
        return timing

    def _request_body(self, fields: Mapping[str, object], max_tokens: int) -> bytes:
        """Return the body as JSON. Setting a field to None leaves it out."""
        body: dict[str, object] = {"temperature": 0, "ignore_eos": True}
        if self.url.endswith("/generate_stream"):
            body["max_new_tokens"] = max_tokens
        else:
            body.update(max_tokens=max_tokens, stream=True, stream_options={"include_usage": True})
        body.update(fields)
        body.update(self.extra_fields)
        return json.dumps({key: value for key, value in body.items() if value is not None}).encode()
