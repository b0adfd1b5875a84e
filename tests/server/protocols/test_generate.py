"""These tests drive /generate_stream and /generate on a real uvicorn server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import support
from tests.live import connect
from tests.support import input_processor_of, wait_for
from worker.request_types.limits import RequestLimits

LONG = {"max_new_tokens": 2000, "max_tokens": 2000, "ignore_eos": True}


def test_each_line_is_a_token_and_the_last_is_the_end_of_text(server):
    server.tap.say(" Paris 🙂你")
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    body = b'\xef\xbb\xbf{"prompt": "Hi", "top_p": "0.5", "seed": null, "stop": null}'
    response = server.client.post("/generate_stream", content=body, headers=headers)
    lines = list(map(json.loads, response.text.splitlines()))
    assert response.headers["content-type"] == "application/x-ndjson"
    assert lines[0] == {"token_id": 7042, "text": " Paris", "error_code": 0}
    assert "".join(line["text"] for line in lines) == " Paris 🙂你"
    usage = {"prompt_tokens": 1, "completion_tokens": len(lines), "cached_tokens": 0}
    assert lines[-1] == {
        "token_id": 2,
        "text": "",
        "error_code": 0,
        "finish_reason": "stop",
        "usage": usage,
    }


def test_the_library_yields_the_same_lines(server):
    for body in ({"prompt": "Hi", "max_new_tokens": 5}, {"prompt": ""}):
        expected = server.post("/generate_stream", **body).content
        assert b"".join(server.worker.generate_stream(body)) == expected


def test_each_token_is_flushed_at_once(server):
    server.tap.hold()
    with connect(server, "/generate_stream", {"prompt": "Hi", **LONG}) as connection:
        received = b""
        for count in (1, 2, 3):
            server.tap.allow(1)
            while received.count(b"token_id") < count:
                received += connection.recv(4096)
        assert b"x-accel-buffering: no" in received


def test_the_three_forms_of_prompt_and_the_whole_answer(server):
    text = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>assistant\n"
    ids = server.post("/tokenize", prompt=text).json()["tokens"]
    assert ids[0] == 1
    forms = [
        {"prompt": text},
        {"input_ids": ids},
        {"messages": [{"role": "system", "content": "Be brief."}]},
    ]
    answers = []
    for form in forms:
        answers.append([line["token_id"] for line in server.lines(max_new_tokens=6, **form)])
    whole = server.post("/generate", prompt=["Hi", text], max_new_tokens=6).json()
    assert answers == [whole[1]["token_ids"]] * 3
    assert whole[0] == server.post("/generate", prompt="Hi", max_new_tokens=6).json()
    assert (whole[0]["text"], whole[0]["finish_reason"]) == (
        server.text(prompt="Hi", max_new_tokens=6),
        "length",
    )


@pytest.mark.parametrize(
    ("fields", "text", "finish"),
    [
        ({"stop": "wo thr"}, "one t", "stop"),
        ({"stop": ["nowhere", "two four"]}, "one two three", "stop"),
        ({"stop": "two three!", "max_new_tokens": 2}, "one two", "length"),
        ({"stop_token_ids": [827], "ignore_eos": True}, "one", "stop"),
        ({"ignore_eos": True, "max_new_tokens": 9}, "one two three", "length"),
        ({"max_tokens": 1}, "one", "length"),
        ({"stop": "one", "min_tokens": 2}, "one two three", "stop"),
    ],
)
def test_stopping(server, fields, text, finish):
    server.tap.say("one two three")
    lines = server.lines(prompt="Hi", **fields)
    assert ("".join(line["text"] for line in lines), lines[-1]["finish_reason"]) == (text, finish)


def test_an_id_beyond_the_tokenizer_cannot_break_the_stream(server):
    server.tap.say([827, 49200, 827])
    assert server.text(prompt="Hi") == " two two"


@pytest.mark.slow
def test_the_checkpoints_defaults_and_all_its_end_tokens(load, tmp_path):
    folder, _ = support.save_tiny(tmp_path, "llama")

    def engine_request(saved, **fields):
        (folder / "generation_config.json").write_text(json.dumps(saved))
        request = support.GenerateRequest(prompt="a", **fields).to_generation_request()
        return load(folder).client.prepare(request, RequestLimits()).engine_requests[0]

    plain = engine_request({"eos_token_id": [7, 8], "temperature": 0.3})
    assert (plain.sampling.temperature, plain.max_tokens) == (0, 256)
    assert plain.stopping.token_ids == {2, 7, 8}
    asked = engine_request({}, top_p=0.9).sampling
    assert (asked.temperature, asked.top_k) == (1, 50)
    from_checkpoint = engine_request(
        {"do_sample": True, "top_k": 7, "top_p": 0.1, "repetition_penalty": 1.2}
    ).sampling
    assert (
        from_checkpoint.temperature,
        from_checkpoint.top_p,
        from_checkpoint.top_k,
        from_checkpoint.repetition_penalty,
    ) == (1, 1, 7, 1.2)


def test_a_seed_gives_the_same_tokens_among_other_requests(server):
    def text(seed):
        return server.text(prompt="Hi", seed=seed, temperature=1.5, max_new_tokens=40)

    alone = text(5)
    with ThreadPoolExecutor(8) as pool:
        crowded = list(pool.map(text, [5, 6, None, 5, 7, None, 8, 5]))
    assert [result == alone for result in crowded] == [1, 0, 0, 1, 0, 0, 0, 1]


@pytest.mark.parametrize("path", ["/generate_stream", "/generate", "/v1/completions"])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"", "not valid JSON"),
        (b'["a"]', "JSON object"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "\\ud83d"}', "prompt: text is not valid Unicode"),
        (b'{"prompt": "a", "stop": ["\\udc00"]}', "stop: text is not valid Unicode"),
        (b'{"prompt": ""}', "prompt: it is empty"),
        (b"{}", "prompt"),
        (b'{"prompt": 5}', "prompt"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature"),
        (b'{"prompt": "a", "temperature": -1}', "temperature"),
        (b'{"prompt": "a", "top_p": 1.5}', "top_p"),
        (b'{"prompt": "a", "top_k": true}', "top_k"),
        (b'{"prompt": "a", "seed": "soon"}', "seed"),
        (b'{"prompt": "a", "seed": 1e30}', "seed"),
        (b'{"prompt": "a", "stop_token_ids": [49216]}', "stop_token_ids: token id 49216"),
        (b'{"prompt": "a", "logit_bias": {"-1": 1}}', "logit_bias: token id -1"),
        (b'{"prompt": "a", "regex": "("}', "regex: it cannot be enforced"),
        (b'{"prompt": "' + b" a" * 2049 + b'"}', "2049 tokens, and the context holds 2048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_a_400_that_names_the_cause(server, path, body, named):
    steps = server.tap.steps
    response = server.client.post(path, content=body)
    error = response.json()
    assert response.status_code == 400
    assert named in (error["error"]["message"] if "v1" in path else error["text"])
    assert ("v1" in path or error["error_code"] == 1) and server.tap.steps == steps


def test_token_ids_are_checked(server):
    for ids in ([-1], [5, 49216], [10**30], []):
        assert "input_ids" in server.post("/generate_stream", input_ids=ids).json()["text"]


@pytest.mark.parametrize(("length", "count"), [(2040, 8), (2048, 1)])
def test_a_prompt_that_fits_generates_up_to_the_limit(server, length, count):
    lines = server.lines(input_ids=[9] * length, **LONG)
    assert (len(lines), lines[-1]["finish_reason"]) == (count, "length")


def test_megabytes_of_prompt_are_refused_without_being_tokenized(server, monkeypatch):
    tokenizer = input_processor_of(server.worker).tokenizer
    encode = tokenizer.encode
    sizes = []

    def measuring_encode(text, *args, **kwargs):
        sizes.append(len(text))
        return encode(text, *args, **kwargs)

    monkeypatch.setattr(tokenizer, "encode", measuring_encode)
    text = "word " * 1_000_000
    for body in ({"prompt": text}, {"messages": [{"role": "user", "content": text}]}):
        assert "the context holds 2048" in server.post("/generate_stream", **body).json()["text"]
    assert max(sizes) < 20_000 and sum(sizes) < 500_000


@pytest.mark.parametrize("moment", ["queued", "prefill", "decode"])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/generate_stream", {}),
        ("/generate", {}),
        ("/v1/completions", {"n": 2}),
        ("/v1/completions", {"stream": True}),
    ],
)
def test_work_stops_within_a_step_when_the_client_leaves(server, path, fields, moment):
    prompt = f"{path} {fields} {moment}" + " a" * (1500 if moment == "prefill" else 0)
    blocker = None
    server.tap.hold()
    if moment == "queued":  # The engine is inside another request's step.
        blocker = support.start(server.worker, "Hi", 1)
        wait_for(lambda: server.load().running)
    with connect(server, path, {"prompt": prompt, **LONG, **fields}):
        wait_for(lambda: server.load().waiting if blocker else server.load().running)
        server.tap.allow({"queued": 0, "prefill": 1, "decode": 4}[moment])
    wait_for(lambda: server.server.state.open_requests == 0)
    steps = server.tap.steps
    server.tap.reset()
    server.wait_until_idle()
    assert server.tap.steps - steps <= 1


@pytest.mark.slow
def test_a_client_that_stops_reading_holds_nobody_up(server):
    body = {"prompt": "Hi", "logprobs": 20, **LONG}
    with connect(server, "/generate_stream", body):
        wait_for(lambda: server.load().running)
        assert len(server.lines(prompt="Ho", max_new_tokens=50, ignore_eos=True)) == 50
        wait_for(lambda: not server.load().running)


def test_info_and_unknown_routes(server):
    info = server.client.get("/info").json()
    assert (info["dtype"], info["device"], info["runner"]) == ("float32", "cpu", "fused")
    assert info["context_length"] == 2048
    assert info["kernels"] != "torch"
    assert server.client.get("/generate").json() == {"text": "Method Not Allowed.", "error_code": 1}
    assert "See /docs" in server.client.get("/nothing").json()["error"]["message"]
