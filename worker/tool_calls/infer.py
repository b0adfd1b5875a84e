r"""This module infers a model's `ReplyFormat` from how its chat template writes past replies.

A template renders an assistant message just as the model was trained to generate it. So we render
messages made of unique words (`probes.py`), and whatever surrounds those words is the markup.

Given a call of `probefunction` with `{"probekeya": "probewordx"}`, a Hermes-style template writes:

    <tool_call>\n{"name": "probefunction", "arguments": {"probekeya": "probewordx"}}\n</tool_call>
    |-------------------- header ----------------------||------- arguments -------||-- footer ---|

The arguments are the JSON object around the key. A second probe with two calls shows the text
between them, which is the `next_header`. Another template writes the same call with tags:

    <function=probefunction><parameter=probekeya>probewordx</parameter></function>
    |------- header -------||---------------- arguments --------------||-footer -|

No object shows where these arguments lie, so more probes are compared. A call with no arguments
shares only `<function=probefunction>`, which is therefore the header. In a call with two, both
values are followed by `</parameter>`, which therefore closes a value.

`infer_calls.py` does that for tool calls, and `infer_reasoning.py` does the like for reasoning and
answers. A call format is used only if the parser then reads back a call that the template writes.
"""

import json
import logging
from collections.abc import Collection
from dataclasses import replace

from worker.request_types.json_values import Json
from worker.tool_calls.deltas import ArgumentsDelta
from worker.tool_calls.format import (
    HERMES,
    ReplyFormat,
    TaggedArgumentsFormat,
    ToolCallFormat,
    json_type,
)
from worker.tool_calls.infer_calls import drops_string_quotes, infer_tool_call_format
from worker.tool_calls.infer_reasoning import infer_reasoning_and_answer
from worker.tool_calls.markup import NAME
from worker.tool_calls.parser import ParserOptions, ReplyParser
from worker.tool_calls.probes import FUNCTION, assistant_turn
from worker.tool_calls.template_replies import RenderTemplate, TemplateReplies
from worker.tool_calls.text_stream import MalformedError

log = logging.getLogger(__name__)

# Templates have several names for the variable that turns reasoning on.
_REASONING_ON = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}

# Some models write calls that their templates cannot. Each key is a text in such a template.
_FORMATS_BY_TEMPLATE_TEXT = {
    "<|tool_call|>": ToolCallFormat(
        header=f'<|tool_call|>[{{"name": "{NAME}", "arguments": ',
        next_header=f'}}, {{"name": "{NAME}", "arguments": ',
        footer="}]",
    ),
    "<|tool_list_start|>": ToolCallFormat(
        header=f"<|tool_call_start|>[{NAME}",
        next_header=f", {NAME}",
        footer="]<|tool_call_end|>",
        tagged_arguments=TaggedArgumentsFormat(
            before_first_key="",
            before_later_key=", ",
            before_value_by_type={"number": "="},
            brackets="()",
            quote='"',
        ),
    ),
}

# A model in the Harmony format writes these headers besides the one in its template.
_HARMONY_CHANNEL = "<|channel|>commentary"
_HARMONY_HEADERS = (
    f"{_HARMONY_CHANNEL} to=functions.{NAME} <|constrain|>json<|message|>",
    f"{_HARMONY_CHANNEL} to=functions.{NAME} json<|message|>",
    f"{_HARMONY_CHANNEL} to=functions.{NAME}<|message|>",
)

# There is one value of each JSON type. The string starts like a number, and must stay a string.
_ROUND_TRIP_ARGUMENTS: Json = {
    "key0": "0042 a",
    "key1": 7,
    "key2": False,
    "key3": [1.5, "b"],
    "key4": {"c": 2},
}


def infer_reply_format(
    render: RenderTemplate, source: str, end_tokens: Collection[str], writes_calls: bool
) -> ReplyFormat:
    """Return the format of the replies that a chat template writes.

    `source` is the template's Jinja text, and `end_tokens` are the tokens that end a reply.
    `writes_calls` is False for a template that cannot render tool calls.
    """
    replies = TemplateReplies(render, end_tokens, writes_calls=writes_calls, variables={})
    reply_format = infer_reasoning_and_answer(replies, source)
    if not reply_format.reasoning.in_template or not replies.writes_reasoning:
        replies_with_reasoning = TemplateReplies(
            render, end_tokens, writes_calls=writes_calls, variables=_REASONING_ON
        )
        if replies_with_reasoning.writes_reasoning:
            reply_format = infer_reasoning_and_answer(replies_with_reasoning, source)

    if writes_calls:
        try:
            return _with_inferred_tool_calls(reply_format, replies)
        except (MalformedError, ValueError, IndexError):
            log.warning("Cannot follow how the chat template writes tool calls")
    for template_text, call_format in _FORMATS_BY_TEMPLATE_TEXT.items():
        if template_text in source:
            return replace(reply_format, tool_calls=call_format, has_native_tool_calls=True)
    return replace(reply_format, tool_calls=HERMES, has_native_tool_calls=False)


def _with_inferred_tool_calls(reply_format: ReplyFormat, replies: TemplateReplies) -> ReplyFormat:
    call_format = infer_tool_call_format(replies, reply_format.reasoning)
    if _HARMONY_CHANNEL in call_format.header:
        other_headers = call_format.other_headers + _HARMONY_HEADERS
        call_format = replace(call_format, other_headers=other_headers)
    reply_format = replace(reply_format, tool_calls=call_format, has_native_tool_calls=True)
    _check_round_trip(reply_format, replies)
    return reply_format


def _check_round_trip(reply_format: ReplyFormat, replies: TemplateReplies) -> None:
    """Raise ValueError unless the parser reads back a call that the template writes."""
    arguments = _ROUND_TRIP_ARGUMENTS
    tagged = reply_format.tool_calls.tagged_arguments
    if tagged and tagged.brackets == "()" and drops_string_quotes(replies):
        # The model writes valid Python, so the template is given values that are Python already.
        arguments = {key: repr(value) for key, value in arguments.items()}
    text = replies.text_of(assistant_turn("", arguments))

    properties = {key: {"type": json_type(value)} for key, value in _ROUND_TRIP_ARGUMENTS.items()}
    parser = ReplyParser(reply_format, ParserOptions({FUNCTION: {"properties": properties}}))
    deltas = parser.feed(text) + parser.finish()
    parsed_json = "".join(delta for delta in deltas if isinstance(delta, ArgumentsDelta))
    if json.loads(parsed_json) != _ROUND_TRIP_ARGUMENTS:
        raise ValueError("the parser reads other arguments than the template wrote")
