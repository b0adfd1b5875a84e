"""Stop strings and thinking budgets apply correctly to replies that begin with reasoning."""

import json

import pytest

from tests.server.clients import (
    MESSAGES_TOOL,
    QUESTION,
    VERDICT_SCHEMA,
    anthropic_messages,
    assert_reply_parses_as,
)
from tests.support import input_processor_of
from tests.templates import CALL_TEMPLATES
from tests.worker.tool_calls.test_parser import PARIS, TAGGED

REPLY = "<think>One. Two.</think>Three. Four. Five."


def test_a_stop_string_applies_to_the_answer_alone(server):
    assert_reply_parses_as(server, REPLY, "Three", [], "One. Two.", stop=["."])
    assert_reply_parses_as(
        server, REPLY, "Three. Four. Five.", [], "One. Two.", stop=["Two", ". Six"]
    )
    kept = {"include_stop_str_in_output": True}
    assert_reply_parses_as(server, REPLY, "Three.", [], "One. Two.", stop=["."], extra_body=kept)
    assert_reply_parses_as(server, f"So P{TAGGED}", "So P", [PARIS], stop=["Paris"])


def test_a_stop_string_in_the_answer_ends_the_sequence(server):
    server.tap.say(REPLY + " On." * 50)
    message = anthropic_messages(server).create(
        model="m", messages=QUESTION, max_tokens=99, stop_sequences=["."]
    )
    reasoning, answer = message.content
    assert (reasoning.thinking, answer.text) == ("One. Two.", "Three")
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")
    until_stop = input_processor_of(server.worker).tokenizer.encode(
        REPLY.partition(" Four")[0], False
    )
    assert message.usage.output_tokens == len(until_stop)


def test_a_stop_string_that_names_a_tag_applies_to_the_raw_text(server):
    assert_reply_parses_as(server, REPLY, None, [], "One. Two.", stop=["</think>"])


CONSTRAINTS = {
    "free": {},
    "tool": {
        "tools": [{**MESSAGES_TOOL, "input_schema": VERDICT_SCHEMA}],
        "tool_choice": {"type": "tool", "name": "weather"},
    },
    "schema": {"output_config": {"format": {"type": "json_schema", "schema": VERDICT_SCHEMA}}},
}


def think(server, budget, **fields):
    """Request a message with this thinking budget, and return its content blocks."""
    thinking = {"type": "enabled", "budget_tokens": budget}
    body = {
        "messages": QUESTION,
        "max_tokens": 70,
        "thinking": thinking,
        "temperature": 0,
        **fields,
    }
    response = server.post("/v1/messages", **body)
    assert response.status_code == 200, response.text
    return response.json()["content"]


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_a_budget_ends_reasoning_between_characters(server, use_template, constraint):
    use_template(CALL_TEMPLATES["tags"])
    reasoning = "鳳凰鸚鵡"
    token_ids = input_processor_of(server.worker).tokenizer.encode(reasoning, False)
    assert len(token_ids) > 2 * len(reasoning)
    server.tap.say(reasoning)
    for budget, expected in [(1, "鳳"), (2, "鳳"), (4, "鳳凰")]:
        blocks = think(server, budget, **CONSTRAINTS[constraint])
        assert blocks[0]["thinking"] == expected
        if constraint == "tool":
            assert set(blocks[1]["input"]) == {"good"}
        if constraint == "schema":
            assert set(json.loads(blocks[1]["text"])) == {"good"}


def test_a_budget_leaves_no_half_written_tag_in_the_reasoning(server, use_template):
    use_template(CALL_TEMPLATES["tags"])
    server.tap.say("Hm</think>Yes.")
    first = len(input_processor_of(server.worker).tokenizer.encode("Hm", False))
    for budget in range(first + 1, first + 4):
        reasoning, answer = think(server, budget)
        assert (reasoning["thinking"], answer["text"]) == ("Hm", "Yes.")
