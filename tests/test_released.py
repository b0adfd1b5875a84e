"""Everything here has been released, and must keep working. Add to these lists; never remove."""

import argparse
import dataclasses
import importlib
import inspect
import json
import subprocess
import sys
import tomllib

import pytest

import streaming
import worker
from server.cli import main
from server.flags import parse_settings
from server.settings import CheckSettings, RaySettings, Settings
from tests.support import ROOT

MODEL_FLAGS = (
    "model-path=m revision=r dtype=nf4 device=cuda:0,cuda:1 no-trust-remote-code max-memory=8GiB "
    "kv-cache-size=512MB max-model-len=64 max-batch-size=2 max-step-tokens=9 threads=1 "
    "runner=generic kernels=torch no-startup-checks chat-template=t allow-control-tokens "
    "max-queue=5"
)
SERVER_FLAGS = (
    "host=::1 port=0 served-model-name=n api-key=k cors-origins=a,b shutdown-grace=1 "
    "step-timeout=2 log-format=json log-level=debug max-body-size=2000 max-json-depth=9 "
    "max-sequences=3 max-stop-strings=4 max-stop-length=5 max-schema-size=1kB client-timeout=6"
)
RAY_FLAGS = (
    "replicas=2 max-replicas=3 target-requests=4 gpus-per-replica=0.5 cpus-per-replica=2 "
    "ray-address=a"
)
SAMPLING = (
    "temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty "
    "logit_bias seed stop stop_token_ids ignore_eos min_tokens response_format regex choice"
)
GENERATE = f"{SAMPLING} prompt input_ids messages chat_template_kwargs max_new_tokens logprobs"
OPENAI = f"{SAMPLING} model n stream stream_options max_tokens max_completion_tokens logprobs"
REQUEST_FIELDS = {
    "/generate_stream": GENERATE,
    "/generate": GENERATE,
    "/v1/completions": f"{OPENAI} prompt echo add_special_tokens",
    "/v1/chat/completions": f"{OPENAI} messages top_logprobs tools tool_choice "
    "parallel_tool_calls reasoning_effort chat_template_kwargs",
    "/tokenize": "prompt add_special_tokens messages",
    "/detokenize": "tokens",
}
RESPONSE_FIELDS = {
    "/health": "status",
    "/info": "model revision dtype device runner runner_reason kernels threads context_length "
    "batching max_batch_size chat_template weight_bytes cache_bytes shims checks",
    "/tokenizer_info": "eos_token bos_token pad_token chat_template",
    "/v1/models": "object data",
    "/v1/models/any": "id object created owned_by max_model_len",
    "/generate_stream": "token_id text error_code finish_reason usage",
    "/generate": "text token_ids finish_reason usage error_code",
    "/v1/completions": "id object created model choices usage",
    "/v1/chat/completions": "id object created model choices usage",
    "/tokenize": "tokens count max_model_len",
    "/detokenize": "prompt",
}
METRICS = (
    "vllm:num_requests_waiting vllm:num_requests_running vllm:kv_cache_usage_perc "
    "tokenwell_queue_seconds tokenwell_first_token_seconds tokenwell_inter_token_seconds "
    "tokenwell_prompt_tokens_total tokenwell_generated_tokens_total tokenwell_preemptions_total "
    "tokenwell_prefix_hit_tokens_total tokenwell_sequences_total tokenwell_requests_total"
)
RECORDS = {
    "TokenEvent": "token_id text finish_reason usage score prompt_scores",
    "TokenScore": "token_id logprob top",
    "Usage": "prompt_tokens completion_tokens cached_tokens",
}
BENCHMARKS = ("chart", "compare", "overhead", "quality", "real_size", "side_by_side", "soak")


def missing_names(released, present):
    return [name for name in released.split() if name not in present]


def test_the_library():
    for name in ("LoadError", "RequestError", "GenerationError"):
        assert issubclass(getattr(worker, name), worker.TokenwellError)
    assert list(inspect.signature(worker.ModelWorker).parameters)[:3] == [
        "model_path",
        "dtype",
        "device",
    ]
    assert not missing_names("generate generate_stream close __enter__", dir(worker.ModelWorker))
    assert not missing_names("close __enter__ __iter__ __aiter__", dir(streaming.TokenStreamer))
    assert not missing_names(GENERATE, worker.GenerateRequest.model_fields)
    assert worker.GenerateRequest(prompt="a", max_tokens=3).max_new_tokens == 3
    for name, released in RECORDS.items():
        fields = [field.name for field in dataclasses.fields(getattr(streaming, name))]
        assert fields[: len(released.split())] == released.split()


@pytest.mark.parametrize(
    ("cls", "command_flags"), [(Settings, ""), (CheckSettings, "json"), (RaySettings, RAY_FLAGS)]
)
def test_each_flag_and_its_variable(cls, command_flags, tmp_path, monkeypatch):
    def parse(*arguments):
        return parse_settings(cls, list(arguments), argparse.ArgumentParser())

    monkeypatch.chdir(tmp_path)
    for flag in f"{MODEL_FLAGS} {SERVER_FLAGS} {command_flags}".split():
        by_flag = parse(f"--{flag}")
        name, _, value = flag.partition("=")
        assert by_flag != parse(), flag
        if flag != "json":
            variable = "TOKENWELL_" + name.removeprefix("no-").upper().replace("-", "_")
            with monkeypatch.context() as patch:
                patch.setenv(variable, value or str(not name.startswith("no-")))
                assert parse() == by_flag, variable


def test_the_routes(server):
    paths = server.client.get("/openapi.json").json()["paths"]
    for path, released in RESPONSE_FIELDS.items():
        if path in REQUEST_FIELDS:
            media = paths[path]["post"]["requestBody"]["content"]["application/json"]
            assert not missing_names(REQUEST_FIELDS[path], media["schema"]["properties"])
            response = server.post(path, **media["example"])
        else:
            response = server.client.get(path)
        assert not missing_names(released, json.loads(response.text.splitlines()[-1]))
    assert not missing_names(METRICS, server.client.get("/metrics").text)
    assert not missing_names(RESPONSE_FIELDS["/info"], dir(server.worker.info))
    assert [server.client.get(path).status_code for path in ("/", "/docs")] == [200, 200]


@pytest.mark.slow
def test_the_commands():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts["tokenwell"] == f"{main.__module__}:{main.__name__}" == "server.cli:main"
    for command in ([], ["serve"], ["check"], ["ray"]):
        arguments = [sys.executable, "-m", "server", *command, "--help"]
        assert b"--model-path" in subprocess.check_output(arguments, cwd=ROOT)
    for name in BENCHMARKS:
        assert callable(importlib.import_module(f"bench.{name}").main)
