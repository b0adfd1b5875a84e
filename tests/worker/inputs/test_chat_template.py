"""The prompt has all of a conversation, whatever form of messages the template insists on."""

import pytest

from tests.templates import CALL_TEMPLATES
from worker.inputs.chat_template import ChatTemplate

TOOLS = [
    {"type": "function", "function": {"name": "weather"}},
    {"type": "function", "function": {"name": "clock"}},
]


def tool_call(name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{name}_of_some_client", "type": "function", "function": function}


CALLS = [tool_call("weather", {"city": "Paris"}), tool_call("clock", {"zone": "Oslo"})]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "Wait.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": CALLS[0]["id"], "content": "Sunny"},
    {"role": "tool", "tool_call_id": CALLS[1]["id"], "content": "Noon"},
    {"role": "system", "content": "Be kind."},
]
PLAIN_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
RAISE_AND_END_LOOP = "{{ raise_exception('No') }}{% endif %}{% endfor %}"
# Each of these templates refuses or drops something that clients send.
RESTRICTIVE_TEMPLATES = {
    "needs tools": "{% for t in tools %}{{ t.function.description + '.' }}{% endfor %}"
    + CALL_TEMPLATES["markers"],
    "alternates": "{% for m in messages %}{% if (m.role == 'user') != (loop.index % 2 == 1) %}"
    + RAISE_AND_END_LOOP
    + PLAIN_TEMPLATE,
    "drops system turns": PLAIN_TEMPLATE.replace(
        "in messages", "in messages if m.role != 'system'"
    ),
    "one system turn": "{% for m in messages[1:] %}{% if m.role == 'system' %}"
    + RAISE_AND_END_LOOP
    + CALL_TEMPLATES["tags"],
    "first call only": CALL_TEMPLATES["markers"].replace("in m.tool_calls", "in m.tool_calls[:1]"),
    "text or calls": CALL_TEMPLATES["markers"].replace("if m.tool_calls", "if m.content is none"),
    "prints arguments": CALL_TEMPLATES["markers"].replace("f.arguments | tojson", "f.arguments"),
    "keeps a list": "{% set seen = [] %}{% set _ = seen.append(1) %}" + CALL_TEMPLATES["markers"],
}


@pytest.mark.parametrize("name", [*CALL_TEMPLATES, *RESTRICTIVE_TEMPLATES])
def test_nothing_is_refused_or_dropped(name):
    template = ChatTemplate({**CALL_TEMPLATES, **RESTRICTIVE_TEMPLATES}[name], {}, ["<|im_end|>"])
    prompt = template.render(MESSAGES, TOOLS, {"add_generation_prompt": True})
    for expected in ('"name": "clock"', "Be brief.", "Rain?", "Wait.", "Paris", "Oslo", "Be kind."):
        assert expected in prompt
    assert prompt.index("Paris") < prompt.index("Sunny") < prompt.index("Noon")
    assert "{'city'" not in prompt
    assert template.reply_format.has_native_tool_calls == ("tool_calls" in template.source)
    assert ("These functions" in prompt) != template.reply_format.has_native_tool_calls


def test_a_template_stays_in_its_sandbox():
    with pytest.raises(Exception, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}, []).render(MESSAGES[1:2], [], {})


def test_a_call_that_was_cut_off_and_a_second_instruction_are_kept():
    drops_later_instructions = CALL_TEMPLATES["tags"].replace(
        "in messages",
        "in messages if m is sameas messages[0] or m.role not in ('system', 'developer')",
    )
    system, question, reply, result = MESSAGES[:4]
    second_instruction = {"role": "developer", "content": "Be kind."}
    truncated_reply = {**reply, "tool_calls": [tool_call("weather", '{"city": "Par')]}
    messages = [system, second_instruction, question, truncated_reply, result]
    prompt = ChatTemplate(drops_later_instructions, {}, []).render(messages, TOOLS, {})
    for expected in ("Be brief.", "Be kind.", "Par", "Sunny"):
        assert expected in prompt
