"""Soak-test a tiny model with a mix of valid, malformed and abandoned requests from many clients.

The server runs in this process, on loopback, so that its KV cache pages and threads can be counted.
"""

import argparse
import asyncio
import json
import random
import tempfile
import threading
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from bench.cases import random_prompt
from bench.client import StatusError, parse_event, post_lines
from bench.local import local_server, save_tiny_model

_PATHS = ("/generate_stream", "/generate", "/v1/completions", "/v1/chat/completions")
_MALFORMED_BODIES = (
    b'{"prompt": ',
    b"[]",
    b'{"prompt": 5}',
    b'{"prompt": "a", "top_p": 9}',
    b"\xff",
)
_MALFORMED_FRACTION = 0.1
_ABANDONED_FRACTION = 0.2
_SHARED_PREFIX_FRACTION = 0.3
_SHARED_PREFIX_COUNT = 8
_REPEATED_FRACTION = 0.1  # This fraction of the greedy requests is run again alone.
_WARM_UP_FRACTION = 0.3  # The KV cache has filled after this fraction of the requests.
_MAX_MEMORY_GROWTH = 0.05
_REQUEST_TIMEOUT_SECONDS = 120
_RETRY_DELAY_SECONDS = 0.2
# Thread pools have a bounded size, so their threads may remain. So may these two other threads.
_POOL_THREAD_PREFIXES = ("asyncio", "tokenwell-intake")
_SERVER_AND_ENGINE_THREADS = 2


@dataclass(frozen=True)
class Request:
    """A request is a valid body, and the route that it is for."""

    path: str
    body: dict[str, Any]


@dataclass
class Report:
    """A report collects what happened during a soak test. The test passes if it has no problems."""

    outcomes: Counter[str] = field(default_factory=Counter)
    # These greedy requests will be run again alone, and must then give the same text.
    samples: list[tuple[Request, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # The resident memory is recorded after the warm-up, and again at the last request.
    resident_bytes: list[int] = field(default_factory=list)


def _random_request(rng: random.Random) -> Request:
    prefix = ""
    if rng.random() < _SHARED_PREFIX_FRACTION:
        prefix = random_prompt(40, random.Random(rng.randrange(_SHARED_PREFIX_COUNT)))
    text = f"{prefix} {random_prompt(rng.randint(1, 120), rng)}"
    max_tokens = rng.randint(1, 40)
    path = rng.choice(_PATHS)
    is_chat = "chat" in path
    body = {
        "max_tokens": max_tokens,
        "max_new_tokens": max_tokens,
        "ignore_eos": True,
        "stream": is_chat or rng.random() < 0.5,
        "stream_options": {"include_usage": True},
        "temperature": rng.choice([0, 0, 1]),
        "top_p": rng.choice([1, 0.9]),
    }
    if is_chat:
        body["messages"] = [{"role": "user", "content": text}]
    else:
        body["prompt"] = text
    return Request(path, body)


async def _read_reply(url: str, request: Request, disconnect_after: int | None = None) -> str:
    """Return the text of a reply, and raise ValueError if it has too few or too many tokens.

    If the reply has more events than `disconnect_after`, hang up there and return no text.
    """
    events: list[dict[str, Any]] = []
    async with aclosing(post_lines(url + request.path, json.dumps(request.body).encode())) as lines:
        async for line in lines:
            if len(events) == disconnect_after:
                return ""
            event = parse_event(line)
            if event is not None:
                events.append(event)
    tokens = events[-1]["usage"]["completion_tokens"]
    if tokens != request.body["max_tokens"]:
        raise ValueError(f"{tokens} tokens of {request.body['max_tokens']}")
    text = ""
    for event in events:
        for choice in event.get("choices", [event]):
            text += choice.get("text") or choice.get("delta", {}).get("content") or ""
    return text


async def _send_malformed(url: str, rng: random.Random) -> None:
    """Send a malformed body, and raise an error unless it gets a 400."""
    try:
        await anext(post_lines(url, rng.choice(_MALFORMED_BODIES)))
    except StatusError as error:
        if error.status != 400:
            raise
    else:
        raise ValueError("a malformed body was accepted")


async def _send_and_abandon(url: str, request: Request, rng: random.Random) -> None:
    """Disconnect after a random number of events or a random time, whichever comes first."""
    reply = _read_reply(url, request, disconnect_after=rng.randint(0, 20))
    with suppress(TimeoutError):
        await asyncio.wait_for(reply, timeout=rng.random() * 0.3)


async def _send_random_request(url: str, rng: random.Random, report: Report) -> str:
    """Send one request of a random kind, and return the name of its outcome."""
    request = _random_request(rng)
    draw = rng.random()
    if draw < _MALFORMED_FRACTION:
        await _send_malformed(url + request.path, rng)
        return "400"
    try:
        if draw < _MALFORMED_FRACTION + _ABANDONED_FRACTION:
            await _send_and_abandon(url, request, rng)
            return "left"
        text = await asyncio.wait_for(_read_reply(url, request), _REQUEST_TIMEOUT_SECONDS)
    except StatusError as error:
        if error.status != 429:
            raise
        await asyncio.sleep(_RETRY_DELAY_SECONDS)
        return "429"
    if request.body["temperature"] == 0 and rng.random() < _REPEATED_FRACTION:
        report.samples.append((request, text))
    return "whole"


async def _run_clients(url: str, requests: int, clients: int, report: Report) -> None:
    """Send all the requests, and then repeat the sampled ones on the idle server."""
    request_numbers = iter(range(requests))  # All clients take their next request from this.
    memory_checkpoints = (int(requests * _WARM_UP_FRACTION), requests - 1)

    async def run_client() -> None:
        for number in request_numbers:
            if number in memory_checkpoints:
                report.resident_bytes.append(psutil.Process().memory_info().rss)
            try:
                outcome = await _send_random_request(url, random.Random(number), report)
            except Exception as error:
                report.problems.append(f"request {number}: {error!r}")
            else:
                report.outcomes[outcome] += 1

    await asyncio.gather(*(run_client() for _ in range(clients)))
    for request, text in report.samples:
        if await _read_reply(url, request) != text:
            report.problems.append(f"a greedy answer differs from its solo run: {request}")
    await asyncio.sleep(0.2)  # The server needs a moment to finish with the last request.


def _new_threads_outside_pools(threads_before: set[threading.Thread]) -> list[str]:
    names = []
    for thread in set(threading.enumerate()) - threads_before:
        if not thread.name.startswith(_POOL_THREAD_PREFIXES):
            names.append(thread.name)
    return names


def soak(model: str, requests: int, clients: int, runner: str = "auto") -> Report:
    """Run a soak test. The KV cache and the queue are small, to cause preemptions and 429s."""
    report = Report()
    threads_before = set(threading.enumerate())
    with local_server(model, kv_cache_size="1500kB", max_queue=28, runner=runner) as running:
        _, server, url = running
        asyncio.run(_run_clients(url, requests, clients, report))
        stats = server.state.engine_stats()
        if stats.running or stats.waiting or stats.cache_usage or server.state.open_requests:
            report.problems.append(f"not idle at the end: {stats}")
        new_threads = _new_threads_outside_pools(threads_before)
        if len(new_threads) > _SERVER_AND_ENGINE_THREADS:
            report.problems.append(f"threads leaked: {new_threads}")
        preemptions = server.state.models[0].metrics.registry.get_sample_value(
            "tokenwell_preemptions_total"
        )
        report.outcomes["preemptions"] = int(preemptions or 0)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--runner", default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        report = soak(folder, arguments.requests, arguments.clients, arguments.runner)
    after_warm_up, at_end = report.resident_bytes
    growth = at_end / after_warm_up - 1
    if growth >= _MAX_MEMORY_GROWTH:
        report.problems.append("memory kept growing")
    print(dict(report.outcomes), f"{len(report.samples)} checked alone; memory {growth:+.1%}")
    if report.problems:
        raise SystemExit("\n".join(report.problems[:20]))


if __name__ == "__main__":
    main()
