"""What a chat reply is split into as it streams: content, reasoning and tool calls."""

from dataclasses import dataclass
from typing import Protocol


class ReasoningDelta(str):
    __slots__ = ()


@dataclass(frozen=True)
class ToolCallStart:
    name: str


class ArgumentsDelta(str):
    """More of the open call's JSON."""

    __slots__ = ()


@dataclass(frozen=True)
class ToolCallEnd:
    whole: bool = True  # else it was cut off or went wrong, and its arguments are not JSON


Delta = str | ReasoningDelta | ToolCallStart | ArgumentsDelta | ToolCallEnd


class Parser(Protocol):
    def feed(self, text: str) -> list[Delta]: ...

    def finish(self, cut: bool = False) -> list[Delta]:
        """A reply is `cut` if it reached its limit."""


class PlainTextParser:
    def feed(self, text: str) -> list[Delta]:
        return [text] if text else []

    def finish(self, cut: bool = False) -> list[Delta]:
        return []


def token_name(raw: bytes) -> str:
    """A token as text; part of a character is spelt in bytes, so that no two look alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
