"""Stop strings and token budgets, in replies that begin with a thought."""

import json

import pytest

from tests.server.protocols.test_openai import ASK, assert_read_as
from tests.server.protocols.test_turns import TOOL, claude
from tests.server.protocols.test_typed_output import VERDICT
from tests.support import input_processor_of
from tests.templates import SHAPES
from tests.worker.tool_calls.test_parser import PARIS, TAGGED

REPLY = "<think>One. Two.</think>Three. Four. Five."


def test_a_stop_string_applies_to_the_answer_alone(server):
    assert_read_as(server, REPLY, "Three", [], "One. Two.", stop=["."])
    assert_read_as(server, REPLY, "Three. Four. Five.", [], "One. Two.", stop=["Two", ". Six"])
    kept = {"include_stop_str_in_output": True}
    assert_read_as(server, REPLY, "Three.", [], "One. Two.", stop=["."], extra_body=kept)
    assert_read_as(server, f"So P{TAGGED}", "So P", [PARIS], stop=["Paris"])


def test_a_stop_string_in_the_answer_ends_the_sequence(server):
    server.tap.say(REPLY + " On." * 50)
    message = claude(server).create(model="m", messages=ASK, max_tokens=99, stop_sequences=["."])
    thought, answer = message.content
    assert (thought.thinking, answer.text) == ("One. Two.", "Three")
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")
    until_stop = input_processor_of(server.worker).tokenizer.encode(
        REPLY.partition(" Four")[0], False
    )
    assert message.usage.output_tokens == len(until_stop)


def test_a_stop_string_that_names_a_tag_applies_to_the_raw_text(server):
    assert_read_as(server, REPLY, None, [], "One. Two.", stop=["</think>"])


BINDINGS = {
    "free": {},
    "tool": {
        "tools": [{**TOOL, "input_schema": VERDICT}],
        "tool_choice": {"type": "tool", "name": "weather"},
    },
    "schema": {"output_config": {"format": {"type": "json_schema", "schema": VERDICT}}},
}


def think(server, budget, **fields):
    thinking = {"type": "enabled", "budget_tokens": budget}
    body = {"messages": ASK, "max_tokens": 70, "thinking": thinking, "temperature": 0, **fields}
    response = server.post("/v1/messages", **body)
    assert response.status_code == 200, response.text
    return response.json()["content"]


@pytest.mark.parametrize("binding", BINDINGS)
def test_a_budget_closes_a_thought_between_characters(server, use_template, binding):
    use_template(SHAPES["tags"])
    thought = "鳳凰鸚鵡"
    assert len(input_processor_of(server.worker).tokenizer.encode(thought, False)) > 2 * len(
        thought
    )
    server.tap.say(thought)
    for budget, expected in [(1, "鳳"), (2, "鳳"), (4, "鳳凰")]:
        blocks = think(server, budget, **BINDINGS[binding])
        assert blocks[0]["thinking"] == expected
        if binding == "tool":
            assert set(blocks[1]["input"]) == {"good"}
        if binding == "schema":
            assert set(json.loads(blocks[1]["text"])) == {"good"}


def test_a_budget_leaves_no_half_written_tag_in_the_thought(server, use_template):
    use_template(SHAPES["tags"])
    server.tap.say("Hm</think>Yes.")
    first = len(input_processor_of(server.worker).tokenizer.encode("Hm", False))
    for budget in range(first + 1, first + 4):
        thought, answer = think(server, budget)
        assert (thought["thinking"], answer["text"]) == ("Hm", "Yes.")
