"""Each limited input at its usual size, at ten times that, at its limit and just past it.

The server has a tiny model, and may allocate 1 GB beyond its idle self. Needs Linux.
"""

import argparse
import contextlib
import http.client
import json
import multiprocessing
import random
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import psutil

from bench.cases import prompt_of
from bench.local import save_tiny_model
from bench.process import Usage, started

_CAP = 10**9
_LONGEST_WAIT = 0.25
_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"
_TURN = {"role": "user", "content": "a"}


@dataclass(frozen=True)
class Input:
    name: str
    usual: int
    limit: int
    fields: Callable[[int], dict[str, Any]]
    path: str = _COMPLETE
    clients: int = 1

    def body(self, size: int) -> bytes:
        base: dict[str, dict[str, Any]] = {
            _COMPLETE: {"prompt": "a", "max_tokens": 8},
            _CHAT: {"messages": [_TURN]},
        }
        return json.dumps({**base.get(self.path, {}), **self.fields(size)}).encode()


def _text(size: int) -> str:
    return prompt_of(size // 4, random.Random(0))[:size]


def _optional(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(count)}}


def _tools(count: int) -> dict[str, Any]:
    function = {"description": "x" * 175, "parameters": _optional(0)}
    tools = [
        {"type": "function", "function": {"name": f"f{i:04}", **function}} for i in range(count)
    ]
    return {"tools": tools, "tool_choice": "required", "max_tokens": 8}


def _scored(tokens: int) -> dict[str, Any]:
    return {"n": 32, "logprobs": True, "top_logprobs": 20, "max_tokens": tokens, "ignore_eos": True}


def _shared(count: int) -> dict[str, Any]:
    ids = range(100, 49_000)
    return {"n": count, "logit_bias": dict.fromkeys(ids, 1), "stop_token_ids": list(ids)}


INPUTS = [
    Input("body, bytes", 10_000, 7_999_956, lambda n: {"user": "u" * n}),
    Input("prompt, tokens", 400, 4096, lambda n: {"prompt": " a" * n}),
    Input("prompt, bytes, 6 clients", 1000, 7_999_969, lambda n: {"prompt": _text(n)}, clients=6),
    Input("JSON numbers", 4000, 1_049_974, lambda n: {"user": [1] * n}),
    Input("JSON lists", 4000, 174_995, lambda n: {"user": [[]] * n}),
    Input("JSON keys", 4000, 174_995, lambda n: {"user": dict.fromkeys(range(n), 0)}),
    Input("JSON depth", 6, 63, lambda n: {"user": json.loads("[" * n + "]" * n)}),
    Input(
        "messages, 6 clients",
        20,
        10_000,
        lambda n: {"messages": [_TURN] * n, "max_tokens": 8},
        _CHAT,
        6,
    ),
    Input("/tokenize, bytes", 50_000, 1_000_000, lambda n: {"prompt": _text(n)}, "/tokenize"),
    Input("/detokenize, tokens", 10_000, 1_000_000, lambda n: {"tokens": [905] * n}, "/detokenize"),
    Input("sequences, with large biases", 4, 256, _shared),
    Input("reply, tokens of 32 x 21", 30, 1488, _scored, _CHAT),
    Input(
        "echo, prompts of 2,000 x 21",
        1,
        23,
        lambda n: {"prompt": [[9] * 2000] * n, "echo": True, "logprobs": 20},
    ),
    Input("stop strings", 4, 64, lambda n: {"stop": [f"{i:1024}" for i in range(n)]}),
    Input("stop length", 10, 1024, lambda n: {"stop": "a" * n}),
    Input("choices", 200, 25_600, lambda n: {"choice": [f"w{i:05}" for i in range(n)]}),
    Input("optional properties", 50, 2000, lambda n: {"json_schema": _optional(n)}),
    Input("regex repeats", 20, 5000, lambda n: {"regex": "ab?" * n}),
    Input(
        "grammar rules",
        20,
        999,
        lambda n: {
            "grammar": "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(1, n))
            + f'r{n} ::= "a"\nroot ::= r1'
        },
    ),
    Input("tools", 4, 847, _tools, _CHAT),
]


def _post(port: int, path: str, body: bytes) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, body)
        response = connection.getresponse()
        while response.read(1 << 20):
            pass
        return response.status


def _watch_health(port: int, longest: "Synchronized[float]") -> None:
    """In a process of its own, so that making the inputs does not delay it."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while True:
            start = time.perf_counter()
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            while not connection.recv(4096).endswith(b"}"):
                pass
            longest.value = max(longest.value, time.perf_counter() - start)
            time.sleep(0.02)


def measure(model: str, each: Input) -> list[str]:
    """Prints a row for each size, on a fresh server, and returns what is wrong."""
    problems = []
    with started("server", "--model-path", model) as (url, pid), ThreadPoolExecutor(6) as pool:
        port, server = int(url.rpartition(":")[2]), psutil.Process(pid)
        cap = server.memory_info().data + _CAP
        server.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        longest = multiprocessing.Value("d", 0.0)
        watcher = multiprocessing.Process(target=_watch_health, args=(port, longest), daemon=True)
        watcher.start()
        for size in (each.usual, 10 * each.usual, each.limit + 1, each.limit):
            body, longest.value = each.body(size), 0.0
            with Usage(pid) as usage:
                sent = [pool.submit(_post, port, each.path, body) for _ in range(each.clients)]
                status = max(future.result() for future in sent)
                time.sleep(0.1)
            row = f"{each.name:<30}{size:>9}  {status}  {usage.seconds:6.2f} CPU s"
            row += f"{usage.growth / 1e6:6.0f} MB  /health {1000 * longest.value:4.0f} ms"
            print(row, flush=True)
            wrong = status >= 500 or (
                status == 200 if size > each.limit else size == each.usual and status != 200
            )
            problems += [row] * (wrong or longest.value >= _LONGEST_WAIT)
        watcher.terminate()
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="inputs whose name has this text")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        problems = [p for each in INPUTS if only in each.name for p in measure(folder, each)]
    raise SystemExit("\n".join(["Out of bounds:", *problems]) if problems else 0)


if __name__ == "__main__":
    main()
