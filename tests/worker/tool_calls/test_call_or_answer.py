"""Once a reply has become a call, it cannot turn into an answer."""

import pytest

from worker.tool_calls.call_or_answer import call_start_pattern
from worker.tool_calls.format import ReasoningFormat, ReplyFormat, ToolCallFormat
from worker.tool_calls.markup import NAME


@pytest.mark.parametrize(
    ("header", "undecided", "rest"),
    [
        (f"<call>\n{NAME}", "<call", ">"),
        (f"[{NAME}", "[weather", "("),
        (f'<open>tool name="{NAME}"<sep>', '<open>tool name="weather"<sep', ">"),
    ],
    ids=["its own tag", "no tag", "tags that reasoning uses too"],
)
def test_a_call_begins_once_its_text_could_be_nothing_else(header, undecided, rest):
    call_format = ToolCallFormat(header, next_header=None, footer="")
    reasoning = ReasoningFormat("<open>think<sep>", "<close>think<sep>")
    call_start = call_start_pattern(call_format, ReplyFormat(call_format, reasoning))
    assert not call_start.search(undecided)
    assert call_start.search(undecided + rest)
