"""These helpers write replies with the test templates, and parse them back."""

import functools
import json
from typing import NamedTuple

from tests.templates import CALL_TEMPLATES, LOSSY_CALL_TEMPLATES
from worker.inputs.chat_template import ChatTemplate
from worker.tool_calls.deltas import ArgumentsDelta, ReasoningDelta, ToolCallEnd, ToolCallStart
from worker.tool_calls.parser import ParserOptions, ReplyParser

WEATHER_PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "rain": {"type": "boolean"},
    "spots": {"type": "array"},
    "more": {"type": "object"},
    "note": {"anyOf": [{"$ref": "#/properties/zip"}, {"type": "null"}]},
}
FUNCTIONS = {"weather": {"properties": WEATHER_PROPERTIES}, "weather.now": {}, "time": {}}


class ParsedReply(NamedTuple):
    content: str | None
    # Each call is a name and the text of its arguments. An incomplete call's name is None.
    calls: list[tuple[str | None, str]]
    reasoning: str | None

    def decoded_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse(reply_format, chunks, **options):
    """Feed the chunks to a parser. A string is fed one character at a time."""
    parser = ReplyParser(reply_format, ParserOptions(FUNCTIONS, **options))
    deltas = []
    for chunk in chunks:
        deltas += parser.feed(chunk)
    deltas += parser.finish()

    content = ""
    reasoning = ""
    calls = []
    for delta in deltas:
        if isinstance(delta, ToolCallStart):
            calls.append((delta.name, ""))
        elif isinstance(delta, ArgumentsDelta):
            name, arguments = calls[-1]
            calls[-1] = (name, arguments + delta)
        elif isinstance(delta, ToolCallEnd):
            if not delta.is_complete:
                _, arguments = calls[-1]
                calls[-1] = (None, arguments)
        elif isinstance(delta, ReasoningDelta):
            reasoning += delta
        else:
            content += delta
    return ParsedReply(content or None, calls, reasoning or None)


@functools.cache
def template_of(shape):
    return ChatTemplate((CALL_TEMPLATES | LOSSY_CALL_TEMPLATES)[shape], {}, ["<|im_end|>"])


def format_of(shape):
    return template_of(shape).reply_format


def as_written(shape, calls, content="", reasoning=None):
    """Return a reply as the template of this shape writes it."""
    turn = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    if calls:
        turn["tool_calls"] = []
        for name, arguments in calls:
            function = {"name": name, "arguments": arguments}
            turn["tool_calls"].append({"id": "1", "function": function})
    text = template_of(shape).render([{"role": "user", "content": "?"}, turn], [], {})
    return text.partition("assistant\n")[2].removesuffix("<|im_end|>")
