"""Large inputs, large replies and crowds. bench/limits.py has their times."""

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
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def optional(count):
    properties = {f"p{i}": {"type": "null"} for i in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def bound_by(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def counted(monkeypatch, owner, name):
    """The thread of each call."""
    threads, inner = [], getattr(owner, name)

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
        (COMPLETE, {"prompt": "a", "n": 32, "logprobs": 20, "max_tokens": 1500}, "--max-reply-tok"),
        (
            COMPLETE,
            {"prompt": [1] * 2000, "n": 32, "logprobs": 20, "echo": True, "stream": True},
            "--max-reply-tokens",
        ),
        (COMPLETE, {"prompt": "a", **bound_by(optional(2001))}, "the limit is 2000"),
        (COMPLETE, {"prompt": "a", "regex": "a?" * 5001}, "the limit is 5000"),
        (COMPLETE, {"prompt": "a", **bound_by({"pattern": "a?" * 5001})}, "the limit is 5000"),
        (COMPLETE, {"prompt": "a", "guided_choice": ["a" * 300_000]}, "--max-schema-size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_comes_a_refusal_that_names_it(server, path, body, named):
    server.tap.hold()  # so no answer can come from the engine
    response = server.client.post(path, json=body, timeout=20)
    assert response.status_code == 400
    assert named in response.text


def test_a_reply_without_a_length_gets_what_the_server_will_hold(tiny_llama):
    with serving(tiny_llama, max_reply_tokens=120) as live:
        body = {"messages": [HI], "n": 2, "logprobs": True, "top_logprobs": 5, "ignore_eos": True}
        assert live.post(CHAT, **body).json()["usage"]["completion_tokens"] == 20
        assert live.post(CHAT, **body, max_tokens=40, stream=True).text.count("top_logprobs") == 80


def test_a_large_reply_is_whole_and_written_off_the_event_loop(server, monkeypatch):
    spelling = counted(monkeypatch, input_processor_of(server.worker).tokenizer, "token_bytes")
    body = {"n": 8, "logprobs": True, "top_logprobs": 20, "max_tokens": 100, "ignore_eos": True}
    response = server.post(CHAT, messages=[HI], **body)
    assert int(response.headers["content-length"]) == len(response.content) > 1 << 20
    assert [len(c["logprobs"]["content"]) for c in response.json()["choices"]] == [100] * 8
    assert {thread.name.partition("_")[0] for thread in spelling} == {"asyncio"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"choice": [f"word{i}" for i in range(20_000)]}, "word19999"),
        (bound_by(optional(2000)), '{"p7": null, "p1999": null}'),
    ],
    ids=["choices", "properties"],
)
def test_a_large_format_within_the_limits_works(server, fields, text, stream):
    server.tap.say(text)
    response = server.post(COMPLETE, prompt="a", max_tokens=40, stream=stream, **fields)
    parts = [json.loads(p.removeprefix("data: ")) for p in response.text.split("\n\n") if "{" in p]
    assert "".join(part["choices"][0]["text"] for part in parts) == text


def test_a_long_chain_of_references_does_not_end_the_process(tiny_llama):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {"const": 7}}
    rules = "".join(f'a{i}: "a" a{i + 1}?\n' for i in range(2400)) + 'a2400: "a"\nstart: a0'
    groups = "".join(f'A{i}: ("a" A{i + 1})?\n' for i in range(1600)) + 'A1600: "a"\nstart: A0'
    with process(command("--model-path", tiny_llama, "--port", 0)) as (_, url):

        def text(**fields):
            body = json.dumps({"prompt": "a", "max_tokens": 4, **fields}).encode()
            return json.load(DIRECT.open(f"{url}/generate", body))["text"]

        assert text(**bound_by({"$ref": "#/$defs/0", "$defs": chain})) == "7"
        assert set(text(grammar=rules) + text(grammar=groups)) == {"a"}


def test_an_ambiguous_grammar_is_stopped_before_it_takes_the_engine(server):
    fields = {"grammar": "start: s\ns: s s s | s s | /[a-z]/", "min_tokens": 200}
    response = server.post("/generate", prompt="a", **fields)
    assert response.status_code == 400
    assert "grammar: " in response.text


def test_prompts_share_one_compilation(server, monkeypatch):
    compilations = counted(monkeypatch, input_processor_of(server.worker)._grammars, "compile")
    answers = server.post("/generate", prompt=["a"] * 64, choice=["yes"]).json()
    assert [answer["text"] for answer in answers] == ["yes"] * 64
    assert len(compilations) == 1


def test_sequences_share_their_biases_and_stop_ids(server):
    ids = range(100, 20_100)
    body = {"logit_bias": dict.fromkeys(ids, 1), "stop_token_ids": list(ids), "n": 256}
    tracemalloc.start()
    try:
        assert server.post(COMPLETE, prompt="a", max_tokens=1, **body).status_code == 200
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


def test_preparing_is_counted_and_ends_when_the_client_leaves(server, monkeypatch):
    tokenizer, held, texts = input_processor_of(server.worker).tokenizer, threading.Event(), []
    encode = tokenizer.encode_prompt

    def slow(text, *rest):
        if text.startswith("slow"):
            texts.append(text)
            held.wait(PATIENCE)
        return encode(text, *rest)

    monkeypatch.setattr(tokenizer, "encode_prompt", slow)
    body = {"prompt": ["slow"] * 50, "user": "u" * 300_000}
    try:
        connections = [connect(server, COMPLETE, body) for _ in range(6)]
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
    assert server.post(COMPLETE, prompt="a", user=body["user"]).status_code == 200
    assert texts == ["slow"]


def test_large_bodies_together_have_a_bound(tiny_llama):
    with serving(tiny_llama, max_body_size="300kB") as live:
        head = b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 300000\r\n\r\n"
        stalled = [socket.create_connection(("127.0.0.1", live.port)) for _ in range(32)]
        for connection in stalled:
            connection.sendall(head + b" " * 299_999)
        wait_for(lambda: live.server.state.large_body_bytes == 32 * 299_999)
        large = {"prompt": "a", "max_tokens": 1, "user": "u" * 280_000}
        assert live.post("/generate", **large).status_code == 429
        assert live.post("/generate", prompt="a", max_tokens=1).status_code == 200
        for connection in stalled:
            connection.close()
        live.wait_until_idle()
        assert live.post("/generate", **large).status_code == 200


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


@pytest.mark.parametrize("which", ["-Sn", "-n"])
def test_more_connections_than_open_files(tiny_llama, tmp_path, which):
    serve = command("--model-path", tiny_llama, "--port", 0, "--log-level", "warning")
    limited = ["sh", "-c", f'ulimit {which} 256 && exec "$@" 2>{tmp_path}/log', "-", *serve]
    with process(limited) as (_, url):
        address = ("127.0.0.1", int(url.rpartition(":")[2]))
        idle = [socket.create_connection(address, PATIENCE) for _ in range(400)]
        assert DIRECT.open(f"{url}/health", timeout=10).status == 200
        for connection in idle:
            connection.close()
    lines = (tmp_path / "log").read_text().splitlines()
    lines = [line for line in lines if "WARNING" in line or "ERROR" in line]
    assert ["ulimit -n" in line for line in lines] == [True] * (which == "-n")
