"""What a chat reply is split into as it streams: content, reasoning and tool calls."""

from dataclasses import dataclass
from typing import Protocol


class Reasoning(str):
    __slots__ = ()


@dataclass(frozen=True)
class CallStart:
    name: str


class Arguments(str):
    """More of the open call's JSON."""

    __slots__ = ()


@dataclass(frozen=True)
class CallEnd:
    whole: bool = True  # else it was cut off or went wrong, and its arguments are not JSON


Piece = str | Reasoning | CallStart | Arguments | CallEnd


class Parser(Protocol):
    def feed(self, text: str) -> list[Piece]: ...

    def finish(self, cut: bool = False) -> list[Piece]:
        """A reply is `cut` if it reached its limit."""


class PlainText:
    def feed(self, text: str) -> list[Piece]:
        return [text] if text else []

    def finish(self, cut: bool = False) -> list[Piece]:
        return []


def token_name(raw: bytes) -> str:
    """A token as text; part of a character is spelt in bytes, so that no two look alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
