"""These functions rewrite a conversation for a chat template that would refuse or drop some of it.

None of them changes the messages that it is given.
"""

import hashlib
import re
from collections import deque
from typing import Literal

from worker.request_types.json_values import Json
from worker.request_types.messages import IMAGE_MARKER, SYSTEM_ROLES
from worker.tool_calls.format import ToolCallFormat, dumps

# The line breaks around an image only joined it to the parts beside it.
_IMAGE_LINE = re.compile(f"\n?{IMAGE_MARKER}\n?")

Messages = list[Json]
# A tool call's id is the client's own ("given"), a hash of nine characters as Mistral's templates
# demand ("short"), or `functions.<name>:<number>` for templates that write only the id ("named").
CallIdStyle = Literal["given", "short", "named"]

_SHORT_ID_LENGTH = 9
# Chat templates read an assistant's reasoning from one of these fields.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def add_system_instruction(messages: Messages, instruction: str) -> Messages:
    """Add an instruction to the system message at the start, which later requests repeat."""
    first, *rest = messages
    if first["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": instruction}, *messages]
    return [{**first, "content": f"{first['content']}\n\n{instruction}"}, *rest]


def describe_tools_in_text(
    messages: Messages, tools: list[Json], call_format: ToolCallFormat
) -> Messages:
    """List the tools, and how to call one, in the first message, which every template writes."""
    listing = "\n".join(dumps(tool["function"]) for tool in tools)
    example = call_format.write([("<its name>", {"<a parameter>": "<its value>"})]).strip()
    description = f"These functions are available:\n{listing}\n\nTo call one, reply with\n{example}"
    first, *rest = messages
    return [{**first, "content": f"{description}\n\n{first['content']}"}, *rest]


def copy_reasoning_to_all_fields(messages: Messages, *, required: bool) -> Messages:
    """Put each message's reasoning under every name that a template may read it by.

    If reasoning is `required`, an assistant message that has none gets an empty string.
    """
    rewritten = []
    for message in messages:
        reasoning = _find_reasoning(message)
        if reasoning is None and required and message["role"] == "assistant":
            reasoning = ""
        if reasoning is not None:
            message = dict.fromkeys(_REASONING_FIELDS, reasoning) | message
        rewritten.append(message)
    return rewritten


def _find_reasoning(message: Json) -> str | None:
    for name in _REASONING_FIELDS:
        reasoning = message.get(name)
        if isinstance(reasoning, str):
            return reasoning
    return None


def remove_reasoning(messages: Messages) -> Messages:
    rewritten = []
    for message in messages:
        message = dict(message)
        for name in _REASONING_FIELDS:
            message.pop(name, None)
        rewritten.append(message)
    return rewritten


def assign_call_ids(messages: Messages, id_style: CallIdStyle) -> Messages:
    """Give each tool call an id of this style, and each result its call's id and function name.

    The results must be in the order of the calls.
    """
    rewritten: Messages = []
    unanswered_calls: deque[Json] = deque()
    num_earlier_calls = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = _with_new_ids(calls, num_earlier_calls, id_style)
            message = {**message, "tool_calls": calls}
            unanswered_calls = deque(calls)
            num_earlier_calls += len(calls)
        elif message["role"] == "tool" and unanswered_calls:
            call = unanswered_calls.popleft()
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        rewritten.append(message)
    return rewritten


def _with_new_ids(calls: list[Json], first_number: int, id_style: CallIdStyle) -> list[Json]:
    """Return the calls of one message with ids that differ, numbered from `first_number`."""
    given_ids = {call["id"] for call in calls}
    if id_style == "given" and len(given_ids) < len(calls):
        id_style = "short"
    return [
        {**call, "id": _make_call_id(call, number, id_style)}
        for number, call in enumerate(calls, first_number)
    ]


def _make_call_id(call: Json, number: int, id_style: CallIdStyle) -> str:
    if id_style == "named":
        return f"functions.{call['function']['name']}:{number}"
    if id_style == "given" and call["id"]:
        return str(call["id"])
    digest = hashlib.blake2b(f"{number} {call['id']}".encode()).hexdigest()
    return digest[:_SHORT_ID_LENGTH]


def split_parallel_calls(messages: Messages) -> Messages:
    """Give each tool call an assistant message of its own, just before its result."""
    rewritten: Messages = []
    deferred_messages: deque[Json] = deque()
    for message in messages:
        if calls := message.get("tool_calls"):
            rewritten += deferred_messages  # These calls never got a result.
            deferred_messages.clear()
            first_call, *later_calls = calls
            rewritten.append({**message, "tool_calls": [first_call]})
            for call in later_calls:
                deferred_messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            continue
        rewritten.append(message)
        if message["role"] == "tool" and deferred_messages:
            rewritten.append(deferred_messages.popleft())
    return [*rewritten, *deferred_messages]


def split_content_from_calls(messages: Messages) -> Messages:
    """Turn each message that has both content and tool calls into two, with the content first."""
    rewritten = []
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            rewritten.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        rewritten.append(message)
    return rewritten


def set_empty_content_to_null(messages: Messages) -> Messages:
    """Give None as the content of each message that has only tool calls."""
    rewritten = []
    for message in messages:
        if "tool_calls" in message and not message["content"]:
            message = {**message, "content": None}
        rewritten.append(message)
    return rewritten


def serialize_call_arguments(messages: Messages) -> Messages:
    """Turn the arguments of each tool call into JSON text."""
    rewritten = []
    for message in messages:
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": list(map(_with_serialized_arguments, calls))}
        rewritten.append(message)
    return rewritten


def _with_serialized_arguments(call: Json) -> Json:
    function = call["function"]
    if isinstance(function["arguments"], str):
        return call
    return {**call, "function": {**function, "arguments": dumps(function["arguments"])}}


def write_calls_as_text(messages: Messages, call_format: ToolCallFormat) -> Messages:
    """Move each message's tool calls into its content, written in `call_format`."""
    rewritten = []
    for message in messages:
        if calls := message.get("tool_calls"):
            calls_text = call_format.write(_names_and_arguments(calls))
            content = "\n".join(filter(None, [message["content"], calls_text]))
            message = {"role": "assistant", "content": content}
        rewritten.append(message)
    return rewritten


def write_calls_as_metadata(messages: Messages) -> Messages:
    """Rewrite tool calls and their results in the form that GLM-4's template takes.

    A call becomes an assistant message, with the function's name as its `metadata` and the
    arguments as its content. A result gets the role "observation".
    """
    rewritten = []
    for message in messages:
        if calls := message.get("tool_calls"):
            if message["content"]:
                rewritten.append({"role": "assistant", "content": message["content"]})
            for name, arguments in _names_and_arguments(calls):
                content = dumps(arguments)
                rewritten.append({"role": "assistant", "metadata": name, "content": content})
        elif message["role"] == "tool":
            rewritten.append({**message, "role": "observation"})
        else:
            rewritten.append(message)
    return rewritten


def _names_and_arguments(calls: list[Json]) -> list[tuple[str, object]]:
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def write_results_as_text(messages: Messages) -> Messages:
    """Turn each tool result into a user message, with the result inside <tool_response> tags."""
    rewritten = []
    for message in messages:
        if message["role"] == "tool":
            content = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": content}
        rewritten.append(message)
    return rewritten


def merge_consecutive_roles(messages: Messages, *, keep_system_role: bool) -> Messages:
    """Merge consecutive messages of one role, and leave at most one system message, at the start.

    A later system message becomes a user message. So do those at the start, unless
    `keep_system_role` is true.
    """
    groups: list[Messages] = []
    may_be_system = keep_system_role
    for message in messages:
        if message["role"] not in SYSTEM_ROLES:
            may_be_system = False
        elif may_be_system:
            message = {**message, "role": "system"}
        else:
            message = {**message, "role": "user"}

        if groups and _can_merge(groups[-1][-1], message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return list(map(_merge_messages, groups))


def _can_merge(previous: Json, message: Json) -> bool:
    """Return True if two messages have one role, unless that would lose a tool call or result."""
    if previous["role"] != message["role"]:
        return False
    return message["role"] != "tool" and not previous.get("tool_calls")


def _merge_messages(messages: Messages) -> Json:
    """Return the last of the messages, with the content of all of them."""
    content = "\n\n".join(message["content"] for message in messages)
    return {**messages[-1], "content": content}


def split_content_into_parts(messages: Messages, *, always: bool) -> Messages:
    """Turn each content that has images into the list of parts that a template for images takes."""
    converted = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, str) and (always or IMAGE_MARKER in content):
            parts: list[Json] = []
            for text in _IMAGE_LINE.split(content):
                if text:
                    parts.append({"type": "text", "text": text})
                parts.append({"type": "image"})
            message = {**message, "content": parts[:-1] or [{"type": "text", "text": ""}]}
        converted.append(message)
    return converted
