"""The point at which a reply has become a call, after which it cannot turn into an answer."""

import pytest

from worker.tool_calls.call_or_answer import call_starts
from worker.tool_calls.format import NAME, ReasoningFormat, ReplyFormat, ToolCallFormat


@pytest.mark.parametrize(
    ("head", "undecided", "rest"),
    [
        (f"<call>\n{NAME}", "<call", ">"),
        (f"[{NAME}", "[weather", "("),
        (f'<open>tool name="{NAME}"<sep>', '<open>tool name="weather"<sep', ">"),
    ],
    ids=["its own tag", "no tag", "tags that thoughts use too"],
)
def test_a_call_begins_once_its_text_could_be_nothing_else(head, undecided, rest):
    calls = ToolCallFormat(head, None, "")
    starts = call_starts(
        calls, ReplyFormat(calls, ReasoningFormat("<open>think<sep>", "<close>think<sep>"))
    )
    assert not starts.search(undecided)
    assert starts.search(undecided + rest)
