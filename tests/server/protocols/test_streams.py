"""Streams give agents what they look for: keep-alive events, overflow errors and reasoning."""

import gc
import json
import re
import time

import anthropic
import openai
import pytest

from server.protocols.turn import OutputBlock
from streaming import TokenScore
from tests.server.clients import (
    MINIMAL_BODIES,
    QUESTION,
    anthropic_messages,
    openai_client,
)
from tests.support import wait_for


@pytest.mark.parametrize(
    ("route", "keep_alive", "last"),
    [
        ("/v1/responses", "response.in_progress", "response.completed"),
        ("/v1/messages", "ping", "message_stop"),
    ],
)
def test_a_long_prefill_is_filled_with_events(server, monkeypatch, route, keep_alive, last):
    monkeypatch.setattr("server.protocols.reply.KEEP_ALIVE_SECONDS", 0.005)
    server.tap.say("One.")
    server.tap.hold()
    events = []
    with server.client.stream(
        "POST", route, json={**MINIMAL_BODIES[route], "stream": True}
    ) as response:
        for line in response.iter_lines():
            if line.startswith("data: "):
                events.append(json.loads(line[6:]))
            if len(events) == 5:
                server.tap.release()
    assert [event["type"] for event in events[1:5]] == [keep_alive] * 4
    assert events[-1]["type"] == last
    if route == "/v1/responses":
        assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_the_sdks_read_past_keep_alive_events_between_tokens(server, monkeypatch):
    monkeypatch.setattr("server.protocols.reply.KEEP_ALIVE_SECONDS", 0.001)
    server.tap.before = lambda _: time.sleep(0.03)
    server.tap.say("One two.")
    with openai_client(server).responses.stream(model="m", input=QUESTION) as stream:
        kinds = [event.type for event in stream]
        assert stream.get_final_response().output_text == "One two."
    assert kinds.count("response.in_progress") > 1
    with anthropic_messages(server).stream(model="m", messages=QUESTION, max_tokens=9) as stream:
        assert stream.get_final_text() == "One two."


@pytest.mark.parametrize("words", [3000, 100_000])
def test_a_response_over_the_context_fails_as_codex_expects(server, words):
    body = {"model": "m", "input": "a " * words}
    events = list(openai_client(server).responses.create(**body, stream=True))
    assert (events[0].type, events[-1].type) == ("response.created", "response.failed")
    failed = events[-1].response
    assert (failed.status, failed.error.code) == ("failed", "context_length_exceeded")
    assert failed.error.message.startswith("input: ")
    with pytest.raises(openai.BadRequestError) as raised:
        openai_client(server).responses.create(**body)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


@pytest.mark.parametrize("words", [3000, 100_000])
def test_a_message_over_the_context_has_the_words_and_numbers_that_clients_read(server, words):
    turns = [{"role": "user", "content": "a " * words}]
    with pytest.raises(anthropic.BadRequestError) as raised:
        anthropic_messages(server).create(model="m", messages=turns, max_tokens=1, stream=True)
    message = raised.value.body["error"]["message"]
    tokens = re.match(r"prompt is too long: (\d+) tokens > 2048 maximum", message)[1]
    assert 2048 < int(tokens) < words + 50


@pytest.mark.parametrize(
    ("turns", "flag"),
    [
        (QUESTION * 10_001, "--max-messages"),
        ([{"role": "user", "content": "a" * 8_000_000}], "--max-body-size"),
    ],
    ids=["many", "large"],
)
def test_a_history_past_a_limit_of_the_server_is_too_long_as_well(server, turns, flag):
    message = server.post("/v1/messages", messages=turns).json()["error"]["message"]
    assert message.startswith("prompt is too long: ")
    assert flag in message


@pytest.mark.parametrize("display", ["summarized", "omitted", "updates", "titles"])
def test_only_summarized_reasoning_is_shown(server, display):
    server.tap.say("<think>Hm.</think>Four.")
    thinking = {"type": "adaptive", "display": display}
    body = {"model": "m", "messages": QUESTION, "max_tokens": 20, "thinking": thinking}
    with anthropic_messages(server).stream(**body) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, anthropic_messages(server).create(**body)):
        reasoning, answer = message.content
        assert reasoning.thinking == ("Hm." if display == "summarized" else "")
        assert answer.text == "Four."


def test_a_streamed_chat_keeps_neither_scores_nor_text_once_they_are_sent(server):
    def alive(kind):
        return [item for item in gc.get_objects() if type(item) is kind]

    gc.collect()
    scores_before = len(alive(TokenScore))
    server.tap.say(list(range(1000, 1060)))  # With no repeats, no step speculates.
    server.tap.hold()
    body = {"messages": QUESTION, "stream": True, "logprobs": True, "top_logprobs": 20}
    with server.client.stream("POST", "/v1/chat/completions", json=body) as response:
        wait_for(lambda: server.load().running or server.load().waiting)
        server.tap.allow(40)
        scored = (line for line in response.iter_lines() if "top_logprobs" in line)
        for _ in range(40):
            next(scored)
        # The server lets go of a batch only after the write that the client has just read.
        wait_for(lambda: len(alive(TokenScore)) - scores_before < 5)
        assert [block.parts for block in alive(OutputBlock)] == [[]]
