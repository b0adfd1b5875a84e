"""A reply reads the same however its text is split."""

import itertools

import pytest

from worker.replies.calls import BareCalls, NamedCalls, TaggedCalls
from worker.replies.pieces import Call, Reasoning
from worker.replies.reasoning import Thinking

NAMES = {"weather", "time"}
CALL = '{"name": "weather", "arguments": {"city": "Paris"}}'
PARIS = ("weather", '{"city": "Paris"}')
REPLIES = [
    (
        f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
        "Wait.",
        [PARIS] * 2,
        None,
    ),
    (f"<tool_call>{CALL}", None, [PARIS], None),
    (
        '<tool_call>{"name": "time", "arguments": {"a": "</tool_call>"}}</tool_call>',
        None,
        [("time", '{"a": "</tool_call>"}')],
        None,
    ),
    ('<|python_tag|>{"name": "weather", "parameters": {"city": "Paris"}}', None, [PARIS], None),
    (f"{CALL}; {CALL}", None, [PARIS] * 2, None),
    (f"<think>Hm, <b>.</think>\n\n<tool_call>{CALL}</tool_call>", None, [PARIS], "Hm, <b>."),
    ("<think>Hm.</think>\n\nParis. ", "Paris. ", [], "Hm."),
    ('{"name": "Bob"}', '{"name": "Bob"}', [], None),
    ("a <tool_call>{oops</tool_call> b", "a <tool_call>{oops</tool_call> b", [], None),
    ("<thin", "<thin", [], None),
]
NAMED = [
    (f"weather\n{PARIS[1]}", None, [PARIS], None),
    ("\nweather is fine", "weather is fine", [], None),
    ("weather\n{oops", "weather\n{oops", [], None),
]


def splits(text):
    """In two and in three at every place, and character by character."""
    yield list(text)
    for i, j in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        yield [text[:i], text[i:j], text[j:]]


@pytest.mark.parametrize(
    ("kind", "reply", "content", "calls", "reasoning"),
    [(BareCalls, *row) for row in REPLIES] + [(NamedCalls, *row) for row in NAMED],
)
def test_every_split(kind, reply, content, calls, reasoning):
    for texts in splits(reply):
        parser = Thinking(kind(NAMES, TaggedCalls(NAMES)), opened=False)
        pieces = [piece for text in texts for piece in parser.feed(text)] + parser.finish()
        assert [(p.name, p.arguments) for p in pieces if isinstance(p, Call)] == calls, texts
        assert "".join(p for p in pieces if type(p) is str) == (content or ""), texts
        assert "".join(p for p in pieces if type(p) is Reasoning) == (reasoning or ""), texts
