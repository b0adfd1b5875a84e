"""What an operator sees: log lines, request ids and metrics."""

import json
import logging
import socket
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from server import VERSION
from server.logs import TextFormatter
from tests.live import serving
from tests.support import PATIENCE, input_processor_of
from worker.inputs.renderer import ChatRenderer

# What the queries of vLLM's Grafana dashboard read, each with the label model_name.
DASHBOARD = """
    e2e_request_latency_seconds_bucket e2e_request_latency_seconds_sum
    e2e_request_latency_seconds_count prompt_tokens_total generation_tokens_total
    inter_token_latency_seconds_bucket inter_token_latency_seconds_sum
    inter_token_latency_seconds_count num_requests_running num_requests_waiting
    time_to_first_token_seconds_bucket time_to_first_token_seconds_sum
    time_to_first_token_seconds_count kv_cache_usage_perc request_prompt_tokens_bucket
    request_generation_tokens_bucket request_success_total request_queue_time_seconds_sum
    request_prefill_time_seconds_sum request_decode_time_seconds_sum
    request_max_num_generation_tokens_sum
"""


def line_for(server, caplog, path, body, **headers):
    server.wait_until_idle()
    caplog.clear()
    caplog.set_level(logging.INFO, "server")
    response = server.client.post(path, content=json.dumps(body), headers=headers)
    server.wait_until_idle()
    [record] = [record for record in caplog.records if record.name == "server.requests"]
    return response, record


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/generate", {"prompt": "private", "top_p": 3}, "top_p: Input should be less"),
        ("/v1/completions", {"prompt": "private " * 3000}, "the context holds 2048"),
        ("/generate", {"prompt": "a", "regex": "private("}, "regex: it cannot be enforced"),
        ("/generate", {"messages": [{"role": "user", "content": "private"}]}, "template refuses"),
        ("/v1/embeddings", {"input": "private"}, "no such route"),
    ],
)
def test_a_refusal_has_its_reason_and_none_of_the_text(
    server, caplog, monkeypatch, path, body, reason
):
    input_processor, tells = (
        input_processor_of(server.worker),
        "{{ raise_exception(messages[-1].content) }}",
    )
    monkeypatch.setattr(
        input_processor,
        "chat",
        ChatRenderer(input_processor.tokenizer, tells, None, set(), literal=True),
    )
    _, record = line_for(server, caplog, path, body)
    assert reason in record.fields["reason"]
    assert "private" not in TextFormatter().format(record)


@pytest.mark.parametrize(
    ("given", "kept"),
    [("trace-7", True), ("a status=200", True), ("a" * 129, False), (b"\xe9", False)],
)
def test_a_callers_id_and_the_queue_time(server, caplog, given, kept):
    body = {"prompt": "a", "max_tokens": 1}
    response, record = line_for(server, caplog, "/generate", body, **{"x-request-id": given})
    assert (response.headers["x-request-id"] == given) == kept
    assert record.fields["id"] == response.headers["x-request-id"]
    assert 0 <= record.fields["queue_ms"] <= record.fields["first_token_ms"]
    assert "id=a status" not in TextFormatter().format(record)


def test_vllms_dashboard_finds_its_series(server):
    def scrape():
        families = text_string_to_metric_families(server.client.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def gain(name):
        return sum(s.value for s in after if s.name == name) - sum(
            s.value for s in before if s.name == name
        )

    before = scrape()
    server.post("/v1/completions", prompt=[5, 6, 7], max_tokens=4, n=2, ignore_eos=True)
    server.wait_until_idle()
    after = scrape()
    named = {s.name for s in after if s.labels.get("model_name") == server.worker.info.model}
    assert {f"vllm:{name}" for name in DASHBOARD.split()} - named == set()
    assert gain("vllm:generation_tokens_total") == gain("tokenwell_generated_tokens_total") == 8
    assert gain("vllm:request_generation_tokens_sum") == 8
    assert gain("vllm:request_prompt_tokens_sum") == gain("vllm:prompt_tokens_total") == 6
    assert gain("vllm:request_max_num_generation_tokens_sum") == 4
    parts = [
        gain(f"vllm:request_{part}_time_seconds_sum") for part in ("queue", "prefill", "decode")
    ]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(gain("vllm:e2e_request_latency_seconds_sum"))
    assert any(s.labels.get("finished_reason") == "length" for s in after)
    [build] = [s.labels for s in after if s.name == "tokenwell_build_info"]
    assert (build["version"], build["runner"]) == (VERSION, "fused")


def test_an_idle_connection_outlasts_the_client_timeout(tiny_llama):
    def ask(connection):
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        answer = b""
        while not answer.endswith(b"}"):
            answer += (more := connection.recv(999))
            assert more

    with serving(tiny_llama, client_timeout=0.3) as live:
        assert live.server.config.timeout_keep_alive > 60
        address = ("127.0.0.1", live.port)
        with socket.create_connection(address, PATIENCE) as used:
            ask(used)
            with socket.create_connection(address, PATIENCE) as silent, suppress(ConnectionError):
                assert silent.recv(1) == b""  # dropped, so that much time has passed
            ask(used)
