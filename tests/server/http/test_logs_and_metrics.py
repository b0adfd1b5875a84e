"""An operator can follow requests by their log lines, request ids and metrics."""

import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from server import VERSION
from server.logs import TextFormatter
from tests.support import input_processor_of
from worker.inputs.renderer import ChatRenderer

# The queries of vLLM's Grafana dashboard read these series, each with the label model_name.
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


def scrape(server):
    """Return all the samples on /metrics."""
    samples = []
    for family in text_string_to_metric_families(server.client.get("/metrics").text):
        samples.extend(family.samples)
    return samples


def post_and_log(server, caplog, path, body, **headers):
    """Send a request, and return its response and its log record."""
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
        ("/v1/moderations", {"input": "private"}, "no such route"),
    ],
)
def test_a_refusal_has_its_reason_and_none_of_the_text(
    server, caplog, monkeypatch, path, body, reason
):
    input_processor = input_processor_of(server.worker)
    leaky_template = "{{ raise_exception(messages[-1].content) }}"
    renderer = ChatRenderer(
        input_processor.tokenizer, leaky_template, None, set(), escape_control_tokens=True
    )
    monkeypatch.setattr(input_processor, "renderer", renderer)
    _, record = post_and_log(server, caplog, path, body)
    assert reason in record.fields["reason"]
    assert "private" not in TextFormatter().format(record)


@pytest.mark.parametrize(
    ("given", "kept"),
    [("trace-7", True), ("a status=200", True), ("a" * 129, False), (b"\xe9", False)],
)
def test_a_callers_id_and_the_queue_time(server, caplog, given, kept):
    body = {"prompt": "a", "max_tokens": 1}
    response, record = post_and_log(server, caplog, "/generate", body, **{"x-request-id": given})
    assert (response.headers["x-request-id"] == given) == kept
    assert record.fields["id"] == response.headers["x-request-id"]
    assert 0 <= record.fields["queue_ms"] <= record.fields["first_token_ms"]
    assert "id=a status" not in TextFormatter().format(record)


def test_vllms_dashboard_finds_its_series(server):
    def total(samples, name):
        return sum(sample.value for sample in samples if sample.name == name)

    def gain(name):
        return total(after, name) - total(before, name)

    before = scrape(server)
    server.post("/v1/completions", prompt=[5, 6, 7], max_tokens=4, n=2, ignore_eos=True)
    server.wait_until_idle()
    after = scrape(server)
    named = {
        sample.name
        for sample in after
        if sample.labels.get("model_name") == server.worker.info.model
    }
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
    assert any(sample.labels.get("finished_reason") == "length" for sample in after)
    [build] = [sample.labels for sample in after if sample.name == "tokenwell_build_info"]
    assert (build["version"], build["runner"]) == (VERSION, "fused")


def test_counters_and_histograms(server):
    def read():
        return {sample.name.removeprefix("tokenwell_"): sample.value for sample in scrape(server)}

    before = read()
    for _ in range(2):
        server.lines(input_ids=[321] * 20, max_new_tokens=5, ignore_eos=True)
    after = read()
    expected = {
        "prompt_tokens_total": 40,
        "generated_tokens_total": 10,
        "prefix_hit_tokens_total": 19,
    }
    expected |= {
        "queue_seconds_count": 2,
        "first_token_seconds_count": 2,
        "inter_token_seconds_count": 8,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    assert after["vllm:kv_cache_usage_perc"] == 0
