"""This module checks that a chat template has written every message into the prompt.

Templates trim and escape a message's text, so the prompt cannot be searched for it. The messages
are rendered a second time, with a numbered marker in place of each text.
"""

import itertools
import re
from collections.abc import Callable

from worker.inputs.message_transforms import Messages
from worker.request_types.json_values import Json
from worker.tool_calls import probes

_MARKER_PREFIX = "probeturn"
_MARKER = re.compile(rf"{_MARKER_PREFIX}(\d+)x", re.IGNORECASE)  # An example is "probeturn3x".
_MAX_SUSPECTS = 8  # Each suspect costs one more rendering of the whole conversation.
_MAX_SHOWN_ROLE_LENGTH = 40

Render = Callable[[Messages], str]


class DroppedMessageError(Exception):
    """The chat template gave a prompt, but left a message out of it."""

    def __init__(self, role: str) -> None:
        shown_role = role[:_MAX_SHOWN_ROLE_LENGTH]
        super().__init__(f"the chat template leaves out a turn with the role {shown_role!r}")


def require_every_message(render: Render, messages: Messages, prompt: str) -> None:
    """Raise DroppedMessageError if `prompt`, which `render` made of the messages, lacks one."""
    marked_messages = [_with_marker(message, index) for index, message in enumerate(messages)]
    marked_prompt = _try_render(render, marked_messages) or ""
    written_indices = set(map(int, _MARKER.findall(marked_prompt)))

    # A suspect is the first message of its role whose marker is missing.
    suspect_by_role: dict[str, int] = {}
    for index, message in enumerate(messages):
        has_marker = marked_messages[index] != message
        if has_marker and index not in written_indices:
            suspect_by_role.setdefault(message["role"], index)

    # A template that rewrites a text loses the marker too, but its prompt still depends on that
    # text. So a message was dropped only if changing it leaves the prompt as it was.
    for role, index in itertools.islice(suspect_by_role.items(), _MAX_SUSPECTS):
        changed_messages = list(messages)
        changed_messages[index] = marked_messages[index]
        if _try_render(render, changed_messages) == prompt:
            raise DroppedMessageError(role)


def _try_render(render: Render, messages: Messages) -> str | None:
    try:
        return render(messages)
    except Exception:  # The template parses the texts, and a marker is not what it expects.
        return None


def _with_marker(message: Json, index: int) -> Json:
    """Return the message with a marker in place of its text and of its first call's arguments."""
    marker = f"{_MARKER_PREFIX}{index}x"
    marked_message = dict(message)
    if message["content"].strip():
        marked_message["content"] = marker
    if calls := message.get("tool_calls"):
        first_call, *later_calls = calls
        function = {**first_call["function"], "arguments": {probes.KEYS[0]: marker}}
        marked_message["tool_calls"] = [{**first_call, "function": function}, *later_calls]
    return marked_message
