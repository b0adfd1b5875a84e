"""A streamed chat reply is split into deltas of content, reasoning and tool calls.

Content is a plain `str`. A tool call is a `ToolCallStart`, any number of `ArgumentsDelta`s, and a
`ToolCallEnd`.
"""

from dataclasses import dataclass
from typing import Protocol


class ReasoningDelta(str):
    """This is more of the reply's reasoning."""

    __slots__ = ()


@dataclass(frozen=True)
class ToolCallStart:
    """This opens a call of the named function."""

    name: str


class ArgumentsDelta(str):
    """This is more of the open call's arguments, as JSON text."""

    __slots__ = ()


@dataclass(frozen=True)
class ToolCallEnd:
    """This closes the open call."""

    # False means that the call was cut off or malformed, so its arguments are not valid JSON.
    is_complete: bool = True


Delta = str | ReasoningDelta | ToolCallStart | ArgumentsDelta | ToolCallEnd


class Parser(Protocol):
    """A parser turns the text of one sequence into deltas."""

    def feed(self, text: str) -> list[Delta]:
        """Take more text, and return the deltas that it settles."""

    def finish(self, hit_token_limit: bool = False) -> list[Delta]:
        """Return the remaining deltas."""


class PlainTextParser:
    """This parser treats all text as content."""

    def feed(self, text: str) -> list[Delta]:
        return [text] if text else []

    def finish(self, hit_token_limit: bool = False) -> list[Delta]:
        return []


def token_name(raw: bytes) -> str:
    """Return a token's text. A partial character is shown as bytes, so no two tokens look alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
