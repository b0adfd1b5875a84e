"""A field that asks for something is honored or refused. One that changes nothing is accepted."""

import json
import logging

import pytest

from tests import support
from tests.live import serving
from tests.support import input_processor_of
from worker.inputs import legacy_chat

QUESTION = [{"role": "user", "content": "Count."}]
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
GENERATE_ROUTES = ["/generate_stream", "/generate"]
ROUTES = [*GENERATE_ROUTES, COMPLETIONS, CHAT]
COLOR_SCHEMA = {"enum": ["red"]}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def ask(server, path, **fields):
    prompt = {"messages": QUESTION} if "chat" in path else {"prompt": "Count."}
    return server.post(path, **{**prompt, **fields})


def text_of(response):
    """Return the generated text in the response of any of the routes."""
    assert response.status_code == 200, response.text
    text = ""
    for line in response.text.splitlines():
        body = json.loads(line)
        for choice in body.get("choices", [body]):
            text += choice["message"]["content"] if "message" in choice else choice["text"]
    return text


def prompt_ids_of(server, path, **fields):
    seen = []
    server.tap.before = lambda chunks: seen.append(list(chunks[0].sequence.tokens))
    text_of(server.post(path, max_tokens=1, **fields))
    return seen[0]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_choice": ["red"]}, "red"),
        ({"guided_regex": "re[d]"}, "red"),
        ({"guided_json": COLOR_SCHEMA}, '"red"'),
        ({"guided_json": json.dumps(COLOR_SCHEMA)}, '"red"'),
        ({"guided_grammar": 'root ::= "r" rest\nrest ::= "e" [d]'}, "red"),
        ({"grammar": 'root ::= "red"', "json_schema": None}, "red"),
        ({"grammar": 'start: "re" D\nD: "d"'}, "red"),
        ({"json_schema": COLOR_SCHEMA, "grammar": ""}, '"red"'),
        ({"structured_outputs": {"choice": ["red"]}}, "red"),
        ({"structured_outputs": {"json": COLOR_SCHEMA}}, '"red"'),
        ({"response_format": {"type": "json_object", "schema": COLOR_SCHEMA}}, '"red"'),
        ({"response_format": {"type": "json_schema", "schema": COLOR_SCHEMA}}, '"red"'),
        ({"choice": ["red"], "guided_choice": ["red"]}, "red"),
    ],
    ids=json.dumps,
)
def test_every_servers_way_to_constrain(server, path, fields, text):
    assert text_of(ask(server, path, max_tokens=8, **fields)) == text


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"n_predict": 1}, "one"),
        ({"num_predict": 1}, "one"),
        ({"max_new_tokens": 2}, "one two"),
        ({"max_completion_tokens": 2}, "one two"),
        ({"stop_sequences": [" two"]}, "one"),
        ({"stop": "wo", "include_stop_str_in_output": True}, "one two"),
        ({"stop": "two three", "min_tokens": 2}, "one "),
        ({"stop": ["one", "one two three"], "min_new_tokens": 2}, ""),
        ({"skip_special_tokens": False}, "one two three<|im_start|>"),
    ],
    ids=json.dumps,
)
def test_other_names_and_stop_rules(server, path, fields, text):
    server.tap.say("one two three<|im_start|>")
    assert text_of(ask(server, path, **fields)) == text


@pytest.mark.parametrize("path", ROUTES)
def test_do_sample(server, path):
    def texts(**fields):
        return {text_of(ask(server, path, max_tokens=12, **fields)) for _ in range(3)}

    assert texts(do_sample=False, temperature=5) == texts(temperature=0)
    assert len(texts(do_sample=True)) > 1


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words": ["a"]},
        {"typical_p": 0.5},
        {"num_beams": 4},
        {"best_of": 3},
        {"truncate_prompt_tokens": 5},
        {"structured_outputs": {"structural_tag": "x"}},
        {"guided_grammar": "root ::= missing"},
        {"n_predict": 3, "max_tokens": 4},
        {"guided_regex": "a", "choice": ["b"]},
    ],
    ids=json.dumps,
)
def test_what_is_not_honored_is_refused_by_name(server, path, fields):
    response = ask(server, path, **fields)
    assert response.status_code == 400
    assert next(iter(fields)) in response.text


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/generate", {"n": 3}),
        ("/generate_stream", {"echo": True}),
        ("/generate_stream", {"tools": TOOLS}),
        ("/v1/completions", {"tools": TOOLS}),
        ("/v1/completions", {"top_logprobs": 3}),
    ],
)
def test_a_field_of_another_route_is_refused(server, path, fields):
    response = ask(server, path, **fields)
    assert response.status_code == 400
    assert f"{next(iter(fields))}: " in response.text


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"system": "Be brief."}, "the role system"),
        ({"format": "json"}, "response_format"),
        ({"format": COLOR_SCHEMA}, "response_format"),
        ({"options": {"temperature": 0}}, "top level"),
        ({"images": ["AA"]}, "image_url"),
        ({"raw": False}, "send messages"),
        ({"template": "{{ .Prompt }}"}, "send messages"),
        ({"context": [1, 2]}, "input_ids"),
        ({"enable_thinking": True}, "needs messages"),
    ],
    ids=json.dumps,
)
def test_what_an_ollama_body_asks_for_is_refused_with_advice(server, fields, advice):
    for path in GENERATE_ROUTES:
        response = ask(server, path, **fields)
        assert response.status_code == 400
        assert response.json()["text"].startswith(f"{next(iter(fields))}: ")
        assert advice in response.text


@pytest.mark.parametrize("path", ROUTES)
def test_hints_and_neutral_values_are_accepted_in_silence(server, path, caplog):
    hints = {"store": True, "user": "u", "metadata": {"a": "b"}, "prediction": {"content": "a"}}
    hints |= {"n": 1, "typical_p": 1.0, "n_predict": -1, "bad_words": [], "echo": False}
    hints |= {"system": "", "options": {}, "images": [], "keep_alive": "5m", "raw": True}
    if "chat" in path:
        hints |= {"verbosity": "low", "reasoning_effort": "high"}
    server.tap.say("one")
    assert text_of(ask(server, path, **hints)) == "one"
    assert "Ignoring" not in caplog.text


@pytest.mark.parametrize(
    "turn",
    [{"content": [{"type": "refusal", "refusal": "I will not."}]}, {"refusal": "I will not."}],
)
def test_a_refusal_in_the_history_is_its_text(server, turn):
    def seen(fields):
        return prompt_ids_of(
            server, CHAT, messages=[*QUESTION, {"role": "assistant", **fields}, *QUESTION]
        )

    assert seen(turn) == seen({"content": "I will not."})


def test_an_unknown_field_is_logged_once_and_only_so_many_are(server, caplog, monkeypatch):
    monkeypatch.setattr("worker.request_types.base._reported_fields", set())
    caplog.set_level(logging.WARNING)
    for path in ROUTES:
        text_of(ask(server, path, max_tokens=1, temprature=0))
    assert caplog.messages == ["Ignoring the unknown request field 'temprature' (temperature?)"]
    text_of(
        ask(server, "/generate_stream", max_tokens=1, **{f"line\n{i}" * 50: 1 for i in range(500)})
    )
    assert len(caplog.messages) == 100
    assert max(map(len, caplog.messages)) < 120
    assert "\n" not in "".join(caplog.messages)


@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions"])
def test_the_final_message_is_continued(server, path):
    messages = [*QUESTION, {"role": "assistant", "content": "One, two,"}]

    def ending(**fields):
        ids = prompt_ids_of(server, path, messages=messages, **fields)
        return (
            input_processor_of(server.worker).tokenizer.decode(ids, True).rpartition("One, two,")[2]
        )

    assert ending(continue_final_message=True) == ""
    assert ending(continue_final_message=True, add_generation_prompt=False) == ""
    assert ending(add_generation_prompt=False) == "<|im_end|>\n"
    assert ending() == "<|im_end|>\n<|im_start|>assistant\n"
    both = {"continue_final_message": True, "add_generation_prompt": True}
    assert server.post(path, messages=messages, **both).status_code == 400


@pytest.mark.parametrize("name", ["internlm", "chatglm3", "alibi"])
@pytest.mark.slow
def test_a_message_is_continued_in_a_format_without_a_template(old_checkpoint, name):
    with serving(old_checkpoint(name)) as live:
        begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
        body = {"messages": begun, "continue_final_message": True}
        ids = prompt_ids_of(live, CHAT, **body)
        assert prompt_ids_of(live, CHAT, messages=[*begun, *QUESTION])[: len(ids)] == ids
        assert input_processor_of(live.worker).tokenizer.decode(ids).endswith("It is")
        live.tap.say(input_processor_of(live.worker).tokenizer.encode_continuation(" the"))
        assert text_of(live.post(CHAT, **body)) == " the"


@pytest.mark.slow
def test_a_format_that_drops_a_message_cannot_continue_it(old_checkpoint, monkeypatch):
    monkeypatch.setattr(legacy_chat, "_split_into_rounds", lambda _: ("How deep?", []))
    with serving(old_checkpoint("internlm")) as live:
        begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
        response = live.post(CHAT, messages=begun, continue_final_message=True)
    assert response.status_code == 400
    assert "leaves out the end of that message" in response.text


def test_a_message_is_continued_inside_its_reasoning(server):
    server.tap.say(" so.</think>Four.")
    messages = [*QUESTION, {"role": "assistant", "content": "<think>Two and two,"}]
    reply = server.post(CHAT, messages=messages, continue_final_message=True).json()
    message = reply["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "Four.", "reasoning_content": " so."}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("where", ["response_format", "tools"])
def test_a_keyword_that_cannot_be_enforced_matters_only_if_strict(server, where, strict):
    items = {"type": "string", "format": "path", "pattern": "^a$"}
    paths = {"type": "array", "items": items, "uniqueItems": True, "minItems": 1, "maxItems": 1}
    schema = {"properties": {"p": paths}, "required": ["p"], "additionalProperties": False}
    wanted = {"name": "f", "schema": {"type": "object", **schema}, "strict": strict}
    fields = {"response_format": {"type": "json_schema", "json_schema": wanted}}
    if where == "tools":
        tool = {"type": "function", "function": {**wanted, "parameters": schema}}
        fields = {"tools": [tool], "tool_choice": "required"}
    response = ask(server, CHAT, **fields)
    if strict:
        assert response.json()["error"]["param"] == where
    else:
        assert json.dumps('{"p": ["a"]}') in response.text


@pytest.mark.parametrize("words", [3000, 100_000])
def test_a_prompt_past_the_context_has_openais_code(server, words):
    text = "a " * words
    for path, body in (
        (COMPLETIONS, {"prompt": text}),
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
    ):
        assert server.post(path, **body).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/chat/completions", "/v1/chat/completions"),
        ("/v1/v1/chat/completions", "/v1/chat/completions"),
        ("/completions", "/v1/completions"),
        ("/models", "/v1/models"),
        ("/generate_stream/", "/generate_stream"),
    ],
)
def test_a_near_miss_of_a_route_gives_the_path(server, path, meant):
    assert f"Did you mean {meant}?" in server.post(path, messages=QUESTION).text


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/api/chat", "OpenAI mode, with /v1/chat/completions"),
        ("/api/generate", "OpenAI mode, with /v1/chat/completions"),
        ("/api/tags", "/v1/models"),
        ("/infill", "suffix"),
        ("/completion", "/v1/completions"),
        ("/v1/batches", "at the same time"),
        ("/v1/messages/batches/msgbatch_1/results", "at the same time"),
        ("/v1/responses/resp_1", "stores nothing"),
        ("/api/embed", "/v1/embeddings"),
    ],
)
def test_a_route_of_another_server_says_what_to_use(server, path, advice):
    for response in (server.post(path), server.client.get(path)):
        assert response.status_code == 404
        assert advice in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_each_token_has_its_own_offset(server, stream):
    server.tap.say("one two three four")
    body = {"prompt": "é🙂 a", "echo": True, "logprobs": 0, "stop": "one two three!"}
    response = server.post("/v1/completions", stream=stream, **body)
    parts = [p.removeprefix("data: ") for p in response.text.split("\n\n") if "{" in p]
    scores = [json.loads(part)["choices"][0]["logprobs"] for part in parts]
    offsets = [offset for score in scores for offset in score["text_offset"]]
    assert offsets[0] == 0
    assert set(offsets[1:-6]) == {1}  # the emoji's bytes
    assert offsets[-6:] == [2, 4, 7, 11, 17, 22]


@pytest.mark.slow
def test_tokenize_gives_the_ids_of_generation(server, old_checkpoint):
    chat = {"messages": QUESTION, "tools": TOOLS}
    assert server.post("/tokenize", **chat).json()["tokens"] == prompt_ids_of(server, CHAT, **chat)
    names = server.post("/tokenize", prompt="one two", return_token_strs=True).json()["token_strs"]
    assert names == ["one", " two"]
    with serving(old_checkpoint("baichuan")) as live:
        ids = live.post("/tokenize", prompt="<s>the").json()["tokens"]
        assert ids.count(1) == 1
        assert ids == prompt_ids_of(live, "/generate", prompt="<s>the")
        echoed = live.post(
            COMPLETIONS, prompt="the the", echo=True, logprobs=0, max_tokens=0
        ).json()
        assert echoed["choices"][0]["logprobs"]["text_offset"] == [0, 0, 3]


@pytest.mark.parametrize("runner", ["fused", "generic"])
@pytest.mark.slow
def test_a_cache_salt_keeps_prefixes_apart(load, tiny_llama, runner):
    worker = load(tiny_llama, runner=runner)
    runs = [list(support.start(worker, [9] * 33, 1, cache_salt=salt)) for salt in "abb"]
    assert [events[-1].usage.cached_tokens for events in runs] == [0, 0, 32]
