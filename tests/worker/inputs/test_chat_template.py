"""Whatever a template insists on, it gets all of a conversation."""

import pytest

from tests.templates import SHAPES
from worker.inputs.chat_template import ChatTemplate

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
CALLS = [
    {"id": f"call_{n}_of_some_client", "type": "function", "function": {"name": n, "arguments": a}}
    for n, a in (("weather", {"city": "Paris"}), ("clock", {"zone": "Oslo"}))
]
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "Wait.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": CALLS[0]["id"], "content": "Sunny"},
    {"role": "tool", "tool_call_id": CALLS[1]["id"], "content": "Noon"},
    {"role": "system", "content": "Be kind."},
]
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
REFUSE = "{{ raise_exception('No') }}{% endif %}{% endfor %}"
FUSSY = {
    "needs tools": "{% for t in tools %}{{ t.function.description + '.' }}{% endfor %}"
    + SHAPES["markers"],
    "alternates": "{% for m in messages %}{% if (m.role == 'user') != (loop.index % 2 == 1) %}"
    + REFUSE
    + PLAIN,
    "drops system turns": PLAIN.replace("in messages", "in messages if m.role != 'system'"),
    "one system turn": "{% for m in messages[1:] %}{% if m.role == 'system' %}"
    + REFUSE
    + SHAPES["tags"],
    "first call only": SHAPES["markers"].replace("in m.tool_calls", "in m.tool_calls[:1]"),
    "text or calls": SHAPES["markers"].replace("if m.tool_calls", "if m.content is none"),
    "prints arguments": SHAPES["markers"].replace("f.arguments | tojson", "f.arguments"),
    "keeps a list": "{% set seen = [] %}{% set _ = seen.append(1) %}" + SHAPES["markers"],
}


@pytest.mark.parametrize("name", [*SHAPES, *FUSSY])
def test_nothing_is_refused_or_dropped(name):
    template = ChatTemplate({**SHAPES, **FUSSY}[name], {}, ["<|im_end|>"])
    text = template.render(TURNS, TOOLS, {"add_generation_prompt": True})
    for part in ('"name": "clock"', "Be brief.", "Rain?", "Wait.", "Paris", "Oslo", "Be kind."):
        assert part in text
    assert text.index("Paris") < text.index("Sunny") < text.index("Noon")
    assert "{'city'" not in text
    assert template.style.learnt == ("tool_calls" in template.source)
    assert ("These functions" in text) != template.style.learnt


def test_a_template_stays_in_its_sandbox():
    with pytest.raises(Exception, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}, []).render(TURNS[1:2], [], {})


def test_a_call_that_was_cut_off_and_a_second_instruction_are_kept():
    only_first = SHAPES["tags"].replace(
        "in messages",
        "in messages if m is sameas messages[0] or m.role not in ('system', 'developer')",
    )
    cut = {**CALLS[0], "function": {"name": "weather", "arguments": '{"city": "Par'}}
    second = {"role": "developer", "content": "Be kind."}
    turns = [TURNS[0], second, TURNS[1], {**TURNS[2], "tool_calls": [cut]}, TURNS[3]]
    text = ChatTemplate(only_first, {}, []).render(turns, TOOLS, {})
    assert [part for part in ("Be brief.", "Be kind.", "Par", "Sunny") if part not in text] == []
