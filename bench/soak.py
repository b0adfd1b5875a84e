"""Mixed requests from many clients, some leaving and some malformed, against a tiny model.

The server runs in this process, on loopback, so that its pages and threads can be counted.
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

from bench.cases import prompt_of
from bench.client import StatusError, post_lines
from bench.local import local_server, save_tiny_model

_MALFORMED = (b'{"prompt": ', b"[]", b'{"prompt": 5}', b'{"prompt": "a", "top_p": 9}', b"\xff")
_SETTLED = 0.3  # of the requests; by then the cache has filled
_CHECKED = 0.1  # of the greedy answers, which are run again alone


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)


async def _answer(url: str, body: dict[str, Any], leave_after: int | None = None) -> str | None:
    """The text of a whole answer. Raises if it is not whole."""
    path = body.get("path", "/generate_stream")
    items: list[dict[str, Any]] = []
    async with aclosing(post_lines(url + path, json.dumps(body).encode())) as lines:
        async for line in lines:
            if len(items) == leave_after:
                return None
            if line.startswith((b"{", b"data: {")):
                items.append(json.loads(line.removeprefix(b"data: ")))
    if (count := items[-1]["usage"]["completion_tokens"]) != body["max_tokens"]:
        raise ValueError(f"{count} tokens of {body['max_tokens']}")
    choices = [choice for item in items for choice in item.get("choices", [item])]
    return "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)


def _request(rng: random.Random) -> dict[str, Any]:
    shared = prompt_of(40, random.Random(rng.randrange(8))) if rng.random() < 0.3 else ""
    text, count = f"{shared} {prompt_of(rng.randint(1, 120), rng)}", rng.randint(1, 40)
    path = rng.choice(["/generate_stream", "/generate", "/v1/completions", "/v1/chat/completions"])
    prompt = (
        {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
    )
    body = {
        "path": path,
        **prompt,
        "max_tokens": count,
        "max_new_tokens": count,
        "ignore_eos": True,
    }
    body |= {
        "stream": "chat" in path or rng.random() < 0.5,
        "stream_options": {"include_usage": True},
    }
    return body | {"temperature": rng.choice([0, 0, 1]), "top_p": rng.choice([1, 0.9])}


async def _one(url: str, rng: random.Random, report: Report) -> str:
    body, kind = _request(rng), rng.random()
    try:
        if kind < 0.1:
            await anext(post_lines(url + body["path"], rng.choice(_MALFORMED)))
            raise ValueError("a malformed body was accepted")
        if kind < 0.3:
            with suppress(TimeoutError):
                await asyncio.wait_for(_answer(url, body, rng.randint(0, 20)), rng.random() * 0.3)
            return "left"
        text = await asyncio.wait_for(_answer(url, body), 120)
    except StatusError as error:
        if error.status != (400 if kind < 0.1 else 429):
            raise
        await asyncio.sleep(0.2 * (error.status == 429))
        return str(error.status)
    if body["temperature"] == 0 and rng.random() < _CHECKED:
        report.samples.append((body, text or ""))
    return "whole"


async def _drive(url: str, requests: int, clients: int, report: Report) -> None:
    numbers = iter(range(requests))

    async def client() -> None:
        for number in numbers:
            if number in (int(requests * _SETTLED), requests - 1):
                report.memory.append(psutil.Process().memory_info().rss)
            try:
                report.outcomes[await _one(url, random.Random(number), report)] += 1
            except Exception as error:
                report.problems.append(f"request {number}: {error!r}")

    await asyncio.gather(*(client() for _ in range(clients)))
    for body, text in report.samples:
        if await _answer(url, body) != text:
            report.problems.append(f"a greedy answer differs from its solo run: {body}")
    await asyncio.sleep(0.2)


def soak(model: str, requests: int, clients: int, runner: str = "auto") -> Report:
    report = Report()
    flags = {"kv_cache_size": "1500kB", "max_queue": 28, "runner": runner}
    threads = set(threading.enumerate())
    with local_server(model, **flags) as (_, server, url):
        asyncio.run(_drive(url, requests, clients, report))
        load = server.state.load()
        if load.running or load.waiting or load.cache_usage or server.state.open_requests:
            report.problems.append(f"not idle at the end: {load}")
        # Beside the server's and the engine's, only the bounded pools may remain.
        names = [thread.name for thread in set(threading.enumerate()) - threads]
        started = [name for name in names if not name.startswith(("asyncio", "tokenwell-intake"))]
        if len(started) > 2:
            report.problems.append(f"threads leaked: {started}")
        preemptions = server.state.metrics.registry.get_sample_value("tokenwell_preemptions_total")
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
    growth = report.memory[1] / report.memory[0] - 1
    if growth >= 0.05:
        report.problems.append("memory kept growing")
    print(dict(report.outcomes), f"{len(report.samples)} checked alone; memory {growth:+.1%}")
    raise SystemExit("\n".join(report.problems[:20]) or 0)


if __name__ == "__main__":
    main()
