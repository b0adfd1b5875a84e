"""A model that sees no ids pairs the n-th result with the n-th call."""

import itertools
import re

import pytest

from tests.templates import CALL_TEMPLATES
from worker.inputs.chat_template import ChatTemplate
from worker.inputs.tool_results import NO_RESULT, sort_results_by_call

QUESTION = {"role": "user", "content": "Prices?"}
TOOLS = [{"type": "function", "function": {"name": "price"}}]


def calls(*call_ids, names=None):
    """Return an assistant message with a tool call for each id."""
    names = names or ["price"] * len(call_ids)
    tool_calls = []
    for call_id, name in zip(call_ids, names, strict=True):
        function = {"name": name, "arguments": {"item": call_id}}
        tool_calls.append({"id": call_id, "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


def result(call_id, text, **extra_fields):
    return {"role": "tool", "tool_call_id": call_id, "content": text, **extra_fields}


@pytest.mark.parametrize("shape", CALL_TEMPLATES)
def test_the_order_in_which_results_arrive_does_not_change_the_prompt(shape):
    template = ChatTemplate(CALL_TEMPLATES[shape], {}, ["<|im_end|>"])
    results = [result(item, f"cost of {item}") for item in ("tea", "jam", "rye")]
    [prompt] = {
        template.render([QUESTION, calls("tea", "jam", "rye"), *arrival_order], TOOLS, {})
        for arrival_order in itertools.permutations(results)
    }
    assert re.findall(r"cost of (\w+)", prompt) == ["tea", "jam", "rye"]


@pytest.mark.parametrize(
    ("messages", "expected_contents"),
    [
        pytest.param([calls("a", "b"), result("b", "B")], ["", NO_RESULT, "B"], id="a gap"),
        pytest.param([calls("a", "b"), result("a", "A")], ["", "A"], id="no last result"),
        pytest.param(
            [calls("", ""), result("", "A"), result("", "B")], ["", "A", "B"], id="no ids"
        ),
        pytest.param(
            [calls("x", "x"), result("x", "A"), result("x", "B")], ["", "A", "B"], id="one id"
        ),
        pytest.param(
            [calls("a", "b"), result("?", "B"), result("a", "A")], ["", "A", "B"], id="a wrong id"
        ),
        pytest.param(
            [calls("", "", names="fg"), result("", "G", name="g"), result("", "F", name="f")],
            ["", "F", "G"],
            id="names in place of ids",
        ),
        pytest.param(
            [calls("a", "b"), result("a", "A1"), result("b", "B"), result("a", "A2")],
            ["", "A1\nA2", "B"],
            id="two results of one call",
        ),
        pytest.param(
            [calls("a"), calls("b"), result("b", "B"), result("a", "A")],
            ["", "A", "", "B"],
            id="a turn for each call",
        ),
        pytest.param(
            [calls("0"), result("0", "A"), calls("0", "1"), result("1", "C"), result("0", "B")],
            ["", "A", "", "B", "C"],
            id="ids that start again in each turn",
        ),
        pytest.param(
            [calls("a", "b"), result("b", "B"), QUESTION, result("a", "A")],
            ["", "A", "Prices?", "B"],
            id="a user's turn between results",
        ),
        pytest.param([QUESTION, result("a", "A")], ["Prices?", "A"], id="no call"),
    ],
)
def test_results_are_sorted_in_histories_as_clients_send_them(messages, expected_contents):
    sorted_messages = sort_results_by_call(messages)
    assert [message["content"] for message in sorted_messages] == expected_contents


def test_a_template_that_writes_ids_gives_each_result_that_of_its_call():
    source = (
        "{% for m in messages %}{{ m.content }} {{ m.tool_call_id }};{% for c in m.tool_calls %}"
        "{{ c.function | tojson }}{% endfor %}{% endfor %}"
    )
    messages = [QUESTION, calls("tea", "jam"), result("jam", "Five"), result("tea", "Three")]
    prompt = ChatTemplate(source, {}, []).render(messages, TOOLS, {})
    assert prompt.endswith("Three tea;Five jam;")
