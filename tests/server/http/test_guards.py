"""The server guards itself with an API key, origin checks, timeouts and size limits."""

import json
import logging
import socket
from contextlib import suppress

import anthropic
import openai
import pytest

from server.commands.serve import log_api_key_status
from server.logs import JsonFormatter
from server.settings import Settings
from tests import support
from tests.live import serving
from tests.server.clients import QUESTION, anthropic_messages, openai_client
from tests.support import start, wait_for

KEY = "a-long-secret"
BEARER = {"Authorization": f"Bearer {KEY}"}
HI = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def guarded(tiny_llama):
    flags = {"max_body_size": "2kB", "max_queue": 2, "max_batch_size": 1, "client_timeout": 0.5}
    flags |= {"api_key": KEY, "cors_origins": "https://app.example", "served_model_name": "well"}
    with serving(tiny_llama, **flags) as live:
        yield live


def send_raw(server, data):
    """Send the text, and return all that the server says before it closes the connection."""
    with socket.create_connection(("127.0.0.1", server.port), support.PATIENCE) as connection:
        connection.sendall(data.encode())
        return connection.makefile("rb").read().decode()


HEAD = f"POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"


@pytest.mark.parametrize(
    ("rest", "status", "flag"),
    [
        ("Content-Length: 2001\r\n\r\n", 413, "--max-body-size"),
        (f"Transfer-Encoding: chunked\r\n\r\n7d1\r\n{' ' * 2001}\r\n", 413, "--max-body-size"),
        ("Content-Length: 10\r\n\r\n{", 408, "--client-timeout"),
    ],
    ids=["declared", "undeclared", "stalled"],
)
def test_an_upload_that_is_too_large_or_too_slow_is_refused(guarded, rest, status, flag):
    answer = send_raw(guarded, HEAD + rest)
    assert answer.startswith(f"HTTP/1.1 {status}") and flag in answer


def test_unfinished_headers_are_dropped(guarded):
    assert send_raw(guarded, HEAD) == ""


def test_a_reader_that_never_reads_is_dropped(guarded):
    body = json.dumps({"prompt": "Hi", "logprobs": 20, "ignore_eos": True, "max_new_tokens": 2000})
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", guarded.port))
        wait_for(lambda: guarded.server.server_state.connections)
        for protocol in list(guarded.server.server_state.connections):
            protocol.transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDBUF, 1024
            )
        head = HEAD.replace("/generate", "/generate_stream")
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: guarded.load().running)
        guarded.wait_until_idle()
    assert 'outcome="disconnected",status="200"} 1.0' in guarded.client.get("/metrics").text


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"x": json.loads("[" * 64 + "]" * 64)}, "--max-json-depth"),
        ({"prompt": ["a", "b"], "n": 129}, "--max-sequences"),
        ({"stop": ["a"] * 65}, "--max-stop-strings"),
        ({"stop": "a" * 1025}, "--max-stop-length"),
        ({"choice": ["a" * 300_000]}, "--max-schema-size"),
    ],
)
def test_limits_name_their_flag(server, fields, flag):
    response = server.post("/v1/completions", **{**HI, **fields})
    assert response.status_code == 400
    assert flag in response.text


def test_very_deep_json_is_refused(server):
    assert "--max-json-depth" in server.client.post("/generate", content="[" * 200_000).text


def test_a_full_queue_is_a_429(guarded):
    guarded.tap.hold()
    streams = [start(guarded.worker, "Hi", 2) for _ in range(3)]
    response = guarded.client.post("/v1/completions", json=HI, headers=BEARER)
    metrics = guarded.client.get("/metrics").text
    guarded.tap.reset()
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert "--max-queue" in response.text
    assert 'vllm:num_requests_waiting{model_name="well"} 2.0' in metrics
    assert 'vllm:num_requests_running{model_name="well"} 1.0' in metrics
    assert [len(list(stream)) for stream in streams] == [2, 2, 2]


def test_the_key_guards_all_but_the_public_paths(guarded):
    client = guarded.client
    paths = [*client.get("/openapi.json", headers=BEARER).json()["paths"], "/docs", "/", "/health/"]
    public = {path for path in paths if client.get(path).status_code != 401}
    assert public == {"/", "/docs", "/health", "/metrics"}
    assert client.get("/assets/%2e%2e/info").status_code == 404
    assert client.post("/markdown", json={"text": "a"}).status_code == 401
    for value in (KEY, f"Bearer {KEY}x", "Bearer ", f"Basic {KEY}", "Bearer é".encode()):
        assert client.get("/info", headers={"Authorization": value.strip()}).status_code == 401
    assert client.get("/info", headers={"Host": "x/health?"}).status_code == 401
    assert client.get("/info", headers=BEARER).status_code == 200


def test_only_the_served_name_is_served(guarded):
    for name, status in (("well", 200), (support.GPT2, 404)):
        response = guarded.client.post(
            "/v1/completions", json={**HI, "model": name}, headers=BEARER
        )
        assert response.status_code == status


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("http://localhost:1", "localhost:1", 200),
        ("http://[::1]:1", "[::1]:1", 200),
        ("http://localhost:2", "localhost:1", 403),
        ("https://evil.example", "localhost:1", 403),
        ("http://rebound.example:1", "rebound.example:1", 403),
        ("null", "localhost:1", 403),
    ],
)
def test_a_foreign_page_cannot_drive_the_server(server, origin, host, status):
    response = server.client.post(
        "/v1/completions", json=HI, headers={"Origin": origin, "Host": host}
    )
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_a_named_origin_gets_cors(guarded):
    origin = {"Origin": "https://app.example"}
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for response in (
        guarded.client.options("/v1/completions", headers=origin | preflight),
        guarded.client.post("/v1/completions", json=HI, headers=origin | BEARER),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (
            200,
            origin["Origin"],
        )


def test_one_log_line_without_key_or_prompt(guarded, caplog):
    guarded.wait_until_idle()  # An earlier request may have yet to log.
    caplog.clear()
    caplog.set_level(logging.DEBUG, "server")
    body = {"prompt": "private words", "max_tokens": 3, "ignore_eos": True}
    response = guarded.client.post("/v1/completions?q=private", json=body, headers=BEARER)
    guarded.wait_until_idle()
    [text] = [JsonFormatter().format(r) for r in caplog.records if r.name.startswith("server")]
    line = json.loads(text)
    assert (line["id"], line["outcome"]) == (response.headers["x-request-id"], "length")
    assert (line["prompt_tokens"], line["completion_tokens"]) == (2, 3)
    assert "private" not in text and KEY not in text


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", KEY, False), ("::1", None, False)],
)
def test_an_open_server_without_a_key_is_pointed_out(caplog, host, key, warns):
    log_api_key_status(Settings(host=host, api_key=key))
    assert ("no --api-key" in caplog.text) == warns


def test_an_idle_connection_outlasts_the_client_timeout(guarded):
    def request_health(connection):
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        response = b""
        while not response.endswith(b"}"):
            chunk = connection.recv(999)
            assert chunk
            response += chunk

    assert guarded.server.config.timeout_keep_alive > 60
    address = ("127.0.0.1", guarded.port)
    with socket.create_connection(address, support.PATIENCE) as used:
        request_health(used)
        silent = socket.create_connection(address, support.PATIENCE)
        with silent, suppress(ConnectionError):
            assert silent.recv(1) == b""  # It was dropped, so the client timeout has passed.
        request_health(used)


def test_the_sdks_understand_a_wrong_key_and_a_wrong_model_name(guarded):
    body = {"messages": QUESTION, "max_tokens": 1}
    assert anthropic_messages(guarded, KEY).create(model="well", **body).model == "well"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic_messages(guarded).count_tokens(model="well", messages=QUESTION)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        anthropic_messages(guarded, KEY).create(model="other", **body)
    with pytest.raises(openai.AuthenticationError):
        openai_client(guarded).responses.create(model="well", input="a")
