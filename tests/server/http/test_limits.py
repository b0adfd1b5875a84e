"""The server survives large inputs, large replies and crowds. bench/limits.py times them."""

import contextlib
import http.client
import json
import socket
import threading
import tracemalloc
import urllib.error
import urllib.request

import pytest

from tests.live import DIRECT, command, connect, process, serving
from tests.support import PATIENCE, input_processor_of, wait_for

HI = {"role": "user", "content": "a"}
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def limited(tiny_llama):
    with serving(tiny_llama, max_reply_tokens=120, max_body_size="300kB") as live:
        yield live


@contextlib.contextmanager
def server_process(model, ulimit_flag, log_path):
    """Run a server in its own process, with a limit of 256 open files. Yield its URL."""
    serve = command("--model-path", model, "--port", 0, "--log-level", "warning")
    script = f'ulimit {ulimit_flag} 256 && exec "$@" 2>{log_path}'
    with process(["sh", "-c", script, "-", *serve]) as (_, url):
        yield url


def open_many_connections(url):
    """Check that the server answers while 400 idle connections have been opened to it."""
    address = ("127.0.0.1", int(url.rpartition(":")[2]))
    idle = [socket.create_connection(address, PATIENCE) for _ in range(400)]
    assert DIRECT.open(f"{url}/health", timeout=10).status == 200
    for connection in idle:
        connection.close()


def warnings_in(log_path):
    lines = log_path.read_text().splitlines()
    return [line for line in lines if "WARNING" in line or "ERROR" in line]


def schema_with_optional_properties(count):
    properties = {f"p{i}": {"type": "null"} for i in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def record_calling_threads(monkeypatch, owner, name):
    """Return a list that gets the thread of each call of this method."""
    threads = []
    inner = getattr(owner, name)

    def spy(*args, **kwargs):
        threads.append(threading.current_thread())
        return inner(*args, **kwargs)

    monkeypatch.setattr(owner, name, spy)
    return threads


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/tokenize", {"prompt": "word " * 200_001}, "--max-tokenize-size"),
        ("/tokenize", {"messages": [{**HI, "content": "é" * 500_001}]}, "--max-tokenize-size"),
        (CHAT, {"messages": [HI] * 10_001}, "--max-messages"),
        ("/generate", {"input_ids": [1] * 1_050_001}, "--max-json-values"),
        (
            COMPLETIONS,
            {"prompt": "a", "n": 32, "logprobs": 20, "max_tokens": 1500},
            "--max-reply-tok",
        ),
        (
            COMPLETIONS,
            {"prompt": [1] * 2000, "n": 32, "logprobs": 20, "echo": True, "stream": True},
            "--max-reply-tokens",
        ),
        (
            COMPLETIONS,
            {"prompt": "a", **with_schema(schema_with_optional_properties(2001))},
            "The limit is 2000",
        ),
        (COMPLETIONS, {"prompt": "a", "regex": "a?" * 5001}, "the limit is 5000"),
        (
            COMPLETIONS,
            {"prompt": "a", **with_schema({"pattern": "a?" * 5001})},
            "the limit is 5000",
        ),
        (COMPLETIONS, {"prompt": "a", "guided_choice": ["a" * 300_000]}, "--max-schema-size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_comes_a_refusal_that_names_it(server, path, body, named):
    server.tap.hold()  # so no answer can come from the engine
    response = server.client.post(path, json=body, timeout=20)
    assert response.status_code == 400
    assert named in response.text


@pytest.mark.slow
def test_a_reply_without_a_length_gets_what_the_server_will_hold(limited):
    body = {"messages": [HI], "n": 2, "logprobs": True, "top_logprobs": 5, "ignore_eos": True}
    assert limited.post(CHAT, **body).json()["usage"]["completion_tokens"] == 20
    assert limited.post(CHAT, **body, max_tokens=40, stream=True).text.count("top_logprobs") == 80


def test_a_large_reply_is_whole_and_written_off_the_event_loop(server, monkeypatch):
    threads = record_calling_threads(
        monkeypatch, input_processor_of(server.worker).tokenizer, "token_bytes"
    )
    body = {"n": 8, "logprobs": True, "top_logprobs": 20, "max_tokens": 100, "ignore_eos": True}
    response = server.post(CHAT, messages=[HI], **body)
    assert int(response.headers["content-length"]) == len(response.content) > 1 << 20
    assert [len(c["logprobs"]["content"]) for c in response.json()["choices"]] == [100] * 8
    assert {thread.name.partition("_")[0] for thread in threads} == {"asyncio"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"choice": [f"word{i}" for i in range(20_000)]}, "word19999"),
        (with_schema(schema_with_optional_properties(2000)), '{"p7": null, "p1999": null}'),
    ],
    ids=["choices", "properties"],
)
def test_a_large_format_within_the_limits_works(server, fields, text, stream):
    server.tap.say(text)
    response = server.post(COMPLETIONS, prompt="a", max_tokens=40, stream=stream, **fields)
    parts = [json.loads(p.removeprefix("data: ")) for p in response.text.split("\n\n") if "{" in p]
    assert "".join(part["choices"][0]["text"] for part in parts) == text


@pytest.mark.slow
def test_an_ambiguous_grammar_is_stopped_before_it_takes_the_engine(server):
    fields = {"grammar": "start: s\ns: s s s | s s | /[a-z]/", "min_tokens": 200}
    response = server.post("/generate", prompt="a", **fields)
    assert response.status_code == 400
    assert "grammar: " in response.text


def test_prompts_share_one_compilation(server, monkeypatch):
    compilations = record_calling_threads(
        monkeypatch, input_processor_of(server.worker)._grammar_backend, "compile"
    )
    answers = server.post("/generate", prompt=["a"] * 64, choice=["yes"]).json()
    assert [answer["text"] for answer in answers] == ["yes"] * 64
    assert len(compilations) == 1


@pytest.mark.slow
def test_sequences_share_their_biases_and_stop_ids(server):
    ids = range(100, 20_100)
    body = {"logit_bias": dict.fromkeys(ids, 1), "stop_token_ids": list(ids), "n": 256}
    tracemalloc.start()
    try:
        assert server.post(COMPLETIONS, prompt="a", max_tokens=1, **body).status_code == 200
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


def test_preparing_is_counted_and_ends_when_the_client_leaves(server, monkeypatch):
    tokenizer = input_processor_of(server.worker).tokenizer
    held = threading.Event()
    texts = []
    encode = tokenizer.encode_prompt

    def slow(text, *rest):
        if text.startswith("slow"):
            texts.append(text)
            held.wait(PATIENCE)
        return encode(text, *rest)

    monkeypatch.setattr(tokenizer, "encode_prompt", slow)
    body = {"prompt": ["slow"] * 50, "user": "u" * 300_000}
    try:
        connections = [connect(server, COMPLETIONS, body) for _ in range(6)]
        wait_for(
            lambda: (
                "} 6.0"
                in server.client.get("/metrics").text.split("num_requests_waiting{")[1][:200]
            )
        )
        assert len(server.lines(prompt="quick", max_new_tokens=1)) == 1
        for connection in connections:
            connection.close()
        wait_for(lambda: not server.server.state.open_requests)
    finally:
        held.set()
    assert server.post(COMPLETIONS, prompt="a", user=body["user"]).status_code == 200
    assert texts == ["slow"]


@pytest.mark.slow
def test_large_bodies_together_have_a_bound(limited):
    head = b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 300000\r\n\r\n"
    stalled = [socket.create_connection(("127.0.0.1", limited.port)) for _ in range(32)]
    for connection in stalled:
        connection.sendall(head + b" " * 299_999)
    wait_for(lambda: limited.server.state.large_body_bytes == 32 * 299_999)
    large = {"prompt": "a", "max_tokens": 1, "user": "u" * 280_000}
    assert limited.post("/generate", **large).status_code == 429
    assert limited.post("/generate", prompt="a", max_tokens=1).status_code == 200
    for connection in stalled:
        connection.close()
    limited.wait_until_idle()
    assert limited.post("/generate", **large).status_code == 200


@pytest.mark.parametrize(("origin", "status"), [({}, 413), ({"Origin": "http://a.example"}, 403)])
def test_a_client_that_sends_all_before_reading_gets_the_refusal(server, origin, status):
    body = b" " * 8_000_001
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.request("POST", "/generate", body, origin)
    assert connection.getresponse().status == status
    connection.close()
    with pytest.raises(urllib.error.HTTPError) as caught:  # this one asks for the connection's end
        DIRECT.open(urllib.request.Request(f"{server.url}/generate", body, origin))
    assert caught.value.code == status


@pytest.mark.slow
def test_idle_connections_are_dropped_at_the_hard_limit_on_open_files(tiny_llama, tmp_path):
    with server_process(tiny_llama, "-n", tmp_path / "log") as url:
        open_many_connections(url)
    [warning] = warnings_in(tmp_path / "log")
    assert "ulimit -n" in warning


@pytest.mark.slow
def test_a_process_outlasts_a_soft_file_limit_and_long_chains_of_references(tiny_llama, tmp_path):
    """Both need a process of their own, which is slow to start, so they share one."""
    with server_process(tiny_llama, "-Sn", tmp_path / "log") as url:
        open_many_connections(url)
        assert warnings_in(tmp_path / "log") == []
        check_long_chains_of_references(url)


def check_long_chains_of_references(url):
    """Check grammars that are deep enough to overflow a thread's stack, and so end the process."""
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {"const": 7}}
    rules = "".join(f'a{i}: "a" a{i + 1}?\n' for i in range(2400)) + 'a2400: "a"\nstart: a0'
    groups = "".join(f'A{i}: ("a" A{i + 1})?\n' for i in range(1600)) + 'A1600: "a"\nstart: A0'

    def text(**fields):
        body = json.dumps({"prompt": "a", "max_tokens": 4, **fields}).encode()
        return json.load(DIRECT.open(f"{url}/generate", body))["text"]

    assert text(**with_schema({"$ref": "#/$defs/0", "$defs": chain})) == "7"
    assert set(text(grammar=rules) + text(grammar=groups)) == {"a"}
