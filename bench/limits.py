"""Send each limited input at a typical size, at ten times that, at its limit and just over it.

The server has a tiny model, and may allocate 1 GB more than it does when idle. This needs Linux.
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

import psutil

from bench.cases import random_prompt
from bench.local import save_tiny_model
from bench.process import ResourceMonitor, server_process

Fields = dict[str, object]

_MEMORY_ALLOWANCE_BYTES = 10**9
_MAX_HEALTH_SECONDS = 0.25
_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_MESSAGE = {"role": "user", "content": "a"}
_REQUIRED_FIELDS: dict[str, Fields] = {
    _COMPLETIONS: {"prompt": "a", "max_tokens": 8},
    _CHAT: {"messages": [_MESSAGE]},
}


@dataclass(frozen=True)
class LimitedInput:
    """A limited input is a kind of request that the server accepts only up to a certain size."""

    name: str
    make_fields: Callable[[int], Fields]  # This returns the request's fields for a given size.
    typical: int
    limit: int  # This is the largest size that the default limits allow.
    path: str = _COMPLETIONS
    clients: int = 1

    def body(self, size: int) -> bytes:
        fields = _REQUIRED_FIELDS.get(self.path, {}) | self.make_fields(size)
        return json.dumps(fields).encode()

    def is_wrong_status(self, size: int, status: int) -> bool:
        """Return True for a server error, an oversized success or a refused typical request."""
        if status >= 500:
            return True
        if size > self.limit:
            return status == 200
        return size == self.typical and status != 200


def _text_prompt(characters: int) -> Fields:
    return {"prompt": random_prompt(characters // 4, random.Random(0))[:characters]}


def _nested_lists(depth: int) -> Fields:
    return {"user": json.loads("[" * depth + "]" * depth)}


def _messages(count: int) -> Fields:
    return {"messages": [_MESSAGE] * count, "max_tokens": 8}


def _sequences_with_biases(count: int) -> Fields:
    token_ids = list(range(100, 49_000))
    return {"n": count, "logit_bias": dict.fromkeys(token_ids, 1), "stop_token_ids": token_ids}


def _reply_with_logprobs(tokens: int) -> Fields:
    return {"n": 32, "logprobs": True, "top_logprobs": 20, "max_tokens": tokens, "ignore_eos": True}


def _echoed_prompts(count: int) -> Fields:
    return {"prompt": [[9] * 2000] * count, "echo": True, "logprobs": 20}


def _longest_stop_strings(count: int) -> Fields:
    return {"stop": [f"{index:1024}" for index in range(count)]}


def _choices(count: int) -> Fields:
    return {"choice": [f"w{index:05}" for index in range(count)]}


def _optional_properties(count: int) -> Fields:
    properties = {f"p{index}": {"type": "integer"} for index in range(count)}
    return {"json_schema": {"type": "object", "properties": properties}}


def _grammar_rules(count: int) -> Fields:
    """Return a GBNF grammar that is a chain of rules, each of which refers to the next."""
    rules = [f'r{index} ::= "a" r{index + 1}' for index in range(1, count)]
    rules += [f'r{count} ::= "a"', "root ::= r1"]
    return {"grammar": "\n".join(rules)}


def _tools(count: int) -> Fields:
    tools = []
    for index in range(count):
        function = {
            "name": f"f{index:04}",
            "description": "x" * 175,
            "parameters": {"type": "object", "properties": {}},
        }
        tools.append({"type": "function", "function": function})
    return {"tools": tools, "tool_choice": "required", "max_tokens": 8}


# The server accepts any value in the field `user`, so that field carries the filler.
INPUTS = [
    LimitedInput("body, bytes", lambda size: {"user": "u" * size}, typical=10_000, limit=7_999_956),
    LimitedInput("prompt, tokens", lambda size: {"prompt": " a" * size}, typical=400, limit=4096),
    LimitedInput(
        "prompt, bytes, 6 clients", _text_prompt, typical=1000, limit=7_999_969, clients=6
    ),
    LimitedInput("JSON numbers", lambda size: {"user": [1] * size}, typical=4000, limit=1_049_974),
    LimitedInput("JSON lists", lambda size: {"user": [[]] * size}, typical=4000, limit=174_995),
    LimitedInput(
        "JSON keys",
        lambda size: {"user": dict.fromkeys(range(size), 0)},
        typical=4000,
        limit=174_995,
    ),
    LimitedInput("JSON depth", _nested_lists, typical=6, limit=63),
    LimitedInput("messages, 6 clients", _messages, typical=20, limit=10_000, path=_CHAT, clients=6),
    LimitedInput(
        "/tokenize, bytes", _text_prompt, typical=50_000, limit=1_000_000, path="/tokenize"
    ),
    LimitedInput(
        "/detokenize, tokens",
        lambda size: {"tokens": [905] * size},
        typical=10_000,
        limit=1_000_000,
        path="/detokenize",
    ),
    LimitedInput("sequences, with large biases", _sequences_with_biases, typical=4, limit=256),
    LimitedInput(
        "reply, tokens of 32 x 21", _reply_with_logprobs, typical=30, limit=1488, path=_CHAT
    ),
    LimitedInput("echo, prompts of 2,000 x 21", _echoed_prompts, typical=1, limit=23),
    LimitedInput("stop strings", _longest_stop_strings, typical=4, limit=64),
    LimitedInput("stop length", lambda size: {"stop": "a" * size}, typical=10, limit=1024),
    LimitedInput("choices", _choices, typical=200, limit=25_600),
    LimitedInput("optional properties", _optional_properties, typical=50, limit=2000),
    LimitedInput("regex repeats", lambda size: {"regex": "ab?" * size}, typical=20, limit=5000),
    LimitedInput("grammar rules", _grammar_rules, typical=20, limit=999),
    LimitedInput("tools", _tools, typical=4, limit=847, path=_CHAT),
]


def _post(port: int, path: str, body: bytes) -> int:
    """Send a request, read and discard the whole response, and return its status."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, body)
        response = connection.getresponse()
        while response.read(1 << 20):
            pass
        return response.status


def _watch_health(port: int, slowest_seconds: "Synchronized[float]") -> None:
    """Poll /health for ever, and record its slowest answer.

    This runs in a process of its own, so that building the large inputs does not delay it.
    """
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while True:
            start = time.perf_counter()
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            while not connection.recv(4096).endswith(b"}"):
                pass
            slowest_seconds.value = max(slowest_seconds.value, time.perf_counter() - start)
            time.sleep(0.02)


def _limit_memory(pid: int) -> None:
    process = psutil.Process(pid)
    limit = process.memory_info().data + _MEMORY_ALLOWANCE_BYTES
    process.rlimit(psutil.RLIMIT_DATA, (limit, limit))


def measure(model_path: str, limited: LimitedInput) -> list[str]:
    """Start a fresh server, print a row for each size, and return the rows that show a problem."""
    problems = []
    with (
        server_process("server", "--model-path", model_path) as server,
        ThreadPoolExecutor(limited.clients) as pool,
    ):
        _limit_memory(server.pid)
        slowest_health = multiprocessing.Value("d", 0.0)
        watcher = multiprocessing.Process(
            target=_watch_health, args=(server.port, slowest_health), daemon=True
        )
        watcher.start()
        for size in (limited.typical, 10 * limited.typical, limited.limit + 1, limited.limit):
            body = limited.body(size)
            slowest_health.value = 0.0
            with ResourceMonitor(server.pid) as monitor:
                futures = []
                for _ in range(limited.clients):
                    futures.append(pool.submit(_post, server.port, limited.path, body))
                status = max(future.result() for future in futures)
                time.sleep(0.1)
            row = (
                f"{limited.name:<30}{size:>9}  {status}  {monitor.cpu_seconds:6.2f} CPU s"
                f"{monitor.peak_growth_bytes / 1e6:6.0f} MB"
                f"  /health {1000 * slowest_health.value:4.0f} ms"
            )
            print(row, flush=True)
            if limited.is_wrong_status(size, status) or slowest_health.value >= _MAX_HEALTH_SECONDS:
                problems.append(row)
        watcher.terminate()
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the inputs whose name has this text")
    arguments = parser.parse_args()
    problems = []
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        for limited in INPUTS:
            if arguments.only in limited.name:
                problems += measure(folder, limited)
    if problems:
        raise SystemExit("\n".join(["Out of bounds:", *problems]))


if __name__ == "__main__":
    main()
