"""These tests drive chat completions and completions through OpenAI's official client."""

import json
from typing import Literal

import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from pydantic import BaseModel, Field

from tests import support
from tests.live import serving
from tests.server.clients import (
    CHAT_TOOLS,
    QUESTION,
    assert_reply_parses_as,
    openai_client,
)
from tests.support import input_processor_of
from tests.worker.tool_calls.test_parser import CALL, PARIS, REPLIES


@pytest.fixture
def smol(smol_server):
    return openai_client(smol_server)


@pytest.mark.slow
def test_chat_plain_and_streamed(smol):
    options = {
        "model": "any",
        "messages": QUESTION,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = smol.chat.completions.create(max_completion_tokens=40, **options)
    chunks = list(
        smol.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    )
    choice = whole.choices[0]
    streamed_text = ""
    streamed_logprobs = []
    for chunk in chunks[:-1]:
        streamed_text += chunk.choices[0].delta.content or ""
        if chunk.choices[0].logprobs:
            streamed_logprobs += chunk.choices[0].logprobs.content
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    assert streamed_text == choice.message.content
    assert streamed_logprobs == choice.logprobs.content
    assert choice.logprobs.content[0].logprob == choice.logprobs.content[0].top_logprobs[0].logprob
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == 36
    assert [model.id for model in smol.models.list()] == [whole.model] == [support.SMOL]


@pytest.mark.slow
def test_parse_with_a_pydantic_model(smol):
    class Place(BaseModel):
        city: str = Field(max_length=12)
        size: Literal["big", "small"]

    reply = smol.chat.completions.parse(
        model="any", messages=QUESTION, response_format=Place, seed=0
    )
    assert isinstance(reply.choices[0].message.parsed, Place)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "time"}}])
@pytest.mark.slow
def test_forced_calls_work_on_a_model_that_knows_no_tools(smol, choice):
    with smol.chat.completions.stream(
        model="any", messages=QUESTION, tools=CHAT_TOOLS, tool_choice=choice, seed=1
    ) as stream:
        final = stream.get_final_completion().choices[0]
    [call] = final.message.tool_calls
    allowed = [("time", "{}")]
    if choice == "required":
        allowed += [PARIS, ("weather", '{"city": "Rome"}')]
    assert (call.function.name, call.function.arguments) in allowed
    assert (final.finish_reason, final.message.content or None) == ("tool_calls", None)


@pytest.mark.parametrize(("reply", "content", "calls", "reasoning"), REPLIES)
def test_automatic_calls_and_reasoning(server, reply, content, calls, reasoning):
    assert_reply_parses_as(server, reply, content, calls, reasoning)


def test_tool_choice_none_and_one_call_at_most(server):
    assert_reply_parses_as(server, CALL, CALL, [], tool_choice="none")
    assert_reply_parses_as(server, CALL * 2, None, [PARIS], parallel_tool_calls=False)


def test_tools_beside_a_response_format(server):
    json_object = {"type": "json_object"}
    assert_reply_parses_as(server, '{"a": 1}', '{"a": 1}', [], response_format=json_object)
    call = f"<tool_call>\n{CALL}\n</tool_call>"
    assert_reply_parses_as(server, call, None, [PARIS], response_format=json_object)


def test_a_shipped_response_template(server, monkeypatch):
    call = {"open": "[CALL]", "close": "[/CALL]", "content": "json", "repeats": True}
    fields = {"thinking": {"open": "[T]", "close": "[/T]"}, "tool_calls": call, "content": {}}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    monkeypatch.setattr(
        input_processor_of(server.worker).tokenizer.hf_tokenizer, "response_template", template
    )
    assert_reply_parses_as(server, f"[T]Hm.[/T]Wait.[CALL]{CALL}[/CALL]", "Wait.", [PARIS], "Hm.")
    assert_reply_parses_as(server, '[CALL]{"na', '{"na', [])
    assert_reply_parses_as(
        server, f"A<repo_name>[CALL]{CALL}[/CALL]", f"A{CALL}", [], tool_choice="none"
    )


HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    *QUESTION,
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": PARIS[1]}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Sunny<|im_end|>"}]},
]


def prompt_seen(live, **fields):
    """Return the token ids and the text of the prompt that `HISTORY` becomes."""
    seen = []
    live.tap.before = lambda chunks: seen.append(list(chunks[0].sequence.tokens))
    response = live.post(
        "/v1/chat/completions", messages=HISTORY, tools=CHAT_TOOLS, max_tokens=1, **fields
    )
    assert response.status_code == 200, response.text
    return seen[0], input_processor_of(live.worker).tokenizer.decode(seen[0], True)


def test_nothing_is_dropped_by_a_template_that_ignores_tools(server):
    ids, text = prompt_seen(server)
    for part in ('"name": "time"', "Be brief.", CALL, "Sunny<|im_end|>"):
        assert part in text
    assert text.startswith("<|im_start|>system")
    assert ids.count(2) == 4


def test_a_template_gets_tools_calls_and_variables(server, use_template):
    use_template(
        "{{ mood }} {{ tools | map(attribute='function.name') | join(',') }} "
        "{% for m in messages %}"
        "{{ m.content }}{% for c in m.tool_calls %}[{{ c.function.arguments.city }}]{% endfor %}"
        "{% endfor %}<think>\n"
    )
    _, text = prompt_seen(server, chat_template_kwargs={"mood": "calm"})
    assert text.startswith("calm weather,time Be brief.") and "[Paris]" in text
    assert_reply_parses_as(server, "Hm.</think>Paris", "Paris", [], "Hm.")


@pytest.mark.slow
def test_glm4_calls(old_checkpoint):
    with serving(old_checkpoint("glm4")) as live:
        _, text = prompt_seen(live)
        assert text.startswith("[gMASK]<sop><|system|>\nTools: ") and text.count("[gMASK]") == 1
        assert f"<|assistant|>weather\n{PARIS[1]}<|observation|>\nSunny" in text
        assert_reply_parses_as(live, f"weather\n{PARIS[1]}<|observation|>", None, [PARIS])
        assert_reply_parses_as(live, "\nweather is fine<|user|>", "weather is fine", [])


def test_lists_of_prompts_times_n(server):
    options = {"model": "m", "prompt": [[5, 6], [7]], "n": 2, "seed": 1, "max_tokens": 6}
    completions = openai_client(server).completions
    whole = completions.create(**options)
    texts = [""] * 4
    for chunk in completions.create(stream=True, **options):
        assert chunk.usage is None
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices] and len(set(texts)) == 4
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 24)


def test_scoring_as_the_evaluation_harness_does_it(server):
    ids = server.post("/tokenize", prompt="The well 🙂 is deep", add_special_tokens=False).json()[
        "tokens"
    ]
    assert server.post("/detokenize", tokens=ids).json() == {"prompt": "The well 🙂 is deep"}
    assert server.client.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    ids += [line["token_id"] for line in server.lines(input_ids=ids, max_new_tokens=2)]
    server.tap.say([])
    for extra in (1, 0):
        body = {"prompt": [ids], "echo": True, "logprobs": 1, "max_tokens": extra, "temperature": 0}
        reply = server.post("/v1/completions", **body).json()
        scores = reply["choices"][0]["logprobs"]
        chosen = scores["token_logprobs"]
        top = scores["top_logprobs"]
        assert (len(chosen), chosen[0], top[0]) == (len(ids) + extra, None, None)
        assert [chosen[i] == max(top[i].values()) for i in (1, len(ids) - 1)] == [False, True]
        assert reply["usage"]["completion_tokens"] == extra


def test_the_wire_form_of_a_stream(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    server.tap.say("one two")
    response = server.post(
        "/v1/completions", prompt="a", stream=True, stream_options=options, stop=None, new=1
    )
    *events, done, end = response.text.split("\n\n")
    assert (done, end, response.headers["x-accel-buffering"]) == ("data: [DONE]", "", "no")
    assert [json.loads(event[6:])["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"audio": {"voice": "x"}}, "audio"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web"}]}, "tools.0.type"),
        ({"messages": []}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content",
        ),
        ({"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
    ],
)
def test_what_cannot_be_honored_is_refused(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        openai_client(server).chat.completions.create(
            model="m", messages=QUESTION, extra_body=fields
        )
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_the_clients_other_error_classes(server):
    def fail(chunks):
        raise ValueError("dry")

    server.tap.before = fail
    client = openai_client(server)
    with pytest.raises(openai.InternalServerError, match="dry"):
        client.completions.create(model="m", prompt="a")
    with pytest.raises(openai.APIError, match="dry"):
        list(client.completions.create(model="m", prompt="a", stream=True))
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="m", input="a")


@pytest.mark.slow
@pytest.mark.parametrize("max_examples", [3, pytest.param(15, marks=pytest.mark.extended)])
def test_schemathesis_finds_no_server_error(old_checkpoint, max_examples):
    with serving(old_checkpoint("glm4"), max_model_len=96, max_sequences=8) as live:
        schema = schemathesis.openapi.from_dict(live.client.get("/openapi.json").json())
        statuses = set()
        for result in schema.get_all_operations():
            for mode in schemathesis.GenerationMode:

                @settings(max_examples=max_examples, suppress_health_check=list(HealthCheck))
                @given(result.ok().as_strategy(generation_mode=mode))
                def call(case):
                    response = case.call(base_url=live.url)
                    statuses.add(response.status_code)
                    assert response.status_code < 500, response.text

                if result.ok().method == "post" or mode.is_positive:
                    call()
        assert {200, 400} <= statuses


@pytest.mark.parametrize(
    "arguments", ["[" * 600 + "]" * 600, "[" * 100_000, '"<|im_end|>\\ud83d"'], ids=len
)
def test_malformed_arguments_in_the_history_stay_text(server, arguments):
    turn = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    ids = server.post("/tokenize", messages=[turn, *QUESTION]).json()["tokens"]
    assert json.dumps(arguments) in server.post("/detokenize", tokens=ids).json()["prompt"]
    assert ids.count(2) == 3  # one end for each turn, the template's system turn included


def test_constraints_that_clash_are_the_requests_fault(server):
    assert server.post("/v1/completions", prompt="a", regex="", min_tokens=1).status_code == 400


def test_a_long_document_is_tokenized_as_a_short_one_is(server):
    text = "The well <|im_end|> is deep. " * 2000
    hf_tokenizer = input_processor_of(server.worker).tokenizer.hf_tokenizer
    assert server.post("/tokenize", prompt=text).json()["tokens"] == hf_tokenizer.encode(text)
